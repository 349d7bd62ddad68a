"""Decide which commands a receiver may follow. Arrival times are arguments, so it is pure."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from edge.control.commands import Command

MAX_CLOCK_DRIFT = 0.0002  # the clock offset may rise by 0.2 ms a second
SPACING_TOLERANCE_MS = 25  # tolerance between the send and arrival intervals of a new run
CONFIRMING_COMMAND_COUNT = 3  # before a new run is followed


@dataclass
class _Run:
    name: str
    offset_ms: float  # the minimum of arrival time minus send time
    first_sent_ms: int
    seq: int
    arrival_ms: float
    command_count: int = 1


class CommandValidator:
    def __init__(self) -> None:
        self._run: _Run | None = None
        self._candidate: _Run | None = None
        self._retired_runs: deque[str] = deque(maxlen=1000)
        self.command: Command | None = None  # the last one accepted
        self.expires_ms = -math.inf

    def validate_command(
        self, command: Command, arrival_ms: float, max_l_ha: float = math.inf
    ) -> str | None:
        """Accept `command` and return None, or return the reason for its rejection."""
        if any(
            set_point.rate_l_ha > max_l_ha or (set_point.flow_l_min and not set_point.on)
            for set_point in command.sections
        ):
            return "out of range"
        if command.run in self._retired_runs:
            return "old run"
        run = self._run
        if run is not None and run.name == command.run:
            if command.seq <= run.seq:
                return "repeated or out of order"
        elif (run := self._validate_new_run(command, arrival_ms)) is None:
            return "new run"
        drifted_offset_ms = run.offset_ms + MAX_CLOCK_DRIFT * (arrival_ms - run.arrival_ms)
        run.offset_ms = min(drifted_offset_ms, arrival_ms - command.sent_ms)
        run.seq = command.seq
        run.arrival_ms = arrival_ms
        expires_ms = command.sent_ms + run.offset_ms + command.valid_ms
        if arrival_ms > expires_ms:
            return "late"
        self.command = command
        self.expires_ms = expires_ms
        return None

    def _validate_new_run(self, command: Command, arrival_ms: float) -> _Run | None:
        """Switch to the run of `command` and return it, once enough commands arrive on schedule.

        A burst that a stalled broker releases arrives all at once, so it never qualifies.
        """
        offset_ms = arrival_ms - command.sent_ms
        run = self._candidate
        if (
            run is None
            or run.name != command.run
            or abs(offset_ms - run.offset_ms) > SPACING_TOLERANCE_MS
        ):
            self._candidate = _Run(command.run, offset_ms, command.sent_ms, command.seq, arrival_ms)
            return None
        if command.seq > run.seq:
            run.command_count += 1
        run.seq = max(run.seq, command.seq)
        if (
            run.command_count < CONFIRMING_COMMAND_COUNT
            or command.sent_ms - run.first_sent_ms <= 2 * SPACING_TOLERANCE_MS
        ):
            return None
        if self._run is not None:
            self._retired_runs.append(self._run.name)
        self._run = run
        self._candidate = None
        return run
