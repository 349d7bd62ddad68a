"""Lesions painted on real foliage, and the light and dirt that are mistaken for lesions."""

from __future__ import annotations

from dataclasses import replace
from typing import Final

import cv2
import numpy as np
from numpy.random import Generator

from edge.arrays import Grid, Image
from edge_training.augmentation.textures import create_noise
from edge_training.data import pseudo_masks
from edge_training.data.samples import Sample

CHANNELS: Final = ("foliage", "subject_leaf", "lesion", "other_symptom")
FOLIAGE, SUBJECT, LESION, OTHER = range(len(CHANNELS))


def add_sunlight(rng: Generator, sample: Sample) -> Sample:
    """Brighten the foliage only, so that the network cannot learn that dark means leaf."""
    image_size = len(sample.image_bgr)
    foliage = cv2.blur(sample.target[..., FOLIAGE], (9, 9)) / np.float32(255)
    sun = foliage * np.clip(rng.uniform(0.3, 1) + 0.35 * create_noise(rng, image_size, 10), 0, 1)
    gains = rng.uniform(0.4, 1.8) * np.array([rng.uniform(0.3, 1), 1.15, rng.uniform(0.6, 1)])
    light = cv2.merge([1 + sun * np.float32(gain) for gain in gains])
    return replace(sample, image_bgr=cv2.multiply(sample.image_bgr, light, dtype=cv2.CV_8U))


def add_oil_spots(rng: Generator, sample: Sample, radius_px: float) -> Sample:
    """Paint yellow spots, some with a brown centre, on green foliage. Its texture is kept."""
    image_size = len(sample.image_bgr)
    field = _create_spot_field(rng, image_size, radius_px)
    foliage = sample.target[..., FOLIAGE] / np.float32(255)
    spots = np.clip(field * rng.uniform(2, 6) + 0.5, 0, 1) * foliage
    spots *= pseudo_masks.find_green(sample.image_bgr)
    necrosis = np.clip((field - rng.uniform(0.3, 1.8)) * 3, 0, 1)
    yellow = rng.uniform(1.1, 1.5) * np.array([rng.uniform(0.2, 0.6), 1, rng.uniform(0.95, 1.15)])
    brown = rng.uniform(0.7, 1.1) * np.array([0.35, 0.7, 1.1])
    green_level = cv2.extractChannel(sample.image_bgr, 1)
    yellow_bgr, brown_bgr = (
        cv2.merge([cv2.convertScaleAbs(green_level, alpha=gain, beta=8) for gain in tint])
        for tint in (yellow, brown)
    )
    painted_bgr = _blend_images(yellow_bgr, brown_bgr, necrosis)
    image_bgr = _blend_images(sample.image_bgr, painted_bgr, spots * rng.uniform(0.7, 1))
    target = sample.target.copy()
    target[..., LESION] = np.maximum(target[..., LESION], np.uint8(255) * (spots > 0.5))
    return replace(sample, image_bgr=image_bgr, target=target)


def add_distractor(rng: Generator, sample: Sample) -> Sample:
    """Add glare, a hard shadow, transmitted sunlight, soil or residue. No label changes."""
    image_bgr = sample.image_bgr
    image_size = len(image_bgr)
    kind = rng.integers(5)
    if kind < 3:
        field = create_noise(rng, image_size, int(rng.integers(3, 9))) - rng.uniform(0.3, 1.2)
    else:
        field = create_noise(rng, image_size, image_size // int(rng.integers(3, 7)))
        field += 0.5 * create_noise(rng, image_size, 4)
    match kind:
        case 0:  # glare keeps the leaf's texture, and has the sky's colour
            opacity = field.clip(0, 1) * rng.uniform(0.3, 0.7)
            overlay_bgr = cv2.add(image_bgr // 2, (153, 147, 141, 0))
        case 1:
            opacity = (field * 12).clip(0, 1)
            gains = rng.uniform(0.3, 0.6) * np.array([1.2, 1, 0.9, 0])
            overlay_bgr = cv2.multiply(image_bgr, tuple(gains))
        case 2:  # yellower, but still green
            opacity = (field * rng.uniform(2, 12)).clip(0, 1) * pseudo_masks.find_green(image_bgr)
            gain = rng.uniform(1.25, 1.7)
            overlay_bgr = cv2.multiply(image_bgr, (rng.uniform(0.6, 1.2), gain, gain * 1.06, 0))
        case 3:
            opacity = ((field - 2.2) * 4).clip(0, 0.9)
            soil_bgr = rng.uniform(70, 150) * np.array([0.8, 0.92, 1.05])
            overlay_bgr = np.full_like(image_bgr, soil_bgr)
        case _:  # copper dries in pale blue drops, and sulphur in pale yellow ones
            opacity = ((field - rng.uniform(0.9, 1.9)) * 4).clip(0, 1) * rng.uniform(0.3, 0.8)
            residue_bgr = (rng.integers(190, 240), 228, rng.integers(150, 232))
            overlay_bgr = np.full_like(image_bgr, residue_bgr)
    return replace(sample, image_bgr=_blend_images(image_bgr, overlay_bgr, opacity))


def _create_spot_field(rng: Generator, image_size: int, radius_px: float) -> Grid:
    """Return a field that is positive inside spots: merged blotches, or a few separate discs."""
    roughness = 0.2 * create_noise(rng, image_size, image_size // 5)
    if rng.random() < 0.6:
        field = create_noise(rng, image_size, max(round(image_size / (2.5 * radius_px)), 3))
        return field + roughness + 0.4 * create_noise(rng, image_size, 3) - rng.uniform(0.7, 2.2)
    outside = np.ones((image_size, image_size), np.uint8)
    spot_count = int(rng.integers(1, 3 + round(image_size / radius_px)))
    outside[tuple(rng.integers(image_size, size=(2, spot_count)))] = 0
    distance_px = cv2.distanceTransform(outside, cv2.DIST_L2, 3)
    return 1 - distance_px / np.float32(radius_px) + 0.6 * roughness


def _blend_images(image_bgr: Image, overlay_bgr: Image, opacity: Grid) -> Image:
    opacity = np.asarray(opacity, np.float32)
    return cv2.blendLinear(overlay_bgr, image_bgr, opacity, 1 - opacity)
