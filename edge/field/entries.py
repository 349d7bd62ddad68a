"""The entries of a field log, and their stored form.

KINDS is the file format. Its kinds and keys never change, whatever the classes are called.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic_core import from_json

from edge.control.commands import Alert, Command
from edge.control.events import (
    AppliedReport,
    CameraFault,
    ClassEvidence,
    Event,
    FieldOverride,
    FrameEvidence,
    JobChanged,
    ModeChanged,
    NewApplication,
    PulseRequest,
    SecondStageVerdict,
    SpeedReading,
    VisualMotion,
)
from edge.errors import EdgeError
from edge.perception.bands import BandEvidence
from edge.perception.symptoms import AREA_DTYPE, DiseaseClasses, Symptoms, get_record_dtype

EVIDENCE = np.dtype("<f4")  # of a "Sighting"
Row = tuple[float, str, str, bytes | None]  # at_s, kind, fields, evidence


@dataclass(frozen=True)
class IdleTick:
    """Control ticked and had nothing to send. A command stands for its own tick."""

    at_s: float


@dataclass(frozen=True)
class Shutdown:
    """The run ends, and its last command follows."""

    at_s: float


@dataclass(frozen=True)
class OperatorFlag:
    """The driver marked the last few seconds as wrong."""

    at_s: float


@dataclass(frozen=True)
class WallClockEntry:
    at_s: float
    local_time: str  # ISO 8601, with its offset from UTC


@dataclass(frozen=True)
class BundleSwap:
    at_s: float
    sha256: str


@dataclass(frozen=True)
class PhotoEntry:
    at_s: float
    camera: str
    reason: Literal["evidence", "unsure", "alert", "flag"]
    file: str  # relative to the log's directory; the quota may have deleted it since
    distance_m: float
    severity_pct: float | None = None
    label: str | None = None


@dataclass(frozen=True)
class FrameEntry:
    """One JPEG of a recorded video."""

    at_s: float
    camera: str
    captured_s: float
    file: str
    start: int
    length: int


Record = IdleTick | Shutdown | OperatorFlag | WallClockEntry | BundleSwap | PhotoEntry | FrameEntry
Entry = Event | Command | Alert | Record


class EntryLayout(NamedTuple):
    entry_type: type[Any]
    attributes: Mapping[str, str]  # by stored key


def _define_layout(entry_type: type[Any], keys: str = "", **renamed: str) -> EntryLayout:
    """Map each of `keys` to the attribute of that name, and each of `renamed` to its value."""
    return EntryLayout(entry_type, {key: key for key in keys.split()} | renamed)


KINDS: dict[str, EntryLayout] = {
    "Command": _define_layout(Command),  # both stored as their feed payload
    "Alert": _define_layout(Alert),
    "SpeedReading": _define_layout(SpeedReading, "kmh heading_deg lat lon", rtk="is_rtk"),
    "PictureMotion": _define_layout(VisualMotion, "camera motion"),
    "Sighting": _define_layout(
        FrameEvidence, "camera captured_s evidence labels view_faults", scene_cut="is_scene_cut"
    ),
    "ClassEvidence": _define_layout(
        ClassEvidence,
        "camera captured_s view_faults",
        scene_cut="is_scene_cut",
        evidence="canopy",
        classes="symptoms",
    ),
    "Verdict": _define_layout(
        SecondStageVerdict, "camera captured_s", evidence="canopy", classes="symptoms"
    ),
    "CameraFault": _define_layout(CameraFault, "camera cause"),
    "ModeChoice": _define_layout(ModeChanged, "mode"),
    "JobChoice": _define_layout(JobChanged, "job"),
    "Pulse": _define_layout(PulseRequest, "section"),
    "AppliedReport": _define_layout(AppliedReport, "run seq master flows_l_min"),
    "FieldOverride": _define_layout(FieldOverride),
    "NewApplication": _define_layout(NewApplication),
    "Ticked": _define_layout(IdleTick),
    "Parted": _define_layout(Shutdown),
    "Flag": _define_layout(OperatorFlag),
    "Clock": _define_layout(WallClockEntry, "local_time"),
    "BundleSwap": _define_layout(BundleSwap, "sha256"),
    "Photo": _define_layout(PhotoEntry, "camera file distance_m severity_pct label", why="reason"),
    "Frame": _define_layout(FrameEntry, "camera captured_s file start length"),
}
_KIND_BY_TYPE = {layout.entry_type: kind for kind, layout in KINDS.items()}


def to_row(at_s: float, entry: Entry) -> Row:
    """Serialize `entry`. An evidence array goes into the blob, and its shape into the fields.

    The records of symptoms follow it in the blob, and their classes go into the fields.
    """
    kind = _KIND_BY_TYPE[type(entry)]
    if isinstance(entry, Command | Alert):
        return at_s, kind, entry.to_json(), None
    fields = {key: getattr(entry, name) for key, name in KINDS[kind].attributes.items()}
    if (evidence := fields.get("evidence")) is None:
        return at_s, kind, json.dumps(fields), None
    fields["evidence"] = evidence.shape
    blob = evidence.astype(AREA_DTYPE if "classes" in fields else EVIDENCE).tobytes()
    if symptoms := fields.get("classes"):
        fields["classes"] = _serialize_classes(symptoms.classes)
        blob += symptoms.records.tobytes()
    return at_s, kind, json.dumps(fields), blob


def from_row(at_s: float, kind: str, text: str, evidence: bytes | None) -> Entry:
    """Deserialize one row. Raises EdgeError for an unknown kind or malformed fields."""
    if kind not in KINDS:
        raise EdgeError(f"unknown kind of log entry {kind!r}")
    entry_type, attributes = KINDS[kind]
    if not attributes and issubclass(entry_type, Command | Alert):
        return entry_type.model_validate_json(text)
    try:
        fields = {attributes[key]: value for key, value in from_json(text).items()}
        if evidence is not None:
            fields = {
                key: tuple(value) if isinstance(value, list) else value
                for key, value in fields.items()
            }
            fields |= _deserialize_arrays(fields, evidence)
        entry: Entry = entry_type(at_s, **fields)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise EdgeError(f"damaged {kind} entry at {at_s} s: {error}") from error
    return entry


def deserialize_classes(stored: Mapping[str, Any]) -> DiseaseClasses:
    """Read the `classes` field of a "ClassEvidence" or a "Verdict"."""
    return DiseaseClasses(
        names=tuple(stored["names"]),
        default_treats=tuple(stored["names"][index] for index in stored["default_treats"]),
        class_count=stored["count"],
        min_confidence=stored["confidence"],
    )


def _serialize_classes(classes: DiseaseClasses) -> dict[str, Any]:
    return {
        "names": classes.names,
        "default_treats": [classes.names.index(name) for name in classes.default_treats],
        "count": classes.class_count,
        "confidence": classes.min_confidence,
    }


def _deserialize_arrays(fields: Mapping[str, Any], blob: bytes) -> dict[str, Any]:
    """Return the attributes that `blob` holds, given their shapes and classes in `fields`."""
    if "evidence" in fields:
        return {"evidence": np.frombuffer(blob, EVIDENCE).reshape(fields["evidence"])}
    shape = fields["canopy"]
    canopy = np.frombuffer(blob, AREA_DTYPE, math.prod(shape)).reshape(shape)
    if fields["symptoms"] is None:
        return {"canopy": canopy}
    classes = deserialize_classes(fields["symptoms"])
    records = np.frombuffer(blob, get_record_dtype(len(classes.names)), offset=canopy.nbytes)
    if records["slice"].max() >= shape[0] * shape[1]:
        raise ValueError(f"a symptom lies outside the evidence of shape {shape}")
    return {"canopy": canopy, "symptoms": Symptoms(classes, records)}


def create_frame_evidence(
    at_s: float, camera: str, captured_s: float, evidence: BandEvidence
) -> ClassEvidence:
    """Return the event for `evidence`, at the log's precision so that a replay is exact."""
    return ClassEvidence(
        at_s=at_s,
        camera=camera,
        captured_s=captured_s,
        canopy=evidence.canopy.astype(AREA_DTYPE),
        symptoms=evidence.symptoms,
        view_faults=evidence.view_faults,
        is_scene_cut=evidence.is_scene_cut,
    )
