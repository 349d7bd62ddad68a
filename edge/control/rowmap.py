"""Accumulate one camera's evidence in cells indexed by distance along the row."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from edge.arrays import Array, compute_overlap_weights
from edge.config import CELL_M, THIN_COVER, Camera, Config
from edge.control.cell import Cell, CellVerdict, get_cell_index
from edge.control.events import FrameEvidence
from edge.control.gaps import GapTracker

RETAINED_BEHIND_M = 8.0  # exceeds every margin
MIN_UNRECOGNISED_COVER = 0.2
MIN_VANISHING_COVER = 0.04  # mean over the view
VANISHED_RATIO = 0.25  # of the cover that the previous frames predict


class RowMap:
    def __init__(self, config: Config, camera: Camera) -> None:
        self.camera = camera
        self.cells: dict[int, list[Cell]] = {}  # by cell index, then by section
        self.revision = 0  # changes whenever any cell may have changed
        self._gap_cover = config.control.gap_cover
        self._min_severity = config.disease_pct / 200  # half the threshold, as a fraction
        self._trackers = [
            GapTracker(self.cells, index, camera.view_length_m, config.max_gap_m)
            for index in range(len(config.get_camera_sections(camera)))
        ]
        self._first_monitored_index = math.inf
        self._last_monitored_index = math.inf
        self._previous_start_index: int | None = None

    def start_monitoring(self, nozzles_m: float) -> None:
        """From this position on, a cell that no frame shows is a camera fault."""
        if self._first_monitored_index == math.inf:
            self._first_monitored_index = self._locate_view(nozzles_m)[0].start
            self.revision += 1

    def stop_monitoring(self) -> None:
        self._last_monitored_index = max(self.cells, default=0)
        self.revision += 1

    def is_monitored(self, index: int) -> bool:
        """Return whether the cell lies after the first frame and before a recording's last."""
        return self._first_monitored_index <= index <= self._last_monitored_index

    def get_section_faults(self) -> list[str | None]:
        """Return, for each section, what persistently keeps it from proving a gap."""
        return [tracker.fault for tracker in self._trackers]

    def add_frame(self, frame: FrameEvidence, nozzles_m: float) -> None:
        """Accumulate `frame`, which was exposed when the nozzles were at `nozzles_m`."""
        if not self._trackers:
            return
        self.start_monitoring(nozzles_m)
        self.revision += 1
        indices, fractions = self._resample_to_cells(frame.evidence, nozzles_m)
        for index in indices:
            if index not in self.cells:
                self.cells[index] = [Cell() for _ in self._trackers]
        is_interrupted = frame.is_scene_cut or self._has_foliage_vanished(indices, fractions)
        self._previous_start_index = indices.start
        for section_index, section_fractions in enumerate(fractions.tolist()):
            label = frame.labels[section_index] if frame.labels else None
            view_fault = frame.view_faults[section_index] if frame.view_faults else None
            for index, cell_fractions in zip(indices, section_fractions, strict=True):
                cell = self.cells[index][section_index]
                self._add_observation(cell, cell_fractions, label)
                cell.view_fault = view_fault
                cell.is_interrupted |= is_interrupted
            self._trackers[section_index].update_cells(indices)
        min_index = get_cell_index(nozzles_m - RETAINED_BEHIND_M)
        while (oldest_index := next(iter(self.cells))) < min_index:
            del self.cells[oldest_index]

    def add_verdict(self, verdict: FrameEvidence, weights: Array, nozzles_m: float) -> None:
        """Record the second stage's evidence about a frame that `add_frame` has had.

        Args:
            weights: Sections × slices × the first stage's weight inside the crops, and in all.
        """
        self.revision += 1
        channels = np.concatenate([verdict.evidence, weights], axis=-1)
        indices, fractions = self._resample_to_cells(channels, nozzles_m)
        for section_index, section_fractions in enumerate(fractions.tolist()):
            for index, values in zip(indices, section_fractions, strict=True):
                cover, uncertainty, treated, untreated, examined_weight, total_weight = values
                if index not in self.cells or not examined_weight:
                    continue
                cell = self.cells[index][section_index]
                cell.verdict = cell.verdict or CellVerdict()
                certain_fraction = max(1 - uncertainty / cover, 0.0) if cover else 1.0
                cell.verdict.replaced_fraction += certain_fraction * examined_weight / total_weight
                cell.verdict.treated += treated
                cell.verdict.untreated += untreated
                if untreated:
                    cell.verdict.label = verdict.labels[section_index]

    def _add_observation(self, cell: Cell, fractions: Sequence[float], label: str | None) -> None:
        cover, uncertainty, treated, untreated = fractions
        if not cell.observation_count:
            cell.first_cover = cover
        cell.last_cover = cover
        cell.observation_count += 1
        cell.cover += cover
        cell.uncertainty += min(uncertainty, cover)
        cell.treated += treated
        cell.untreated += untreated
        if cover >= self._gap_cover:
            cell.foliage_observation_count += 1
        elif uncertainty >= MIN_UNRECOGNISED_COVER:
            cell.unrecognised_observation_count += 1
        min_area = self._min_severity * max(cover, THIN_COVER)
        if treated >= min_area:
            cell.treated_observation_count += 1
        if untreated >= min_area:
            cell.untreated_observation_count += 1
            cell.label = label

    def _has_foliage_vanished(self, indices: range, fractions: Array) -> bool:
        """Return whether any band lacks most of the foliage that should still be in view."""
        if self._previous_start_index is None:
            return False
        # With a wrong view length, the rearmost cells may already have left the view.
        skipped_count = abs(indices.start - self._previous_start_index) + 1
        for section_index, cover in enumerate(fractions[..., 0].sum(axis=1).tolist()):
            expected_cover = sum(
                self.cells[index][section_index].last_cover for index in indices[skipped_count:]
            )
            if (
                expected_cover >= MIN_VANISHING_COVER * len(indices)
                and cover < VANISHED_RATIO * expected_cover
            ):
                return True
        return False

    def _resample_to_cells(self, evidence: Array, nozzles_m: float) -> tuple[range, Array]:
        """Return the cells in view, and `evidence` with those cells in place of its slices."""
        indices, rear_m = self._locate_view(nozzles_m)
        starts = (
            np.arange(indices.start, indices.stop) * CELL_M - rear_m
        ) / self.camera.view_length_m
        ends = starts + CELL_M / self.camera.view_length_m
        return indices, compute_overlap_weights(starts, ends, evidence.shape[1]) @ evidence

    def _locate_view(self, nozzles_m: float) -> tuple[range, float]:
        """Return the cells whose centres are in view, and the position of the view's rear edge."""
        rear_m = nozzles_m + self.camera.ahead_of_nozzles_m - self.camera.view_length_m / 2
        start = get_cell_index(rear_m + CELL_M / 2)
        stop = get_cell_index(rear_m + self.camera.view_length_m + CELL_M / 2)
        return range(start, stop), rear_m
