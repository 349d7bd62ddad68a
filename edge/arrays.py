"""Array type aliases, and arithmetic that several stages share."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# OpenCV's stubs lose the element type, so these state it for the reader only.
Image = NDArray[Any]  # uint8, height × width × BGR
Grid = NDArray[Any]  # one value, or one vector, for each cell of an image
Array = NDArray[Any]
Size = tuple[int, int]  # height, width
Box = tuple[float, float, float, float]  # x0, y0, x1, y1, as fractions of the image


def compute_overlap_weights(starts: ArrayLike, ends: ArrayLike, count: int) -> Array:
    """Return the (spans, `count`) weights that average equal bins of [0, 1] over each span."""
    edges = _compute_bin_edges(count)
    lengths = np.minimum.outer(ends, edges[1:]) - np.maximum.outer(starts, edges[:-1])
    lengths = np.maximum(lengths, 0.0)
    return np.asarray(lengths / lengths.sum(axis=1, keepdims=True), np.float32)


@lru_cache
def _compute_bin_edges(count: int) -> Array:
    return np.linspace(0.0, 1.0, count + 1)


def softmax(logits: Array) -> Array:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


def normalize_rows(rows: Array) -> Array:
    """Scale each vector on the last axis to unit length."""
    return np.asarray(rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + 1e-9))
