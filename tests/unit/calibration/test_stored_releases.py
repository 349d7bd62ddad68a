"""Bundles and labels that earlier releases wrote, as inputs of adapting and calibrating."""

from pathlib import Path

import pytest
from support.colour_bundles import write_class_images

import edge
from edge.bundle.manifest import CLASS_STATISTICS_FILE
from edge.bundle.reader import open_bundle
from edge_calibration.adapting import adapt_bundle
from edge_calibration.few_shot.class_statistics import read_class_statistics
from edge_calibration.model.forest_calibration import calibrate_forest
from edge_calibration.refusal import UpdateRefusedError

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize(
    "name", ["0.1.0/bundles/classifier", "0.2.0/bundles/classifier", "0.2.0/bundles/adapted"]
)
def test_released_classifier_adapts_only_with_force(name, tmp_path):
    bundle = FIXTURES / f"{name}.zip"
    labelled = write_class_images(tmp_path / "labelled", "purple_spot", range(4))
    with pytest.raises(UpdateRefusedError, match="cannot be estimated"):
        adapt_bundle(labelled, tmp_path / "out", bundle=bundle)
    adapt_bundle(labelled, tmp_path / "out", bundle=bundle, force=True)
    logits = edge.evaluate(labelled, bundle=tmp_path / "out").outcomes["logits"]
    assert (logits.argmax(axis=1) == 3).sum() >= 2


def test_released_class_statistics_are_read_whole():
    bundle = open_bundle(FIXTURES / "0.2.0/bundles/classifier.zip")
    statistics = read_class_statistics(bundle)
    stored = bundle.read_arrays(CLASS_STATISTICS_FILE)
    assert (statistics.labels == stored["labels"]).all()
    assert (statistics.means == stored["means"]).all()
    assert (statistics.covariance_factor == stored["spread"]).all()


def test_released_region_marks_fit_a_forest(tmp_path):
    labels = FIXTURES / "0.2.0/marked_leaves"
    outcome = calibrate_forest(
        labels, tmp_path / "out", FIXTURES / "0.2.0/bundles/segmenter.zip", force=True
    )
    leaves = edge.grade(labels, bundle=FIXTURES / "0.2.0/bundles/segmenter.zip")
    marked_pct = [leaf.severity_pct for leaf in leaves if leaf.corrected]
    assert sorted(outcome.before.outcomes["true_pct"]) == sorted(marked_pct)
    assert edge.load(tmp_path / "out").forest.is_regression
