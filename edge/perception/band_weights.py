"""Map the cells of an image to one camera's bands, and to slices along the travel."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from edge.arrays import Array, Grid, compute_overlap_weights
from edge.config import Camera, Config, Direction, count_cells

MIN_SLICE_COUNT = 20
Bands = tuple[tuple[float, float], ...]


class CellPlacement(NamedTuple):
    """One entry for each pair of a cell and a band that overlap, ordered by `slice_indices`.

    Attributes:
        cell_indices: Into the flattened grid.
        slice_indices: Into the flattened sections × slices.
        weights: The fraction of the slice that the cell covers.
    """

    cell_indices: Array
    slice_indices: Array
    weights: Array


class BandLayout(NamedTuple):
    """The bands and slices of a frame. Slices run from the rear of the view to its front."""

    bands: Bands
    slice_count: int
    scene_moves: Direction

    @classmethod
    def from_camera(cls, config: Config, camera: Camera) -> BandLayout:
        bands = tuple(section.band for section in config.get_camera_sections(camera))
        slice_count = max(MIN_SLICE_COUNT, count_cells(camera.view_length_m))
        return cls(bands, slice_count, camera.scene_moves)

    @property
    def is_transposed(self) -> bool:
        return self.scene_moves in ("up", "down")

    def limit_slices(self, shape: tuple[int, ...]) -> BandLayout:
        """Return this layout with no more slices than a grid of `shape` has along the travel."""
        column_count = shape[0 if self.is_transposed else 1]
        return self._replace(slice_count=min(self.slice_count, column_count))

    def orient_planes(self, planes: Grid) -> Grid:
        """Return a view of `planes` whose last axis runs along the travel, with the rear first."""
        planes = planes.swapaxes(-1, -2) if self.is_transposed else planes
        # The row ahead enters on the side that the scene moves away from.
        return planes[..., ::-1] if self.scene_moves in ("right", "down") else planes

    def average_planes(self, planes: Grid) -> Array:
        """Average the last two axes of `planes`, which are height × width, to bands × slices."""
        planes = planes.swapaxes(-1, -2) if self.is_transposed else planes
        band_weights, slice_weights = _compute_weights(self, planes.shape[-2:])
        return np.asarray(band_weights @ planes @ slice_weights)

    def average_bands(self, planes: Grid) -> Array:
        """Average the last two axes of `planes` to one value for each band."""
        whole_view = BandLayout(self.bands, 1, self.scene_moves)
        return whole_view.average_planes(planes)[..., 0]

    def place_cells(self, shape: tuple[int, int]) -> CellPlacement:
        """Assign each cell of a grid of `shape` to one slice. It must have a cell for each."""
        return _compute_placement(self, shape)

    def list_band_rows(self, shape: tuple[int, int]) -> tuple[slice, ...]:
        """Return the rows of the oriented grid that lie mostly within each band."""
        return _list_band_rows(self, shape[1 if self.is_transposed else 0])


@lru_cache
def _compute_weights(layout: BandLayout, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Return averaging weights as bands × rows, and as columns × slices."""
    edges = np.linspace(0, 1, layout.slice_count + 1)
    slice_weights = compute_overlap_weights(edges[:-1], edges[1:], shape[1])
    if layout.scene_moves in ("right", "down"):
        slice_weights = slice_weights[::-1]
    return _compute_band_weights(layout.bands, shape[0]), np.ascontiguousarray(slice_weights.T)


def _compute_band_weights(bands: Bands, row_count: int) -> Array:
    return compute_overlap_weights(
        [band[0] for band in bands], [band[1] for band in bands], row_count
    )


@lru_cache
def _compute_placement(layout: BandLayout, shape: tuple[int, int]) -> CellPlacement:
    cell_indices = layout.orient_planes(np.arange(shape[0] * shape[1]).reshape(shape))
    row_count, column_count = cell_indices.shape
    column_slices = np.arange(column_count) * layout.slice_count // column_count
    column_weights = 1 / np.bincount(column_slices)[column_slices]
    band_weights = _compute_band_weights(layout.bands, row_count)
    weights = band_weights[:, None, :] * column_weights[:, None]  # bands × columns × rows
    bands, columns, rows = np.nonzero(weights > 1e-9)
    return CellPlacement(
        cell_indices[rows, columns],
        bands * layout.slice_count + column_slices[columns],
        weights[bands, columns, rows].astype(np.float32),
    )


@lru_cache
def _list_band_rows(layout: BandLayout, row_count: int) -> tuple[slice, ...]:
    weights = _compute_band_weights(layout.bands, row_count)
    all_rows = (np.flatnonzero(band >= band.max() / 2) for band in weights)
    return tuple(slice(rows[0], rows[-1] + 1) for rows in all_rows)
