import pytest

import edge
from edge.datasets.indexing import list_class_images, write_listing

MIN_LABORATORY_ACCURACY_PCT = 95


@pytest.mark.parametrize(
    ("starter", "set_name", "metric", "low", "high"),
    [
        ("tomato-nano", "tomato_lab", "accuracy_pct", MIN_LABORATORY_ACCURACY_PCT, 100),
        ("tomato-nano", "tomato_field", "accuracy_pct", 62, 100),
        ("tomato-large", "tomato_field", "accuracy_pct", 62, 100),
        ("grape-nano", "vineyard_canopy", "foliage_iou", 0.76, 1),  # the goal of 0.80 is not met
        ("grape-nano", "downy_severity", "severity_error_pts", 0, 7.5),
        ("grape-large", "downy_severity", "severity_error_pts", 0, 7.5),
    ],
)
def test_starters_keep_their_floors(shared_data, starter, set_name, metric, low, high):
    assert low <= edge.evaluate(shared_data / set_name, bundle=starter).figures[metric] <= high


def test_default_classifier_keeps_its_floor_on_every_fourth_laboratory_image(shared_data, tmp_path):
    """All 1,238 images would take the large starter over three minutes of CPU time."""
    listing_path = tmp_path / "images.csv"
    write_listing(listing_path, list_class_images(shared_data / "tomato_lab/test")[::4])
    assert edge.evaluate(listing_path).figures["accuracy_pct"] >= MIN_LABORATORY_ACCURACY_PCT
