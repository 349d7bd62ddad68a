"""Preprocessing, and inference with test-time augmentation."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from edge.arrays import Array, Grid, Image, Size
from edge.imaging.quality import detect_image_fault
from edge.imaging.transforms import resize_antialiased
from edge.inference.backend import ModelOutputs
from edge.inference.model import Model
from edge.perception.results import Status


class Pose(NamedTuple):
    """One of the eight symmetries of a square. The flips come before the transposition."""

    flip_x: bool = False
    flip_y: bool = False
    transpose: bool = False

    def transform_grid(self, grid: Grid) -> Grid:
        return self._flip_grid(grid).swapaxes(0, int(self.transpose))

    def restore_grid(self, grid: Grid) -> Grid:
        return self._flip_grid(grid.swapaxes(0, int(self.transpose)))

    def _flip_grid(self, grid: Grid) -> Grid:
        return grid[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


# A bundle's `poses` takes the first ones, so this order is part of its results.
POSES = (
    Pose(),
    Pose(flip_x=True, flip_y=True, transpose=True),
    Pose(flip_x=True, flip_y=True),
    Pose(transpose=True),
    Pose(flip_x=True),
    Pose(flip_y=True),
    Pose(flip_x=True, transpose=True),
    Pose(flip_y=True, transpose=True),
)


class PredictionError(Exception):
    """An image that gets the `status` and `message` instead of a prediction."""

    def __init__(self, status: Status, message: str | None = None) -> None:
        self.status = status
        self.message = message


def preprocess_image(image_bgr: Image, size: Size) -> Image:
    """Resize `image_bgr` to a network's input `size`. Raise PredictionError if it is unusable."""
    resized_bgr = resize_antialiased(image_bgr, size)
    if fault := detect_image_fault(resized_bgr):
        raise PredictionError("unusable", f"the picture is {fault}")
    return resized_bgr


def infer_with_tta(model: Model, resized_bgr: Image, pose_count: int = 1) -> ModelOutputs:
    """Average the network's outputs over `pose_count` flips and rotations of `resized_bgr`."""
    height, width = resized_bgr.shape[:2]
    poses = [pose for pose in POSES if height == width or not pose.transpose][:pose_count]
    inputs = model.manifest.inputs
    is_canonical = pose_count > 1 or (inputs.canonical_pose and (height, width) == inputs.photo)
    canonical_pose = _find_canonical_pose(resized_bgr) if is_canonical else Pose()
    canonical_bgr = canonical_pose.transform_grid(resized_bgr)
    images = [_make_contiguous(pose.transform_grid(canonical_bgr)) for pose in poses]
    batch_outputs = model.network((height, width)).infer(images)
    mean_outputs = {}
    for role in batch_outputs[0]:
        first, *others = (
            pose.restore_grid(outputs[role])
            for pose, outputs in zip(poses, batch_outputs, strict=True)
        )
        mean_outputs[role] = canonical_pose.restore_grid(sum(others) + first) / len(poses)
    if not all(np.isfinite(grid.sum()) for grid in mean_outputs.values()):
        raise PredictionError("error", "the network's output is not a number")
    return mean_outputs


def _find_canonical_pose(image_bgr: Image) -> Pose:
    """Return the pose that moves the centroid of the green into one fixed octant.

    A rotated or mirrored photo then reaches the network as the same pixels.
    """
    blue, green, _ = cv2.split(image_bgr)
    greenness = cv2.subtract(green, blue)
    height, width = greenness.shape
    x = greenness.mean(axis=0) @ np.linspace(-1, 1, width)
    y = greenness.mean(axis=1) @ np.linspace(-1, 1, height)
    return Pose(flip_x=x < 0, flip_y=y < 0, transpose=height == width and abs(x) < abs(y))


def _make_contiguous(image_bgr: Image) -> Array:
    # NumPy copies whole pixels several times faster than their bytes.
    return np.ascontiguousarray(image_bgr.view("V3")).view(np.uint8)
