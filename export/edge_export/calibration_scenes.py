"""Scenes that widen an INT8 calibration set which shows only one site."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle

import cv2
import numpy as np
from numpy.random import Generator

from edge.arrays import Image
from edge.imaging.transforms import resize_antialiased
from edge.synthetic.corruptions import corrupt_image
from edge.synthetic.rows import RowLayout, SyntheticRow

RELIT_IMAGE_COUNT = 16
CLOSE_UP_COUNT = 16
ROW_VIEW_COUNT = 6
LIGHTS = ("overexposure", "sunset", "overexposure", "mist")


def create_other_scenes(images: Sequence[Image]) -> list[Image]:
    """Return `images` in other light, close-ups of single leaves, and drawn rows.

    Ranges from one site's frames clip every activation that only other scenes cause.
    """
    rng = np.random.default_rng(0)
    size = images[0].shape[:2]
    row = SyntheticRow(RowLayout(4.0, gaps=((1.0, 2.0),), mildew=((2.5, 4.0),)), seed=1)
    views = [row.render_view(start_m)[0] for start_m in np.linspace(0, 3, ROW_VIEW_COUNT)]
    bright_images = [
        cv2.convertScaleAbs(image_bgr, alpha=255 / max(np.percentile(image_bgr, 95), 32))
        for image_bgr in images
    ]
    strengths = np.linspace(0.2, 0.8, RELIT_IMAGE_COUNT)
    scenes = list(map(corrupt_image, cycle(LIGHTS), cycle(bright_images), strengths))
    for index in rng.integers(len(images), size=CLOSE_UP_COUNT):
        scenes.append(_draw_close_up(rng, resize_antialiased(bright_images[index], size)))
    return scenes + [resize_antialiased(view, size) for view in views]


def _draw_close_up(rng: Generator, texture_bgr: Image) -> Image:
    """Draw one toothed leaf with veins and spots, on a blurred `texture_bgr` or a plain ground."""
    height, width = texture_bgr.shape[:2]
    radius_px = rng.uniform(0.33, 0.48) * min(height, width)
    centre = np.array([width, height]) / 2
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    radii = 0.85 + 0.12 * np.cos(5 * angles + rng.uniform(0, 6)) + 0.03 * np.cos(30 * angles)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    outline = (centre + radius_px * radii[:, None] * directions).astype(np.int32)

    green_bgr = rng.uniform(0.8, 1.3) * np.array([rng.uniform(30, 90), 140, rng.uniform(70, 125)])
    leaf_bgr = np.full_like(texture_bgr, green_bgr)
    for tip in outline[::12]:
        cv2.line(
            leaf_bgr, centre.astype(int).tolist(), tip.tolist(), (1.25 * green_bgr).tolist(), 2
        )
    spot_bgr = [(60, 185, 190), (40, 75, 125), (215, 225, 220)][rng.integers(3)]
    for spot in centre + radius_px * rng.uniform(-0.7, 0.7, (rng.integers(25), 2)):
        cv2.circle(leaf_bgr, spot.astype(int).tolist(), int(rng.integers(3, 18)), spot_bgr, -1)
    leaf_bgr = cv2.addWeighted(cv2.blur(leaf_bgr, (3, 3)), 0.88, texture_bgr, 0.12, 0)

    is_plain = rng.random() < 0.5
    plain_bgr = np.full_like(texture_bgr, rng.uniform(150, 245))
    scene_bgr = plain_bgr if is_plain else cv2.blur(texture_bgr, (9, 9))
    mask = cv2.fillPoly(np.zeros((height, width), np.uint8), [outline], 1)
    return np.asarray(cv2.copyTo(leaf_bgr, mask, scene_bgr))
