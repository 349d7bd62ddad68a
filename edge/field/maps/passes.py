"""The data that every map output is made from."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.config import Camera, Config
from edge.field.entries import PhotoEntry
from edge.perception.segmentation.scale import GBT

UNDATED = "date unknown"


@dataclass(frozen=True)
class StretchArrays:
    """N consecutive stretches of row, for each of S sections."""

    edges_m: Array  # (N + 1,), from the run's start
    row: Array  # (N,), counted from 1 in each run; 0 in a turn
    row_start_m: Array  # (N,), where that row starts
    is_reported: Array  # (N,), whether the receiver reported its flows
    cover: Array  # (S, N), NaN where unseen
    severity_pct: Array  # (S, N), NaN where unseen or without foliage
    treatable_pct: Array  # (S, N)
    litres: Array  # (S, N)
    rate_l_ha: Array  # (S, N)
    peak_l_ha: Array  # (S, N), the highest commanded rate
    corners: Array  # (S, N, 4, 2), as `Route.compute_corners` gives them

    @property
    def has_position(self) -> Array:
        """(N,), whether the stretch has coordinates."""
        return np.isfinite(self.corners[0, :, 0, 0])

    @property
    def lengths_m(self) -> Array:
        return np.diff(self.edges_m)


@dataclass(frozen=True)
class ApplicationTotals:
    """The totals of a pass, for the spray record."""

    start_time: datetime | None  # of the first flow, or of the first movement if there was none
    end_time: datetime | None
    area_ha: float
    used_l: float
    unreported_l: float
    uniform_l: float


@dataclass(frozen=True)
class EvidencePhoto:
    entry: PhotoEntry
    path: Path


@dataclass(frozen=True)
class Pass:
    """A part of one run, under one job and on one date."""

    machine: str
    run: str
    date: str
    job: str
    block: str
    config: Config  # with the job applied
    stretches: StretchArrays
    application: ApplicationTotals
    bundle_hashes: list[str]
    photos: list[EvidencePhoto]  # highest severity first

    def get_section_indices(self, camera: Camera) -> list[int]:
        sections = self.config.sections
        return [index for index, section in enumerate(sections) if section.camera == camera.name]

    def compute_grades(self) -> Array:
        """Return (S, N) grades on the GB/T scale: 0 up to `disease_pct`, NaN with no severity."""
        return GBT.compute_grades(self.stretches.severity_pct, self.config.disease_pct)


def get_date_order(date: str) -> tuple[bool, str]:
    """Return a sort key that puts UNDATED before every date."""
    return date != UNDATED, date
