"""The pure core that the daemon, the simulator and replay share: events in, commands out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edge.config import Config, Rates, Section
from edge.control.commands import ActiveFaults, Alert, AlertKind, Command, Reason
from edge.control.dosing import Dose, DosePlanner
from edge.control.events import (
    RECORDING_ENDED,
    AppliedReport,
    CameraFault,
    ClassEvidence,
    Event,
    FieldOverride,
    FrameEvidence,
    JobChanged,
    Mode,
    ModeChanged,
    NewApplication,
    PulseRequest,
    SecondStageVerdict,
    SpeedReading,
    VisualMotion,
)
from edge.control.faults import CameraMonitor, describe_section_faults, detect_speed_faults
from edge.control.field_monitor import FieldDecision, FieldMonitor
from edge.control.flow_monitor import FlowMonitor
from edge.control.locator import PositionTracker
from edge.control.odometer import HISTORY_S, Odometer
from edge.control.product import EXAMINED_WEIGHT, TOTAL_WEIGHT, apply_product
from edge.control.rowmap import RowMap
from edge.control.set_points import compute_set_points
from edge.control.state import ControlState
from edge.control.valve import MAX_VALIDITY_S, ValvePlan, ValvePlanner
from edge.position.field_map import FieldMap

HEARTBEAT_S = 0.05  # half of the guaranteed 100 ms, which leaves room for a late tick
GRACE_PERIOD_S = 0.05  # a closed section's command expires this long after its planned opening
ALERT_COOLDOWN_S = 5.0  # a fault must be absent this long before it alerts again
PULSE_S = 1.0
OBSERVER_RATES = Rates(base_l_ha=1)  # an observer plans, but never opens a valve


class Controller:
    """Turns events into commands.

    Args:
        field_maps: The loaded `[field]` of each job that has one; None is the key for no job.
    """

    def __init__(
        self,
        config: Config,
        run: str,
        mode: Mode = "auto",
        job: str | None = None,
        field_maps: Mapping[str | None, FieldMap] | None = None,
    ) -> None:
        self._field_maps = field_maps or {}
        self._position_tracker = PositionTracker()
        self.mode = mode
        self.odometer = Odometer(config.speed)
        self._machine_config = config
        self._run = run
        self._flow_monitor = FlowMonitor(config)
        self._camera_monitors = {camera.name: CameraMonitor(camera) for camera in config.cameras}
        self._fault_times_s: dict[tuple[AlertKind, str], float] = {}
        self._pulse: PulseRequest | None = None
        self._last_command: Command | None = None
        self._has_sent_command = False
        self._heartbeat_s = 0.0
        self._select_job(job)
        self._reset_row_maps(0.0)

    def handle_event(self, event: Event) -> None:
        match event:
            case SpeedReading():
                if self.odometer.integrate_reading(event):
                    self._reset_row_maps(event.at_s)
                self._position_tracker.add_reading(event, self.odometer)
            case VisualMotion():
                self.odometer.check_camera_motion(event)
            case ClassEvidence():
                self._add_frame(apply_product(event, self.config.product))
            case SecondStageVerdict():
                self._add_verdict(event)
            case FrameEvidence():
                self._add_frame(event)
            case CameraFault():
                self._add_camera_fault(event)
            case ModeChanged():
                self.mode = event.mode
            case JobChanged() if event.job != self.job:
                self._select_job(event.job)
                self._reset_row_maps(event.at_s)  # their evidence was for another product
            case PulseRequest() if self.may_pulse:
                self._pulse = event
            case AppliedReport():
                self._flow_monitor.add_report(event)
                if self._field_monitor:
                    self._field_monitor.add_report(event, self.odometer)
            case FieldOverride() if self._field_monitor:
                self._field_monitor.is_overridden = True
            case NewApplication() if self._field_monitor:
                self._field_monitor.start_application()

    def tick(self, now_s: float, force: bool = False) -> ControlState:
        """Advance to `now_s`. With `force`, emit a command even if it equals the previous one."""
        self.odometer.update_state(now_s)
        faults = self._detect_faults(now_s)
        override = self._get_override(now_s)
        plans = [self._plan_section(now_s, section, override) for section in self.config.sections]
        self._position_tracker.update_position(now_s, self.odometer)
        field_decision = FieldDecision(plans)
        if self._field_monitor and override != "off":
            field_decision = self._field_monitor.apply_field(now_s, self.odometer, plans)
        plans = field_decision.plans
        faults |= field_decision.faults | self._describe_untreated_disease(plans)
        kmh = max(self.odometer.kmh, 0.0)
        if self._pulse and self.may_pulse and now_s < self._pulse.at_s + PULSE_S:
            plans = self._plan_pulse(self._pulse.section)
            override = "standstill"
            kmh = self.config.speed.kmh  # as in the doctor's jug test
        closes_fallback = field_decision.closes_fallback or override in ("off", "standstill")
        command, nozzle_faults = self._build_command(now_s, plans, closes_fallback, kmh)
        if self._may_spray:
            faults |= nozzle_faults
        is_due = force or now_s >= self._heartbeat_s or not self._is_repeat(command)
        if is_due:
            self._last_command = command
            self._heartbeat_s = now_s + HEARTBEAT_S
            self._flow_monitor.add_command(command)
        is_sent = is_due and (self._may_spray or override == "off")
        self._has_sent_command |= is_sent
        return ControlState(
            at_s=now_s,
            command=command if is_sent else None,
            alerts=self._create_new_alerts(now_s, faults),
            next_s=min(self._heartbeat_s, now_s + min(plan.next_cell_s for plan in plans)),
            faults=faults,
            mode=self.mode,
            job=self.job,
            config=self.config,
            kmh=None if self.odometer.is_speed_lost(now_s) else self.odometer.kmh,
            distance_m=self.odometer.get_distance_m(now_s),
            may_pulse=self.may_pulse,
            camera_outages={
                name: monitor.get_outage_cause(now_s)
                for name, monitor in self._camera_monitors.items()
            },
            may_override_field=field_decision.is_blocked,
        )

    def build_shutdown_command(self, now_s: float) -> Command | None:
        """Return the last command of a run, which equals its receiver's fallback."""
        if self.mode != "off":
            self.mode = "uniform"
        self._pulse = None
        return self.tick(now_s, force=True).command

    @property
    def may_pulse(self) -> bool:
        is_still = self.odometer.stopped or self.config.speed.source == "fixed"  # as on a bench
        return self._may_spray and self.mode != "off" and is_still

    def plan_cell(self, section: str, index: int) -> Dose:
        """Return the dose that the evidence so far gives one cell, margins included."""
        planner = self._valve_planners[section].dose_planner
        [dose] = planner.plan_doses(index, 1, margin_cells=0, was_diseased=False)
        return dose

    def create_alert(self, now_s: float, kind: AlertKind, subject: str, message: str) -> Alert:
        at_ms = round(1000 * now_s)
        return Alert(run=self._run, at_ms=at_ms, kind=kind, subject=subject, message=message)

    def _select_job(self, job: str | None) -> None:
        self.job = job
        self.config = self._machine_config.apply_job(job)
        self._rates = self.config.rates or OBSERVER_RATES
        self._may_spray = self.config.observe_only_reason is None
        self._field_monitor = None
        if field_map := self._field_maps.get(job):
            self._field_monitor = FieldMonitor(
                self.config, self._rates, field_map, self._position_tracker
            )

    def _reset_row_maps(self, now_s: float) -> None:
        self._reset_s = now_s or -math.inf
        self._row_maps: dict[str, RowMap] = {}
        self._valve_planners: dict[str, ValvePlanner] = {}
        for camera in self.config.cameras:
            row_map = self._row_maps[camera.name] = RowMap(self.config, camera)
            for index, section in enumerate(self.config.get_camera_sections(camera)):
                dose_planner = DosePlanner(self.config, self._rates, row_map, index)
                self._valve_planners[section.name] = ValvePlanner(
                    self.config, section, dose_planner
                )

    def _add_frame(self, frame: FrameEvidence) -> None:
        if not np.isfinite(frame.evidence).all():
            self._add_camera_fault(CameraFault(frame.at_s, frame.camera, "the network gave NaN"))
            return
        self._camera_monitors[frame.camera].add_frame(frame)
        if self._is_obsolete(frame):
            return
        if self.odometer.visual_motion.get_mismatch(frame.camera):
            frame = replace(frame, view_faults=("wrong_direction",) * len(frame.evidence))
        self._row_maps[frame.camera].add_frame(
            frame, self.odometer.get_distance_m(frame.captured_s)
        )

    def _add_verdict(self, verdict: SecondStageVerdict) -> None:
        if self._is_obsolete(verdict) or not np.isfinite(verdict.canopy).all():
            return
        self._row_maps[verdict.camera].add_verdict(
            apply_product(verdict, self.config.product),
            verdict.canopy[..., [EXAMINED_WEIGHT, TOTAL_WEIGHT]],
            self.odometer.get_distance_m(verdict.captured_s),
        )

    def _is_obsolete(self, event: FrameEvidence | SecondStageVerdict) -> bool:
        """Return whether the frame predates the row map, or is too old to be located."""
        return event.captured_s < max(self._reset_s, event.at_s - HISTORY_S)

    def _add_camera_fault(self, fault: CameraFault) -> None:
        self._camera_monitors[fault.camera].add_fault(fault)
        row_map = self._row_maps[fault.camera]
        row_map.start_monitoring(self.odometer.get_distance_m(fault.at_s))
        if fault.cause == RECORDING_ENDED:
            row_map.stop_monitoring()

    def _detect_faults(self, now_s: float) -> ActiveFaults:
        max_kmh = self.config.speed.top_kmh if self.mode == "auto" else math.inf
        faults = self._flow_monitor.get_faults(now_s)
        faults |= detect_speed_faults(now_s, self.odometer, max_kmh)
        for camera in self.config.cameras:
            monitor = self._camera_monitors[camera.name]
            row_map = self._row_maps[camera.name]
            if self.odometer.stopped:
                monitor.allow_still_scene(now_s)
            mismatch = self.odometer.visual_motion.get_mismatch(camera.name)
            faults |= monitor.get_faults(now_s, mismatch)
            if ("camera_fault", camera.name) in faults:
                row_map.start_monitoring(self.odometer.get_distance_m(now_s))
            elif not mismatch:
                faults |= describe_section_faults(self.config, camera, row_map.get_section_faults())
        return faults

    def _get_override(self, now_s: float) -> Reason | None:
        """Return the reason that applies to every section, whatever the cameras saw."""
        # A receiver falls back to spraying when commands stop, so a job without rates closes it.
        if self.mode == "off" or (self._has_sent_command and not self._may_spray):
            return "off"
        if self.odometer.stopped:
            return "standstill"
        if self.odometer.is_speed_lost(now_s):
            return "speed_lost"
        return "uniform" if self.mode == "uniform" else None

    def _plan_section(self, now_s: float, section: Section, override: Reason | None) -> ValvePlan:
        if override in ("off", "standstill"):
            return ValvePlan(Dose(0.0, override))
        if override or section.name not in self._valve_planners:
            return ValvePlan(Dose(self._rates.base_l_ha, override or "uniform"))
        return self._valve_planners[section.name].update_plan(now_s, self.odometer)

    def _plan_pulse(self, section_name: str) -> list[ValvePlan]:
        open_plan = ValvePlan(Dose(self._rates.base_l_ha, "uniform"))
        closed_plan = ValvePlan(Dose(0.0, "standstill"))
        return [
            open_plan if section.name == section_name else closed_plan
            for section in self.config.sections
        ]

    def _describe_untreated_disease(self, plans: list[ValvePlan]) -> ActiveFaults:
        return {
            ("untreated_disease", section.name): (
                f"{section.name} sees {plan.untreated}, "
                f"which {self.config.product.name} does not treat"
            )
            for section, plan in zip(self.config.sections, plans, strict=True)
            if plan.untreated
        }

    def _build_command(
        self, now_s: float, plans: list[ValvePlan], closes_fallback: bool, kmh: float
    ) -> tuple[Command, ActiveFaults]:
        set_points = compute_set_points(self.config, plans, self._rates.base_l_ha, kmh)
        # If the daemon dies in a gap, the receiver must fall back before the foliage returns.
        valid_s = min(MAX_VALIDITY_S, GRACE_PERIOD_S + max(min(plan.opens_s for plan in plans), 0))
        command = Command(
            run=self._run,
            seq=self._last_command.seq + 1 if self._last_command else 0,
            sent_ms=round(1000 * now_s),
            valid_ms=round(1000 * valid_s),
            fallback="closed" if closes_fallback else "uniform",
            kmh=round(kmh, 2),
            sections=set_points.sections,
            regulator=set_points.regulator,
        )
        return command, set_points.faults

    def _is_repeat(self, command: Command) -> bool:
        previous = self._last_command
        return previous is not None and (
            (previous.sections, previous.regulator, previous.fallback)
            == (command.sections, command.regulator, command.fallback)
        )

    def _create_new_alerts(self, now_s: float, faults: ActiveFaults) -> tuple[Alert, ...]:
        alerts = tuple(
            self.create_alert(now_s, kind, subject, message)
            for (kind, subject), message in faults.items()
            if now_s - self._fault_times_s.get((kind, subject), -math.inf) > ALERT_COOLDOWN_S
        )
        self._fault_times_s.update(dict.fromkeys(faults, now_s))
        return alerts
