"""Samples as the papers make them: whole images, with no leaf mask and no new backgrounds."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from PIL import Image as Pillow
from PIL import ImageEnhance, ImageOps

from edge.arrays import Image
from edge.errors import EdgeError
from edge_training.data.classes import ClassDataset, draw_weak_view
from edge_training.data.dataset import Sampler
from edge_training.data.samples import Sample, choose_item
from edge_training.recipe import SINGLE_LEAF_KINDS, ImageSet

MAX_ROTATION_DEG = 25
# One cell for the whole image: all of it is leaf, and of the image's class.
TARGET = np.array([[[255, 255, 0]]], np.uint8)
WEIGHT = np.array([[[255, 255, 255]]], np.uint8)


class PlainDataset(ClassDataset):
    def create_sampler(self, image_set: ImageSet) -> Sampler:
        if image_set.kind not in SINGLE_LEAF_KINDS:
            raise EdgeError(f"plain augmentation cannot use a set of kind {image_set.kind!r}")
        images = self.get_training_images(image_set)
        samples = self.load_class_images(
            images,
            lambda image, pixels: self.create_leaf_sample(
                pixels, self.get_class_index(image.label)
            ),
        )
        samples = self.attach_embeddings(samples, [image.path for image in images])
        choose_index = self.create_balanced_sampler([image.label for image in images])
        return lambda rng, size: draw_weak_view(
            rng, samples[choose_index(rng)](), size, MAX_ROTATION_DEG
        )

    def create_leafless_sample(self, image_bgr: Image) -> Sample:
        return Sample(image_bgr, 0 * TARGET, WEIGHT)

    def create_leaf_sample(self, image_bgr: Image, label: int) -> Sample:
        return Sample(image_bgr, TARGET, WEIGHT, label)

    def draw_strong_view(self, rng: Generator, sample: Sample, image_size: int) -> Sample:
        """Apply FixMatch's strong augmentation: two RandAugment operations, then Cutout."""
        sample = draw_weak_view(rng, sample, image_size, 30)
        image = Pillow.fromarray(sample.image_bgr)
        for _ in range(2):
            image = _apply_random_operation(rng, image)
        image_bgr = np.array(image)
        y, x = rng.integers(image_size, size=2)
        radius = rng.integers(image_size // 4)
        image_bgr[max(y - radius, 0) : y + radius, max(x - radius, 0) : x + radius] = 127
        return replace(sample, image_bgr=image_bgr)


def _apply_random_operation(rng: Generator, image: Pillow.Image) -> Pillow.Image:
    strength = rng.uniform(0.05, 0.95)
    shear = (1, 0.6 * strength - 0.3, 0, 0, 1, 0)
    operations = [
        lambda: image,
        lambda: ImageOps.autocontrast(image),
        lambda: ImageOps.equalize(image),
        lambda: ImageOps.posterize(image, 4 + int(5 * strength)),
        lambda: ImageOps.solarize(image, int(256 * strength)),
        lambda: ImageEnhance.Brightness(image).enhance(strength),
        lambda: ImageEnhance.Color(image).enhance(strength),
        lambda: ImageEnhance.Contrast(image).enhance(strength),
        lambda: ImageEnhance.Sharpness(image).enhance(strength),
        lambda: image.transform(image.size, Pillow.Transform.AFFINE, shear),
    ]
    return choose_item(rng, operations)()
