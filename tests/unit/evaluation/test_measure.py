import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support
from support.colour_bundles import write_class_images, write_classifier
from support.mask_labels import create_box_mask, write_label
from support.synthetic_leaves import draw_striped_leaf

import edge
from edge.errors import EdgeError
from edge.evaluation import metrics
from edge.inference.backend import BlockingBackend


def create_fixed_model(model, mask):
    """Return `model` with a single pass of a network that always outputs `mask`."""
    inputs = model.manifest.inputs.model_copy(update={"leaf_passes": 1})
    manifest = model.manifest.model_copy(update={"inputs": inputs})
    network = BlockingBackend(lambda _: {"mask": mask[None]})
    return replace(model, manifest=manifest, network=lambda _: network)


def write_masked_image(directory, image, mask):
    for name, content in (("images", image), ("masks", mask)):
        (directory / name).mkdir()
        cv2.imwrite(str(directory / name / "a.png"), content)


@pytest.fixture
def quarter_model(stub_model):
    """A model that finds leaf in the top quarter of any image, and lesion in 30% of that."""
    mask = np.zeros((80, 80, 4), np.float32)
    mask[:20, :, :2] = 1
    mask[:6, :, 2] = 1
    return create_fixed_model(stub_model, mask)


@pytest.fixture
def half_mask():
    """Leaf in the top half, and lesion in a tenth of that."""
    mask = np.zeros((400, 400), np.uint8)
    mask[:200] = 1
    mask[:20] = 2
    return mask


def test_leaf_metrics_equal_hand_computed_values(tmp_path, quarter_model, half_mask):
    write_masked_image(tmp_path, draw_striped_leaf(0.3), half_mask)
    assert edge.evaluate(tmp_path, bundle=quarter_model).figures == pytest.approx(
        {
            "subject_leaf_iou": 0.5,
            "mean_iou": (1 / 2 + 2 / 3) / 2,
            "pixel_accuracy": 0.75,
            "severity_error_pts": 20,
            "concordance": 0,
            "exact_grade_pct": 0,
            "within_one_step_pct": 100,
            "ok_pct": 100,
            "grade_error": 4 * 0.05,
        }
    )


def test_canopy_metrics_equal_hand_computed_values(tmp_path, quarter_model, half_mask):
    write_masked_image(tmp_path, draw_striped_leaf(0.3), half_mask)
    assert edge.evaluate(tmp_path, bundle=quarter_model, canopy=True).figures == pytest.approx(
        {
            "foliage_iou": 0.5,
            "mean_iou": (1 / 2 + 2 / 3) / 2,
            "pixel_accuracy": 0.75,
            "severity_error_pts": 20,
            "concordance": 0,
            "foliage_called_gap_pct": 0,
            "gap_called_foliage_pct": 0,
        }
    )


def test_ignored_pixels_of_a_label_file_do_not_count(tmp_path, quarter_model, half_mask):
    cv2.imwrite(str(tmp_path / "a.png"), draw_striped_leaf(0.3))
    masks = {"foliage": half_mask > 0, "ignore": create_box_mask((400, 400), 150, 200, 0, 400)}
    write_label(tmp_path / "a.png", masks, "canopy")
    actual = edge.evaluate(tmp_path, bundle=quarter_model).figures
    assert actual["foliage_iou"] == pytest.approx(100 / 150)
    assert "severity_error_pts" not in actual


def create_rectangle(low, high):
    return [[100, low], [300, low], [300, high], [100, high]]


