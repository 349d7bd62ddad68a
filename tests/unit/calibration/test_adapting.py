import shutil

import cv2
import numpy as np
import pytest
from support.colour_bundles import CLASSES, write_class_images, write_classifier, write_segmenter
from support.processes import parse_json_lines, run_edge
from support.tiny_bundles import copy_bundle

import edge
from edge.bundle.manifest import CLASS_STATISTICS_FILE, HOLDOUT_FILE
from edge.bundle.reader import BundleError, open_bundle
from edge.bundle.writer import serialize_arrays
from edge.errors import EdgeError
from edge.inference.model import load_model
from edge.synthetic.rows import RowLayout, SyntheticRow
from edge_calibration import adapting
from edge_calibration.adapting import adapt_bundle
from edge_calibration.refusal import UpdateRefusedError


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def bare_bundle(tmp_path_factory):
    """A bundle with neither statistics nor held-out embeddings, as 0.1.0 wrote them."""
    return write_classifier(tmp_path_factory.mktemp("bare"), (HOLDOUT_FILE, CLASS_STATISTICS_FILE))


def measure_accuracy(data, bundle):
    return edge.evaluate(data, bundle=bundle).figures["accuracy_pct"]


def test_new_class_is_learned_and_old_classes_are_kept(bundle, tmp_path):
    labelled = write_class_images(tmp_path / "labelled", "purple_spot", range(5))
    outcome = adapt_bundle(labelled, tmp_path / "out", bundle=bundle)
    assert (outcome.before_pct, outcome.after_pct, outcome.forgotten_pct) == (0, 100, 0)
    unseen = write_class_images(tmp_path / "unseen", "purple_spot", range(10, 20))
    assert measure_accuracy(unseen, tmp_path / "out") == 100
    assert measure_accuracy(bundle.parent / "val", tmp_path / "out") == 100
    assert (tmp_path / "out/fp32.onnx").read_bytes() == (bundle / "fp32.onnx").read_bytes()


@pytest.mark.parametrize("may_lose_pts", [0, 2, 10, 25])
def test_reported_loss_is_the_evaluated_loss_and_within_may_lose(bundle, tmp_path, may_lose_pts):
    labelled = write_class_images(tmp_path / "labelled", "lookalike", range(5), "rust")
    outcome = adapt_bundle(labelled, tmp_path / "out", bundle=bundle, may_lose_pts=may_lose_pts)
    loss_pts = 100 - measure_accuracy(bundle.parent / "val", tmp_path / "out")
    assert outcome.forgotten_pct == pytest.approx(loss_pts, abs=0.05)
    assert may_lose_pts - 2 * 100 / 60 <= loss_pts <= may_lose_pts


def test_site_update_corrects_a_shifted_class(bundle, tmp_path):
    for name, colour_name in (("blight", "yellow_spot"), ("healthy", "healthy")):
        write_class_images(tmp_path / "labelled", name, range(5), colour_name)
        write_class_images(tmp_path / "unseen", name, range(10, 20), colour_name)
    outcome = adapt_bundle(tmp_path / "labelled", tmp_path / "out", bundle=bundle)
    assert (outcome.before_pct, outcome.after_pct) == (50, 100)
    assert measure_accuracy(tmp_path / "unseen", tmp_path / "out") == 100
    assert measure_accuracy(bundle.parent / "val", tmp_path / "out") >= 95


def test_swapped_class_directories_are_refused_and_both_accuracies_printed(bundle, tmp_path):
    write_class_images(tmp_path / "labelled", "blight", range(5), "rust")
    write_class_images(tmp_path / "labelled", "rust", range(5), "blight")
    result = run_edge("adapt", "labelled", "--bundle", bundle, "--out", "out", cwd=tmp_path)
    assert result.returncode == 1
    assert "labels look swapped" in result.stderr
    assert "0% before" in result.stdout
    assert "The old classes lose" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["labelled"]


def test_loss_beyond_may_lose_is_refused(bundle, tmp_path, monkeypatch):
    updater_class = adapting.HeadUpdater
    monkeypatch.setattr(adapting, "HeadUpdater", lambda *args: updater_class(*args[:3], 0.25))
    labelled = write_class_images(tmp_path / "labelled", "lookalike", range(5), "rust")
    with pytest.raises(UpdateRefusedError, match=r"on val would fall from 100.0% to 76.7%"):
        adapt_bundle(labelled, tmp_path / "out", bundle=bundle)
    assert not (tmp_path / "out").exists()


