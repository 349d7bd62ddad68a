"""Applies a job's field to the valve plans: its lines, its prescription and overlap control."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from edge.arrays import Array
from edge.config import Config, Rates
from edge.control.commands import ActiveFaults, Reason
from edge.control.dosing import Dose
from edge.control.events import AppliedReport
from edge.control.flow_monitor import REPORT_TIMEOUT_S
from edge.control.locator import PositionTracker
from edge.control.odometer import SPEED_TIMEOUT_S, Odometer
from edge.control.overlap import SectionPose, SprayedArea
from edge.control.valve import ValvePlan
from edge.position.field_map import FieldMap
from edge.position.offsets import compute_section_offset_m
from edge.position.plane import TangentPlane

TICK_LEAD_S = 0.025  # half a heartbeat, which centres the error of switching only at a tick
FALLBACK_MARGIN_S = 1.0  # this close to a line, a receiver that loses its commands closes
FIX_NOISE_M = 0.15  # how far back a new RTK fix may move a section
ODOMETER_MARGIN = 1.05
MAX_RECKONING_M = 10.0  # without a fix, before the prescription gives way to the base rate
MAX_FIELD_DISTANCE_M = 2000.0
STARTUP_S = 5.0  # for RTK and flow reports to arrive


@dataclass(frozen=True)
class FieldDecision:
    plans: list[ValvePlan]
    closes_fallback: bool = False
    is_blocked: bool = False  # closed because the position is unknown; the driver may override
    faults: ActiveFaults = field(default_factory=dict)


class FieldMonitor:
    """Apply `field_map` to the valve plans of one job."""

    def __init__(
        self, config: Config, rates: Rates, field_map: FieldMap, position_tracker: PositionTracker
    ) -> None:
        self._config = config
        self._rates = rates
        self._field_map = field_map
        self._position_tracker = position_tracker
        self._plane = field_map.plane
        self._offsets_m = np.array(
            [compute_section_offset_m(config, section) for section in config.sections]
        )
        self._lags_s = np.array([section.lag_s for section in config.sections]) + TICK_LEAD_S
        self._antenna_ahead_m = config.speed.antenna_ahead_of_nozzles_m
        self._max_antenna_distance_m = math.hypot(
            self._antenna_ahead_m, np.abs(self._offsets_m).max()
        )
        self._closed_since_s: dict[int, float] = {}  # by section index
        self._opened_s: dict[int, float] = {}
        self._report_s = -math.inf
        self._sprayed_area: SprayedArea | None = None
        self.is_overridden = False
        self.start_application()
        product = config.product
        min_fraction = (product.min_dose_per_ha or 0) / (product.dose_per_ha or 1)
        self._min_l_ha = min_fraction * rates.base_l_ha

    def start_application(self) -> None:
        """Reset the sprayed area."""
        if self._config.field and self._config.field.overlap_control:
            self._sprayed_area = SprayedArea(self._config, self._offsets_m.tolist())

    def add_report(self, report: AppliedReport, odometer: Odometer) -> None:
        self._report_s = report.at_s
        if self._sprayed_area is None:
            return
        self._position_tracker.update_position(report.at_s, odometer)
        poses: list[SectionPose | None] = [None] * len(self._config.sections)
        if report.master and not odometer.stopped and self._has_rtk_pose(report.at_s):
            all_poses = self._create_poses(self._locate_sections(self._position_tracker.travel_m))
            for index, section in enumerate(self._config.sections):
                if report.flows_l_min.get(section.name):
                    poses[index] = all_poses[index]
        self._sprayed_area.add_report(report.at_s, odometer.get_distance_m(report.at_s), poses)

    def apply_field(
        self, now_s: float, odometer: Odometer, plans: list[ValvePlan]
    ) -> FieldDecision:
        """Close or rescale `plans`, which are in the order of the config's sections."""
        position_tracker = self._position_tracker
        has_fix = position_tracker.has_fix(now_s)
        self.is_overridden &= not has_fix
        speed_m_s = max(odometer.kmh, 0.0) / 3.6
        if not has_fix and self._may_reach_line(speed_m_s):
            return self._decide_without_position(now_s, plans)
        if not has_fix and (
            position_tracker.lat_lon is None or position_tracker.travel_m > MAX_RECKONING_M
        ):
            return self._decide_far_from_lines(now_s, speed_m_s, plans)

        points_m = self._locate_sections(position_tracker.travel_m + speed_m_s * self._lags_s)
        if self._field_map.rate_map:
            plans = self._apply_prescription(plans, points_m, speed_m_s)
        faults = self._detect_distant_field(points_m)
        if self._sprayed_area:
            faults |= self._detect_overlap_fault(now_s)
            plans = self._apply_overlap(now_s, odometer, plans, points_m)
        plans = _close_plans(plans, self._find_outside_sections(now_s, points_m), "outside_field")
        closes_fallback = any(plan.dose.reason == "outside_field" for plan in plans)
        closes_fallback = closes_fallback or self._is_near_line(points_m, speed_m_s, has_fix)
        return FieldDecision(plans, closes_fallback, faults=faults)

    def _find_outside_sections(self, now_s: float, points_m: Array) -> list[int]:
        """A section stays closed for the dwell, so noisy fixes along a line cause no chatter."""
        dwell_s = self._config.control.min_dwell_s
        for index, is_sprayable in enumerate(self._field_map.is_sprayable(points_m).tolist()):
            if not is_sprayable:
                # Noise that closes a section as it enters would leave a whole dwell dry.
                has_just_opened = now_s - self._opened_s.get(index, -math.inf) < dwell_s
                point_m = points_m[index : index + 1]
                if not (has_just_opened and self._field_map.is_near_line(point_m, FIX_NOISE_M)):
                    self._closed_since_s.setdefault(index, now_s)
            elif now_s - self._closed_since_s.get(index, math.inf) >= dwell_s:
                del self._closed_since_s[index]
                self._opened_s[index] = now_s
        return list(self._closed_since_s)

    def _locate_sections(self, ahead_m: float | Array) -> Array:
        """Return (sections, 2): where each sprays once the antenna is `ahead_m` past the fix."""
        assert self._position_tracker.lat_lon is not None
        self._plane = self._plane or TangentPlane(*self._position_tracker.lat_lon)
        east_m, north_m = self._plane.to_metres(*self._position_tracker.lat_lon)
        forward_x, forward_y = self._position_tracker.forward or (0.0, 0.0)
        along_m = ahead_m - self._antenna_ahead_m
        points_m = np.empty((len(self._offsets_m), 2))
        points_m[:, 0] = east_m + along_m * forward_x + self._offsets_m * forward_y
        points_m[:, 1] = north_m + along_m * forward_y - self._offsets_m * forward_x
        return points_m

    def _create_poses(self, points_m: Array) -> list[SectionPose]:
        forward = self._position_tracker.forward or (0.0, 0.0)
        return [SectionPose(x, y, *forward) for x, y in points_m.tolist()]

    def _has_rtk_pose(self, now_s: float) -> bool:
        position_tracker = self._position_tracker
        return (
            position_tracker.is_rtk
            and position_tracker.has_fix(now_s)
            and position_tracker.forward is not None
        )

    def _is_near_line(self, points_m: Array, speed_m_s: float, has_fix: bool) -> bool:
        if not has_fix:
            return self._may_reach_line(speed_m_s, FALLBACK_MARGIN_S)
        # The points already lead by the lag, which a machine that has just entered has not driven.
        margin_m = speed_m_s * (FALLBACK_MARGIN_S + self._lags_s.max())
        return self._field_map.is_near_line(points_m, margin_m)

    def _may_reach_line(self, speed_m_s: float, margin_s: float = 0.0) -> bool:
        """Return whether any route since the last fix could have brought a section to a line."""
        if not self._field_map.has_lines or self._position_tracker.lat_lon is None:
            return self._field_map.has_lines
        travel_m = ODOMETER_MARGIN * self._position_tracker.travel_m
        swing_m = min(
            travel_m, self._max_antenna_distance_m
        )  # in a turn, a section moves further than the antenna
        radius_m = travel_m + swing_m + speed_m_s * (self._lags_s.max() + margin_s)
        return self._field_map.is_near_line(self._locate_sections(0.0), radius_m)

    def _decide_without_position(self, now_s: float, plans: list[ValvePlan]) -> FieldDecision:
        if self.is_overridden:
            message = "no GNSS position; spraying by the driver's override, across any line"
            return FieldDecision(
                plans, closes_fallback=True, faults={("position_lost", ""): message}
            )
        message = "no GNSS position, and the field's edge may be near; all sections are closed"
        faults: ActiveFaults = {("position_lost", ""): message} if now_s > SPEED_TIMEOUT_S else {}
        closed_plans = _close_plans(plans, range(len(plans)), "outside_field")
        return FieldDecision(closed_plans, closes_fallback=True, is_blocked=True, faults=faults)

    def _decide_far_from_lines(
        self, now_s: float, speed_m_s: float, plans: list[ValvePlan]
    ) -> FieldDecision:
        """No line is within reach of the last fix, so each section is on the side that it was."""
        faults = self._detect_overlap_fault(now_s) if self._sprayed_area else {}
        if self._field_map.rate_map and now_s > SPEED_TIMEOUT_S:
            faults["prescription_lost", ""] = "no GNSS position; the base rate replaces the map"
        if self._position_tracker.lat_lon is None:
            return FieldDecision(plans, faults=faults)
        outside = np.flatnonzero(~self._field_map.is_sprayable(self._locate_sections(0.0))).tolist()
        closes_fallback = bool(outside) or self._may_reach_line(speed_m_s, FALLBACK_MARGIN_S)
        plans = _close_plans(plans, outside, "outside_field")
        return FieldDecision(plans, closes_fallback, faults=faults)

    def _detect_distant_field(self, points_m: Array) -> ActiveFaults:
        distance_m = self._field_map.compute_distance_m(*points_m[0])
        if distance_m <= MAX_FIELD_DISTANCE_M:
            return {}
        return {
            ("field_far", ""): f"the field is {distance_m / 1000:.0f} km from the machine; "
            "check the job, and that its files give longitude before latitude"
        }

    def _detect_overlap_fault(self, now_s: float) -> ActiveFaults:
        if now_s < STARTUP_S:
            return {}
        if not (self._position_tracker.is_rtk and self._position_tracker.has_fix(now_s)):
            return {("overlap_unavailable", ""): "overlap control is paused: there is no RTK fix"}
        if now_s - self._report_s > REPORT_TIMEOUT_S:
            return {("overlap_unavailable", ""): "overlap control is paused: no flow is reported"}
        return {}

    def _apply_overlap(
        self, now_s: float, odometer: Odometer, plans: list[ValvePlan], points_m: Array
    ) -> list[ValvePlan]:
        if not (self._sprayed_area and self._has_rtk_pose(now_s)):
            return plans
        distance_m = odometer.get_distance_m(now_s)
        sprayed = [
            index
            for index, pose in enumerate(self._create_poses(points_m))
            if self._sprayed_area.is_sprayed(now_s, distance_m, index, pose)
        ]
        return _close_plans(plans, sprayed, "already_sprayed")

    def _apply_prescription(
        self, plans: list[ValvePlan], points_m: Array, speed_m_s: float
    ) -> list[ValvePlan]:
        prescribed_l_ha = self._field_map.get_rates_l_ha(points_m).tolist()
        upcoming_l_ha = prescribed_l_ha
        machine = self._config.machine
        if machine.kind == "regulator":
            ahead_m = self._position_tracker.travel_m + speed_m_s * machine.regulator_lag_s
            upcoming_l_ha = self._field_map.get_rates_l_ha(self._locate_sections(ahead_m)).tolist()
        rescaled = []
        for plan, now_l_ha, next_l_ha in zip(plans, prescribed_l_ha, upcoming_l_ha, strict=True):
            if now_l_ha == 0:
                rescaled += _close_plans([plan], [0], "outside_field")
                continue
            rate_l_ha = plan.dose.rate_l_ha
            highest_l_ha = max(rate_l_ha, plan.highest_ahead_l_ha)
            rescaled.append(
                replace(
                    plan,
                    dose=plan.dose._replace(rate_l_ha=self._rescale_rate(rate_l_ha, now_l_ha)),
                    highest_ahead_l_ha=self._rescale_rate(highest_l_ha, next_l_ha),
                )
            )
        return rescaled

    def _rescale_rate(self, rate_l_ha: float, prescribed_l_ha: float) -> float:
        """Return the rate that the camera asks for if the base rate is `prescribed_l_ha`."""
        if rate_l_ha == 0 or math.isnan(prescribed_l_ha):
            return rate_l_ha
        base_l_ha = self._rates.base_l_ha
        max_l_ha = self._rates.highest_l_ha
        local_l_ha = min(prescribed_l_ha, max_l_ha)
        if rate_l_ha <= base_l_ha:
            return max(local_l_ha * rate_l_ha / base_l_ha, self._min_l_ha)
        fraction = (rate_l_ha - base_l_ha) / (max_l_ha - base_l_ha)
        return max(local_l_ha + fraction * (max_l_ha - local_l_ha), self._min_l_ha)


def _close_plans(plans: list[ValvePlan], indices: Sequence[int], reason: Reason) -> list[ValvePlan]:
    """Close the plans at `indices`. OFF and a standstill keep their own reason."""
    return [
        ValvePlan(Dose(0.0, reason))
        if index in indices and plan.dose.reason not in ("off", "standstill")
        else plan
        for index, plan in enumerate(plans)
    ]
