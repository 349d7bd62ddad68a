from dataclasses import replace

import pytest
from support.colour_bundles import write_class_images, write_classifier

import edge
from edge.bundle.manifest import SIMILARITY_FILE
from edge_calibration.few_shot.class_statistics import read_class_statistics
from edge_calibration.model.prototypes import fit_prototypes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return edge.load(write_classifier(tmp_path_factory.mktemp("classifier"), [SIMILARITY_FILE]))


def count_ok(model, directory):
    return [result.status for result in edge.diagnose(directory, bundle=model)].count("ok")


def test_image_unlike_every_class_is_unsure(model, tmp_path):
    validation = model.bundle.path.parent / "val"
    head = fit_prototypes(model, read_class_statistics(model.bundle), [validation])
    unknown = write_class_images(tmp_path, "purple_spot", range(8))
    assert count_ok(model, unknown) >= 6
    assert count_ok(replace(model, head=head), unknown) == 0
    assert count_ok(replace(model, head=head), validation) >= 58  # of 60


def test_few_held_out_images_leave_the_head_unchanged(model, tmp_path):
    validation = write_class_images(tmp_path, "healthy", range(9))
    assert fit_prototypes(model, read_class_statistics(model.bundle), [validation]) is model.head
