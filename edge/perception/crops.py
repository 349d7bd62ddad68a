"""Select the regions of a frame for the second stage, and run its model on them."""

from __future__ import annotations

from itertools import cycle, product
from typing import NamedTuple

import cv2
import numpy as np

from edge.arrays import Grid, Image
from edge.imaging.transforms import crop_to_box, resize_antialiased, resize_bilinear
from edge.inference.model import Model
from edge.perception.cell_readers import UNCERTAIN_SUSPICION, FrameMaps, create_cell_reader

CROP_FRACTION = 0.5  # of the frame's short side
CELLS_ACROSS_CROP = {"segmentation": 80, "classification": 16}
SURVEY_PRIORITY = 0.02  # of foliage that the first stage does not suspect

# A segmenter's scattered suspects are enlarged and packed into one input.
TILES_ACROSS_MOSAIC = 3
CELLS_ACROSS_TILE = 20
MIN_CROP_SYMPTOMS = 0.01  # of a crop's area; from this, symptoms are examined with their context
FOLIAGE_PRIORITY = 0.01  # added for any foliage, where the first stage may have missed a spot

POOLING_WINDOW = (5, 5)  # in cells; about one leaf


class Tile(NamedTuple):
    """A square of cells in the grid of `CropRunner.resample_maps`."""

    top: int
    left: int
    side: int

    @property
    def region(self) -> tuple[slice, slice]:
        return np.s_[self.top : self.top + self.side, self.left : self.left + self.side]


Crop = list[Tile]  # one input of the network: a single tile, or the tiles of a mosaic


class CropResults(NamedTuple):
    """The second stage's `cells` for a whole frame, which are zero outside `is_examined`."""

    cells: Grid
    is_examined: Grid