def test_loss_that_cannot_be_estimated_is_refused(bare_bundle, tmp_path):
    labelled = write_class_images(tmp_path / "labelled", "purple_spot", range(5))
    with pytest.raises(UpdateRefusedError, match="cannot be estimated") as refusal:
        adapt_bundle(labelled, tmp_path / "out", bundle=bare_bundle, may_lose_pts=50)
    assert refusal.value.outcome.forgotten_pct is None
    assert not (tmp_path / "out").exists()


def test_force_writes_an_unchecked_bundle_and_says_why(bare_bundle, tmp_path):
    write_class_images(tmp_path / "labelled", "purple_spot", range(5))
    options = ("--bundle", bare_bundle, "--out", "out", "--force", "--json")
    result = run_edge("adapt", "labelled", *options, cwd=tmp_path)
    [row] = parse_json_lines(result.stdout)
    assert result.returncode == 0
    assert row["written"]
    assert row["forgotten_pct"] is None
    assert "cannot be estimated" in result.stderr
    assert measure_accuracy(bare_bundle.parent / "val", tmp_path / "out") == 100


def test_holdout_option_gives_a_bare_bundle_an_estimate(bare_bundle, tmp_path):
    labelled = write_class_images(tmp_path / "labelled", "purple_spot", range(5))
    outcome = adapt_bundle(
        labelled, tmp_path / "out", bundle=bare_bundle, holdout=bare_bundle.parent
    )
    assert (outcome.after_pct, outcome.forgotten_pct) == (100, 0)
    assert outcome.holdout[0].image_count == 60


def test_holdout_of_the_fitted_images_is_rejected(bare_bundle, tmp_path):
    labelled = bare_bundle.parent / "val"
    with pytest.raises(EdgeError, match="other than those being fitted"):
        adapt_bundle(labelled, tmp_path / "out", bundle=bare_bundle, holdout=labelled)


def test_holdout_of_a_test_split_is_rejected(bundle, tmp_path):
    labelled = write_class_images(tmp_path / "labelled", "purple_spot", range(2))
    holdout = shutil.copytree(bundle.parent / "val", tmp_path / "test")
    with pytest.raises(EdgeError, match="never test"):
        adapt_bundle(labelled, tmp_path / "out", bundle=bundle, holdout=holdout)


def test_second_adaptation_protects_the_class_of_the_first(bundle, tmp_path):
    first = write_class_images(tmp_path / "first", "purple_spot", range(5))
    second = write_class_images(tmp_path / "second", "lookalike", range(10, 15), "purple_spot")
    adapt_bundle(first, tmp_path / "one", bundle=bundle)
    adapt_bundle(second, tmp_path / "two", bundle=tmp_path / "one")
    assert measure_accuracy(first, tmp_path / "two") == 100


def test_unlabelled_images_of_a_new_class_are_pseudo_labelled(bundle, tmp_path):
    labelled = write_class_images(tmp_path / "labelled", "purple_spot", range(3))
    for name in ("purple_spot", *CLASSES):
        write_class_images(tmp_path / "pool", name, range(10, 14))
    (tmp_path / "pool/broken.jpg").touch()
    outcome = adapt_bundle(labelled, tmp_path / "out", tmp_path / "pool", bundle)
    expected = {str(path): "purple_spot" for path in (tmp_path / "pool/purple_spot").iterdir()}
    assert outcome.pseudo_labels == expected
    assert len(outcome.left_out) == 1
    assert cv2.imread(outcome.picture) is not None


def test_one_image_and_an_unlabelled_video_add_a_class(bundle, tmp_path):
    labelled = write_class_images(tmp_path / "labelled", "purple_spot", [0])
    SyntheticRow(RowLayout(1.5)).write_video(tmp_path / "row.avi", 1.5, fps=4)
    outcome = adapt_bundle(labelled, tmp_path / "out", tmp_path / "row.avi", bundle)
    assert outcome.after_pct is None
    assert measure_accuracy(labelled, tmp_path / "out") == 100


