"""The evidence about one section's band over one cell of the row map."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from edge.config import CELL_M, THIN_COVER
from edge.perception.camera_reports import STATIC
from edge.perception.severity import compute_severity_pct


@dataclass(frozen=True, slots=True)
class GapStatus:
    """Whether a cell without foliage would count as a gap."""

    refusal: str | None  # why it would not, or None
    start_index: int = 0  # of the gap's first cell, if there is no refusal


NOT_SEEN = GapStatus("not_seen")


@dataclass(slots=True)
class CellVerdict:
    """The sums of the second stage's verdicts, which never overlap.

    `replaced_fraction` is a fraction of the first stage's evidence. `treated` and `untreated` are
    fractions of the cell's area.
    """

    replaced_fraction: float = 0.0
    treated: float = 0.0
    untreated: float = 0.0
    label: str | None = None


@dataclass(slots=True)
class Cell:
    """Counts and sums over the frames that showed the cell."""

    observation_count: int = 0
    foliage_observation_count: int = 0
    unrecognised_observation_count: int = 0  # no foliage was found, but some may have been missed
    treated_observation_count: int = 0
    untreated_observation_count: int = 0
    cover: float = 0.0
    uncertainty: float = 0.0
    treated: float = 0.0
    untreated: float = 0.0
    label: str | None = None
    first_cover: float = 0.0
    last_cover: float = 0.0
    view_fault: str | None = None  # in the last observation
    is_interrupted: bool = False  # the view changed abruptly while it showed this cell
    gap_status: GapStatus = NOT_SEEN
    verdict: CellVerdict | None = None

    def merge_verdict(self, verdict: CellVerdict, min_severity_pct: float) -> Cell:
        """Return a copy in which `verdict` replaces the evidence that it covers.

        Args:
            min_severity_pct: The severity from which disease counts as observed.
        """
        kept_fraction = max(1 - verdict.replaced_fraction, 0.0)

        def merge_disease(area: float, count: int, verdict_area: float) -> tuple[float, int]:
            confirmed_area = verdict_area * self.observation_count
            merged_area = kept_fraction * area + confirmed_area
            if self.compute_severity_pct(confirmed_area) >= min_severity_pct:
                return merged_area, self.observation_count
            is_cleared = self.compute_severity_pct(merged_area) < min_severity_pct
            return merged_area, int(kept_fraction * count) if is_cleared else count

        merged = replace(self, uncertainty=kept_fraction * self.uncertainty, verdict=None)
        merged.label = verdict.label or self.label
        merged.treated, merged.treated_observation_count = merge_disease(
            self.treated, self.treated_observation_count, verdict.treated
        )
        merged.untreated, merged.untreated_observation_count = merge_disease(
            self.untreated, self.untreated_observation_count, verdict.untreated
        )
        return merged

    def compute_severity_pct(self, diseased_area: float) -> float:
        return compute_severity_pct(
            diseased_area, max(self.cover, THIN_COVER * self.observation_count)
        )

    @property
    def is_refused_gap(self) -> bool:
        return not self.foliage_observation_count and self.gap_status.refusal is not None

    @property
    def has_appearance_fault(self) -> bool:
        return self.view_fault not in (None, STATIC)


def get_cell_index(distance_m: float) -> int:
    return math.floor(distance_m / CELL_M + 1e-6)
