"""The reference receiver: follows commands, and falls back when they stop."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from edge.config import Mqtt
from edge.control.commands import Command, SetPoint, compute_flow_l_min
from edge.feed.client import MqttClient
from edge.feed.command_validator import CommandValidator
from edge.feed.messages import AppliedIn, SectionFlow, SectionInfo, Status, build_topic

REFRESH_INTERVAL_S = 0.05  # outputs are driven at least this often
REPORT_INTERVAL_S = 0.2
RATE_ROUNDING_L_HA = 0.001


@dataclass(frozen=True)
class SprayerState:
    """The current output of the receiver. `uniform` and `closed` are fallbacks, and set `alarm`."""

    state: Literal["waiting", "following", "uniform", "closed"] = "waiting"
    sections: Sequence[SetPoint] = ()
    master: bool = True

    @property
    def alarm(self) -> bool:
        return self.state in ("uniform", "closed")


Output = Callable[[SprayerState], None]


class ReceiverStateMachine:
    """The receiver's logic, with no clock or socket."""

    def __init__(self, uniform_l_ha: float | None = None, max_l_ha: float | None = None) -> None:
        self._uniform_l_ha = uniform_l_ha
        self._max_l_ha = max_l_ha
        self.validator = CommandValidator()
        self.status = Status(state="offline")  # the last with state "online"
        self.rejection_counts: Counter[str] = Counter()

    def receive_command(self, command: Command, arrival_ms: float) -> None:
        announced_l_ha = self.status.max_l_ha if self.status.run == command.run else None
        limit_l_ha = min(self._max_l_ha or math.inf, announced_l_ha or math.inf)
        limit_l_ha += RATE_ROUNDING_L_HA
        if rejection_reason := self.validator.validate_command(command, arrival_ms, limit_l_ha):
            self.rejection_counts[rejection_reason] += 1

    def get_state(self, now_ms: float, master: bool = True) -> SprayerState:
        """Return the last command's set points while it is valid, and its fallback afterwards."""
        command = self.validator.command
        if command is None:
            return SprayerState(master=master)
        if now_ms < self.validator.expires_ms:
            return SprayerState("following", command.sections, master)
        set_points = [
            self._build_fallback_set_point(command, set_point) for set_point in command.sections
        ]
        return SprayerState(command.fallback, set_points, master)

    def _build_fallback_set_point(self, command: Command, last_set_point: SetPoint) -> SetPoint:
        if command.fallback == "closed":
            return SetPoint(
                name=last_set_point.name, on=False, rate_l_ha=0, flow_l_min=0, reason="off"
            )
        rate_l_ha = self._uniform_l_ha or self.status.base_l_ha or last_set_point.rate_l_ha
        sections_by_name = {section.name: section for section in self.status.sections or []}
        section = sections_by_name.get(
            last_set_point.name, SectionInfo(name=last_set_point.name, served_m=0)
        )
        flow_l_min = compute_flow_l_min(rate_l_ha, command.kmh or 0, section.served_m)
        if not flow_l_min and last_set_point.rate_l_ha:
            flow_l_min = last_set_point.flow_l_min * rate_l_ha / last_set_point.rate_l_ha
        return SetPoint(
            name=last_set_point.name,
            on=True,
            rate_l_ha=rate_l_ha,
            flow_l_min=round(flow_l_min, 3),
            reason="uniform",
            duty=min(flow_l_min / section.nozzle_l_min, 1.0) if section.nozzle_l_min else None,
        )


class Sprayer:
    """Follow the commands of `device` and drive `outputs`, as a context manager.

    Each output is called on the receiver's thread. `master` reads the operator's master switch.
    With `report`, the applied flows are published on `in/applied`. If an output raises, the
    receiver stops and `check` raises that exception.
    """

    def __init__(
        self,
        device: str,
        mqtt: Mqtt | None = None,
        outputs: Sequence[Output] = (),
        *,
        uniform_l_ha: float | None = None,
        max_l_ha: float | None = None,
        master: Callable[[], bool] = lambda: True,
        report: bool = False,
    ) -> None:
        self.state_machine = ReceiverStateMachine(uniform_l_ha, max_l_ha)
        self.spraying = SprayerState()
        self.client = MqttClient(mqtt or Mqtt(), "sprayer")
        self._outputs = outputs
        self._read_master_switch = master
        self._applied_topic = build_topic(device, "in/applied") if report else None
        self._command_queue: queue.SimpleQueue[tuple[Command, float]] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run_output_loop, daemon=True)
        self.client.subscribe_to_topic(
            build_topic(device, "status"), Status, self._handle_status, qos=1, retained=True
        )
        self.client.subscribe_to_topic(
            build_topic(device, "command"),
            Command,
            lambda command: self._command_queue.put((command, _get_monotonic_ms())),
        )

    def __enter__(self) -> Sprayer:
        self._thread.start()
        self.client.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self.client.close()

    def check(self) -> None:
        """Raise the exception that stopped the receiver, if there is one."""
        if self._error:
            raise self._error

    def _handle_status(self, status: Status) -> None:
        if status.state == "online":
            self.state_machine.status = status

    def _run_output_loop(self) -> None:
        reported_ms = -math.inf
        try:
            while not self._stop.is_set():
                self._receive_queued_commands()
                is_master_on = self._read_master_switch()
                self._write_outputs(self.state_machine.get_state(_get_monotonic_ms(), is_master_on))
                if _get_monotonic_ms() - reported_ms >= 1000 * REPORT_INTERVAL_S:
                    reported_ms = _get_monotonic_ms()
                    self._publish_applied_flows()
        except Exception as error:
            self._error = error
        finally:
            self._write_outputs(SprayerState(master=False))

    def _receive_queued_commands(self) -> None:
        """Wait for a command until the next refresh or expiry, then drain the queue."""
        timeout_s = REFRESH_INTERVAL_S
        if self.spraying.state == "following":
            remaining_s = (self.state_machine.validator.expires_ms - _get_monotonic_ms()) / 1000
            timeout_s = max(min(remaining_s, timeout_s), 0)
        with suppress(queue.Empty):
            self.state_machine.receive_command(*self._command_queue.get(timeout=timeout_s))
            while True:  # only the newest command of a burst reaches the valves
                self.state_machine.receive_command(*self._command_queue.get_nowait())

    def _write_outputs(self, state: SprayerState) -> None:
        self.spraying = state
        for output in self._outputs:
            output(state)

    def _publish_applied_flows(self) -> None:
        command = self.state_machine.validator.command
        state = self.spraying
        if self._applied_topic and command:
            flows = [
                SectionFlow(
                    name=set_point.name, flow_l_min=set_point.flow_l_min if state.master else 0
                )
                for set_point in state.sections
            ]
            report = AppliedIn(
                run=command.run, seq=command.seq, master=state.master, sections=flows
            )
            self.client.publish_if_connected(self._applied_topic, report)


def _get_monotonic_ms() -> float:
    return 1000 * time.monotonic()
