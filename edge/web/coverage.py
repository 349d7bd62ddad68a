"""The track that the cab page draws as coverage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from edge.arrays import Array
from edge.position.plane import TangentPlane

STEP_M = 1.0
MAX_POINTS = 200_000
# One letter for each section's coverage. pages/cab_map.js gives each its colour.
NOT_SPRAYED = "n"
CODE_BY_REASON = {"disease": "d", "clean": "c", "camera_fault": "f", "speed_lost": "f"}
BASE_RATE = "b"


class TrackPoint(NamedTuple):
    distance_m: float
    east_m: float | None  # None without a fix
    north_m: float | None
    section_codes: str


class CoverageTrack:
    def __init__(self) -> None:
        self.points: list[TrackPoint] = []
        self._plane: TangentPlane | None = None

    def project_line(self, lat_lon: Array) -> list[list[float]]:
        """Convert (N, 2) degrees to the track's metres east and north."""
        self._plane = self._plane or TangentPlane(*lat_lon[0].tolist())
        return np.column_stack(self._plane.to_metres(*lat_lon.T)).round(1).tolist()

    def add_state(self, state: Mapping[str, Any]) -> None:
        """Append a point for the daemon's `state` if the machine has moved STEP_M."""
        points = self.points
        if len(points) >= MAX_POINTS or (
            points and state["distance_m"] - points[-1].distance_m < STEP_M
        ):
            return
        east_m = north_m = None
        if state["fix"]:
            self._plane = self._plane or TangentPlane(*state["fix"])
            east_m, north_m = (round(metres, 2) for metres in self._plane.to_metres(*state["fix"]))
        codes = "".join(
            CODE_BY_REASON.get(section["reason"], BASE_RATE)
            if section["rate_l_ha"] and state["receiver"] != "master_off"
            else NOT_SPRAYED
            for section in state["sections"]
        )
        points.append(TrackPoint(round(state["distance_m"], 1), east_m, north_m, codes))
