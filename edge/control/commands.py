"""The outputs of control, which are also payloads of the feed."""

from __future__ import annotations

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

Reason = Literal[
    "off",
    "standstill",
    "speed_lost",
    "uniform",
    "camera_fault",
    "disease",
    "unsure",
    "clean",
    "no_canopy",
    "outside_field",
    "already_sprayed",
]
AlertKind = Literal[
    "speed_lost",
    "too_fast",
    "camera_fault",
    "no_foliage",
    "poor_view",
    "camera_direction",
    "camera_late",
    "untreated_disease",
    "nozzle_limit",
    "applied_silent",
    "applied_differs",
    "storage",
    "bundle_refused",
    "variant_fallback",
    "started_off",
    "position_lost",
    "prescription_lost",
    "field_far",
    "overlap_unavailable",
]
ALERT_DESCRIPTIONS: dict[AlertKind, str] = {
    "speed_lost": "There has been no speed reading for 1.5 s, or the image contradicts it.",
    "too_fast": "The speed is more than 10% above `speed.max_kmh`.",
    "camera_fault": "A camera has given no usable frame for 1 s.",
    "no_foliage": "A section has seen no foliage yet, or none for `max_gap_m`, or it vanished.",
    "poor_view": "A band is static, washed out, discoloured, blurred or not recognised.",
    "camera_direction": "The scene moves against the camera's `scene_moves`.",
    "camera_late": "A camera's frames have been more than 0.75 s late for 1 s.",
    "untreated_disease": "A section sees a disease that is not in `product.treats`.",
    "nozzle_limit": "The nozzles cannot give the rate at this speed.",
    "applied_silent": "The receiver has stopped publishing `in/applied` for 1.5 s.",
    "applied_differs": "For 1 s, a reported flow has been 15% off, or not for a current command.",
    "storage": "The log, its photos or the operator's mode cannot be written.",
    "bundle_refused": "A replacement bundle failed its checks, so the previous one still runs.",
    "variant_fallback": "The preferred variant failed to build or load, so a slower one runs.",
    "started_off": "The saved mode or job could not be restored, so the daemon started OFF.",
    "position_lost": "There is no GNSS fix, and a section may have reached a field line.",
    "prescription_lost": "There is no GNSS fix, so the base rate replaces the prescription.",
    "field_far": "The job's field is more than 2 km from the machine.",
    "overlap_unavailable": "Overlap control has no RTK fix or no reported flow.",
}
ActiveFaults = dict[tuple[AlertKind, str], str]  # the message for each kind and subject


class Message(BaseModel):
    """Unknown keys are ignored, so that a later release can add some."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, strict=True)

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)


class SetPoint(Message):
    name: str = Field(description="The section's name.")
    on: bool = Field(description="Whether the section is open.")
    rate_l_ha: float = Field(ge=0, description="The application rate.")
    flow_l_min: float = Field(ge=0, description="The flow that gives that rate at `kmh`.")
    reason: Reason = Field(description="Why the section has this rate.")
    duty: float | None = Field(
        None, ge=0, le=1, description="The PWM duty cycle, if the section has `nozzle_l_min`."
    )


class Regulator(Message):
    rate_l_ha: float = Field(ge=0, description="The rate of every open section.")
    flow_l_min: float = Field(ge=0, description="The total flow of all open sections.")


class Command(Message):
    """The current set point of every section."""

    run: str = Field(
        min_length=1, max_length=64, description="Identifies this start of the daemon."
    )
    seq: int = Field(ge=0, lt=2**53, description="Increases with each command of a run.")
    sent_ms: int = Field(ge=0, lt=2**53, description="The time since the run's start.")
    valid_ms: int = Field(
        gt=0, le=2000, description="How long after `sent_ms` the command expires."
    )
    fallback: Literal["uniform", "closed"] = Field(
        description="What the receiver does once the command has expired."
    )
    kmh: float | None = Field(None, ge=0, description="The speed that the flows are for.")
    sections: list[SetPoint] = Field(min_length=1, description="In the config's order.")
    regulator: Regulator | None = Field(
        None, description="Present if `machine.kind` is `regulator`."
    )


class Alert(Message):
    """A fault or a finding that needs a person's attention."""

    run: str = Field(description="Identifies this start of the daemon.")
    at_ms: int = Field(description="The time since the run's start.")
    kind: AlertKind = Field(
        description="The cause.",
        json_schema_extra={
            "enumDescriptions": [ALERT_DESCRIPTIONS[kind] for kind in get_args(AlertKind)]
        },
    )
    subject: str = Field(description="The camera or section; empty for the whole machine.")
    message: str = Field(description="The cause and the remedy, in English.")


def compute_flow_l_min(rate_l_ha: float, kmh: float, served_m: float) -> float:
    return rate_l_ha * kmh * served_m / 600
