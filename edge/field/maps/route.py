"""Where on the ground each section's stretches lie."""

from __future__ import annotations

import numpy as np

from edge.arrays import Array
from edge.field.maps.timeline import Timeline
from edge.position.plane import TangentPlane

MAX_FIX_GAP_M = 10.0  # between two fixes; stretches in a longer gap get no position
HEADING_BASELINE_M = 3.0


class Route:
    """The antenna's position as a function of the distance driven."""

    def __init__(self, timeline: Timeline, antenna_ahead_m: float) -> None:
        lat, lon = timeline.fixes.values
        distances_m = (
            timeline.distance_m.interpolate_values(timeline.fixes.times_s) + antenna_ahead_m
        )
        # Fixes at a standstill wander, and those in reverse are not along the row.
        self._distances_m, indices = np.unique(distances_m.round(2), return_index=True)
        self._plane = TangentPlane(lat[0], lon[0]) if len(indices) > 1 else None
        self._points_m = np.empty((2, 0))
        if self._plane:
            self._points_m = np.array(self._plane.to_metres(lat[indices], lon[indices]))

    def compute_corners(self, edges_m: Array, offset_m: float, width_m: float) -> Array:
        """Return (stretches, 4, 2) as longitude and latitude, or NaN without a fix.

        The corners run anticlockwise from the rear left.
        """
        if self._plane is None:
            return np.full((len(edges_m) - 1, 4, 2), np.nan)
        covered_m = edges_m.clip(self._distances_m[0], self._distances_m[-1])
        forward = self._interpolate_points(covered_m + HEADING_BASELINE_M / 2)
        forward -= self._interpolate_points(covered_m - HEADING_BASELINE_M / 2)
        forward /= np.hypot(*forward).clip(min=1e-9)
        rightward = forward[::-1] * [[1], [-1]]
        points_m = self._interpolate_points(covered_m) + forward * (edges_m - covered_m)
        next_fix = np.searchsorted(self._distances_m, covered_m).clip(1, len(self._distances_m) - 1)
        is_known = np.diff(self._distances_m)[next_fix - 1] <= MAX_FIX_GAP_M
        is_known &= abs(edges_m - covered_m) <= MAX_FIX_GAP_M / 2
        is_jump = np.hypot(*np.diff(points_m)) > 2 * np.diff(edges_m) + 1  # as after reversing
        left = points_m + rightward * (offset_m - width_m / 2)
        right = points_m + rightward * (offset_m + width_m / 2)
        east_m, north_m = np.stack([left[:, :-1], right[:, :-1], right[:, 1:], left[:, 1:]], -1)
        corners = np.stack(self._plane.to_degrees(east_m, north_m)[::-1], axis=-1)
        corners[~(is_known[:-1] & is_known[1:]) | is_jump] = np.nan
        return corners

    def _interpolate_points(self, distances_m: Array) -> Array:
        return np.array(
            [np.interp(distances_m, self._distances_m, axis) for axis in self._points_m]
        )
