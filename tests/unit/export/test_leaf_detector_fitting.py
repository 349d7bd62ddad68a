from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import edge
from edge.bundle.manifest import LEAF_DETECTOR_FILE
from edge.bundle.reader import BundleError
from edge.bundle.writer import serialize_arrays
from edge.inference.backend import BlockingBackend
from edge.inference.leaf_detector import read_leaf_detector, serialize_leaf_detector
from edge_export.leaf_detector_fitting import fit_leaf_detector

SIZE_PX = 224
GRID_SIZE = 14


def draw_scene(rng):
    """Three wide leaves that touch, each with a dark centre, so that their mask is one region."""
    image_bgr = rng.integers(100, 160, (SIZE_PX, SIZE_PX, 3), np.uint8)
    boxes = []
    top = rng.integers(10, 60)
    for index in range(3):
        centre = (int(rng.integers(80, 140)), int(top + 22 + 44 * index))
        cv2.ellipse(image_bgr, centre, (40, 24), 0, 0, 360, (30, 170, 60), -1)
        cv2.ellipse(image_bgr, centre, (16, 10), 0, 0, 360, (20, 60, 20), -1)
        boxes.append(np.add(centre * 2, (-40, -24, 40, 24)) / SIZE_PX)
    return image_bgr, boxes


def infer_colours(images):
    colours = cv2.resize(images[0], (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA) / 64
    features = np.dstack([colours, colours[..., :1] * colours[..., 1:2]])
    is_leaf = colours[..., :1] < 1.3
    return {"features": features[None].astype(np.float32), "mask": is_leaf[None].astype(np.float32)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A classifier whose features are a cell's colours, with a detector fitted on them."""
    starter = edge.load("tomato-nano")
    head = replace(starter.head, weight=starter.head.weight[:4], similarity=None, class_means=None)
    model = replace(starter, head=head, network=lambda _: BlockingBackend(infer_colours))
    directory = tmp_path_factory.mktemp("scenes")
    rng = np.random.default_rng(0)
    boxes_by_scene = {}
    for index in range(30):
        image_bgr, boxes_by_scene[directory / f"{index}.png"] = draw_scene(rng)
        cv2.imwrite(str(directory / f"{index}.png"), image_bgr)
    detector = fit_leaf_detector(model, boxes_by_scene, [], 1, step_count=250)
    files = {LEAF_DETECTOR_FILE: serialize_leaf_detector(detector)}
    return replace(model, leaf_detector=read_leaf_detector(replace(model.bundle, files=files)))


def test_touching_leaves_are_listed_from_the_top(model):
    image_bgr, boxes = draw_scene(np.random.default_rng(1))
    [undetected] = edge.diagnose(image_bgr, bundle=replace(model, leaf_detector=None))
    assert not undetected.leaves
    [result] = edge.diagnose(image_bgr, bundle=model)
    overlaps = box_iou(
        torch.tensor([leaf.box for leaf in result.leaves]), torch.tensor(np.array(boxes)).float()
    )
    assert overlaps.shape == (3, 3)
    assert overlaps.diagonal().min() > 0.5


def test_excluded_features_get_no_weight(model):
    assert model.leaf_detector.projection[:, :3].all()
    assert not model.leaf_detector.projection[:, 3].any()


def test_newer_detector_file_is_refused(model):
    arrays = vars(model.leaf_detector) | {"version": np.array(2)}
    bundle = replace(model.bundle, files={LEAF_DETECTOR_FILE: serialize_arrays(arrays)})
    with pytest.raises(BundleError, match=r"leaf_detector\.npz has version 2"):
        read_leaf_detector(bundle)
