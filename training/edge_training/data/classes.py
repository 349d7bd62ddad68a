"""The base of the classification datasets: their classes and their pool of unlabelled images."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np
from numpy.random import Generator

from edge.arrays import Array, Image
from edge.datasets.indexing import ClassImage
from edge.errors import EdgeError
from edge.files.tables import normalize_name
from edge_training.augmentation.geometric import warp_whole_image
from edge_training.data.dataset import MixedDataset
from edge_training.data.samples import NO_LABEL, Sample
from edge_training.recipe import SINGLE_LEAF_KINDS
from edge_training.teachers import list_teacher_classes

MAX_WEAK_SHIFT = 0.125


class ClassDataset(MixedDataset):
    def prepare_sets(self) -> None:
        leaf_splits = [
            split for image_set, split in self.splits if image_set.kind in SINGLE_LEAF_KINDS
        ]
        splits = leaf_splits + [
            split for image_set, split in self.splits if image_set.kind == "scenes"
        ]
        labels = {image.label for split in splits for image in split.train}
        inherited = list_teacher_classes(self.recipe)
        self.classes = sorted(
            {normalize_name(name): name for name in (*sorted(labels), *inherited)}.values()
        )
        self._index_by_spelling = {
            normalize_name(name): index for index, name in enumerate(self.classes)
        }
        self.labelled: list[ClassImage] = [
            image for split in leaf_splits or splits for image in split.train
        ]
        if len(self.classes) < 2:
            raise EdgeError(
                f"{self.data_directory}: training needs two classes or more, "
                f"and found {self.classes}"
            )
        val_labels = {image.label for split in splits for image in split.val}
        if missing := [
            name for name in val_labels if normalize_name(name) not in self._index_by_spelling
        ]:
            raise EdgeError(
                f"{self.data_directory}: no training photo of {', '.join(sorted(missing))}"
            )
        self._load_pool()

    @property
    def class_sizes(self) -> Array:
        labels = [self.get_class_index(image.label) for image in self.labelled]
        return np.bincount(labels, minlength=len(self.classes)).clip(min=1)

    def get_class_index(self, label: str) -> int:
        return self._index_by_spelling[normalize_name(label)]

    @abstractmethod
    def create_leaf_sample(self, image_bgr: Image, label: int) -> Sample: ...

    @abstractmethod
    def draw_strong_view(self, rng: Generator, sample: Sample, image_size: int) -> Sample: ...

    def draw_unlabelled(self, rng: Generator, image_size: int) -> list[tuple[int, Image, Sample]]:
        views = []
        for _ in range(self.recipe.fixmatch.batch if self.recipe.fixmatch else 0):
            index = int(rng.integers(len(self.pool)))
            sample = self._pool_samples[index]()
            weak_view = draw_weak_view(rng, sample, image_size).image_bgr
            views.append((index, weak_view, self.draw_strong_view(rng, sample, image_size)))
        return views

    def _load_pool(self) -> None:
        paths = [path for _, split in self.splits for path in split.unlabelled]
        if self.recipe.fixmatch and not paths:
            raise EdgeError(
                f"{self.data_directory}: FixMatch needs unlabelled photos; give --unlabelled"
            )
        self.pool = paths if self.recipe.fixmatch else []
        samples = self.load_samples(
            self.pool, lambda path: self.create_leaf_sample(self.read_image(path), NO_LABEL)
        )
        self._pool_samples = self.attach_embeddings(samples, self.pool)


def draw_weak_view(
    rng: Generator, sample: Sample, image_size: int, max_rotation_deg: float = 0.0
) -> Sample:
    """Apply FixMatch's weak augmentation: a flip and a small shift."""
    return warp_whole_image(rng, sample, image_size, 1.0, MAX_WEAK_SHIFT, max_rotation_deg)
