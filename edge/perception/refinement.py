"""The second stage: runs a larger model on full-resolution crops of what the first suspects."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edge.arrays import Array, Grid, Image
from edge.bundle.manifest import Manifest
from edge.bundle.reader import Bundle
from edge.config import THIN_COVER, Camera, Config, Inference, count_cells
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import Model, load_model
from edge.perception.band_weights import BandLayout
from edge.perception.bands import check_frame_support
from edge.perception.cell_readers import FrameMaps, create_cell_reader, list_symptom_names
from edge.perception.crops import CropRunner, Tile
from edge.perception.severity import compute_severity_pct
from edge.perception.symptoms import AREA_DTYPE, Symptoms

MAX_BATCH_SIZE = 4  # on a GPU; a CPU runs one crop at a time
# A cell's share in the first stage's evidence, by the weight of each of its maps.
SUSPICION_WEIGHT = 0.1
FOLIAGE_WEIGHT = 0.002


@dataclass(frozen=True)
class DiseaseFinding:
    """The second stage's disease in the worst cell of the row map that a frame shows."""

    severity_pct: float
    label: str


@dataclass(frozen=True)
class Refinement:
    """The second stage's result for one frame.

    Attributes:
        canopy: As in `edge.control.events.SecondStageVerdict`, like `symptoms`.
        finding: None if no cell reaches the disease threshold.
    """

    canopy: Array
    symptoms: Symptoms | None
    crop_count: int
    finding: DiseaseFinding | None


class _RowRegion(NamedTuple):
    """A rectangle of the row: metres along it, and fractions of the frame across it."""

    start_m: float
    end_m: float
    top: float
    bottom: float


class _StageMaps(NamedTuple):
    first: FrameMaps
    second: FrameMaps
    is_examined: Grid


class Refiner:
    """Runs the second stage `model` on one camera's frames, on each part of the row only once."""

    def __init__(self, model: Model, config: Config, camera: Camera) -> None:
        self._runner = CropRunner(model)
        self._layout = BandLayout.from_camera(config, camera)
        self._view_length_m = camera.view_length_m
        self._cell_layout = self._layout._replace(slice_count=count_cells(camera.view_length_m))
        self._disease_pct = config.disease_pct
        self._second_manifest = model.manifest
        self._examined_regions: list[_RowRegion] = []

    def refine_view(
        self,
        image_bgr: Image,
        maps: FrameMaps,
        rear_m: float,
        earliest_m: float = -math.inf,
        max_crop_count: int = 1,
    ) -> Refinement | None:
        """Run one batch of crops. Return None if no suspect region is left to examine.

        Args:
            image_bgr: The frame at full resolution.
            maps: The first stage's, for that frame.
            rear_m: The position of the view's rear edge along the row.
            earliest_m: The nozzles will have passed any lower position before the result is ready.
        """
        maps = self._runner.resample_maps(maps, image_bgr.shape)
        self._examined_regions = [
            region for region in self._examined_regions if region.end_m > rear_m
        ]
        is_new, is_eligible = self._find_open_cells(maps.foliage.shape, rear_m, earliest_m)
        if not (crops := self._runner.select_crops(maps, is_eligible, max_crop_count)):
            return None
        results = self._runner.run_crops(image_bgr, maps, is_new, crops)
        self._examined_regions += [
            self._locate_tile(tile, is_new.shape, rear_m) for crop in crops for tile in crop
        ]
        reader = self._runner.reader
        layout = reader.select_layout(self._layout, results.cells)
        canopy, symptoms = reader.average_cells(results.cells, layout)
        weights = maps.symptoms + SUSPICION_WEIGHT * maps.suspicion + FOLIAGE_WEIGHT * maps.foliage
        planes = [weights * results.is_examined, weights, maps.symptoms * results.is_examined]
        scope = np.moveaxis(layout.average_planes(np.array(planes)), 0, -1)
        canopy = np.concatenate([canopy, scope], axis=-1).astype(AREA_DTYPE)
        refined = reader.compute_maps(results.cells)
        self._last_maps = _StageMaps(maps, refined, results.is_examined)
        return Refinement(canopy, symptoms, len(crops), self._find_disease(refined, maps.foliage))

    def merge_maps(self, first_stage: Manifest) -> FrameMaps:
        """Return the maps of the last refinement, with the class indices of `first_stage`."""
        return _merge_stage_maps(self._last_maps, first_stage, self._second_manifest)

    def _find_disease(self, refined: FrameMaps, foliage: Grid) -> DiseaseFinding | None:
        reader = self._runner.reader
        diseased = reader.get_diseased_areas(refined)
        areas, covers = self._cell_layout.average_planes(np.array([diseased, foliage]))
        severity_pct = max(map(compute_severity_pct, areas.flat, covers.clip(min=THIN_COVER).flat))
        if severity_pct < self._disease_pct:
            return None
        class_index = np.bincount(refined.class_indices.ravel(), diseased.ravel()).argmax()
        return DiseaseFinding(round(float(severity_pct), 1), reader.classes.names[class_index])

    def _find_open_cells(
        self, shape: tuple[int, ...], rear_m: float, earliest_m: float
    ) -> tuple[Grid, Grid]:
        """Return the cells not yet examined, and those of them that a verdict can still affect."""
        is_new = np.ones(shape, bool)
        oriented = self._layout.orient_planes(is_new)
        row_count, column_count = oriented.shape
        across = (np.arange(row_count) + 0.5) / row_count
        along_m = rear_m + (np.arange(column_count) + 0.5) / column_count * self._view_length_m
        for region in self._examined_regions:
            rows = slice(*np.searchsorted(across, (region.top, region.bottom)))
            columns = slice(*np.searchsorted(along_m, (region.start_m, region.end_m)))
            oriented[rows, columns] = False
        is_in_band = np.zeros(row_count, bool)
        for top, bottom in self._layout.bands:
            is_in_band |= (top <= across) & (across < bottom)
        is_eligible = is_new.copy()
        self._layout.orient_planes(is_eligible)[~is_in_band] = False
        self._layout.orient_planes(is_eligible)[:, along_m < earliest_m] = False
        return is_new, is_eligible

    def _locate_tile(self, tile: Tile, shape: tuple[int, ...], rear_m: float) -> _RowRegion:
        is_inside = np.zeros(shape, bool)
        is_inside[tile.region] = True
        oriented = self._layout.orient_planes(is_inside)
        rows, columns = np.nonzero(oriented)
        metres_per_column = self._view_length_m / oriented.shape[1]
        return _RowRegion(
            start_m=rear_m + columns.min() * metres_per_column,
            end_m=rear_m + (columns.max() + 1) * metres_per_column,
            top=rows.min() / len(oriented),
            bottom=(rows.max() + 1) / len(oriented),
        )


