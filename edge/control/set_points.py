"""Converts each section's planned dose into flows and duty cycles."""

from __future__ import annotations

from typing import NamedTuple

from edge.config import Config, Section
from edge.control.commands import ActiveFaults, Regulator, SetPoint, compute_flow_l_min
from edge.control.dosing import Dose
from edge.control.valve import ValvePlan


class SetPoints(NamedTuple):
    sections: list[SetPoint]
    regulator: Regulator | None
    faults: ActiveFaults  # rates that the nozzles cannot give


def compute_set_points(
    config: Config, plans: list[ValvePlan], base_l_ha: float, kmh: float
) -> SetPoints:
    """Return the set points for `plans`, which are in the order of `config.sections`."""
    doses = [plan.dose for plan in plans]
    shared_l_ha = None
    if config.machine.kind == "regulator":
        # A regulator is slow, so it rises ahead of need and falls only once the need has passed.
        required_l_ha = max(max(plan.dose.rate_l_ha, plan.highest_ahead_l_ha) for plan in plans)
        shared_l_ha = required_l_ha or base_l_ha
        doses = [dose._replace(rate_l_ha=shared_l_ha) if dose.rate_l_ha else dose for dose in doses]
    faults: ActiveFaults = {}
    set_points = []
    for section, dose in zip(config.sections, doses, strict=True):
        set_point, limit_message = _compute_set_point(config, section, dose, kmh)
        set_points.append(set_point)
        if limit_message:
            faults["nozzle_limit", section.name] = limit_message
    regulator = None
    if shared_l_ha:
        total_l_min = round(sum(set_point.flow_l_min for set_point in set_points), 3)
        regulator = Regulator(rate_l_ha=round(shared_l_ha, 3), flow_l_min=total_l_min)
    return SetPoints(set_points, regulator, faults)


def _compute_set_point(
    config: Config, section: Section, dose: Dose, kmh: float
) -> tuple[SetPoint, str | None]:
    is_pwm = config.machine.kind == "pwm"
    flow_l_min = compute_flow_l_min(dose.rate_l_ha, kmh, config.get_served_width_m(section))
    duty = None
    limit_message = None
    if section.nozzle_l_min:
        min_duty = config.machine.min_duty if flow_l_min and is_pwm else 0.0
        required_duty = flow_l_min / section.nozzle_l_min
        duty = min(max(required_duty, min_duty), 1.0)
        if duty != required_duty:
            side = "below" if required_duty > 1 else "above"
            limit_message = (
                f"{section.name} cannot give {dose.rate_l_ha:.0f} L/ha at {kmh:.1f} km/h: "
                f"drive {side} {kmh * duty / required_duty:.1f} km/h"
            )
    set_point = SetPoint(
        name=section.name,
        on=dose.rate_l_ha > 0,
        rate_l_ha=round(dose.rate_l_ha, 3),
        flow_l_min=round(flow_l_min, 3),
        reason=dose.reason,
        duty=round(duty, 3) if duty is not None and is_pwm else None,
    )
    return set_point, limit_message
