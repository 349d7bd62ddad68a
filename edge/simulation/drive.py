"""Run the daemon's controller and the reference receiver on a simulated clock."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.random import Generator

from edge.arrays import Array
from edge.config import CELL_M, Config
from edge.control.cell import get_cell_index
from edge.control.commands import Command
from edge.control.controller import Controller
from edge.control.events import Event, FrameEvidence, Mode, SpeedReading
from edge.feed.publisher import build_online_status
from edge.feed.receiver import ReceiverStateMachine, SprayerState
from edge.position.field_map import FieldMap
from edge.simulation.route import SimulatedRoute
from edge.simulation.world import (
    STEP_M,
    PerceptionErrorRates,
    SimulatedRow,
    SpeedProfile,
    find_latest_indices,
    render_frame,
)

Fault = Literal["camera_lost", "speed_lost", "daemon_killed", "broker_frozen", "camera_knocked"]
FAULT_PERIOD_S = 13.0
FAULT_DURATION_S = 3.0
SPEED_HZ = 10
FPS = 15
MAX_TIMER_DELAY_S = 0.001


@dataclass(frozen=True)
class DriveConditions:
    kmh: tuple[float, float] = (3.0, 12.0)
    acceleration_m_s2: float = 0.4
    processing_s: tuple[float, float] = (0.0, 0.2)
    network_s: tuple[float, float] = (0.0002, 0.002)
    frame_jitter_s: float = 0.0  # the maximum error of a frame's timestamp
    dropped_fraction: float = 0.0
    speed_error: float = 0.0  # relative, positive if the sensor reads too high
    view_error: float = 0.0  # relative, positive if the view is longer than configured
    error_rates: PerceptionErrorRates = field(default_factory=PerceptionErrorRates)
    fault: Fault | None = None  # lasts FAULT_DURATION_S in every FAULT_PERIOD_S
    fix_latency_s: float = 0.0  # the age of a GNSS fix on arrival, which control does not know
    mode: Mode = "auto"


@dataclass(frozen=True)
class DriveResult:
    """The result of one drive. `rates_l_ha` and `reasons` have shape (sections, steps)."""

    config: Config
    conditions: DriveConditions
    row: SimulatedRow
    motion: SpeedProfile
    rates_l_ha: Array
    reasons: Array
    planned_m: Array  # the true positions of the first section's planned switches
    switches_m: Array  # the true positions of its actual switches
    frames: list[FrameEvidence]  # of the first section's camera
    route: SimulatedRoute | None


def simulate_drive(
    config: Config,
    row: SimulatedRow,
    conditions: DriveConditions,
    rng: Generator,
    route: SimulatedRoute | None = None,
) -> DriveResult:
    """Drive along `row`. With `route`, the row lies on it, and control gets its field and fixes."""
    motion = SpeedProfile(*conditions.kmh, conditions.acceleration_m_s2, row.length_m)
    end_s = float(motion.get_time_s(np.array(row.length_m)))
    events = [
        *_generate_speed_readings(config, conditions, motion, end_s, route, rng),
        *_generate_frame_evidence(config, row, conditions, motion, end_s, rng),
    ]
    events.sort(key=lambda event: event.at_s)
    first_section = next(section for section in config.sections if section.camera)
    recorder = _PlanRecorder(first_section.name)
    commands = list(_run_controller(config, conditions, events, recorder, route, rng))
    times_s, states = _run_receiver(config, conditions, commands, rng)

    passed_s = motion.get_time_s(np.arange(len(row.foliage)) * STEP_M + STEP_M / 2)
    applied_rates_l_ha = []
    reasons = []
    for index, section in enumerate(config.sections):
        set_points = [state.sections[index] for state in states]
        rates_l_ha = np.array([set_point.rate_l_ha for set_point in set_points])
        state_indices = find_latest_indices(times_s, passed_s - section.lag_s)
        applied_l_ha = rates_l_ha[state_indices]
        if config.machine.kind == "regulator":
            applied_l_ha = _apply_regulator_lag(config, commands, passed_s, applied_l_ha)
        applied_rates_l_ha.append(applied_l_ha)
        reasons.append(np.array([set_point.reason for set_point in set_points])[state_indices])
        if section is first_section:
            switches_m = motion.get_distance_m(times_s[1:][np.diff(rates_l_ha > 0)] + section.lag_s)
    frames = [
        event
        for event in events
        if isinstance(event, FrameEvidence) and event.camera == first_section.camera
    ]
    camera = next(camera for camera in config.cameras if camera.name == first_section.camera)
    return DriveResult(
        config,
        conditions,
        row,
        motion,
        np.array(applied_rates_l_ha),
        np.array(reasons),
        recorder.compute_edges_m(motion, camera.ahead_of_nozzles_m),
        switches_m[switches_m < row.length_m - 1],
        frames,
        route,
    )


class _PlanRecorder:
    """Records whether the row map opens the section for each cell, as the nozzles pass it."""

    def __init__(self, section_name: str) -> None:
        self._section_name = section_name
        self._is_open: list[bool] = []
        self._odometer_samples: list[tuple[float, float]] = []

    def record_cells(self, controller: Controller, now_s: float) -> None:
        distance_m = controller.odometer.get_distance_m(now_s)
        self._odometer_samples.append((now_s, distance_m))
        for cell in range(len(self._is_open), get_cell_index(distance_m)):
            self._is_open.append(controller.plan_cell(self._section_name, cell).rate_l_ha > 0)

    def compute_edges_m(self, motion: SpeedProfile, ahead_m: float) -> Array:
        """Return the true positions of the planned switches.

        A cell's true position is where the camera pointed when the odometer placed that cell in the
        middle of the frame.
        """
        times_s, distances_m = np.array(self._odometer_samples).T
        edges_m = (np.flatnonzero(np.diff(self._is_open)) + 1) * CELL_M
        return motion.get_distance_m(np.interp(edges_m - ahead_m, distances_m, times_s)) + ahead_m


def _is_fault_active(conditions: DriveConditions, fault: Fault, at_s: float) -> bool:
    return conditions.fault == fault and at_s % FAULT_PERIOD_S > FAULT_PERIOD_S - FAULT_DURATION_S


def _generate_speed_readings(
    config: Config,
    conditions: DriveConditions,
    motion: SpeedProfile,
    end_s: float,
    route: SimulatedRoute | None,
    rng: Generator,
) -> Iterator[Event]:
    times_s = np.arange(0, end_s, 1 / SPEED_HZ)
    readings_kmh = 3.6 * motion.get_speed_m_s(times_s) * (1 + conditions.speed_error)
    readings = list(map(SpeedReading, times_s.tolist(), readings_kmh.tolist()))
    if route:
        nozzles_m = motion.get_distance_m(times_s - conditions.fix_latency_s)
        fixes = route.sample_fixes(nozzles_m + config.speed.antenna_ahead_of_nozzles_m, rng)
        readings = [
            replace(reading, heading_deg=heading_deg, lat=lat, lon=lon, is_rtk=True)
            for reading, (heading_deg, lat, lon) in zip(readings, fixes.tolist(), strict=True)
        ]
    return (
        reading
        for reading in readings
        if not _is_fault_active(conditions, "speed_lost", reading.at_s)
    )


def _generate_frame_evidence(
    config: Config,
    row: SimulatedRow,
    conditions: DriveConditions,
    motion: SpeedProfile,
    end_s: float,
    rng: Generator,
) -> Iterator[Event]:
    for camera in config.cameras:
        band_evidence = [
            row.simulate_evidence(rng, conditions.error_rates)
            for _ in config.get_camera_sections(camera)
        ]
        exposed_s = np.arange(0, end_s, 1 / FPS)
        exposed_s = exposed_s[rng.random(len(exposed_s)) >= conditions.dropped_fraction]
        delays_s = camera.delay_s + rng.uniform(*conditions.processing_s, len(exposed_s))
        timestamps_s = exposed_s + conditions.frame_jitter_s * rng.uniform(-1, 1, len(exposed_s))
        middles_m = motion.get_distance_m(exposed_s) + camera.ahead_of_nozzles_m
        view_length_m = camera.view_length_m * (1 + conditions.view_error)
        frames = zip(
            exposed_s.tolist(),
            (exposed_s + delays_s).tolist(),
            timestamps_s.tolist(),
            middles_m.tolist(),
            strict=True,
        )
        is_knocked = False
        for at_s, processed_s, captured_s, middle_m in frames:
            if band_evidence and not _is_fault_active(conditions, "camera_lost", at_s):
                evidence = np.stack(
                    [render_frame(band, middle_m, view_length_m) for band in band_evidence]
                )
                was_knocked = is_knocked
                is_knocked = _is_fault_active(conditions, "camera_knocked", at_s)
                if is_knocked:
                    evidence[...] = 0
                # ViewMonitor reports the scene cut even if no foliage disappears.
                is_cut = is_knocked != was_knocked
                yield FrameEvidence(
                    processed_s, camera.name, captured_s, evidence, is_scene_cut=is_cut
                )


def _run_controller(
    config: Config,
    conditions: DriveConditions,
    events: list[Event],
    recorder: _PlanRecorder,
    route: SimulatedRoute | None,
    rng: Generator,
) -> Iterator[tuple[float, Command]]:
    """Yield each command with the time when it was sent. `recorder` records the first run."""
    field_maps: dict[str | None, FieldMap] = {None: route.field_map} if route else {}
    controller: Controller | None = None
    origin_s = due_s = 0.0
    for event in events:
        if _is_fault_active(conditions, "daemon_killed", event.at_s):
            controller = None
            continue
        if controller is None:
            origin_s = event.at_s
            due_s = 0.0
            controller = Controller(
                config, f"run-{origin_s:.0f}", conditions.mode, None, field_maps
            )
        event = _offset_event_time(event, origin_s)
        while True:  # tick at each due time before the event, then at the event
            now_s = min(due_s, event.at_s)
            if now_s == event.at_s:
                controller.handle_event(event)
            state = controller.tick(now_s)
            if state.command:
                yield origin_s + now_s, state.command
            due_s = state.next_s + rng.uniform(1e-6, MAX_TIMER_DELAY_S)
            if now_s == event.at_s:
                break
        if not origin_s and isinstance(event, SpeedReading):
            recorder.record_cells(controller, now_s)


def _offset_event_time(event: Event, origin_s: float) -> Event:
    if isinstance(event, FrameEvidence):
        return replace(event, at_s=event.at_s - origin_s, captured_s=event.captured_s - origin_s)
    return replace(event, at_s=event.at_s - origin_s)


def _run_receiver(
    config: Config,
    conditions: DriveConditions,
    commands: list[tuple[float, Command]],
    rng: Generator,
) -> tuple[Array, list[SprayerState]]:
    """Return the time of each change of the receiver's state, and that state."""
    receiver = ReceiverStateMachine()
    changes = []
    arrival_s = 0.0
    for sent_s, command in commands:
        if _is_fault_active(conditions, "broker_frozen", sent_s):
            sent_s += FAULT_PERIOD_S - sent_s % FAULT_PERIOD_S
        previous_arrival_s = arrival_s
        arrival_s = max(arrival_s, sent_s + rng.uniform(*conditions.network_s))
        if 1000 * previous_arrival_s < receiver.validator.expires_ms <= 1000 * arrival_s:
            expires_ms = receiver.validator.expires_ms
            changes.append((expires_ms / 1000, receiver.get_state(expires_ms)))
        if receiver.status.run != command.run:
            receiver.status = build_online_status(config, command.run)
        receiver.receive_command(command, 1000 * arrival_s)
        changes.append((arrival_s, receiver.get_state(1000 * arrival_s)))
    changes.append(
        (receiver.validator.expires_ms / 1000, receiver.get_state(receiver.validator.expires_ms))
    )
    changes = [(at_s, state) for at_s, state in changes if state.sections]
    return np.array([at_s for at_s, _ in changes]), [state for _, state in changes]


def _apply_regulator_lag(
    config: Config, commands: list[tuple[float, Command]], passed_s: Array, commanded_l_ha: Array
) -> Array:
    """Return the rates of open sections: the regulator's set point of `regulator_lag_s` earlier."""
    times_s = np.array([sent_s for sent_s, _ in commands])
    rates_l_ha = np.array(
        [command.regulator.rate_l_ha for _, command in commands if command.regulator]
    )
    lagged_l_ha = rates_l_ha[
        find_latest_indices(times_s, passed_s - config.machine.regulator_lag_s)
    ]
    return np.where(commanded_l_ha > 0, lagged_l_ha, 0)
