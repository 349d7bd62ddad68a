"""Field logs of synthetic drives, through the real controller and the log's own rows."""

import sqlite3
from contextlib import closing

import numpy as np

from edge.control.controller import Controller
from edge.control.events import AppliedReport, FrameEvidence, SpeedReading
from edge.field.entries import IdleTick, WallClockEntry, to_row
from edge.field.log import _SCHEMA
from edge.position.plane import TangentPlane
from edge.simulation.example import create_example_config

PLANE = TangentPlane(46.5, 6.6)
SPEED_M_S = 1.5
TURN_M = 4.0


def create_machine_config(**changes):
    return create_example_config(
        **{"speed": {"source": "gpsd", "antenna_ahead_of_nozzles_m": 3}} | changes
    )


def compute_pose(along_m, row_m):
    """Return east, north and heading on rows that alternate north and south, joined by arcs."""
    lap, into_m = divmod(along_m, row_m + TURN_M)
    sign = 1 - 2 * (lap % 2)
    radius_m = TURN_M / np.pi
    angle = max(into_m - row_m, 0) / radius_m
    north_m = row_m * (lap % 2) + sign * (min(into_m, row_m) + radius_m * np.sin(angle))
    heading_deg = (180 * (lap % 2) + sign * np.degrees(angle)) % 360
    return radius_m * (2 * lap + 1 - np.cos(angle)), north_m, float(heading_deg)


def generate_drive_entries(
    config,
    seconds,
    row_m=30.0,
    diseased_span_m=(10, 16),
    camera_fault_span_m=(),
    master_off=None,
    gnss=True,
    events=(),
    fps=10,
):
    """Yield each entry with its time. Spans are drive metres; `diseased_span_m` has 20% mildew."""
    controller = Controller(config, "made-up")
    command = None
    events = list(events)
    for step in range(1, round(seconds * 2 * fps)):
        now_s = step / (2 * fps)
        nozzles_m = SPEED_M_S * now_s
        step_events = []
        while events and events[0].at_s <= now_s:
            step_events.append(events.pop(0))
        if step % (fps // 5) == 0:
            east, north, heading = compute_pose(
                nozzles_m + config.speed.antenna_ahead_of_nozzles_m, row_m
            )
            fix = map(float, (heading, *PLANE.to_degrees(east, north))) if gnss else ()
            step_events.append(SpeedReading(now_s, 3.6 * SPEED_M_S, *fix))
            if master_off and command:
                master = not master_off[0] <= nozzles_m < master_off[1]
                flows = {point.name: 0.9 * point.flow_l_min * master for point in command.sections}
                step_events.append(AppliedReport(now_s, command.run, command.seq, master, flows))
        for camera in config.cameras if step % 2 else ():
            at_m = nozzles_m + camera.ahead_of_nozzles_m + (np.arange(20) - 9.5) / 20
            evidence = np.zeros((len(config.get_camera_sections(camera)), 20, 4), np.float32)
            evidence[..., 0] = 0.5
            evidence[0, :, 2] = 0.1 * ((diseased_span_m[0] <= at_m) & (at_m < diseased_span_m[1]))
            if not (
                camera_fault_span_m
                and camera_fault_span_m[0] <= at_m.mean() < camera_fault_span_m[1]
            ):
                step_events.append(FrameEvidence(now_s, camera.name, now_s, evidence))
        for event in step_events:
            controller.handle_event(event)
            yield event.at_s, event
        sent = controller.tick(now_s).command
        command = sent or command
        yield now_s, sent or IdleTick(now_s)


def write_log(path, config, entries, date="2026-06-01", version=2, bundle_sha256="ab" * 32):
    metadata = {
        "run": "made-up" + path.stem * (date != "2026-06-01"),
        "mode": "auto",
        "bundle_sha256": bundle_sha256,
    }
    metadata["config"] = config.model_dump_json(exclude={"cameras": {"__all__": {"source"}}})
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            _SCHEMA + f"PRAGMA user_version = {version}; PRAGMA synchronous = OFF;"
        )
        database.executemany("INSERT INTO run VALUES (?, ?)", metadata.items())
        rows = (row if isinstance(row[1], str) else to_row(*row) for row in entries)
        database.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)
        if date:
            database.execute(
                "INSERT INTO entries VALUES (?, ?, ?, ?)",
                to_row(0, WallClockEntry(0, f"{date}T08:00:00+02:00")),
            )
    return path
