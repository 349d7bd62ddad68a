"""Scenes without leaves that have the texture of photos, made from the training photos."""

from __future__ import annotations

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from edge.arrays import Grid, Image
from edge_training.augmentation.textures import (
    create_clutter,
    create_noise,
    create_sky,
    create_surface,
)


def create_collage(rng: Generator, image_size: int, draw_photo: Callable[[], Image]) -> Image:
    """Layer a ground, objects and a sky, each with a photo's distorted texture in a new colour.

    With drawn scenes as its only negatives, a network learns that any real photo is a leaf.
    """
    image_bgr = _create_material(rng, image_size, draw_photo())
    for _ in range(rng.integers(1, 5)):
        corners = rng.uniform(-0.2, 1.2, (2, 2)) * image_size
        box = (tuple(corners.mean(0)), tuple(np.ptp(corners, axis=0)), rng.normal(0, 8))
        mask = np.zeros((image_size, image_size), np.uint8)
        if rng.random() < 0.7:
            cv2.fillConvexPoly(mask, cv2.boxPoints(box).astype(np.int32), 1)
        else:
            cv2.ellipse(mask, box, 1, cv2.FILLED)
        cv2.copyTo(_create_material(rng, image_size, draw_photo()), mask, image_bgr)
    if rng.random() < 0.5:
        roughness = rng.uniform(0, 0.08) * create_noise(rng, image_size, int(rng.integers(3, 40)))
        is_sky = np.linspace(0, 1, image_size)[:, None] + roughness < rng.uniform(0.1, 0.6)
        cv2.copyTo(create_sky(rng, image_size), is_sky.astype(np.uint8), image_bgr)
    return image_bgr


def _create_material(rng: Generator, image_size: int, photo_bgr: Image) -> Image:
    """Shade a drawn surface with the brightness of `photo_bgr`, tiled so that no leaf remains."""
    create_base = create_clutter if rng.random() < 0.3 else create_surface
    brightness = _tile_brightness(rng, image_size, photo_bgr)
    shading = (brightness / (brightness.mean() + 1)) ** np.float32(rng.uniform(0.4, 1.3))
    return cv2.multiply(create_base(rng, image_size), cv2.merge([shading] * 3), dtype=cv2.CV_8U)


def _tile_brightness(rng: Generator, image_size: int, photo_bgr: Image) -> Grid:
    """Shrink the photo by a separate factor along each axis, and mirror it to fill the square."""
    width, height = np.ceil(image_size * np.exp(rng.uniform(-2.3, 0.3, 2))).astype(int).tolist()
    grey = cv2.cvtColor(photo_bgr, cv2.COLOR_BGR2GRAY)
    tile = cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA)
    tiled = cv2.copyMakeBorder(tile, 0, image_size, 0, image_size, cv2.BORDER_REFLECT)
    return tiled[:image_size, :image_size].astype(np.float32)
