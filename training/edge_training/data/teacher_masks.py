"""A trained network's outputs, computed once for each image, in place of missing labels."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from platformdirs import user_cache_path

from edge.arrays import Grid, Image
from edge.files.atomic import replace_atomically
from edge.imaging.transforms import resize_antialiased
from edge_training.augmentation.synthetic_lesions import LESION
from edge_training.data.samples import NO_LABEL, Sample
from edge_training.recipe import Recipe
from edge_training.teachers import load_dense_teacher

TEACHER_WEIGHT = 0.7  # of a teacher's pixel; a true label has 1
MIN_LESION_LEVEL = 40  # of 255. Lower levels become 0, so that healthy tissue has no lesion at all.
MIN_LESION_FRACTION = 0.002  # of a diseased image; a teacher that marks less has missed its lesions


class MaskTeacher:
    """Its masks are cached on disk by the hash of the weights and of the pixels."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.teacher is not None
        self._side = recipe.teacher.side
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        trained = load_dense_teacher(recipe)
        self.classes = trained.classes
        self._network = trained.network.eval()
        digest = hashlib.sha256()
        for tensor in self._network.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        self._cache_directory = user_cache_path("edge") / "teacher" / digest.hexdigest()[:16]
        self._network.to(self._device)
        self._lock = threading.Lock()  # one forward pass already uses every core

    def predict_grid(self, image_bgr: Image, size: tuple[int, int]) -> Grid:
        """Run the image at `size`, and return uint8 probabilities at the network's stride.

        The channels are the masks, followed by a classifier's classes.
        """
        pixels = resize_antialiased(image_bgr, size)
        path = self._cache_directory / f"{hashlib.sha256(pixels.tobytes()).hexdigest()}.npy"
        if not path.exists():
            with self._lock, torch.no_grad():
                outputs = self._network(torch.from_numpy(pixels[None]).to(self._device))
                parts = [outputs["mask"][0].permute(1, 2, 0).sigmoid()]
                if "features" in outputs:
                    logits = self._network.head(outputs["features"][0].permute(1, 2, 0))
                    parts.append(logits.softmax(-1))
            levels = (255 * torch.cat(parts, -1)).round().byte()
            with replace_atomically(path) as temporary_path:
                np.save(temporary_path, levels.cpu().numpy())
        return np.asarray(np.load(path))

    def label_photo(self, sample: Sample, channels: Sequence[int]) -> Sample:
        masks = self.predict_grid(sample.image_bgr, (self._side, self._side))
        return fill_labels(sample, masks, channels)

    def label_frame(self, sample: Sample, channels: Sequence[int]) -> Sample:
        """Like `label_photo`, but the teacher sees the frame at about its own aspect ratio."""
        return fill_labels(sample, self._predict_frame(sample.image_bgr), channels)

    def classify_frame(self, image_bgr: Image) -> tuple[Grid, dict[str, float]]:
        """Return a classifier's leaf mask from 0 to 1, and each class's mean probability in it."""
        grid = self._predict_frame(image_bgr) / np.float32(255)
        leaf = grid[..., 0]
        probabilities = np.average(grid[..., 1:], axis=(0, 1), weights=leaf + 1e-6)
        probability_by_class = dict(zip(self.classes, probabilities.tolist(), strict=True))
        return cv2.resize(leaf, image_bgr.shape[1::-1]), probability_by_class

    def _predict_frame(self, image_bgr: Image) -> Grid:
        shape = image_bgr.shape[:2]
        height, width = (32 * round(size / min(shape) * self._side / 32) for size in shape)
        return self.predict_grid(image_bgr, (height, width))


def create_mask_teacher(recipe: Recipe) -> MaskTeacher | None:
    """Return None unless the recipe's teacher is a run or a bundle, and is not `online`."""
    if not recipe.teacher or recipe.teacher.online or recipe.teacher.is_timm_model:
        return None
    return MaskTeacher(recipe)


def fill_labels(sample: Sample, masks: Grid, channels: Sequence[int]) -> Sample:
    """Raise each weight in `channels` to TEACHER_WEIGHT; the added part has `masks` as target.

    An image-level lesion label is dropped once `masks` locates lesions, and is otherwise kept.
    """
    masks = cv2.resize(masks, sample.image_bgr.shape[1::-1])
    masks[..., LESION] *= masks[..., LESION] >= MIN_LESION_LEVEL
    label = sample.label
    if label == LESION and LESION in channels:
        if (masks[..., LESION] > 127).mean() >= MIN_LESION_FRACTION:
            label = NO_LABEL
        else:
            channels = [channel for channel in channels if channel != LESION]
    target = sample.target.copy()
    weight = sample.weight.copy()
    for channel in channels:
        weight[..., channel] = np.maximum(weight[..., channel], round(255 * TEACHER_WEIGHT))
        own_fraction = sample.weight[..., channel] / weight[..., channel].astype(np.float32)
        target[..., channel] = np.rint(
            own_fraction * target[..., channel] + (1 - own_fraction) * masks[..., channel]
        )
    return replace(sample, target=target, weight=weight, label=label)
