import numpy as np
import pytest
from support.tiny_bundles import (
    CLASSIFIER,
    GREEN_BGR,
    SEGMENTER,
    YELLOW_BGR,
    copy_bundle,
    draw_frame,
)

import edge
from edge.inference.borrowed_mask import borrow_foliage_mask

SKY_BGR = (220, 190, 160)


@pytest.fixture
def classifier_path(tmp_path):
    return copy_bundle(CLASSIFIER, tmp_path / "b", outputs={"mask": ["unused"], "features": []})


def test_plain_classifier_borrows_the_starters_frame_size(classifier_path):
    starter_inputs = edge.load("tomato-nano").manifest.inputs
    assert edge.load(classifier_path).manifest.inputs.frame == starter_inputs.frame


def test_plain_classifier_takes_a_whole_photo_as_leaf(classifier_path):
    [result] = edge.diagnose(draw_frame(SKY_BGR), bundle=classifier_path)
    assert result.label is not None


def test_frame_has_the_starters_foliage_and_each_tiles_class():
    classifier = edge.load(CLASSIFIER)
    starter = edge.load(SEGMENTER)
    model = borrow_foliage_mask(classifier, starter)
    frame_bgr = np.vstack([draw_frame(colour, (128, 384)) for colour in (YELLOW_BGR, GREEN_BGR)])
    frame_bgr[:, 256:] = SKY_BGR
    top, bottom = edge.diagnose(frame_bgr, bundle=model, canopy=True, sections=2)
    assert top.label == "late_blight"
    assert bottom.label == "healthy"
    assert top.canopy_cover == pytest.approx(2 / 3, abs=0.02)
