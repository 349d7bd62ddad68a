import cv2
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from support.colour_bundles import write_leaf_set, write_segmenter
from support.mask_labels import create_box_mask, write_label
from support.processes import run_edge
from support.synthetic_leaves import draw_striped_leaf

import edge
from edge.errors import EdgeError
from edge_calibration.model import lesion_forest
from edge_calibration.model.forest_calibration import calibrate_forest
from edge_calibration.refusal import UpdateRefusedError

ONE_DISEASED_LEAF = (0, 0, 0.6)  # the fold that omits it learns no lesions


@pytest.fixture(scope="module")
def accurate_bundle(tmp_path_factory):
    return write_segmenter(tmp_path_factory.mktemp("accurate") / "bundle")


@pytest.fixture(scope="module")
def no_lesion_bundle(tmp_path_factory):
    """A bundle that finds the leaf, and no lesion."""
    return write_segmenter(tmp_path_factory.mktemp("no_lesion") / "bundle", lesion_bias=-99)


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, RandomForestRegressor])
def test_converted_forest_predicts_as_scikit_learn_does(forest_class):
    features = np.random.default_rng(0).normal(size=(600, 16))
    is_lesion = features[:, 0] * features[:, 3] > 0.2
    fitted = forest_class(15, random_state=0).fit(features[:300], is_lesion[:300])
    predicted = lesion_forest.convert_forest(fitted).predict(features[300:])
    assert np.allclose(predicted, fitted.predict(features[300:]), atol=1e-6)


@pytest.mark.parametrize("as_published", [False, True])
def test_better_forest_is_written_and_grades_a_larger_image(
    no_lesion_bundle, tmp_path, as_published
):
    labels = write_leaf_set(tmp_path / "labels", (0.25, 0.3, 0.35, 0.4))
    outcome = calibrate_forest(
        labels, tmp_path / "out", no_lesion_bundle, as_published=as_published
    )
    assert outcome.before.figures["severity_error_pts"] == pytest.approx(32.5)
    assert outcome.after.figures["severity_error_pts"] < 2
    image = cv2.resize(
        draw_striped_leaf(0.3, seed=9), None, fx=4, fy=4, interpolation=cv2.INTER_NEAREST
    )
    [grade] = edge.grade(image, bundle=tmp_path / "out")
    assert grade.severity_pct == pytest.approx(30, abs=2)


def test_worse_forest_is_refused_and_both_errors_printed(accurate_bundle, tmp_path):
    write_leaf_set(tmp_path / "labels", ONE_DISEASED_LEAF)
    options = ("--bundle", accurate_bundle, "--out", "out")
    result = run_edge("calibrate", "labels", *options, cwd=tmp_path)
    assert result.returncode == 1
    assert "the severity error would rise from 0.0 to 2" in result.stderr
    assert result.stdout.splitlines()[1].split() == ["figure", "old", "new,", "cross-validated"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("override", [{"force": True}, {"may_lose_pts": 100}])
def test_worse_forest_is_written_on_request(accurate_bundle, tmp_path, override):
    labels = write_leaf_set(tmp_path / "labels", ONE_DISEASED_LEAF)
    assert calibrate_forest(labels, tmp_path / "out", accurate_bundle, **override).written
    assert edge.load(tmp_path / "out").manifest.method == "paper"


def test_forest_from_two_leaves_is_refused(no_lesion_bundle, tmp_path):
    labels = write_leaf_set(tmp_path / "labels", (0.2, 0.4))
    with pytest.raises(UpdateRefusedError, match="cannot be estimated from 2 photos"):
        calibrate_forest(labels, tmp_path / "out", no_lesion_bundle)


def test_uncertain_gain_on_three_leaves_is_refused(no_lesion_bundle, tmp_path):
    labels = write_leaf_set(tmp_path / "labels", (0.1, 0.15, 0.6))
    with pytest.raises(UpdateRefusedError, match="cannot rule out a rise"):
        calibrate_forest(labels, tmp_path / "out", no_lesion_bundle)


def test_leaves_without_lesions_are_rejected(no_lesion_bundle, tmp_path):
    labels = write_leaf_set(tmp_path / "labels", (0, 0, 0))
    with pytest.raises(EdgeError, match="needs both lesions and healthy"):
        calibrate_forest(labels, tmp_path / "out", no_lesion_bundle)


def test_examples_are_read_from_label_files(tmp_path):
    cv2.imwrite(str(tmp_path / "leaf.png"), draw_striped_leaf(0.3))
    masks = {
        "subject_leaf": create_box_mask((400, 400), 100, 300, 100, 300),
        "lesion": create_box_mask((400, 400), 100, 160, 100, 300),
    }
    write_label(tmp_path / "leaf.png", masks)
    [example] = lesion_forest.read_examples(tmp_path)
    assert example.severity_pct == pytest.approx(30)
    assert example.area_fractions @ example.lesion_fractions == pytest.approx(0.3)
