"""Decides which cells without foliage are real gaps.

Not seeing foliage proves nothing. A gap starts at the end of foliage that was tracked across the
view, so that its edge moved with the ground. It lasts until the view is interrupted, something like
foliage appears, or `max_gap_m` has passed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from edge.config import count_cells
from edge.control.cell import NOT_SEEN, Cell, GapStatus

EDGE_WINDOW_VIEWS = 1.5  # length of the foliage before an edge that is assessed
MIN_EDGE_COVER = 0.04  # mean over that window
NOISE_COVER = 0.015
# Of the covers in the first and last observation. A view length that is 40% wrong gives 0.7.
MIN_TRACKED_RATIO = 0.4
MAX_UNRECOGNISED_FRACTION = 0.25  # of a cell's observations
FAULT_WINDOW_CELLS = 30
MIN_FAULT_CELLS = 15  # within that window

VANISHED = GapStatus("vanished")
UNRECOGNISED = GapStatus("unrecognised")
TOO_LONG = GapStatus("too_long")


class GapTracker:
    """Maintains `Cell.gap_status` for the section at `section_index` in `cells`."""

    def __init__(
        self,
        cells: Mapping[int, Sequence[Cell]],
        section_index: int,
        view_length_m: float,
        max_gap_m: float,
    ) -> None:
        self._cells = cells
        self._section_index = section_index
        self._window_cell_count = count_cells(EDGE_WINDOW_VIEWS * view_length_m)
        self._max_gap_cell_count = count_cells(max_gap_m)
        self.fault: str | None = None  # a refusal or view fault that persists

    def update_cells(self, indices: range) -> None:
        """Recompute the cells at `indices`, which the last frame showed."""
        previous = self._get_cell(indices.start - 1)
        status = previous.gap_status if previous else NOT_SEEN
        for index in indices:
            cell = self._cells[index][self._section_index]
            if (
                previous
                and previous.foliage_observation_count
                and not cell.foliage_observation_count
            ):
                status = self._classify_edge(index) or status
            status = self._advance_status(status, index, cell)
            cell.gap_status = status
            previous = cell
        is_too_long = status == TOO_LONG and not cell.foliage_observation_count
        self.fault = status.refusal if is_too_long else self._find_persistent_fault(indices.start)

    def _advance_status(self, status: GapStatus, index: int, cell: Cell) -> GapStatus:
        if cell.is_interrupted:
            return VANISHED
        if cell.has_appearance_fault:
            return GapStatus(cell.view_fault)
        if cell.foliage_observation_count or status.refusal:
            return status
        if cell.unrecognised_observation_count > MAX_UNRECOGNISED_FRACTION * cell.observation_count:
            return UNRECOGNISED
        if index - status.start_index < self._max_gap_cell_count:
            return status
        # The part of the gap that the nozzles have not yet passed is refused too.
        for earlier_cell in self._get_cells(status.start_index, index):
            earlier_cell.gap_status = TOO_LONG
        return TOO_LONG

    def _classify_edge(self, index: int) -> GapStatus | None:
        """Return the status that the foliage before `index` implies, or None if it is sparse."""
        window = self._get_cells(index - self._window_cell_count, index)
        first_cover = sum(cell.first_cover for cell in window) / self._window_cell_count
        last_cover = sum(cell.last_cover for cell in window) / self._window_cell_count
        low_cover, high_cover = sorted((first_cover, last_cover))
        if high_cover >= NOISE_COVER and low_cover < MIN_TRACKED_RATIO * high_cover:
            return VANISHED
        if low_cover < MIN_EDGE_COVER:
            return None
        tracked_cover = 0.0
        refusal = VANISHED
        for cell in window:
            if cell.is_interrupted:
                tracked_cover = 0.0
            elif cell.view_fault:
                refusal = GapStatus(cell.view_fault)
            else:
                tracked_cover += min(cell.first_cover, cell.last_cover) / self._window_cell_count
        if tracked_cover < MIN_TRACKED_RATIO * low_cover:
            return refusal
        return GapStatus(None, index)

    def _find_persistent_fault(self, stop_index: int) -> str | None:
        """Return the commonest fault of the cells before `stop_index`, if many have one."""
        causes = [
            cell.view_fault if cell.foliage_observation_count else cell.gap_status.refusal
            for cell in self._get_cells(stop_index - FAULT_WINDOW_CELLS, stop_index)
        ]
        faults = [cause for cause in causes if cause]
        return Counter(faults).most_common(1)[0][0] if len(faults) >= MIN_FAULT_CELLS else None

    def _get_cell(self, index: int) -> Cell | None:
        cells = self._cells.get(index)
        return cells[self._section_index] if cells else None

    def _get_cells(self, start: int, stop: int) -> list[Cell]:
        all_cells = map(self._cells.get, range(start, stop))
        return [cells[self._section_index] for cells in all_cells if cells]