def test_labelme_coco_and_scores_give_the_same_severity(tmp_path, stub_model):
    for name in ("labelme", "coco", "scores"):
        (tmp_path / name).mkdir()
        cv2.imwrite(str(tmp_path / name / "A.png"), draw_striped_leaf(0.3))
    shapes = {"Leaf": create_rectangle(100, 300), "downy mildew": create_rectangle(100, 140)}
    labelme = {"imageHeight": 400, "imageWidth": 400}
    labelme["shapes"] = [{"label": name, "points": points} for name, points in shapes.items()]
    (tmp_path / "labelme/A.json").write_text(json.dumps(labelme))
    coco = {
        "images": [{"id": 7, "file_name": "a.PNG", "height": 400, "width": 400}],
        "categories": [{"id": name, "name": name} for name in shapes],
        "annotations": [
            {"image_id": 7, "category_id": name, "segmentation": [np.ravel(points).tolist()]}
            for name, points in shapes.items()
        ],
    }
    (tmp_path / "coco/all.json").write_text(json.dumps(coco))
    (tmp_path / "scores/s.csv").write_text("Trial 7\n\nImage;Severity (%)\na;20,0\n")
    for source in ("labelme", "coco", "coco/all.json", "scores/s.csv"):
        report = edge.evaluate(tmp_path / source, bundle=stub_model)
        assert report.outcomes["true_pct"] == pytest.approx([20])
    (tmp_path / "scores/s.csv").write_text("file,grade\nA.png,5\n")
    assert (
        edge.evaluate(tmp_path / "scores/s.csv", bundle=stub_model).figures["exact_grade_pct"]
        == 100
    )
    (tmp_path / "scores/s.csv").write_text("file,grade\nA.png,4\n")
    with pytest.raises(EdgeError, match="4 is not a GB/T grade"):
        edge.evaluate(tmp_path / "scores/s.csv", bundle=stub_model)


def test_metrics_agree_with_their_definitions():
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=300)
    predicted = np.where(rng.random(300) < 0.7, truth, rng.integers(4, size=300))
    scores = metrics.compute_class_scores(metrics.compute_confusion_matrix(truth, predicted, 4))
    assert np.allclose(scores, precision_recall_fscore_support(truth, predicted, average=None)[:3])
    assert metrics.compute_concordance(
        np.array([2.0, 3, 4]), np.array([1.0, 2, 3])
    ) == pytest.approx(4 / 7)
    assert metrics.compute_calibration_error(np.full(10, 0.95), np.arange(10) < 7) == pytest.approx(
        0.25
    )


def test_intervals_widen_for_copies_of_one_leaf_and_for_a_small_perfect_set():
    def compute_metrics(outcomes):
        return {"mean": outcomes["x"].mean(), "right_pct": 100.0}

    outcomes = {"x": np.arange(10.0).repeat(10)}
    ungrouped = metrics.compute_intervals(compute_metrics, outcomes, np.arange(100))
    grouped = metrics.compute_intervals(compute_metrics, outcomes, outcomes["x"])
    assert np.ptp(grouped["mean"]) > 2.5 * np.ptp(ungrouped["mean"])
    assert ungrouped["right_pct"] == pytest.approx((96.3, 100), abs=0.05)


def test_unusable_image_counts_as_error_and_unreadable_one_is_listed(tmp_path):
    (tmp_path / "Late Blight").mkdir()
    cv2.imwrite(str(tmp_path / "Late Blight/dark.png"), np.zeros((64, 64, 3), np.uint8))
    (tmp_path / "Late Blight/broken.png").touch()
    report = edge.evaluate(tmp_path, bundle="tomato-nano")
    assert report.figures["accuracy_pct"] == 0
    assert len(report.findings) == 1
    assert "broken.png: the file is empty" in report.unreadable[0]
    (tmp_path / "Late Blight").rename(tmp_path / "rust")
    with pytest.raises(EdgeError, match="no class rust"):
        edge.evaluate(tmp_path, bundle="tomato-nano")


def test_class_named_after_a_crop_counts_as_healthy(tmp_path):
    model = edge.load(write_classifier(tmp_path))
    classes = ["blight", "Tomato___healthy", "rust"]
    model = replace(model, manifest=model.manifest.copy_with(classes=classes))
    write_class_images(tmp_path / "set", "Tomato___healthy", range(2), "healthy")
    assert edge.evaluate(tmp_path / "set", bundle=model).figures["healthy_recognised_pct"] == 100
