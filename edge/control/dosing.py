"""Compute the rate for each cell of the row map. Uncertainty resolves to the base rate."""

from __future__ import annotations

import math
from typing import NamedTuple

from edge.config import Config, Rates, count_cells
from edge.control.cell import Cell
from edge.control.commands import Reason
from edge.control.rowmap import RowMap

MIN_CONFIRMING_OBSERVATIONS = 2
RATE_STEPS = 5  # between base and max; finer steps would move the valve in every cell
MAX_UNCERTAINTY = 0.3  # of a clean cell's foliage
MAX_OUTLIER_FRACTION = 0.25  # of a clean cell's observations may show symptoms
_PRIORITY_BY_REASON = {"no_canopy": 0, "clean": 1, "unsure": 2, "disease": 3, "camera_fault": 4}


class Dose(NamedTuple):
    rate_l_ha: float
    reason: Reason
    untreated: str | None = None  # a confirmed problem that the product does not treat
    is_cleared: bool = False  # the second stage overruled the first stage's disease


def get_strongest_dose(doses: list[Dose]) -> Dose:
    return max(doses, key=lambda dose: (dose.rate_l_ha, _PRIORITY_BY_REASON[dose.reason]))


class DosePlanner:
    """Plan the doses of the section at `section_index` in `row_map`."""

    def __init__(self, config: Config, rates: Rates, row_map: RowMap, section_index: int) -> None:
        self._config = config
        self._rates = rates
        self._row_map = row_map
        self._section_index = section_index
        self._gap_margin_cells = count_cells(config.compute_gap_margin_m(row_map.camera))
        self._disease_margin_cells = count_cells(config.control.disease_margin_m)
        self._disease_pct = config.disease_pct
        self._cache_key: tuple[int, ...] = ()
        self._cached_doses: list[Dose] = []

    def plan_doses(
        self, start_index: int, count: int, margin_cells: int, was_diseased: bool
    ) -> list[Dose]:
        """Return the doses of `count` cells, with margins that are `margin_cells` cells wider."""
        key = (start_index, count, margin_cells, was_diseased, self._row_map.revision)
        if key != self._cache_key:
            self._cache_key = key
            self._cached_doses = self._apply_margins(start_index, count, margin_cells, was_diseased)
        return self._cached_doses

    def compute_dose(self, index: int, was_diseased: bool = False) -> Dose:
        """Return one cell's dose without margins. `was_diseased` halves the disease threshold."""
        base_l_ha = self._rates.base_l_ha
        if index not in self._row_map.cells:
            return Dose(
                base_l_ha, "camera_fault" if self._row_map.is_monitored(index) else "unsure"
            )
        cell = self._row_map.cells[index][self._section_index]
        if cell.observation_count < MIN_CONFIRMING_OBSERVATIONS or cell.is_refused_gap:
            return Dose(base_l_ha, "unsure")
        if not cell.foliage_observation_count:
            return Dose(0.0 if self._rates.gap_shutoff else base_l_ha, "no_canopy")
        dose = self._compute_foliage_dose(cell, was_diseased)
        if cell.verdict is None or cell.has_appearance_fault:
            return dose
        merged_cell = cell.merge_verdict(cell.verdict, self._disease_pct / 2)
        refined = self._compute_foliage_dose(merged_cell, was_diseased)
        if dose.rate_l_ha and not refined.rate_l_ha:  # a verdict never shuts a section
            refined = Dose(base_l_ha, "unsure")
        is_cleared = dose.reason == "disease" and refined.reason != "disease"
        return refined._replace(is_cleared=is_cleared)

    def _apply_margins(
        self, start_index: int, count: int, margin_cells: int, was_diseased: bool
    ) -> list[Dose]:
        gap_margin = self._gap_margin_cells + margin_cells
        disease_margin = self._disease_margin_cells + margin_cells
        radius = max(gap_margin, disease_margin)
        indices = range(start_index - radius, start_index + count + radius)
        doses = [self.compute_dose(index, was_diseased) for index in indices]
        if doses.count(doses[0]) == len(doses):
            return doses[:count]
        planned = []
        for centre in range(radius, radius + count):
            dose = doses[centre]
            gap_window = doses[centre - gap_margin : centre + gap_margin + 1]
            disease_window = doses[centre - disease_margin : centre + disease_margin + 1]
            candidates = [other for other in gap_window if other.reason != "no_canopy"]
            candidates += [other for other in disease_window if other.reason == "disease"]
            is_unchanged = dose.reason == "camera_fault" or not candidates
            strongest = dose if is_unchanged else get_strongest_dose(candidates)
            if not strongest.rate_l_ha:  # the margin of cleared disease stays open too
                strongest = next((other for other in disease_window if other.is_cleared), strongest)
            planned.append(Dose(strongest.rate_l_ha, strongest.reason, dose.untreated))
        return planned

    def _compute_foliage_dose(self, cell: Cell, was_diseased: bool) -> Dose:
        base_l_ha = self._rates.base_l_ha
        has_symptoms = cell.treated_observation_count or cell.untreated_observation_count
        if has_symptoms and (dose := self._compute_symptom_dose(cell, was_diseased)):
            return dose
        if cell.has_appearance_fault or cell.uncertainty > MAX_UNCERTAINTY * cell.cover:
            return Dose(base_l_ha, "unsure")
        return Dose(self._compute_clean_rate(cell), "clean")

    def _compute_symptom_dose(self, cell: Cell, was_diseased: bool) -> Dose | None:
        """Return None if the symptoms are too rare to matter."""
        threshold_pct = self._disease_pct
        treated_pct = cell.compute_severity_pct(cell.treated)
        untreated_pct = cell.compute_severity_pct(cell.untreated)
        untreated = None
        if (
            cell.untreated_observation_count >= MIN_CONFIRMING_OBSERVATIONS
            and untreated_pct >= threshold_pct
        ):
            untreated = cell.label or "a disease"
        min_treated_pct = threshold_pct / 2 if was_diseased else threshold_pct
        if (
            cell.treated_observation_count >= MIN_CONFIRMING_OBSERVATIONS
            and treated_pct >= min_treated_pct
        ):
            return Dose(
                compute_disease_rate(self._config, self._rates, treated_pct), "disease", untreated
            )
        symptom_count = max(cell.treated_observation_count, cell.untreated_observation_count)
        if untreated or symptom_count > MAX_OUTLIER_FRACTION * cell.observation_count:
            return Dose(self._rates.base_l_ha, "unsure", untreated)
        return None

    def _compute_clean_rate(self, cell: Cell) -> float:
        rates = self._rates
        if rates.spot_spraying:
            return 0.0
        density = (
            _round_up_to_step(cell.cover / cell.observation_count / rates.full_cover)
            if rates.full_cover
            else 1
        )
        return max((rates.clean_l_ha or rates.base_l_ha) * density, rates.lowest_l_ha)


def compute_disease_rate(config: Config, rates: Rates, severity_pct: float) -> float:
    fraction = _round_up_to_step(severity_pct / config.max_rate_pct)
    return rates.base_l_ha + fraction * (rates.highest_l_ha - rates.base_l_ha)


def _round_up_to_step(fraction: float) -> float:
    return min(math.ceil(fraction * RATE_STEPS) / RATE_STEPS, 1.0)
