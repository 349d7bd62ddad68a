"""Drive the controller along a path with RTK fixes, and record where its spray lands."""

import json
import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from pyproj import Transformer

from edge.control.commands import Command
from edge.control.controller import Controller
from edge.control.events import AppliedReport, SpeedReading
from edge.field.geodata.loading import load_field_maps
from edge.simulation.example import create_example_config

# Metres east and north of a point, by PROJ and not by the code under test.
_TO_DEGREES = Transformer.from_crs("+proj=aeqd +lat_0=46.5 +lon_0=6.6 +ellps=WGS84", "OGC:CRS84")
KMH = 7.5
ANTENNA_AHEAD_M = 3.0
TICK_S = 0.05
BOOM = [
    {"name": "left", "width_m": 2, "lag_s": 0.05},
    {"name": "right", "width_m": 2, "lag_s": 0.4},
]


def to_lon_lat(points_m):
    return np.column_stack(_TO_DEGREES.transform(*np.array(points_m, float).T)).tolist()


def create_ring(west_m, south_m, east_m, north_m):
    corners = [(west_m, south_m), (east_m, south_m), (east_m, north_m), (west_m, north_m)]
    return to_lon_lat([*corners, corners[0]])


def write_geojson(path, *polygons, properties=None):
    """Write `polygons`, each a list of rings, with one of `properties` for each."""
    features = [
        {
            "type": "Feature",
            "properties": feature_properties,
            "geometry": {"type": "Polygon", "coordinates": rings},
        }
        for rings, feature_properties in zip(
            polygons, properties or [{}] * len(polygons), strict=True
        )
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def create_field_config(field, **changes):
    speed = {"source": "gpsd", "antenna_ahead_of_nozzles_m": ANTENNA_AHEAD_M}
    return create_example_config(**{"field": field, "speed": speed, "sections": BOOM} | changes)


@dataclass(frozen=True)
class Tick:
    nozzles_m: float  # along the path
    command: Command
    faults: dict
    may_override: bool


def drive_path(config, waypoints_m, mode="uniform", outage_m=(0, 0), events_by_m=None, **receiver):
    """Return a Tick for each heartbeat while the nozzles follow `waypoints_m`.

    `receiver` may set `is_rtk`, and `reports`: a function of the distance that gives the master
    switch's position, or None for no report.
    """
    controller = Controller(config, "run", mode, None, load_field_maps(config))
    pending_events = sorted((events_by_m or {}).items())
    rng = np.random.default_rng(0)
    ticks = []
    for step, (distance_m, point_m, forward) in enumerate(_sample_path(waypoints_m), 1):
        now_s = step * TICK_S
        while pending_events and pending_events[0][0] <= distance_m:
            controller.handle_event(pending_events.pop(0)[1](now_s))
        if step % 2 and not outage_m[0] <= distance_m < outage_m[1]:
            [(lon, lat)] = to_lon_lat(
                [point_m + ANTENNA_AHEAD_M * forward + rng.normal(0, 0.02, 2)]
            )
            heading_deg = math.degrees(math.atan2(*forward)) + rng.normal(0, 0.3)
            is_rtk = receiver.get("is_rtk", True)
            controller.handle_event(SpeedReading(now_s, KMH, heading_deg, lat, lon, is_rtk))
        master = receiver.get("reports", lambda _: None)(distance_m)
        if ticks and step % 4 == 0 and master is not None:
            flows = {}
            for index, section in enumerate(config.sections):
                lagged = ticks[max(len(ticks) - round(section.lag_s / TICK_S), 0)].command
                flows[section.name] = lagged.sections[index].flow_l_min if master else 0.0
            controller.handle_event(
                AppliedReport(now_s, "run", ticks[-1].command.seq, master, flows)
            )
        state = controller.tick(now_s, force=True)
        ticks.append(Tick(distance_m, state.command, dict(state.faults), state.may_override_field))
    return ticks


def find_switches_m(config, ticks, index):
    """Return where along the path the spray of section `index` starts or stops."""
    lag_m = config.sections[index].lag_s * KMH / 3.6
    return [
        tick.nozzles_m + lag_m
        for previous, tick in pairwise(ticks)
        if previous.command.sections[index].on != tick.command.sections[index].on
    ]


def get_tick(ticks, distance_m):
    return min(ticks, key=lambda tick: abs(tick.nozzles_m - distance_m))


def _sample_path(waypoints_m):
    start_m = 0.0
    distance_m = 0.0
    for first, second in pairwise(np.array(waypoints_m, float)):
        length_m = math.dist(first, second)
        forward = (second - first) / length_m
        while distance_m < start_m + length_m:
            yield distance_m, first + (distance_m - start_m) * forward, forward
            distance_m += TICK_S * KMH / 3.6
        start_m += length_m
