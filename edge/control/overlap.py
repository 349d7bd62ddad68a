"""Overlap control: which side of which row, or which ground, has had its dose."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from edge.config import Config

INDEX_CELL_M = 2.0
MAX_STRIP_M = 2.0
MAX_STEP_M = 1.5  # between two flow reports; what lies in a longer step counts as dry
MIN_AGE_M = 5.0  # a section must not close over its own current strip
MAX_AGE_S = 12 * 3600.0  # a dose from an earlier day never closes a section
END_TOLERANCE_M = 0.1  # bridges the wedge between two strips on a curve
CANOPY_TOLERANCE = 0.25  # of the row spacing, across the row
MIN_FACING_COSINE = 0.7
BOOM_SAMPLES = (-0.4, 0.0, 0.4)  # of a section's width; all must be covered
_GROUND = ("ground",)


@dataclass(frozen=True)
class SectionPose:
    """A section's spray centre in metres east and north, and the unit vector of its travel."""

    x: float
    y: float
    forward_x: float
    forward_y: float


@dataclass(frozen=True)
class _Footprint:
    layer: tuple[object, ...]  # sections with equal layers spray the same thing
    side: float  # -1 sprays a canopy on the left, 1 on the right, and 0 sprays downwards
    half_width_m: float
    sample_offsets_m: tuple[float, ...]


@dataclass(slots=True)
class _Strip:
    start: SectionPose
    footprint: _Footprint
    length_m: float
    distance_m: float  # the odometer's, at its end
    at_s: float


class SprayedArea:
    """Strips of reported flow, in a grid index."""

    def __init__(self, config: Config, offsets_m: Sequence[float]) -> None:
        self._footprints = list(_describe_footprints(config, offsets_m))
        self._index: dict[tuple[object, ...], list[_Strip]] = defaultdict(list)
        self._last_poses: list[SectionPose | None] = [None] * len(offsets_m)
        self._open_strips: list[_Strip | None] = [None] * len(offsets_m)
        self._last_flow_s = 0.0

    def add_report(
        self, at_s: float, distance_m: float, poses: Sequence[SectionPose | None]
    ) -> None:
        """Record one flow report. A pose is None for a section with no flow or no RTK fix."""
        if at_s - self._last_flow_s > MAX_AGE_S:
            self._index.clear()
        for section_index, pose in enumerate(poses):
            previous = self._last_poses[section_index]
            self._last_poses[section_index] = pose
            if not (pose and previous) or _measure_distance(previous, pose) > MAX_STEP_M:
                self._open_strips[section_index] = None
                continue
            strip = self._open_strips[section_index]
            if strip is None or _measure_distance(strip.start, pose) > MAX_STRIP_M:
                strip = _Strip(previous, self._footprints[section_index], 0.0, distance_m, at_s)
                self._open_strips[section_index] = strip
                self._insert_strip(strip)
            strip.length_m = _project_point(strip.start, pose.x, pose.y)[0]
            strip.distance_m = distance_m
            self._last_flow_s = at_s

    def is_sprayed(
        self, now_s: float, distance_m: float, section_index: int, pose: SectionPose
    ) -> bool:
        """Return whether all that `section_index` would spray at `pose` has had a dose."""
        footprint = self._footprints[section_index]
        for offset_m in footprint.sample_offsets_m:
            x = pose.x + offset_m * pose.forward_y
            y = pose.y - offset_m * pose.forward_x
            strips = self._index.get((footprint.layer, x // INDEX_CELL_M, y // INDEX_CELL_M), ())
            if not any(
                distance_m - strip.distance_m > MIN_AGE_M
                and now_s - strip.at_s < MAX_AGE_S
                and _is_same_side(strip, footprint, pose)
                and _contains_point(strip, x, y)
                for strip in strips
            ):
                return False
        return True

    def _insert_strip(self, strip: _Strip) -> None:
        """Index `strip` in every cell that it can grow into."""
        start = strip.start
        half_width_m = strip.footprint.half_width_m
        corners = [
            (
                start.x + along_m * start.forward_x + across_m * start.forward_y,
                start.y + along_m * start.forward_y - across_m * start.forward_x,
            )
            for along_m in (-END_TOLERANCE_M, MAX_STRIP_M + END_TOLERANCE_M)
            for across_m in (-half_width_m, half_width_m)
        ]
        cell_ranges = [
            range(int(min(values) // INDEX_CELL_M), int(max(values) // INDEX_CELL_M) + 1)
            for values in zip(*corners, strict=True)
        ]
        for cell in product(*cell_ranges):
            self._index[(strip.footprint.layer, *cell)].append(strip)


def _describe_footprints(config: Config, offsets_m: Sequence[float]) -> Iterator[_Footprint]:
    # Two cameras on one side may use the same band for different heights of the canopy.
    band_counts: Counter[object] = Counter()
    for section, offset_m in zip(config.sections, offsets_m, strict=True):
        if section.width_m:
            samples_m = tuple(fraction * section.width_m for fraction in BOOM_SAMPLES)
            yield _Footprint(_GROUND, 0, section.width_m / 2, samples_m)
        else:
            side = math.copysign(1, offset_m) if offset_m else 0
            band_counts[side, section.band] += 1
            layer = section.band, band_counts[side, section.band]
            yield _Footprint(layer, side, CANOPY_TOLERANCE * (config.row_spacing_m or 0), (0.0,))


def _is_same_side(strip: _Strip, footprint: _Footprint, pose: SectionPose) -> bool:
    if not (footprint.side or strip.footprint.side):
        return True
    cosine = strip.start.forward_x * pose.forward_x + strip.start.forward_y * pose.forward_y
    return cosine * footprint.side * strip.footprint.side > MIN_FACING_COSINE


def _contains_point(strip: _Strip, x: float, y: float) -> bool:
    along_m, across_m = _project_point(strip.start, x, y)
    is_alongside = -END_TOLERANCE_M <= along_m <= strip.length_m + END_TOLERANCE_M
    return is_alongside and abs(across_m) <= strip.footprint.half_width_m


def _project_point(pose: SectionPose, x: float, y: float) -> tuple[float, float]:
    """Return how far the point is ahead of `pose`, and to its right."""
    east_m = x - pose.x
    north_m = y - pose.y
    return (
        east_m * pose.forward_x + north_m * pose.forward_y,
        east_m * pose.forward_y - north_m * pose.forward_x,
    )


def _measure_distance(first: SectionPose, second: SectionPose) -> float:
    return math.hypot(second.x - first.x, second.y - first.y)
