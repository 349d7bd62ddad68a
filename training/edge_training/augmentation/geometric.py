"""Warps and compositions that move an image and its labels together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from edge.arrays import Grid
from edge_training.data.samples import Sample, choose_item, draw_log_uniform

INTERPOLATIONS = (cv2.INTER_LINEAR, cv2.INTER_LINEAR, cv2.INTER_NEAREST)


def warp_region(
    rng: Generator,
    sample: Sample,
    image_size: int,
    span_px: float,
    centre: tuple[float, float],
    max_rotation_deg: float = 180.0,
    aspect_ratio: float = 1.0,
) -> Sample:
    """Warp `span_px` pixels around `centre` (x, y) to a randomly rotated and flipped square.

    `aspect_ratio` is the width of the source region over its height.
    """
    angle = np.radians(rng.uniform(-max_rotation_deg, max_rotation_deg))
    if max_rotation_deg >= 180 and rng.random() < 0.5:  # right angles show no reflected corners
        angle = rng.integers(4) * np.pi / 2
    stretch = np.sqrt(aspect_ratio) * np.exp(rng.uniform(-0.12, 0.12))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = np.diag([stretch, 1 / stretch]) @ rotation @ np.diag([rng.choice([-1, 1]), 1])
    linear *= span_px / image_size
    matrix = np.column_stack([linear, centre - linear @ (image_size / 2, image_size / 2)])

    def warp_array(array: Grid, border: int, interpolation: int = cv2.INTER_NEAREST) -> Grid:
        if array.shape[:2] == (1, 1):  # constant over the image
            return array
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(array, matrix, (image_size,) * 2, flags=flags, borderMode=border)

    # A network trained only on bilinear warps, which are soft, fails on sharp photos.
    interpolation = choose_item(rng, INTERPOLATIONS)
    return replace(
        sample,
        image_bgr=warp_array(sample.image_bgr, cv2.BORDER_REFLECT, interpolation),
        target=warp_array(sample.target, cv2.BORDER_REFLECT),
        weight=warp_array(sample.weight, cv2.BORDER_CONSTANT),  # unknown outside the image
    )


def warp_whole_image(
    rng: Generator,
    sample: Sample,
    image_size: int,
    zoom: float,
    max_shift: float = 0.1,
    max_rotation_deg: float = 180.0,
) -> Sample:
    """Stretch the image to a square as the device does, then zoom, shift and rotate it."""
    height, width = sample.image_bgr.shape[:2]
    x, y = (0.5 + rng.uniform(-max_shift, max_shift, 2)) * (width, height)
    span_px = np.sqrt(height * width) / zoom
    return warp_region(rng, sample, image_size, span_px, (x, y), max_rotation_deg, width / height)


def crop_frame(
    rng: Generator, sample: Sample, image_size: int, zoom_range: tuple[float, float] = (0.8, 1.9)
) -> Sample:
    """Crop a mostly upright square from a frame. At a zoom of 1 it spans the short side."""
    height, width = sample.image_bgr.shape[:2]
    span_px = min(height, width) / draw_log_uniform(rng, *zoom_range)
    x, y = (size / 2 + rng.uniform(-0.55, 0.55) * abs(size - span_px) for size in (width, height))
    max_rotation_deg = 180 if rng.random() < 0.12 else 10
    aspect_ratio = rng.uniform(0.72, 1.2)  # the device stretches every frame to one size
    return warp_region(rng, sample, image_size, span_px, (x, y), max_rotation_deg, aspect_ratio)


def map_arrays(function: Callable[..., Grid], *samples: Sample) -> Sample:
    """Apply `function` to the samples' images, then targets, then weights. Keep the first label."""
    return replace(
        samples[0],
        image_bgr=function(*(sample.image_bgr for sample in samples)),
        target=function(*(sample.target for sample in samples)),
        weight=function(*(sample.weight for sample in samples)),
    )


def paste_sample(foreground: Sample, channel: int, background: Sample) -> Sample:
    """Blend the pixels that `foreground` marks in `channel`, with labels, over `background`."""
    alpha = _compute_alpha(foreground, channel)
    transparency = 1 - alpha
    return map_arrays(
        lambda over, under: cv2.blendLinear(over, under, alpha, transparency),
        foreground,
        background,
    )


def paste_patch(rng: Generator, patch: Sample, channel: int, background: Sample) -> None:
    """Paste a smaller `patch` at a random position, modifying `background`'s arrays in place."""
    patch_size = len(patch.image_bgr)
    top, left = rng.integers(len(background.image_bgr) - patch_size + 1, size=2)
    window = np.s_[top : top + patch_size, left : left + patch_size]
    blended = paste_sample(patch, channel, map_arrays(lambda array: array[window], background))
    background.image_bgr[window] = blended.image_bgr
    background.target[window] = blended.target
    background.weight[window] = blended.weight


def shrink_sample(rng: Generator, sample: Sample, image_size: int, zoom: float = 0.95) -> Sample:
    """Like `warp_whole_image`, but warped at twice the size and averaged, against aliasing."""
    doubled = warp_whole_image(rng, sample, 2 * image_size, zoom, 0.03)
    return map_arrays(lambda array: cv2.resize(array, (image_size, image_size)), doubled)


def draw_mosaic_layout(rng: Generator, image_size: int) -> tuple[int, int]:
    """Return a mosaic's row count, and a tile size that `create_mosaic` shrinks by a third."""
    row_count = int(rng.integers(2, 4))
    return row_count, 3 * image_size // (2 * row_count)


def create_mosaic(tiles: Sequence[Sample], image_size: int) -> Sample:
    """Join a square number of equally sized `tiles` into one unlabelled sample."""
    row_count = math.isqrt(len(tiles))

    def join_arrays(*arrays: Grid) -> Grid:
        joined = np.vstack([np.hstack(arrays[row::row_count]) for row in range(row_count)])
        return cv2.resize(joined, (image_size, image_size))

    return replace(map_arrays(join_arrays, *tiles), embedding=None)


def _compute_alpha(sample: Sample, channel: int) -> Grid:
    marked = sample.target[..., channel] * (sample.weight[..., channel] > 0)
    return cv2.blur(marked / np.float32(255), (3, 3))
