"""Embeddings of held-out images, on which `edge adapt` measures what a new head loses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.bundle.manifest import HOLDOUT_FILE
from edge.bundle.reader import Bundle, BundleError
from edge.bundle.writer import serialize_arrays
from edge.datasets import indexing
from edge.files.tables import normalize_name
from edge.inference.model import Model
from edge_calibration.few_shot.embedding import embed_images, sample_evenly

FORMAT_VERSION = 1
MIN_SET_SIZE = 30  # in a smaller set, one image is worth more than 3 points
MAX_SET_SIZE = 600


@dataclass(frozen=True)
class HoldoutSet:
    """Pooled `features` (N, D) and class indices `labels` (N,) of one source. It holds no pixels.

    `is_held_out` is False for the images of an earlier `edge adapt`. The head was fitted on those,
    so they show when their class is overwritten, but give no estimate of a loss.
    """

    name: str
    features: Array
    labels: Array
    is_held_out: bool = True


@dataclass(frozen=True)
class Holdout:
    sets: Sequence[HoldoutSet] = ()

    @property
    def can_estimate_loss(self) -> bool:
        return any(
            holdout_set.is_held_out and len(holdout_set.labels) >= MIN_SET_SIZE
            for holdout_set in self.sets
        )

    def serialize(self) -> bytes:
        arrays = {
            "version": np.array(FORMAT_VERSION),
            "names": np.array([holdout_set.name for holdout_set in self.sets], str),
            "held_out": np.array([holdout_set.is_held_out for holdout_set in self.sets], bool),
        }
        for index, holdout_set in enumerate(self.sets):
            arrays[f"features_{index}"] = holdout_set.features.astype(np.float16)
            arrays[f"labels_{index}"] = holdout_set.labels.astype(np.int32)
        return serialize_arrays(arrays)


def read_holdout(bundle: Bundle) -> Holdout:
    """Read the bundle's held-out embeddings. Bundles of 0.1.0 and 0.2.0 have none."""
    if HOLDOUT_FILE not in bundle.files:
        return Holdout()
    arrays = bundle.read_versioned_arrays(HOLDOUT_FILE, FORMAT_VERSION)
    try:
        sets = [
            HoldoutSet(
                str(name),
                arrays[f"features_{index}"].astype(np.float32),
                arrays[f"labels_{index}"],
                bool(arrays["held_out"][index]),
            )
            for index, name in enumerate(arrays["names"])
        ]
    except KeyError as error:
        raise BundleError(f"{bundle.path}: {HOLDOUT_FILE} has no array {error}") from error
    return Holdout(sets)


def compute_holdout(model: Model, sources: Mapping[str, Path]) -> Holdout:
    """Embed the labelled sets in `sources`, by name, which `model` must not have trained on.

    Sets with fewer than MIN_SET_SIZE usable images are omitted.
    """
    sets = [
        embed_holdout_set(model, name, indexing.list_class_images(source))
        for name, source in sources.items()
    ]
    return Holdout([holdout_set for holdout_set in sets if len(holdout_set.labels) >= MIN_SET_SIZE])


def embed_holdout_set(model: Model, name: str, images: Sequence[indexing.ClassImage]) -> HoldoutSet:
    """Embed up to MAX_SET_SIZE `images`, except a test split's and those of unknown classes.

    An image with no detected leaf gets no label from any head, so it is omitted too.
    """
    class_indices = {
        normalize_name(label): index for index, label in enumerate(model.manifest.classes)
    }
    labels = {
        image.path: class_indices[normalize_name(image.label)]
        for image in images
        if image.split != "test" and normalize_name(image.label) in class_indices
    }
    embedded = embed_images(model, sample_evenly(list(labels), MAX_SET_SIZE))
    embedded_labels = np.array([labels[path] for path in embedded.paths], int)
    return HoldoutSet(
        name, embedded.features[embedded.has_leaf], embedded_labels[embedded.has_leaf]
    )
