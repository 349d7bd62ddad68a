"""The antenna's position and heading between GNSS fixes."""

from __future__ import annotations

import math

from edge.control.events import SpeedReading
from edge.control.odometer import SPEED_TIMEOUT_S, Odometer
from edge.position.plane import TangentPlane

MIN_COURSE_BASELINE_M = 0.5  # for a receiver that sends no course


class PositionTracker:
    """Holds the last fix, and the distance driven since."""

    def __init__(self) -> None:
        self.lat_lon: tuple[float, float] | None = None
        self.forward: tuple[float, float] | None = None  # east and north, of length 1
        self.is_rtk = False
        self.travel_m = 0.0
        self._fix_s = -math.inf
        self._updated_s = 0.0
        self._course_origin: TangentPlane | None = None

    def add_reading(self, reading: SpeedReading, odometer: Odometer) -> None:
        """Call after `odometer` has taken `reading`."""
        if reading.lat is None or reading.lon is None or reading.at_s < self._fix_s:
            return
        if not (abs(reading.lat) <= 90 and abs(reading.lon) <= 180):
            return
        self.lat_lon = reading.lat, reading.lon
        self.is_rtk = reading.is_rtk
        self.travel_m = 0.0
        self._fix_s = self._updated_s = reading.at_s
        if odometer.stopped:  # the course is noise at rest, and points backwards in reverse
            self._course_origin = None
        elif reading.heading_deg is not None and math.isfinite(reading.heading_deg):
            heading = math.radians(reading.heading_deg)
            self.forward = math.sin(heading), math.cos(heading)
            self._course_origin = None
        else:
            self._estimate_course(reading.lat, reading.lon)

    def update_position(self, now_s: float, odometer: Odometer) -> None:
        """Add the distance up to `now_s`, at the speed that control assumes."""
        if now_s > self._updated_s:
            self.travel_m += max(odometer.kmh, 0.0) / 3.6 * (now_s - self._updated_s)
            self._updated_s = now_s

    def has_fix(self, now_s: float) -> bool:
        return now_s - self._fix_s <= SPEED_TIMEOUT_S

    def _estimate_course(self, lat: float, lon: float) -> None:
        if self._course_origin:
            east_m, north_m = self._course_origin.to_metres(lat, lon)
            if (length_m := math.hypot(east_m, north_m)) < MIN_COURSE_BASELINE_M:
                return
            self.forward = east_m / length_m, north_m / length_m
        self._course_origin = TangentPlane(lat, lon)
