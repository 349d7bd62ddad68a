"""The distribution of a bundle's training features, which `edge adapt` changes least."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.bundle.manifest import CLASS_STATISTICS_FILE
from edge.bundle.reader import Bundle
from edge.bundle.writer import serialize_arrays
from edge.datasets.indexing import list_class_images
from edge.inference.model import Model
from edge_calibration.few_shot.embedding import embed_images, sample_evenly

DEFAULT_MAX_IMAGES = 2000
MAX_RANK = 512
NO_CELLS = np.zeros(0)


@dataclass(frozen=True)
class ClassStatistics:
    """`means` (G, D) and `labels` (G,) of each class of each set, and their shared covariance.

    The within-class covariance is `covariance_factor.T @ covariance_factor`. `foliage_cells` and
    `background_cells` (N, D) are features of single cells of frames, which no photo resembles.
    """

    means: Array
    labels: Array
    covariance_factor: Array
    foliage_cells: Array = field(default_factory=NO_CELLS.copy)
    background_cells: Array = field(default_factory=NO_CELLS.copy)

    @classmethod
    def from_features(cls, features: Array, groups: Array, labels: Array) -> ClassStatistics:
        _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
        means = np.stack(
            [features[group_indices == group].mean(axis=0) for group in range(len(first_indices))]
        )
        factor = _factor_covariance(features - means[group_indices], MAX_RANK)
        return cls(means, labels[first_indices], factor)

    def compute_mean(self) -> Array:
        return np.asarray(self.means.astype(float).mean(axis=0))

    def compute_total_covariance(self) -> Array:
        """Compute the sum of the within-class and between-class covariances, (D, D)."""
        factor = self.covariance_factor.astype(float)
        offsets = self.means - self.compute_mean()
        return np.asarray(factor.T @ factor + offsets.T @ offsets / len(offsets))

    def add_classes(self, features: Array, labels: Array) -> ClassStatistics:
        """Return a copy with one more mean for each class in `labels`."""
        classes = np.unique(labels)
        means = [features[labels == label].mean(axis=0) for label in classes]
        return replace(
            self, means=np.vstack([self.means, means]), labels=np.append(self.labels, classes)
        )

    def reindex_classes(
        self, old_classes: Sequence[str], new_classes: Sequence[str]
    ) -> ClassStatistics:
        """Return a copy whose labels index `new_classes`, without the classes that it lacks."""
        labels = map_class_indices(old_classes, new_classes)[self.labels]
        return replace(self, means=self.means[labels >= 0], labels=labels[labels >= 0])

    def serialize(self) -> bytes:
        return serialize_arrays(
            {
                "means": self.means.astype(np.float16),
                "labels": self.labels,
                "spread": self.covariance_factor.astype(np.float16),
                "foliage_cells": self.foliage_cells.astype(np.float16),
                "background_cells": self.background_cells.astype(np.float16),
            }
        )


@dataclass(frozen=True)
class TrainingEmbeddings:
    """Pooled `features` (N, D) of training images, with the `cell_offsets` of `Embeddings`.

    `groups` (N,) has one value for each class of each set, and `labels` (N,) the class indices.
    """

    features: Array
    cell_offsets: Array
    groups: Array
    labels: Array

    @cached_property
    def statistics(self) -> ClassStatistics:
        return ClassStatistics.from_features(self.features, self.groups, self.labels)


def read_class_statistics(bundle: Bundle) -> ClassStatistics | None:
    """Read the bundle's statistics. A version 1 bundle has none, and version 2 has no cells."""
    if CLASS_STATISTICS_FILE not in bundle.files:
        return None
    arrays = bundle.read_arrays(CLASS_STATISTICS_FILE, "means", "labels", "spread")
    cells = [arrays.get(key, NO_CELLS) for key in ("foliage_cells", "background_cells")]
    return ClassStatistics(arrays["means"], arrays["labels"], arrays["spread"], *cells)


def map_class_indices(old_classes: Sequence[str], new_classes: Sequence[str]) -> Array:
    """Return the index in `new_classes` of each of `old_classes`, or -1."""
    return np.array(
        [new_classes.index(name) if name in new_classes else -1 for name in old_classes]
    )


def embed_training_images(
    model: Model, sources: Sequence[Path], max_images: int = DEFAULT_MAX_IMAGES
) -> TrainingEmbeddings:
    """Embed about `max_images` images, equally from each class of each training set."""
    classes = model.manifest.classes
    paths_by_group: dict[int, list[Path]] = defaultdict(list)
    for source_index, source in enumerate(sources):
        for image in list_class_images(source):
            if image.split in (None, "train") and image.label in classes:
                group = source_index * len(classes) + classes.index(image.label)
                paths_by_group[group].append(image.path)
    group_size = max(max_images // max(len(paths_by_group), 1), 1)
    group_by_path = {
        path: group
        for group, paths in paths_by_group.items()
        for path in sample_evenly(paths, group_size)
    }
    embedded = embed_images(model, list(group_by_path))
    groups = np.array([group_by_path[path] for path in embedded.paths])
    labels = groups % len(classes)
    return TrainingEmbeddings(embedded.features, embedded.cell_offsets, groups, labels)


def _factor_covariance(residuals: Array, max_rank: int) -> Array:
    """Return F, of at most `max_rank` rows, such that F.T @ F is the covariance of `residuals`."""
    _, singular_values, axes = np.linalg.svd(residuals, full_matrices=False)
    return np.asarray((singular_values[:, None] * axes)[:max_rank] / np.sqrt(len(residuals)))
