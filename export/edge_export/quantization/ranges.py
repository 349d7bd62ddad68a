"""INT8 ranges: where to clip an activation, estimated on real photos."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from edge.arrays import Array

SAMPLES_PER_IMAGE = 8192
RANGE_FACTORS = np.geomspace(1, 0.08, 14)
CLIPPING_WEIGHT = 8  # rounding errors cancel over an area; clipping errors all have one sign
Range = tuple[float, float]


class RangeEstimator:
    """Collects a sample of one tensor's values."""

    def __init__(self) -> None:
        self._samples: list[Array] = []

    def add_sample(self, tensor: Array, rng: Generator) -> None:
        self._samples.append(tensor.ravel()[rng.integers(tensor.size, size=SAMPLES_PER_IMAGE)])

    def estimate_range(self, symmetric: bool) -> Range:
        """Return the range that minimizes the sum of 8-bit rounding and clipping errors."""
        values = np.concatenate(self._samples)
        minimum = min(values.min(), 0.0)
        maximum = max(values.max(), 1e-6)
        if symmetric:
            maximum = max(maximum, -minimum)
            minimum = -maximum
        values = values[values != 0]  # zero is exact in every range

        def compute_error(limits: Range) -> float:
            clipping_error = np.square(values - values.clip(*limits)).sum()
            rounding_error = values.size * ((limits[1] - limits[0]) / 255) ** 2 / 12
            return float(CLIPPING_WEIGHT * clipping_error + rounding_error)

        ranges = [(float(minimum * factor), float(maximum * factor)) for factor in RANGE_FACTORS]
        return min(ranges, key=compute_error)
