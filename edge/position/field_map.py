"""Where a machine may spray, and at what base rate. Pure."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import shapely

from edge.arrays import Array
from edge.position.plane import TangentPlane
from edge.position.rate_map import RateMap

OUTLINE_TOLERANCE_M = 0.1


class FieldMap:
    """Points are (N, 2) arrays of metres east and north on `plane`.

    Args:
        plane: None if the field has no geometry at all, as with overlap control alone.
        allowed: The boundary less the exclusions, or None without a boundary.
        excluded: The exclusions of a field that has no boundary, or None.
    """

    def __init__(
        self, plane: TangentPlane | None, allowed: Any, excluded: Any, rate_map: RateMap | None
    ) -> None:
        self.plane = plane
        self.allowed = allowed
        self.excluded = excluded
        self.rate_map = rate_map
        self._area = excluded if allowed is None else allowed
        self._lines = shapely.boundary(self._area)
        if self.has_lines:
            shapely.prepare([self._area, self._lines])
            vertices_m = shapely.get_coordinates(self._lines)[:2]
            self.is_near_line(vertices_m, 1.0)  # these build the indexes before the first tick
            self.is_sprayable(vertices_m)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle through the constructor, since a geometry is stored without its index."""
        return FieldMap, (self.plane, self.allowed, self.excluded, self.rate_map)

    @property
    def has_lines(self) -> bool:
        return self._area is not None

    def is_sprayable(self, points_m: Array) -> Array:
        """Return for each point whether it is inside the boundary and outside every exclusion."""
        if not self.has_lines:
            return np.ones(len(points_m), bool)
        is_inside = shapely.contains_xy(self._area, points_m[:, 0], points_m[:, 1])
        return np.asarray(~is_inside if self.allowed is None else is_inside)

    def is_near_line(self, points_m: Array, distance_m: float) -> bool:
        """Return whether a boundary or an exclusion's edge is within `distance_m` of any point."""
        if not self.has_lines:
            return False
        # Far from every line, the box test is up to 100 times faster than a distance.
        corners_m = *(points_m.min(axis=0) - distance_m), *(points_m.max(axis=0) + distance_m)
        if not shapely.intersects(self._lines, shapely.box(*corners_m)):
            return False
        return bool(shapely.dwithin(self._lines, shapely.multipoints(points_m), distance_m))

    def get_rates_l_ha(self, points_m: Array) -> Array:
        """Return the prescribed rate at each point, or NaN where there is none."""
        if self.rate_map is None or self.plane is None:
            return np.full(len(points_m), np.nan)
        lat, lon = self.plane.to_degrees(points_m[:, 0], points_m[:, 1])
        return self.rate_map.get_rates_l_ha(lon, lat)

    def compute_outlines(self) -> list[Array]:
        """Return each line, simplified for display, as (N, 2) latitudes and longitudes."""
        if self.plane is None or not self.has_lines:
            return []
        lines = shapely.get_parts(shapely.simplify(self._lines, OUTLINE_TOLERANCE_M))
        return [
            np.column_stack(self.plane.to_degrees(*shapely.get_coordinates(line).T))
            for line in lines
        ]

    def compute_distance_m(self, east_m: float, north_m: float) -> float:
        """Return the distance to the field's bounding box, or 0 if it has no geometry."""
        if self.has_lines:
            west_edge, south_edge, east_edge, north_edge = self._area.bounds
        elif self.rate_map and self.plane:
            west_deg, south_deg, east_deg, north_deg = self.rate_map.bounds
            west_edge, south_edge = self.plane.to_metres(south_deg, west_deg)
            east_edge, north_edge = self.plane.to_metres(north_deg, east_deg)
        else:
            return 0.0
        return math.hypot(
            max(west_edge - east_m, east_m - east_edge, 0),
            max(south_edge - north_m, north_m - north_edge, 0),
        )