class CropRunner:
    """Selects crops of a frame, runs them as one batch, and joins their outputs in one grid."""

    def __init__(self, model: Model) -> None:
        self.reader = create_cell_reader(model)
        self._model = model
        self._crop_size = model.manifest.inputs.photo
        self._cell_count = CELLS_ACROSS_CROP[model.manifest.task]
        self._is_classifier = model.manifest.task == "classification"
        # The first stage of an adapted classifier may call a new class healthy with confidence.
        self._surveys_foliage = self._is_classifier and model.manifest.parent_sha256 is not None

    def resample_maps(self, maps: FrameMaps, image_shape: tuple[int, ...]) -> FrameMaps:
        """Return `maps` on the grid in which a crop is a square of whole cells."""
        short_side_px = min(image_shape[:2])
        side_px = min(max(CROP_FRACTION * short_side_px, *self._crop_size), short_side_px)
        shape = tuple(round(self._cell_count * length / side_px) for length in image_shape[:2])
        foliage, symptoms, suspicion = (resize_bilinear(grid, shape) for grid in maps[:-1])
        class_indices = cv2.resize(maps.class_indices, shape[::-1], interpolation=cv2.INTER_NEAREST)
        return FrameMaps(foliage, symptoms, suspicion, class_indices)

    def select_crops(self, maps: FrameMaps, is_eligible: Grid, count: int) -> list[Crop]:
        """Return up to `count` crops of the cells in `is_eligible`, the most suspect first."""
        # The root lets a classifier's uncertain cells compete with its symptoms.
        priority = np.sqrt(maps.suspicion) if self._is_classifier else maps.suspicion
        if self._surveys_foliage:
            priority = np.maximum(priority, SURVEY_PRIORITY * (maps.foliage >= 0.5))
        is_open = is_eligible.copy()
        crops: list[Crop] = []
        while len(crops) < count and priority[is_open].any():
            if self._is_classifier:
                crops.append([_find_best_tile(priority * is_open, self._cell_count)])
            else:
                crops.append(self._select_segmenter_crop(maps, priority, is_open))
            for tile in crops[-1]:
                is_open[tile.region] = False
        return crops

    def run_crops(
        self, image_bgr: Image, maps: FrameMaps, is_new: Grid, crops: list[Crop]
    ) -> CropResults:
        """Run `crops` of `image_bgr` as one batch, and keep their results where `is_new`."""
        inputs_bgr = [self._compose_input(image_bgr, crop, is_new.shape) for crop in crops]
        all_outputs = self._model.network(self._crop_size).infer(inputs_bgr)
        all_cells = [self.reader.read_cells(outputs) for outputs in all_outputs]
        cells = np.zeros((len(all_cells[0]), *is_new.shape), np.float32)
        is_examined = np.zeros_like(is_new)
        for crop, crop_cells in zip(crops, all_cells, strict=True):
            for tile, tile_cells in zip(crop, self._split_cells(crop, crop_cells), strict=False):
                # A model that finds no leaf at all may have failed here, so it clears nothing.
                if tile_cells[0].mean() < self._model.manifest.thresholds.least_leaf:
                    continue
                if self._is_classifier:
                    tile_maps = FrameMaps(*(grid[tile.region] for grid in maps))
                    self._discard_unsupported_symptoms(tile_cells, tile_maps)
                is_written = is_new[tile.region] & ~is_examined[tile.region]
                np.copyto(cells[(..., *tile.region)], tile_cells, where=is_written)
                is_examined[tile.region] |= is_written
        return CropResults(cells, is_examined)

    def _select_segmenter_crop(self, maps: FrameMaps, priority: Grid, is_open: Grid) -> Crop:
        symptoms = maps.symptoms * (is_open & (priority > 0))
        tile = _find_best_tile(symptoms, self._cell_count)
        if symptoms[tile.region].mean() >= MIN_CROP_SYMPTOMS:
            return [tile]
        remaining = (priority + FOLIAGE_PRIORITY * maps.foliage) * is_open
        tiles: list[Tile] = []
        while len(tiles) < TILES_ACROSS_MOSAIC**2 and remaining.any():
            tiles.append(_find_best_tile(remaining, CELLS_ACROSS_TILE))
            remaining[tiles[-1].region] = 0
        return tiles

    def _compose_input(self, image_bgr: Image, crop: Crop, grid_shape: tuple[int, ...]) -> Image:
        """Return the network's input for `crop`. A mosaic with too few tiles repeats them."""
        height, width = grid_shape
        tiles_across = self._count_tiles_across(crop)
        input_bgr = np.empty((*self._crop_size, 3), np.uint8)
        rows = np.array_split(input_bgr, tiles_across)
        slots = (slot for row in rows for slot in np.array_split(row, tiles_across, axis=1))
        for slot, (top, left, side) in zip(slots, cycle(crop)):
            box = left / width, top / height, (left + side) / width, (top + side) / height
            slot[...] = resize_antialiased(crop_to_box(image_bgr, box), slot.shape[:2])
        return input_bgr

    def _split_cells(self, crop: Crop, crop_cells: Grid) -> list[Grid]:
        """Return the planes of each tile of `crop`, resampled to the frame's grid."""
        side = crop[0].side
        offsets = range(0, self._count_tiles_across(crop) * side, side)
        planes = np.array([self._resample_plane(plane, offsets.stop) for plane in crop_cells])
        tiles = (Tile(top, left, side) for top, left in product(offsets, repeat=2))
        return [planes[:, tile.region[0], tile.region[1]] for tile in tiles]

    def _count_tiles_across(self, crop: Crop) -> int:
        return 1 if crop[0].side == self._cell_count else TILES_ACROSS_MOSAIC

    def _resample_plane(self, plane: Grid, side: int) -> Grid:
        if self._is_classifier:  # the mean of two certain classes would be uncertain
            return cv2.resize(plane, (side, side), interpolation=cv2.INTER_NEAREST_EXACT)
        return resize_antialiased(plane, (side, side))

    def _discard_unsupported_symptoms(self, cells: Grid, first_maps: FrameMaps) -> None:
        """Make a classifier's `cells` uncertain, in place, where a symptom lacks support.

        A classifier is calibrated on the mean of a leaf's cells, and single cells are much noisier.
        A symptom therefore needs the first stage's agreement, or that of its neighbours. It never
        overrules a first stage that is certain of health.
        """
        foliage = np.minimum(cells[0], first_maps.foliage, out=cells[0])  # it may see only leaf
        weights = foliage + 1e-6
        pooled = np.array([cv2.blur(plane * weights, POOLING_WINDOW) for plane in cells])
        pooled /= cv2.blur(weights, POOLING_WINDOW)
        is_supported = self.reader.compute_maps(pooled).symptoms > 0
        if not self._surveys_foliage:
            is_supported &= first_maps.suspicion >= UNCERTAIN_SUSPICION * first_maps.foliage / 2
        is_supported |= first_maps.symptoms >= first_maps.foliage / 2
        has_symptom = self.reader.compute_maps(cells).symptoms > 0
        cells[1:, has_symptom & ~is_supported] = 1 / (len(cells) - 1)


def _find_best_tile(priority: Grid, side: int) -> Tile:
    """Return the tile of `side` cells that has the highest sum of `priority`."""
    window = 1 + np.hanning(side) / 4  # centres a region that fits in several tiles
    scores = cv2.sepFilter2D(priority.astype(np.float32), -1, window, window, anchor=(0, 0))
    scores = scores[: len(scores) - side + 1, : scores.shape[1] - side + 1]
    top, left = divmod(int(scores.argmax()), scores.shape[1])
    return Tile(top, left, side)
