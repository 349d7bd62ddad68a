"""Teachers: embeddings cached by image content, or dense outputs for each batch."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor
from torch.nn import functional

from edge.arrays import Array
from edge.errors import EdgeError
from edge.files.atomic import replace_atomically
from edge.imaging.reader import read_image
from edge.imaging.transforms import resize_antialiased
from edge_training.models.backbones import create_backbone
from edge_training.models.loading import TrainedNetwork, load_trained_network
from edge_training.models.pretrained import PretrainedExtractor
from edge_training.recipe import Recipe

BATCH_SIZE = 16
log = logging.getLogger("edge.train")


class EmbeddingTeacher:
    """One pooled feature vector of a timm model for each unaugmented image."""

    def __init__(self, model_name: str, image_size: int) -> None:
        self._model_name = model_name
        self._image_size = image_size
        cache_name = re.sub(r"\W", "_", f"{model_name}_{image_size}")
        self._cache_directory = user_cache_path("edge") / "teacher" / cache_name

    def embed_images(self, paths: Sequence[Path]) -> Array:
        """Return an array of shape (len(paths), feature size)."""
        digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
        cache_paths = [self._cache_directory / f"{digest}.npy" for digest in digests]
        missing = [index for index, path in enumerate(cache_paths) if not path.exists()]
        if missing:
            log.info("Embedding %d photos with %s, once.", len(missing), self._model_name)
        for start in range(0, len(missing), BATCH_SIZE):
            indices = missing[start : start + BATCH_SIZE]
            embeddings = self._compute_embeddings([paths[index] for index in indices])
            for index, embedding in zip(indices, embeddings, strict=True):
                with replace_atomically(cache_paths[index]) as temporary_path:
                    np.save(temporary_path, embedding)
        return np.stack([np.load(path, allow_pickle=False) for path in cache_paths])

    @cached_property
    def _network(self) -> PretrainedExtractor:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return PretrainedExtractor(self._model_name, self._image_size).eval().to(device)

    @torch.no_grad()
    def _compute_embeddings(self, paths: Sequence[Path]) -> Array:
        size = (self._image_size, self._image_size)
        images = np.stack(
            [resize_antialiased(read_image(path, 2 * self._image_size), size) for path in paths]
        )
        device = next(self._network.parameters()).device
        outputs = self._network(torch.from_numpy(images).to(device))
        return np.asarray(outputs["features"].mean((2, 3)).cpu())


class OnlineTeacher:
    """Dense targets for the very crops that the student sees, before their light is varied.

    A timm model gives `features`. A run or a bundle also gives `mask` probabilities and, for
    classification, the class `probabilities` of each cell. It is not a module, so that it stays
    out of checkpoints and optimizers.
    """

    def __init__(self, recipe: Recipe, classes: Sequence[str]) -> None:
        assert recipe.teacher is not None
        name = recipe.teacher.model
        self._image_size = recipe.teacher.side
        self._class_count = len(classes)
        self._class_indices: list[int] = []
        self._network: Any
        if recipe.teacher.is_timm_model:
            self._network = create_backbone(name, self._image_size, pretrained=True)
            self.feature_size = self._network.channels[-1]
        else:
            trained = load_dense_teacher(recipe)
            self._network = trained.network
            self._class_indices = [classes.index(class_name) for class_name in trained.classes]
            self.feature_size = self._network.feature_size
        self._network.eval().requires_grad_(False)

    @torch.no_grad()
    def compute_targets(self, images: Tensor) -> dict[str, Tensor]:
        """Return NCHW targets at the teacher's own resolution."""
        if next(self._network.parameters()).device != images.device:
            self._network.to(images.device, memory_format=torch.channels_last)
        if images.shape[1] != self._image_size:
            pixels = images.permute(0, 3, 1, 2).float()
            images = resample_map(pixels, (self._image_size,) * 2).permute(0, 2, 3, 1)
        outputs = self._network(images)
        if not self._class_indices:
            return {"features": outputs[-1]}
        targets = {
            "features": outputs["backbone_features"],
            "mask": outputs["mask"].float().sigmoid(),
        }
        if "features" in outputs:
            teacher_probabilities = (
                self._network.head(outputs["features"].permute(0, 2, 3, 1)).float().softmax(-1)
            )
            probabilities = teacher_probabilities.new_zeros(
                (*teacher_probabilities.shape[:3], self._class_count)
            )
            probabilities[..., self._class_indices] = teacher_probabilities
            targets["probabilities"] = probabilities.permute(0, 3, 1, 2)
        return targets


def load_dense_teacher(recipe: Recipe) -> TrainedNetwork:
    """Load the recipe's teacher, which is a run or a bundle."""
    assert recipe.teacher is not None
    name = recipe.teacher.model
    trained = load_trained_network(Path(name))
    if trained.settings.task != recipe.task or not trained.settings.is_dense:
        raise EdgeError(
            f"the teacher {name} must be a mobilenet or timm network for {recipe.task}, "
            f"but is {trained.settings.network} for {trained.settings.task}"
        )
    return trained


def list_teacher_classes(recipe: Recipe) -> list[str]:
    """Return the classes that the student inherits from a teacher that is a run or a bundle."""
    if not recipe.teacher or recipe.teacher.is_timm_model:
        return []
    return load_trained_network(Path(recipe.teacher.model)).classes


def resample_map(feature_map: Tensor, size: Sequence[int]) -> Tensor:
    """Resample an NCHW map to `size`, averaging where it shrinks by two or more."""
    if feature_map.shape[2:] == tuple(size):
        return feature_map
    mode = "area" if feature_map.shape[2] >= 2 * size[0] else "bilinear"
    return functional.interpolate(feature_map, tuple(size), mode=mode)