def load_second_stage(bundle: Bundle, settings: Inference) -> Model | None:
    """Load the second stage of `bundle`, and verify it at the crops' size. None if it has none."""
    if not settings.second_stage or bundle.second_stage is None:
        return None
    # `settings.precision` is the first stage's; a compact bundle has no INT8 variant.
    model = load_model(
        bundle.second_stage, settings.runtime, None, settings.threads, MAX_BATCH_SIZE
    )
    check_frame_support(model)
    model.network(model.manifest.inputs.photo)
    # A product without `treats` must mean the same to both stages.
    manifest = model.manifest.copy_with(default_treats=bundle.manifest.default_treats)
    return replace(model, manifest=manifest)


def run_both_stages(
    first_stage: Model,
    second_stage: Model,
    image_bgr: Image,
    max_crop_count: int = MAX_BATCH_SIZE,
) -> FrameMaps:
    """Return the maps of one full-resolution frame after both stages.

    The crops are selected as in the daemon, and their results replace the first stage's.
    `class_indices` refer to the first stage's `list_symptom_names`.
    """
    size = first_stage.manifest.inputs.get_frame_input_size(image_bgr.shape)
    reader = create_cell_reader(first_stage)
    cells = reader.read_cells(first_stage.network(size).run(resize_antialiased(image_bgr, size)))
    runner = CropRunner(second_stage)
    maps = runner.resample_maps(reader.compute_maps(cells), image_bgr.shape)
    is_new = np.ones(maps.foliage.shape, bool)
    if not (crops := runner.select_crops(maps, is_new, max_crop_count)):
        return maps
    results = runner.run_crops(image_bgr, maps, is_new, crops)
    stage_maps = _StageMaps(maps, runner.reader.compute_maps(results.cells), results.is_examined)
    return _merge_stage_maps(stage_maps, first_stage.manifest, second_stage.manifest)


def _merge_stage_maps(maps: _StageMaps, first_stage: Manifest, second_stage: Manifest) -> FrameMaps:
    first, second, is_examined = maps
    first_names = list_symptom_names(first_stage)
    first_indices = np.uint8([first_names.index(name) for name in list_symptom_names(second_stage)])
    return FrameMaps(
        foliage=first.foliage,
        symptoms=np.where(is_examined, second.symptoms, first.symptoms),
        suspicion=np.where(is_examined, second.suspicion, first.suspicion),
        class_indices=np.where(
            is_examined, first_indices[second.class_indices], first.class_indices
        ),
    )
