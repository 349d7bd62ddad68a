"""Stretches on a north-up grid, for figures and for the prescription."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from edge.arrays import Array

SAMPLES_PER_CELL = 2  # along each side, so that no cell under a stretch is missed
Layer = tuple[Array, Array]  # corners (..., 4, 2), and their values (...)


@dataclass(frozen=True)
class Raster:
    """Row 0 is the lowest. Units are those of the corners."""

    origin: Array  # x, y
    cell_size: Array  # x, y
    shape: tuple[int, int]  # height, width

    @classmethod
    def from_bounds(cls, bounds: Array, cell_size: Array, max_cells: int) -> Raster:
        """Cover `bounds`, doubling `cell_size` until there are at most `max_cells`."""
        while (counts := (bounds[1] - bounds[0]) // cell_size + 1).prod() > max_cells:
            cell_size = 2 * cell_size
        return cls(bounds[0], cell_size, (int(counts[1]), int(counts[0])))

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """Left, right, bottom and top."""
        right, top = self.origin + self.cell_size * self.shape[::-1]
        return self.origin[0], right, self.origin[1], top

    def compute_max(self, layers: Iterable[Layer]) -> Array:
        """Return each cell's highest value, or NaN where it has none."""
        maxima = np.full(self.shape[0] * self.shape[1], -np.inf, np.float32)
        for indices, values in self._sample_layers(layers):
            np.maximum.at(maxima, indices, values)
        return np.where(np.isfinite(maxima), maxima, np.float32(np.nan)).reshape(self.shape)

    def compute_mean(self, layers: Iterable[Layer]) -> Array:
        """Return each cell's mean value, or NaN where it has none."""
        totals = np.zeros(self.shape[0] * self.shape[1], np.float32)
        counts = np.zeros_like(totals)
        for indices, values in self._sample_layers(layers):
            np.add.at(totals, indices, values)
            np.add.at(counts, indices, np.float32(1))
        return (totals / np.where(counts > 0, counts, np.float32(np.nan))).reshape(self.shape)

    def _sample_layers(self, layers: Iterable[Layer]) -> Iterator[tuple[Array, Array]]:
        """Yield flat cell indices and values, for a lattice of points inside each stretch."""
        height, width = self.shape
        for corners, values in layers:
            is_valid = np.isfinite(values) & np.isfinite(corners[..., 0, :].sum(axis=-1))
            values = values[is_valid].astype(np.float32)
            cells = ((corners[is_valid] - self.origin) / self.cell_size).astype(np.float32)
            rear_left, rear_right, front_right, front_left = cells.transpose(1, 2, 0).copy()
            along_fractions = _choose_fractions(front_left - rear_left)
            for across in _choose_fractions(rear_right - rear_left):
                rear = rear_left + across * (rear_right - rear_left)
                front = front_left + across * (front_right - front_left)
                for along in along_fractions:
                    x, y = (rear + along * (front - rear)).astype(np.intp)
                    yield y.clip(0, height - 1) * width + x.clip(0, width - 1), values


def _choose_fractions(sides: Array) -> Array:
    """Return where to sample along `sides`, which is (2, count) in cells."""
    length = np.percentile(np.abs(sides).max(axis=0), 99) if sides.size else 0
    return np.linspace(0.001, 0.999, int(SAMPLES_PER_CELL * length) + 2, dtype=np.float32)
