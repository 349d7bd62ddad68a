"""The result of one tick of control."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from edge.config import Config
from edge.control.commands import Alert, AlertKind, Command
from edge.control.events import Mode


@dataclass(frozen=True)
class ControlState:
    """Everything that the feed, the cab page and telemetry need from control.

    Attributes:
        command: None if nothing is to be sent now.
        alerts: For the faults that are new.
        next_s: The latest time for the next tick.
        faults: The message of every fault that holds now, by kind and subject.
        config: With the job applied.
        kmh: None while speed is lost.
        camera_outages: By camera, why it has given no usable frame for a while, or None.
        may_override_field: All sections are closed because the position is unknown.
    """

    at_s: float
    command: Command | None
    alerts: tuple[Alert, ...]
    next_s: float
    faults: Mapping[tuple[AlertKind, str], str]
    mode: Mode
    job: str | None
    config: Config
    kmh: float | None
    distance_m: float
    may_pulse: bool
    camera_outages: Mapping[str, str | None]
    may_override_field: bool = False
