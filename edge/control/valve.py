"""Schedule one section's valve from the doses of the cells ahead."""

from __future__ import annotations

import math
from dataclasses import dataclass

from edge.config import CELL_M, Config, Section, count_cells
from edge.control.cell import get_cell_index
from edge.control.dosing import Dose, DosePlanner, get_strongest_dose
from edge.control.odometer import Odometer

MAX_VALIDITY_S = 0.3  # the longest that a command holds
JITTER_M = 0.02  # a new speed reading may move the nozzles back this far without effect


@dataclass(frozen=True)
class ValvePlan:
    dose: Dose  # the current dose
    untreated: str | None = None
    next_cell_s: float = math.inf  # until the dose may change
    opens_s: float = math.inf  # until a shut section must open
    highest_ahead_l_ha: float = 0.0  # within the regulator's lag


class ValvePlanner:
    """Raise the rate at once, and lower it only if the lower rate lasts for `min_dwell_s`."""

    def __init__(self, config: Config, section: Section, dose_planner: DosePlanner) -> None:
        self.dose_planner = dose_planner
        self._lag_s = section.lag_s
        self._dwell_s = config.control.min_dwell_s
        self._regulator_lead_s = 0.0
        if config.machine.kind == "regulator":
            self._regulator_lead_s = max(config.machine.regulator_lag_s - self._lag_s, 0)
        self._dose: Dose | None = None
        self._changed_s = self._target_m = -math.inf

    def update_plan(self, now_s: float, odometer: Odometer) -> ValvePlan:
        speed_m_s = odometer.speed_m_s
        # The position of the nozzles when a command that is sent now takes effect.
        target_m = odometer.get_distance_m(now_s) + speed_m_s * self._lag_s
        if not 0 < self._target_m - target_m < JITTER_M:
            self._target_m = target_m
        start_index = get_cell_index(self._target_m)
        dwell_cells = max(count_cells(speed_m_s * self._dwell_s), 1)
        regulator_cells = 1 + count_cells(speed_m_s * self._regulator_lead_s)
        doses_ahead = self.dose_planner.plan_doses(
            start_index,
            count=max(dwell_cells, regulator_cells, 1 + count_cells(speed_m_s * MAX_VALIDITY_S)),
            margin_cells=round(odometer.get_uncertainty_m(now_s) / CELL_M),
            was_diseased=self._dose is not None and self._dose.reason == "disease",
        )
        dose = self._dose = self._select_dose(now_s, doses_ahead[:dwell_cells])

        def compute_arrival_s(cell_count: int) -> float:
            return (
                ((start_index + cell_count) * CELL_M - target_m) / speed_m_s
                if speed_m_s
                else math.inf
            )

        open_indices = (
            index
            for index, planned in enumerate(doses_ahead)
            if planned.rate_l_ha and not dose.rate_l_ha
        )
        return ValvePlan(
            dose,
            untreated=doses_ahead[0].untreated,
            next_cell_s=compute_arrival_s(1),
            opens_s=next(map(compute_arrival_s, open_indices), math.inf),
            highest_ahead_l_ha=max(planned.rate_l_ha for planned in doses_ahead[:regulator_cells]),
        )

    def _select_dose(self, now_s: float, dwell_doses: list[Dose]) -> Dose:
        held_dose = self._dose
        current_dose = dwell_doses[0]
        peak_dose = get_strongest_dose(dwell_doses)
        is_dwell_over = now_s - self._changed_s >= self._dwell_s
        # A step down that would not last would only delay the next one.
        may_fall = is_dwell_over and dwell_doses[-1].rate_l_ha == peak_dose.rate_l_ha
        if (
            held_dose is None
            or current_dose.rate_l_ha > held_dose.rate_l_ha
            or (may_fall and peak_dose.rate_l_ha < held_dose.rate_l_ha)
        ):
            held_dose = peak_dose
            self._changed_s = now_s
        return current_dose if current_dose.rate_l_ha == held_dose.rate_l_ha else held_dose
