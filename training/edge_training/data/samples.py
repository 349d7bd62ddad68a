"""An image with per-pixel labels, each weighted by how well it is known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.random import Generator

from edge.arrays import Array, Grid, Image

NO_LABEL = -1
NO_CLASS = -2  # a leaf of another plant
UNKNOWN_DISEASE = -3  # a diseased leaf of the crop that belongs to none of the classes
Layer = Grid | float  # from 0 to 1; a number fills the whole image
Layers = Sequence[tuple[Layer, Layer]]  # a target and its weight, for each channel
UNKNOWN = (0, 0)
ABSENT = (0, 1)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Sample:
    """No set labels every channel, so each target has a weight, which is 0 where it is unknown.

    Attributes:
        target: uint8, height × width × channels, where 255 stands for 1.
        weight: The same shape and scale as `target`.
        label: For classification, the class index. For segmentation, the index of a channel
            that is present somewhere in the image although no mask locates it.
        embedding: The teacher's cached embedding of the unaugmented image.
    """

    image_bgr: Image
    target: Grid
    weight: Grid
    label: int = NO_LABEL
    embedding: Array | None = None


LazySample = Callable[[], Sample]


def create_sample(image_bgr: Image, layers: Layers, label: int = NO_LABEL) -> Sample:
    """Create a sample from one (target, weight) pair for each channel."""
    target, weight = np.empty((2, *image_bgr.shape[:2], len(layers)), np.uint8)
    for channel, (channel_target, channel_weight) in enumerate(layers):
        target[..., channel] = np.multiply(channel_target, 255.0)
        weight[..., channel] = np.multiply(channel_weight, 255.0)
    return Sample(image_bgr, target, weight, label)


def choose_item(rng: Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def create_weighted_sampler(weights: Sequence[float] | Array) -> Callable[[Generator], int]:
    """Return a function that draws an index with probability proportional to `weights`."""
    edges = np.cumsum(weights)
    return lambda rng: int(np.searchsorted(edges, rng.uniform(0, edges[-1])))


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
