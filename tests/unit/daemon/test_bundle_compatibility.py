import pytest
from support.tiny_bundles import CLASSIFIER

from edge.bundle.reader import open_bundle
from edge.daemon.bundle_compatibility import check_treats_preserved
from edge.errors import EdgeError
from edge.simulation.example import create_example_config

CURRENT = open_bundle(CLASSIFIER).manifest


@pytest.mark.parametrize("disease", ["scab", "leaf_mold"])
def test_swap_is_refused_if_no_default_disease_remains(disease):
    candidate = CURRENT.copy_with(classes=["healthy", disease, "mosaic_virus"])
    with pytest.raises(EdgeError, match="treats late_blight by default"):
        check_treats_preserved(CURRENT, candidate, create_example_config(crop="tomato"))


def test_swap_is_allowed_if_the_product_names_its_diseases():
    candidate = CURRENT.copy_with(classes=["healthy", "scab", "mosaic_virus"])
    config = create_example_config(crop="tomato", product={"treats": ["mosaic_virus"]})
    assert check_treats_preserved(CURRENT, candidate, config) is None
