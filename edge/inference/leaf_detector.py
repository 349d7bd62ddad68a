"""A small convolutional head that finds overlapping leaves in a classifier's feature grid."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge.arrays import Array, Box, Grid
from edge.bundle.manifest import LEAF_DETECTOR_FILE
from edge.bundle.reader import Bundle
from edge.bundle.writer import serialize_arrays

FORMAT_VERSION = 1
OUTPUT_COUNT = 5  # the logit of a cell's centredness, then its log distances to a box's sides
DISTANCE_UNIT = 0.1  # of the image
MAX_LOG_DISTANCE = 3.0
MIN_CENTREDNESS = 0.3
MAX_OVERLAP = 0.3  # the IoU above which the weaker of two boxes is suppressed


@dataclass(frozen=True)
class LeafDetector:
    """An anchor-free detector (Tian et al. 2019) of hidden width W, for D features.

    Attributes:
        projection: (2, D, W), for a cell's features and for their mean over the image.
        kernels: (L, W, W, 3, 3), as layer × output × input. The last layer's first OUTPUT_COUNT
            channels are the result.
        biases: (1 + L, W), of the projection and of each layer.
    """

    projection: Array
    kernels: Array
    biases: Array

    def compute_outputs(self, features: Grid) -> Grid:
        """Map `features` (rows, columns, D) to (rows, columns, OUTPUT_COUNT)."""
        hidden = features @ self.projection[0] + features.mean(axis=(0, 1)) @ self.projection[1]
        hidden += self.biases[0]
        for kernel, bias in zip(self.kernels, self.biases[1:], strict=True):
            padded = np.pad(np.maximum(hidden, 0), [(1, 1), (1, 1), (0, 0)])
            windows = sliding_window_view(padded, (3, 3), axis=(0, 1))
            hidden = np.tensordot(windows, kernel, ([2, 3, 4], [1, 2, 3])) + bias
        return hidden[..., :OUTPUT_COUNT]

    def detect_boxes(self, features: Grid) -> list[Box]:
        """Return the leaves' boxes, the most certain first."""
        outputs = self.compute_outputs(features).reshape(-1, OUTPUT_COUNT)
        centredness = (1 + np.tanh(outputs[:, 0] / 2)) / 2
        distances = DISTANCE_UNIT * np.exp(outputs[:, 1:].clip(max=MAX_LOG_DISTANCE))
        centres = compute_cell_centres(*features.shape[:2])
        starts = (centres - distances[:, :2]).clip(0, 1)
        ends = (centres + distances[:, 2:]).clip(0, 1)
        rectangles = np.hstack([starts, ends - starts]).tolist()
        indices = cv2.dnn.NMSBoxes(rectangles, centredness.tolist(), MIN_CENTREDNESS, MAX_OVERLAP)
        return [(*starts[index].tolist(), *ends[index].tolist()) for index in indices]


def compute_cell_centres(row_count: int, column_count: int) -> Array:
    """Return each cell's (x, y) as fractions of the image, row by row."""
    y, x = np.indices((row_count, column_count)).reshape(2, -1) + 0.5
    return np.column_stack([x / column_count, y / row_count])


def serialize_leaf_detector(detector: LeafDetector) -> bytes:
    return serialize_arrays({"version": np.array(FORMAT_VERSION), **asdict(detector)})


def read_leaf_detector(bundle: Bundle) -> LeafDetector:
    names = [field.name for field in fields(LeafDetector)]
    arrays = bundle.read_versioned_arrays(LEAF_DETECTOR_FILE, FORMAT_VERSION, *names)
    return LeafDetector(*(arrays[name] for name in names))
