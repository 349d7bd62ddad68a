"""A random forest as plain arrays, so that it needs no pickle and no scikit-learn to run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.arrays import Array
from edge.bundle.manifest import FOREST_FILE
from edge.bundle.reader import Bundle
from edge.bundle.writer import serialize_arrays

MAX_DEPTH = 64
_FIELD_BY_STORED_KEY = {
    "roots": "roots",
    "feature": "feature",
    "threshold": "threshold",
    "children": "children",
    "lesion": "lesion",
}


@dataclass(frozen=True)
class Forest:
    """The nodes of all trees, end to end. A tree's leaf has itself as both children."""

    roots: Array
    feature: Array
    threshold: Array
    children: Array  # nodes × (at or below the threshold, above it)
    lesion: Array  # each node's fraction of lesion samples, or their mean lesion fraction
    is_regression: bool = False

    def predict(self, samples: Array) -> Array:
        """Return each row's lesion fraction or, from a classifier, whether it is a lesion."""
        samples = samples.astype(np.float32)
        rows = np.arange(len(samples))[:, None]
        nodes = np.tile(self.roots, (len(samples), 1))
        for _ in range(MAX_DEPTH):
            is_above = samples[rows, self.feature[nodes]] > self.threshold[nodes]
            child_nodes = self.children[nodes, is_above.astype(int)]
            if np.array_equal(child_nodes, nodes):
                break
            nodes = child_nodes
        mean = self.lesion[nodes].mean(axis=1)
        return np.asarray(mean if self.is_regression else mean > 0.5)


def read_forest(bundle: Bundle) -> Forest:
    arrays = bundle.read_arrays(FOREST_FILE, *_FIELD_BY_STORED_KEY)
    fields = {field: arrays[key] for key, field in _FIELD_BY_STORED_KEY.items()}
    return Forest(**fields, is_regression=bool(arrays.get("is_regression", False)))


def serialize_forest(forest: Forest) -> bytes:
    fields = vars(forest)
    arrays = {key: fields[field] for key, field in _FIELD_BY_STORED_KEY.items()}
    return serialize_arrays(arrays | {"is_regression": np.array(forest.is_regression)})
