"""Compare the flows that the receiver reports with the commanded flows."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from edge.config import Config
from edge.control.commands import ActiveFaults, Command
from edge.control.events import AppliedReport

REPORT_TIMEOUT_S = 1.5
MISMATCH_S = 1.0  # a disagreement must last this long
TOLERANCE = 0.15
TOLERANCE_L_MIN = 0.05


class _Mismatch(NamedTuple):
    since_s: float
    message: str


class FlowMonitor:
    def __init__(self, config: Config) -> None:
        lag_s = config.get_max_lag_s(config.sections)
        self._history_ms = 1000 * (lag_s + 0.5)  # a reported flow may match any command this recent
        self._recent_commands: deque[Command] = deque()
        self._reported_s: float | None = None
        self._mismatches: dict[str, _Mismatch] = {}  # by section name

    def add_command(self, command: Command) -> None:
        self._recent_commands.append(command)
        while self._recent_commands[0].sent_ms < command.sent_ms - self._history_ms:
            self._recent_commands.popleft()

    def add_report(self, report: AppliedReport) -> None:
        self._reported_s = report.at_s
        mismatches = {}
        for subject, message in self._find_differences(report).items():
            previous = self._mismatches.get(subject)
            mismatches[subject] = _Mismatch(previous.since_s if previous else report.at_s, message)
        self._mismatches = mismatches

    def get_faults(self, now_s: float) -> ActiveFaults:
        if self._reported_s is None:  # reporting is optional
            return {}
        if now_s - self._reported_s > REPORT_TIMEOUT_S:
            return {("applied_silent", ""): "the receiver has stopped reporting what it applies"}
        return {
            ("applied_differs", subject): message
            for subject, (since_s, message) in self._mismatches.items()
            if self._reported_s - since_s >= MISMATCH_S
        }

    def _find_differences(self, report: AppliedReport) -> dict[str, str]:
        if not any(
            (command.run, command.seq) == (report.run, report.seq)
            for command in self._recent_commands
        ):
            return {"": "the receiver is not following the current commands"}
        differences = {}
        for set_points in zip(
            *(command.sections for command in self._recent_commands), strict=True
        ):
            name = set_points[0].name
            flows_l_min = [set_point.flow_l_min for set_point in set_points]
            min_l_min = (
                min(flows_l_min) * (1 - TOLERANCE) - TOLERANCE_L_MIN if report.master else 0.0
            )
            max_l_min = max(flows_l_min) * (1 + TOLERANCE) + TOLERANCE_L_MIN
            reported_l_min = report.flows_l_min.get(name)
            if reported_l_min is not None and not min_l_min <= reported_l_min <= max_l_min:
                differences[name] = (
                    f"{name} gives {reported_l_min:.2f} L/min, commanded {flows_l_min[-1]:.2f}"
                )
        return differences
