"""Plan a straight route across a field, and compute its GNSS fixes and ground truth."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from numpy.random import Generator

from edge.arrays import Array
from edge.config import Config
from edge.position.field_map import FieldMap
from edge.position.offsets import compute_section_offset_m
from edge.position.plane import TangentPlane
from edge.simulation.world import STEP_M

HEADLAND_M = 15.0  # driven before the first line and after the last
CANDIDATE_COUNT = 15  # parallel routes tried along each axis of the field
POSITION_NOISE_M = 0.02  # standard deviations of an RTK fixed solution
HEADING_NOISE_DEG = 0.3


@dataclass(frozen=True)
class SimulatedRoute:
    """The path of the centre of the nozzles, in metres east and north on `plane`."""

    field_map: FieldMap
    plane: TangentPlane
    start_m: Array
    forward: Array  # unit vector
    length_m: float

    def compute_points_m(self, distances_m: Array, right_m: float = 0.0) -> Array:
        """Return (N, 2) points at `distances_m` along the route, `right_m` to its right."""
        right = np.array([self.forward[1], -self.forward[0]])
        return np.asarray(self.start_m + right_m * right + distances_m[:, None] * self.forward)

    def sample_fixes(self, distances_m: Array, rng: Generator) -> Array:
        """Return (N, 3): the noisy heading, latitude and longitude at each of `distances_m`."""
        points_m = self.compute_points_m(distances_m)
        points_m = points_m + rng.normal(0, POSITION_NOISE_M, points_m.shape)
        heading_deg = math.degrees(math.atan2(*self.forward))
        headings_deg = rng.normal(heading_deg, HEADING_NOISE_DEG, len(distances_m)) % 360
        return np.column_stack([headings_deg, *self.plane.to_degrees(*points_m.T)])


class FieldTruth:
    """What the field prescribes along `route`. Arrays are sections × steps of STEP_M.

    Attributes:
        is_sprayable: Inside the boundary, outside every exclusion, and not prescribed 0.
        base_l_ha: The prescribed rate, or the config's base rate where there is none.
    """

    def __init__(self, config: Config, route: SimulatedRoute, step_count: int) -> None:
        assert config.rates is not None
        self._field_map = route.field_map
        distances_m = (np.arange(step_count) + 0.5) * STEP_M
        offsets_m = [compute_section_offset_m(config, section) for section in config.sections]
        self._points_m = np.array(
            [route.compute_points_m(distances_m, offset_m) for offset_m in offsets_m]
        )
        prescribed_l_ha = np.array(
            [self._field_map.get_rates_l_ha(points_m) for points_m in self._points_m]
        )
        is_inside = np.array(
            [self._field_map.is_sprayable(points_m) for points_m in self._points_m]
        )
        self.is_sprayable = is_inside & (prescribed_l_ha != 0)
        local_l_ha = np.nan_to_num(prescribed_l_ha, nan=config.rates.base_l_ha)
        self.base_l_ha = local_l_ha.clip(max=config.rates.highest_l_ha)

    def measure_line_distances_m(self, mask: Array) -> Array:
        """Return the distance to the nearest line where `mask` is set, and 0 elsewhere."""
        area = _get_area(self._field_map)
        distances_m = np.zeros(mask.shape)
        for section, is_sprayable in enumerate(self.is_sprayable):
            steps = np.flatnonzero(mask[section])
            # The edge of a zone that is prescribed 0 is a line too, known only along the route.
            crossings = np.array([-np.inf, *(np.flatnonzero(np.diff(is_sprayable)) + 0.5), np.inf])
            next_indices = np.searchsorted(crossings, steps)
            along_steps = np.minimum(
                crossings[next_indices] - steps, steps - crossings[next_indices - 1]
            )
            points = shapely.points(self._points_m[section, steps])
            across_m = shapely.distance(shapely.boundary(area), points)  # NaN without an area
            distances_m[section, steps] = np.fmin(along_steps * STEP_M, across_m)
        return distances_m


def plan_route(field_map: FieldMap, max_length_m: float) -> SimulatedRoute | None:
    """Return the straight pass that crosses the most lines, or None without any geometry."""
    plane = field_map.plane
    if plane is None:
        return None
    area = _get_area(field_map)
    if area is None:
        assert field_map.rate_map is not None
        west_deg, south_deg, east_deg, north_deg = field_map.rate_map.bounds
        area = shapely.box(
            *plane.to_metres(south_deg, west_deg), *plane.to_metres(north_deg, east_deg)
        )
    corners_m = shapely.get_coordinates(shapely.oriented_envelope(area))
    sides_m = sorted((corners_m[1] - corners_m[0], corners_m[3] - corners_m[0]), key=np.linalg.norm)
    fractions = (np.arange(CANDIDATE_COUNT) + 0.5) / CANDIDATE_COUNT
    candidates = []
    for across_m, along_m in (sides_m, sides_m[::-1]):
        forward = along_m / np.linalg.norm(along_m)
        for fraction in sorted(fractions, key=lambda value: abs(value - 0.5)):
            origin_m = corners_m[0] + fraction * across_m
            line = shapely.LineString([origin_m - forward, origin_m + along_m + forward])
            crossings = shapely.get_coordinates(shapely.intersection(line, area.boundary))
            if not len(crossings):
                continue
            crossings_m = (crossings - origin_m) @ forward
            first_m = crossings_m.min() - HEADLAND_M
            length_m = min(float(crossings_m.max() + HEADLAND_M - first_m), max_length_m)
            route = SimulatedRoute(
                field_map, plane, origin_m + first_m * forward, forward, length_m
            )
            candidates.append((np.count_nonzero(crossings_m < first_m + length_m), route))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _get_area(field_map: FieldMap) -> Any:
    return field_map.excluded if field_map.allowed is None else field_map.allowed
