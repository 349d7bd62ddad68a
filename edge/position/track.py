"""Filters GNSS fixes: drops jumps, and infers reversing from the course. It has no clock."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from edge.config import STANDSTILL_KMH

METRES_PER_DEGREE = 111_320
POSITION_JUMP_M = 5.0  # beyond what the speed explains
SPEED_JUMP_KMH = 3.0
SPEED_JUMP_KMH_PER_S = 10.0
SETTLING_S = 3.0  # a position or speed that lasts this long is accepted
MIN_REVERSAL_DEG = 135.0
STEADY_DEG = 45.0
MAX_NOISE_KMH = 2.0  # the highest speed that a parked receiver reports
STEADY_M = 0.75  # a parked receiver does not hold one course for this distance
# Mistaking forward for reverse leaves a row unsprayed, so reversing must be slow and short.
MAX_REVERSE_KMH = 6.0
MAX_REVERSE_M = 15.0


@dataclass(frozen=True)
class Fix:
    kmh: float  # negative in reverse
    heading_deg: float | None = None
    lat: float | None = None
    lon: float | None = None
    is_rtk: bool = False  # an RTK fixed solution


class _TimedPosition(NamedTuple):
    at_s: float
    lat: float
    lon: float


class FixFilter:
    def __init__(self) -> None:
        self._previous_s = -math.inf
        self._previous_kmh = 0.0
        self._position: _TimedPosition | None = None
        self._forward_deg: float | None = None  # where the machine points
        self._course_deg: float | None = None
        self._steady_m = 0.0  # driven since the course last jumped
        self._is_reversing = False
        self._reversed_m = 0.0

    def filter_fix(self, at_s: float, fix: Fix) -> Fix | None:
        """Return `fix` with a signed speed, or None if no sprayer could have reached that speed."""
        elapsed_s = at_s - self._previous_s
        if elapsed_s > SETTLING_S:
            self._forward_deg = None
            self._course_deg = None
            self._is_reversing = False
            elapsed_s = 0.0
        elif abs(fix.kmh - self._previous_kmh) > SPEED_JUMP_KMH + SPEED_JUMP_KMH_PER_S * elapsed_s:
            return None
        self._previous_s = at_s
        self._previous_kmh = fix.kmh
        if self._has_jumped(at_s, fix):
            fix = replace(fix, lat=None, lon=None)
        if fix.kmh < STANDSTILL_KMH:  # the course is noise at a standstill
            self._course_deg = None
            return replace(fix, heading_deg=None)
        self._update_gear(fix, fix.kmh / 3.6 * elapsed_s)
        return replace(fix, kmh=-fix.kmh) if self._is_reversing else fix

    def _has_jumped(self, at_s: float, fix: Fix) -> bool:
        if fix.lat is None or fix.lon is None:
            return False
        if self._position and (elapsed_s := at_s - self._position.at_s) <= SETTLING_S:
            _, lat, lon = self._position
            north_deg = fix.lat - lat
            east_deg = ((fix.lon - lon + 180) % 360 - 180) * math.cos(math.radians(fix.lat))
            if (
                math.hypot(north_deg, east_deg) * METRES_PER_DEGREE
                > POSITION_JUMP_M + fix.kmh / 3.6 * elapsed_s
            ):
                return True
        self._position = _TimedPosition(at_s, fix.lat, fix.lon)
        return False

    def _update_gear(self, fix: Fix, step_m: float) -> None:
        """GNSS gives the course, so a course opposite to the last steady one means reversing."""
        if (course_deg := fix.heading_deg) is not None:
            previous_deg = self._course_deg
            is_steady = (
                previous_deg is not None
                and compute_angle_difference_deg(previous_deg, course_deg) < STEADY_DEG
            )
            self._steady_m = self._steady_m + step_m if is_steady else 0.0
            self._course_deg = course_deg
            if self._forward_deg is not None:
                self._is_reversing = (
                    compute_angle_difference_deg(self._forward_deg, course_deg) > MIN_REVERSAL_DEG
                )
        self._reversed_m = self._reversed_m + step_m if self._is_reversing else 0.0
        if fix.kmh > MAX_REVERSE_KMH or self._reversed_m > MAX_REVERSE_M:
            self._is_reversing = False
        is_moving = fix.kmh > MAX_NOISE_KMH or self._steady_m >= STEADY_M
        if self._course_deg is not None and is_moving:
            self._forward_deg = self._course_deg + (180 if self._is_reversing else 0)


def compute_angle_difference_deg(first_deg: float, second_deg: float) -> float:
    return abs((first_deg - second_deg + 180) % 360 - 180)
