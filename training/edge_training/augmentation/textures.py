"""Random noise fields, and surfaces that are not leaves."""

from __future__ import annotations

import cv2
import numpy as np
from numpy.random import Generator

from edge.arrays import Grid, Image


def create_noise(rng: Generator, image_size: int, cell_count: int) -> Grid:
    """Return smooth noise of about unit variance, with `cell_count` cells along a side."""
    cells = rng.standard_normal((cell_count, cell_count), dtype=np.float32)
    return cv2.resize(cells, (image_size, image_size), interpolation=cv2.INTER_CUBIC)


def create_surface(rng: Generator, image_size: int) -> Image:
    """Draw soil, mulch, cloth, paper or sky: a mottled colour that is not green."""
    hue, saturation = [
        (rng.uniform(4, 19), rng.uniform(30, 170)),  # earth, wood and skin
        (rng.uniform(95, 180), rng.uniform(0, 200)),
        (rng.uniform(0, 180), rng.uniform(0, 20)),
    ][rng.integers(3)]
    hsv = np.array([[[hue, saturation, rng.uniform(20, 255)]]], np.uint8)
    return _shade_colour(rng, image_size, cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0, 0], 0.45)


def create_clutter(rng: Generator, image_size: int) -> Image:
    """Draw occluding boxes, discs and lines of every size: the statistics of a leafless scene."""
    image_bgr = create_surface(rng, image_size)
    palette = [create_surface(rng, 16)[0, 0] for _ in range(4)]
    radii_px = image_size * np.exp(rng.uniform(-4.5, -0.8, int(rng.integers(10, 150))))
    for radius_px in np.sort(radii_px)[::-1]:
        colour = (palette[rng.integers(len(palette))] * rng.uniform(0.4, 1.4)).tolist()
        centre = rng.integers(image_size, size=2)
        corner = (centre + radius_px * rng.uniform(-2, 2, 2)).astype(int).tolist()
        match rng.integers(3):
            case 0:
                cv2.rectangle(image_bgr, centre.tolist(), corner, colour, cv2.FILLED)
            case 1:
                cv2.circle(image_bgr, centre.tolist(), round(radius_px / 2), colour, cv2.FILLED)
            case _:
                cv2.line(image_bgr, centre.tolist(), corner, colour, int(rng.integers(1, 4)))
    grain = 1 + rng.uniform(0, 0.2) * create_noise(rng, image_size, image_size // 3)
    return cv2.multiply(cv2.blur(image_bgr, (2, 2)), cv2.merge([grain] * 3), dtype=cv2.CV_8U)


def create_sky(rng: Generator, image_size: int) -> Image:
    """Draw a sky between clear blue and overcast white."""
    blueness = rng.uniform(0, 1)
    colour_bgr = rng.uniform(190, 255) * (1 - blueness * np.array([0, 0.2, 0.45]))
    return _shade_colour(rng, image_size, colour_bgr, 0.15)


def _shade_colour(rng: Generator, image_size: int, colour_bgr: Grid, roughness: float) -> Image:
    amplitude = rng.uniform(0, roughness) ** 2
    shading = np.ones((image_size, image_size), np.float32)
    for cell_count in (4, 16, image_size // 3):
        shading += amplitude * create_noise(rng, image_size, cell_count)
    shading = shading.clip(min=0)
    return cv2.merge([cv2.convertScaleAbs(shading, alpha=float(level)) for level in colour_bgr])
