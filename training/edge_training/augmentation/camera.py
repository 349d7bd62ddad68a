"""Camera faults and compression, applied to one sample at a time in the data loader."""

from __future__ import annotations

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from edge.synthetic.corruptions import corrupt_image, corrupt_mask
from edge_training.data.samples import Sample, choose_item

CORRUPTION_PROBABILITY = 0.16
JPEG_PROBABILITY = 0.2
# Light is varied on whole batches, by `photometric.augment_batch`.
MAX_STRENGTH_BY_CORRUPTION = {
    "copper_residue": 1.0,
    "sulphur_residue": 1.0,
    "mist": 0.6,
    "motion_blur": 0.5,
    "infrared": 1.0,
    "mud": 0.6,
    "tilt": 0.6,
}
CORRUPTION_NAMES = (*MAX_STRENGTH_BY_CORRUPTION, "copper_residue", "sulphur_residue")


def corrupt_sample(rng: Generator, sample: Sample) -> Sample:
    """Randomly apply one corruption of `edge.synthetic.corruptions`, and JPEG compression."""
    if rng.random() < CORRUPTION_PROBABILITY:
        name = choose_item(rng, CORRUPTION_NAMES)
        strength = rng.uniform(0.15, 1) * MAX_STRENGTH_BY_CORRUPTION[name]
        sample = _apply_corruption(sample, name, strength, int(rng.integers(2**31)))
    if rng.random() < JPEG_PROBABILITY:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 92))]
        encoded = cv2.imencode(".jpg", sample.image_bgr, quality)[1]
        sample = replace(sample, image_bgr=np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR)))
    return sample


def _apply_corruption(sample: Sample, name: str, strength: float, seed: int) -> Sample:
    """Pixels that the corruption hides or newly shows are labelled absent in every channel."""
    image_bgr = corrupt_image(name, sample.image_bgr, strength, seed)
    if name not in ("mud", "tilt"):
        return replace(sample, image_bgr=image_bgr)

    def corrupt_channels(array: np.ndarray, fill: int) -> np.ndarray:
        planes = cv2.split(array)
        return cv2.merge([corrupt_mask(name, plane, strength, seed, fill) for plane in planes])

    return replace(
        sample,
        image_bgr=image_bgr,
        target=corrupt_channels(sample.target, 0),
        weight=corrupt_channels(sample.weight, 255),
    )
