"""What the report lists for a pass: rows, diseased spans, unseen spans and photo locations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from edge.arrays import Array
from edge.field.maps.passes import Pass
from edge.perception.segmentation.scale import GBT


@dataclass(frozen=True)
class Location:
    """A point on one stretch of a pass."""

    pass_: Pass
    section_index: int
    stretch_index: int
    fraction: float  # along the stretch; outside 0 to 1 beyond the pass's ends

    @property
    def row(self) -> int:
        return int(self.pass_.stretches.row[self.stretch_index])

    @property
    def along_row_m(self) -> float:
        stretches = self.pass_.stretches
        start_m, end_m = stretches.edges_m[self.stretch_index : self.stretch_index + 2]
        distance_m = start_m + self.fraction * (end_m - start_m)
        return max(float(distance_m - stretches.row_start_m[self.stretch_index]), 0.0)

    @property
    def lon_lat(self) -> tuple[float, float] | None:
        lon, lat = self.interpolate_point(self.pass_.stretches.corners)
        return (float(lon), float(lat)) if np.isfinite(lat) else None

    def interpolate_point(self, corners: Array) -> Array:
        """Return the point in the coordinates of `corners`, which is (S, N, 4, 2)."""
        quad = corners[self.section_index, self.stretch_index]
        rear = quad[:2].mean(axis=0)
        front = quad[2:].mean(axis=0)
        return np.asarray(rear + self.fraction * (front - rear))


@dataclass(frozen=True)
class RowSummary:
    row: int
    camera: str
    length_m: float
    incidence_pct: float
    mean_severity_pct: float
    disease_index: float


@dataclass(frozen=True)
class DiseasedSpan:
    location: Location  # of its highest severity
    camera: str
    length_m: float
    severity_pct: float


@dataclass(frozen=True)
class UnseenSpan:
    location: Location  # of its start
    section: str
    length_m: float


def summarize_rows(pass_: Pass) -> list[RowSummary]:
    """Return a summary for each row and camera, since a row's two sides are other foliage."""
    stretches = pass_.stretches
    grades = pass_.compute_grades()
    lengths_m = np.bincount(stretches.row, stretches.lengths_m)
    summaries = []
    for camera in pass_.config.cameras:
        sections = pass_.get_section_indices(camera)
        is_graded = np.isfinite(grades[sections])
        rows = np.broadcast_to(stretches.row, is_graded.shape)[is_graded]
        camera_grades = grades[sections][is_graded]
        counts = np.bincount(rows)
        diseased_counts = np.bincount(rows, camera_grades > 0)
        grade_sums = np.bincount(rows, camera_grades)
        severity_sums = np.bincount(rows, stretches.severity_pct[sections][is_graded])
        summaries += [
            RowSummary(
                row=int(row),
                camera=camera.name,
                length_m=lengths_m[row],
                incidence_pct=100 * diseased_counts[row] / counts[row],
                mean_severity_pct=severity_sums[row] / counts[row],
                disease_index=GBT.compute_disease_index(grade_sums[row] / counts[row]),
            )
            for row in np.flatnonzero(counts[1:]) + 1
        ]
    return sorted(summaries, key=lambda summary: summary.row)


def find_diseased_spans(pass_: Pass) -> Iterator[DiseasedSpan]:
    """Yield each camera's runs of consecutive diseased stretches within a row."""
    stretches = pass_.stretches
    for camera in pass_.config.cameras:
        if not (sections := pass_.get_section_indices(camera)):
            continue
        severity_pct = np.nan_to_num(stretches.severity_pct[sections])
        is_diseased = severity_pct.max(axis=0) >= pass_.config.disease_pct
        for start, end in _find_spans(np.where(is_diseased, stretches.row + 1, 0)):
            section, offset = divmod(int(severity_pct[:, start:end].argmax()), end - start)
            yield DiseasedSpan(
                location=Location(pass_, sections[section], start + offset, 0.5),
                camera=camera.name,
                length_m=stretches.edges_m[end] - stretches.edges_m[start],
                severity_pct=float(severity_pct[section, start + offset]),
            )


def find_unseen_spans(pass_: Pass) -> Iterator[UnseenSpan]:
    """Yield the runs of stretches that the camera of a section did not see."""
    edges_m = pass_.stretches.edges_m
    for index, section in enumerate(pass_.config.sections):
        if section.camera is None:
            continue
        for start, end in _find_spans(np.isnan(pass_.stretches.cover[index]).astype(int)):
            location = Location(pass_, index, start, 0.0)
            yield UnseenSpan(location, section.name, edges_m[end] - edges_m[start])


def locate_photo(pass_: Pass, camera_name: str, distance_m: float) -> Location:
    """Return where the frame of `camera_name` was centred, `distance_m` into the run."""
    edges_m = pass_.stretches.edges_m
    index = int(np.clip(np.searchsorted(edges_m, distance_m) - 1, 0, len(edges_m) - 2))
    cameras = [section.camera for section in pass_.config.sections]
    section_index = cameras.index(camera_name) if camera_name in cameras else 0
    fraction = (distance_m - edges_m[index]) / (edges_m[index + 1] - edges_m[index])
    return Location(pass_, section_index, index, float(fraction))


def _find_spans(labels: Array) -> list[tuple[int, int]]:
    """Return the start and end index of each run of equal, non-zero `labels`."""
    changes = np.flatnonzero(np.diff(labels, prepend=0, append=0)).tolist()
    return [(start, end) for start, end in pairwise(changes) if labels[start]]
