from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.tiny_bundles import CLASSIFIER, GREEN_BGR, draw_frame

import edge
from edge.inference.backend import BlockingBackend
from edge.perception.classification.classify import diagnose_leaf
from edge_calibration.model.leaf_threshold import fit_leaf_threshold

SOIL_BGR = (120, 120, 170)


@pytest.fixture(scope="module")
def overconfident_model():
    """A classifier whose leaf logit is 2 on SOIL_BGR, and 7 on GREEN_BGR."""
    model = edge.load(CLASSIFIER)

    def infer_batch(batch):
        outputs = model.network(batch.shape[1:3]).run(batch[0])
        blue, green, _ = batch.mean((0, 1, 2))
        logit = 2 + 5 * (green - blue) / (GREEN_BGR[1] - GREEN_BGR[0])
        outputs["mask"] = np.full_like(outputs["mask"], 1 / (1 + np.exp(-logit)))
        return {role: grid[None] for role, grid in outputs.items()}

    return replace(model, network=lambda _size: BlockingBackend(infer_batch))


def write_leaves(directory, image_count):
    (directory / "healthy").mkdir()
    for index in range(image_count):
        cv2.imwrite(str(directory / f"healthy/{index}.png"), draw_frame(GREEN_BGR, (64, 64), index))
    return directory


def is_leaf_detected(model, colour_bgr):
    return diagnose_leaf(model, draw_frame(colour_bgr))[0].finding.status != "no_leaf"


def test_fitted_threshold_rejects_a_scene_and_keeps_a_paler_leaf(overconfident_model, tmp_path):
    assert is_leaf_detected(overconfident_model, SOIL_BGR)
    manifest = fit_leaf_threshold(overconfident_model, [write_leaves(tmp_path, 10)])
    model = replace(overconfident_model, manifest=manifest)
    assert not is_leaf_detected(model, SOIL_BGR)
    assert is_leaf_detected(model, (60, 130, 70))


def test_too_few_photos_leave_the_threshold_unchanged(overconfident_model, tmp_path):
    manifest = fit_leaf_threshold(overconfident_model, [write_leaves(tmp_path, 9)])
    assert manifest.thresholds.leaf == 0.5
