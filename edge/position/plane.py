"""Project latitude and longitude onto a local tangent plane, which is accurate over a farm."""

from __future__ import annotations

import math
from typing import Any

# WGS 84
EQUATORIAL_RADIUS_M = 6_378_137.0
ECCENTRICITY_SQUARED = 6.69438e-3


class TangentPlane:
    """The plane at `lat` and `lon`. Its methods take scalars or arrays."""

    def __init__(self, lat: float, lon: float) -> None:
        self.lat = lat
        self.lon = lon
        curvature_factor = 1 - ECCENTRICITY_SQUARED * math.sin(math.radians(lat)) ** 2
        # The length of one degree along each axis.
        self.lat_m = (
            math.radians(EQUATORIAL_RADIUS_M) * (1 - ECCENTRICITY_SQUARED) / curvature_factor**1.5
        )
        self.lon_m = (
            math.radians(EQUATORIAL_RADIUS_M) * math.cos(math.radians(lat)) / curvature_factor**0.5
        )

    def to_metres(self, lat: Any, lon: Any) -> tuple[Any, Any]:
        return ((lon - self.lon + 180) % 360 - 180) * self.lon_m, (lat - self.lat) * self.lat_m

    def to_degrees(self, east_m: Any, north_m: Any) -> tuple[Any, Any]:
        """Return the latitude and longitude of the point."""
        return self.lat + north_m / self.lat_m, self.lon + east_m / self.lon_m