def test_new_crop_keeps_only_the_given_classes(bundle, tmp_path):
    for name, colour_name in (("corn_healthy", "yellow_spot"), ("corn_smut", "purple_spot")):
        write_class_images(tmp_path / "labelled", name, range(4), colour_name)
        write_class_images(tmp_path / "unseen", name, range(10, 15), colour_name)
    outcome = adapt_bundle(tmp_path / "labelled", tmp_path / "out", bundle=bundle, new_crop=True)
    manifest = open_bundle(tmp_path / "out").manifest
    assert (manifest.healthy_classes, manifest.diseases) == (["corn_healthy"], ["corn_smut"])
    assert outcome.after_pct == measure_accuracy(tmp_path / "unseen", tmp_path / "out") == 100


def test_new_crop_estimate_matches_evaluation_when_no_leaf_is_detected(bundle, tmp_path):
    for name in ("purple_spot", "not_a_leaf"):
        write_class_images(tmp_path / "labelled", name, range(4))
        write_class_images(tmp_path / "unseen", name, range(10, 15))
    outcome = adapt_bundle(tmp_path / "labelled", tmp_path / "out", bundle=bundle, new_crop=True)
    assert outcome.after_pct == measure_accuracy(tmp_path / "unseen", tmp_path / "out")


def test_copies_of_one_image_do_not_validate_each_other(bundle, tmp_path):
    for name, seed in (("a", 0), ("b", 1)):
        write_class_images(tmp_path / "labelled", name, [seed], "rust")
        image = cv2.imread(str(tmp_path / f"labelled/{name}/{seed}.png"))
        cv2.imwrite(str(tmp_path / f"labelled/{name}/mirrored.png"), image[:, ::-1])
    outcome = adapt_bundle(tmp_path / "labelled", tmp_path / "out", bundle=bundle, new_crop=True)
    assert outcome.after_pct is None


def test_segmentation_bundle_names_the_training_command(tmp_path):
    segmenter = write_segmenter(tmp_path / "segmenter")
    with pytest.raises(EdgeError, match=r"`edge train \S+frames --start \S+segmenter"):
        adapt_bundle(tmp_path / "frames", tmp_path / "out", bundle=segmenter)


def test_existing_bundle_is_not_overwritten_even_with_force(bundle, tmp_path):
    with pytest.raises(EdgeError, match="exists already"):
        adapt_bundle(bundle.parent / "train", bundle, bundle=bundle, force=True)


def test_newer_holdout_version_is_rejected(bundle, tmp_path):
    files = {HOLDOUT_FILE: serialize_arrays({"version": np.array(2)})}
    copy_bundle(bundle, tmp_path / "newer", files)
    with pytest.raises(BundleError, match="has version 2, expected at most 1"):
        adapt_bundle(bundle.parent / "train", tmp_path / "out", bundle=tmp_path / "newer")


def test_two_stage_bundle_learns_a_class_in_both_stages(bundle, tmp_path):
    parent = copy_bundle(bundle, tmp_path / "parent", second_stage=bundle)
    labelled = write_class_images(tmp_path / "labelled", "purple_spot", range(5))
    outcome = adapt_bundle(labelled, tmp_path / "out", bundle=parent)
    assert (outcome.after_pct, outcome.first_stage.after_pct) == (100, 100)
    unseen = write_class_images(tmp_path / "unseen", "purple_spot", range(10, 20))
    adapted = open_bundle(tmp_path / "out")
    for stage in (adapted, adapted.second_stage):
        assert measure_accuracy(unseen, load_model(stage)) == 100
        assert stage.files["fp32.onnx"] == (bundle / "fp32.onnx").read_bytes()


def test_first_stage_whose_loss_cannot_be_estimated_is_refused(bundle, bare_bundle, tmp_path):
    parent = copy_bundle(bare_bundle, tmp_path / "parent", second_stage=bundle)
    labelled = write_class_images(tmp_path / "labelled", "purple_spot", range(5))
    with pytest.raises(UpdateRefusedError, match=r"in the first stage, .* cannot be estimated"):
        adapt_bundle(labelled, tmp_path / "out", bundle=parent)
