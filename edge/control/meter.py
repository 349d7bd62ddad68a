"""Integrate the applied volume from the reported flows, or else from the commanded flows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from edge.config import Config
from edge.control.commands import Command, compute_flow_l_min
from edge.control.flow_monitor import REPORT_TIMEOUT_S

IDLE_REASONS = frozenset({"off", "standstill", "outside_field", "already_sprayed"})


class VolumeMeter:
    """Accumulate volumes and durations, except while the master switch is reported off."""

    def __init__(self, config: Config) -> None:
        self._section_names = [section.name for section in config.sections]
        self.used_l = [0.0] * len(self._section_names)
        self.uniform_l = 0.0  # what a pass at the base rate would have used
        self.working_s = self.reported_s = 0.0
        self.master: bool | None = None
        self._at_s = 0.0
        self._last_report_s = -REPORT_TIMEOUT_S - 1
        self._commanded_l_min: Sequence[float] = list(self.used_l)
        self._reported_l_min: Mapping[str, float] = {}
        self._working_kmh = 0.0
        self.set_config(config)

    def set_config(self, config: Config) -> None:
        """Use the rates and row spacing of `config`, which has a job applied."""
        self._widths_m = [config.get_served_width_m(section) for section in config.sections]
        served_m = sum(self._widths_m)
        self._uniform_l_min_per_kmh = compute_flow_l_min(
            config.rates.base_l_ha if config.rates else 0, 1, served_m
        )

    def record_command(self, at_s: float, command: Command) -> None:
        flows_l_min = [set_point.flow_l_min for set_point in command.sections]
        reasons = [set_point.reason for set_point in command.sections]
        self.record_commanded_flows(
            at_s, flows_l_min, self.compute_working_kmh(command.kmh or 0, reasons)
        )

    def compute_working_kmh(self, kmh: float, reasons: Sequence[str]) -> float:
        """Scale `kmh` by the fraction of the width that a uniform pass would be spraying."""
        if IDLE_REASONS.isdisjoint(reasons):
            return kmh
        if "standstill" in reasons:  # a pulse opens one section, and covers no ground
            return 0.0
        widths_m = zip(self._widths_m, reasons, strict=True)
        working_m = sum(width_m for width_m, reason in widths_m if reason not in IDLE_REASONS)
        return kmh * working_m / sum(self._widths_m)

    def record_commanded_flows(
        self, at_s: float, flows_l_min: Sequence[float], working_kmh: float
    ) -> None:
        self.integrate_until(at_s)
        self._commanded_l_min = flows_l_min
        self._working_kmh = working_kmh

    def record_reported_flows(
        self, at_s: float, master: bool, flows_l_min: Mapping[str, float]
    ) -> None:
        self.set_master_switch(at_s, master)
        self._last_report_s = at_s
        self._reported_l_min = flows_l_min

    def set_master_switch(self, at_s: float, master: bool) -> None:
        self.integrate_until(at_s)
        self.master = master

    @property
    def is_reporting(self) -> bool:
        return self._at_s - self._last_report_s < REPORT_TIMEOUT_S

    def integrate_until(self, end_s: float) -> None:
        timeout_at_s = self._last_report_s + REPORT_TIMEOUT_S
        if self._at_s < timeout_at_s:
            self._accumulate_volume(min(end_s, timeout_at_s), self._reported_l_min)
        self._accumulate_volume(end_s, {})

    def _accumulate_volume(self, end_s: float, reported_l_min: Mapping[str, float]) -> None:
        if (elapsed_s := end_s - self._at_s) <= 0:
            return
        self._at_s = end_s
        minutes = elapsed_s / 60
        if self.master is not False:
            flows_l_min = map(reported_l_min.get, self._section_names, self._commanded_l_min)
            self.used_l = [
                used_l + flow_l_min * minutes
                for used_l, flow_l_min in zip(self.used_l, flows_l_min, strict=True)
            ]
            if self._working_kmh:
                self.uniform_l += self._uniform_l_min_per_kmh * self._working_kmh * minutes
                self.working_s += elapsed_s
                if len(reported_l_min) >= len(self._section_names):
                    self.reported_s += elapsed_s
