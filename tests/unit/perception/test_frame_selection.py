from dataclasses import replace

import cv2
import numpy as np
from support.synthetic_leaves import draw_striped_leaf, segment_by_colour

import edge
from edge.inference.backend import BlockingBackend
from edge.perception.frame_selection import FrameCandidate, score_frame, select_frames


def create_frames(count):
    rng = np.random.default_rng(0)
    return [
        np.roll(draw_striped_leaf(0.0, seed=index), rng.integers(400, size=2), axis=(0, 1))
        for index in range(count)
    ]


def test_probabilities_near_one_half_are_uncertain(stub_model):
    def compute_masks(images):
        return {"mask": segment_by_colour(images)["mask"] * 0.5}

    unsure_model = replace(stub_model, network=lambda _: BlockingBackend(compute_masks))
    image_bgr = draw_striped_leaf(0.2)
    assert score_frame(stub_model, image_bgr).uncertainty == 0
    assert score_frame(unsure_model, image_bgr).uncertainty > 0.05


def test_each_criterion_selects_its_own_frame(stub_model):
    frames = create_frames(8)
    frames[5] = cv2.multiply(frames[5], (1.0, 0.6, 1.0, 0))
    scores = [score_frame(stub_model, frame) for frame in frames]
    scores[1] = replace(scores[1], uncertainty=0.2)
    scores[2] = replace(scores[2], is_unfamiliar=True)
    candidates = [
        FrameCandidate(score, is_flagged=index == 3, disagreement=float(index == 4))
        for index, score in enumerate(scores)
    ]
    assert select_frames(candidates, 5) == {
        1: "uncertain",
        2: "unfamiliar",
        3: "flagged",
        4: "disagreement",
        5: "unusual",
    }


def test_recompressed_copies_are_selected_once(stub_model):
    frames = create_frames(2)
    copies = [cv2.imdecode(cv2.imencode(".jpg", frame)[1], cv2.IMREAD_COLOR) for frame in frames]
    candidates = [FrameCandidate(score_frame(stub_model, frame)) for frame in frames + copies]
    assert sorted(index % 2 for index in select_frames(candidates, 4)) == [0, 1]


def test_classifier_gives_an_area_for_each_class(row):
    model = edge.load("tomato-nano")
    score = score_frame(model, row.render_view(0.0)[0])
    assert set(score.areas) == {"leaf", *model.manifest.classes}
    assert 0 <= score.uncertainty <= 1
