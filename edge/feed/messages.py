"""The feed's topics and payloads. `edge schemas` publishes them as JSON Schema."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, model_validator

from edge.control.commands import Alert, Command, Message
from edge.control.events import Mode
from edge.perception.results import Status as FindingStatus

MAX_PAYLOAD_BYTES = 16_384
SecondStageState = Literal["loading", "running", "failed"]


def build_topic(device: str, leaf: str) -> str:
    return f"edge/v1/{device}/{leaf}"


class SectionView(Message):
    name: str = Field(description="The section's name.")
    status: FindingStatus = Field(description="Whether the figures are reliable.")
    cover: float | None = Field(
        None, ge=0, le=1, description="The fraction of the band that is foliage."
    )
    severity_pct: float | None = Field(
        None, ge=0, le=100, description="The diseased percentage of the foliage."
    )
    grade: int | None = Field(None, description="The severity's grade on the bundle's scale.")
    label: str | None = Field(None, description="A classifier's diagnosis.")
    confidence: float | None = Field(None, description="The confidence of `label`.")
    shares: dict[str, float] | None = Field(
        None, description="The fraction of the foliage in each class; the rest is uncertain."
    )


class Observation(Message):
    """The results for one frame."""

    run: str = Field(description="Identifies this start of the daemon.")
    camera: str = Field(description="The camera's name.")
    frame: int = Field(description="The frame's number, counting dropped frames.")
    captured_ms: int = Field(description="The time since the run's start.")
    distance_m: float = Field(
        description="From the nozzles' start position to the middle of the frame."
    )
    lat: float | None = Field(
        None, description="The antenna's latitude, if the last fix is recent."
    )
    lon: float | None = Field(
        None, description="The antenna's longitude, if the last fix is recent."
    )
    utc: str | None = Field(
        None, description="The capture time. Omitted while the device's clock is not set."
    )
    latency_ms: float = Field(description="From exposure until control had the result.")
    fault: str | None = Field(None, description="Why the frame is unusable.")
    sections: list[SectionView] = Field(description="The camera's sections.")


class SectionInfo(Message):
    name: str = Field(description="The section's name.")
    camera: str | None = Field(None, description="Its camera's name.")
    served_m: float = Field(description="The width that it serves.")
    nozzle_l_min: float | None = Field(None, description="Its flow when fully open.")


class Status(Message):
    """The daemon's state and settings. The last will carries only `state`."""

    state: Literal["online", "offline"] = Field(description="Whether the daemon is connected.")
    run: str | None = Field(None, description="Identifies this start of the daemon.")
    version: str | None = Field(None, description="The version of edge.")
    job: str | None = Field(None, description="The selected job.")
    bundle: str | None = Field(None, description="The name of the bundle that runs.")
    commanding: bool | None = Field(None, description="False if the daemon only observes.")
    base_l_ha: float | None = Field(None, description="The job's base rate.")
    max_l_ha: float | None = Field(None, description="The job's highest rate.")
    sections: list[SectionInfo] | None = Field(None, description="In the config's order.")


class CameraHealth(Message):
    name: str = Field(description="The camera's name.")
    fps: float = Field(description="Frames processed each second, since the last message.")
    frames: int = Field(description="Frames processed since the run's start.")
    dropped: int = Field(description="Frames dropped since the run's start, as inference was busy.")
    skipped: int = Field(
        0, description="Frames skipped since the run's start, as the machine had moved too little."
    )


class SecondStageHealth(Message):
    bundle: str = Field(description="The name of its bundle.")
    state: SecondStageState = Field(description="Unless running, the first stage decides alone.")
    precision: str | None = Field(None, description="Omitted until it has loaded.")
    crops: int = Field(description="Crops examined with this bundle.")
    batch_ms: float | None = Field(
        None, description="From the last batch's request to its verdict."
    )


class Health(Message):
    """Performance and active faults."""

    run: str = Field(description="Identifies this start of the daemon.")
    uptime_s: float = Field(description="The time since the run's start.")
    mode: Mode = Field(description="The operator's mode.")
    job: str | None = Field(None, description="The selected job.")
    runtime: str | None = Field(None, description="Omitted until the network has loaded.")
    precision: str | None = Field(None, description="The variant that runs.")
    bundle: str | None = Field(None, description="The name of the bundle that runs.")
    bundle_sha256: str = Field(description="The SHA-256 of its manifest.")
    latency_p50_ms: float | None = Field(
        None, description="The median `latency_ms` of the observations since the last message."
    )
    latency_max_ms: float | None = Field(None, description="Their highest `latency_ms`.")
    temperature_c: float | None = Field(
        None, description="The temperature of the hottest thermal zone."
    )
    ignored_messages: int = Field(description="The number of inbound messages that were ignored.")
    faults: list[str] = Field([], description="The messages of the active faults.")
    cameras: list[CameraHealth] = Field(description="In the config's order.")
    second_stage: SecondStageHealth | None = Field(
        None, description="Omitted if the bundle has none, or the config turns it off."
    )


class SpeedIn(Message):
    """A speed reading. Read only if `speed.source` is "mqtt"."""

    kmh: float = Field(description="Negative in reverse.")
    heading_deg: float | None = Field(None, description="If given, a turn clears the row map.")


class ControlIn(Message):
    """Sets the mode, the job or both; the job is applied first. Both persist across restarts."""

    mode: Mode | None = Field(None, description="The operator's mode.")
    job: str | None = Field(None, description="A job's name, or empty for no job.")

    @model_validator(mode="after")
    def _check_not_empty(self) -> ControlIn:
        if self.mode is None and self.job is None:
            raise ValueError("expected mode or job")
        return self


class SectionFlow(Message):
    name: str = Field(description="The section's name.")
    flow_l_min: float = Field(ge=0, description="The actual flow.")


class AppliedIn(Message):
    """The receiver's report: the last command that it followed, and the actual flows."""

    run: str = Field(description="That command's `run`.")
    seq: int = Field(description="That command's `seq`.")
    master: bool = Field(description="Whether the master switch is on.")
    sections: list[SectionFlow] = Field(description="The flow of each section.")


PAYLOADS: dict[str, type[Message]] = {
    "command": Command,
    "observation": Observation,
    "alert": Alert,
    "status": Status,
    "health": Health,
    "in/speed": SpeedIn,
    "in/control": ControlIn,
    "in/applied": AppliedIn,
}


def build_json_schemas() -> dict[str, dict[str, Any]]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {leaf: dialect | payload.model_json_schema() for leaf, payload in PAYLOADS.items()}
