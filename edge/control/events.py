"""The inputs of control. Times are seconds since the start of the run.

`edge.field.entries` defines how each event is stored, independently of these Python names.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from edge.arrays import Array
from edge.perception.camera_reports import Motion
from edge.perception.symptoms import Symptoms

Mode = Literal["auto", "uniform", "off"]
RECORDING_ENDED = "the recording has ended"  # a CameraFault's cause, stored in field logs


@dataclass(frozen=True)
class SpeedReading:
    at_s: float
    kmh: float  # negative in reverse
    heading_deg: float | None = None
    lat: float | None = None
    lon: float | None = None
    is_rtk: bool = False  # an RTK fixed solution


@dataclass(frozen=True)
class VisualMotion:
    """How the machine moves according to one camera, given its `scene_moves`."""

    at_s: float
    camera: str
    motion: Motion


@dataclass(frozen=True)
class ClassEvidence:
    """What one usable frame shows, by class. The last two fields are as in FrameEvidence.

    Attributes:
        canopy: The first two channels of `FrameEvidence.evidence`, without the uncertainty that
            depends on the product.
    """

    at_s: float
    camera: str
    captured_s: float
    canopy: Array
    symptoms: Symptoms | None = None
    view_faults: tuple[str | None, ...] = ()
    is_scene_cut: bool = False


@dataclass(frozen=True)
class SecondStageVerdict:
    """What the second stage found in crops of one frame. Nothing outside the crops counts.

    Attributes:
        canopy: As in ClassEvidence, with three more channels about the first stage: the weight of
            its evidence inside the crops, that weight in the whole slice, and the area of its
            symptoms inside the crops.
    """

    at_s: float
    camera: str
    captured_s: float
    canopy: Array
    symptoms: Symptoms | None = None


@dataclass(frozen=True)
class FrameEvidence:
    """What one usable frame shows, for one product. Logs of versions 1 and 2 store this form.

    Attributes:
        evidence: The camera's sections × slices of the view (rear first) × four fractions of a
            slice's area: foliage, uncertain foliage, disease that the product treats, and other
            disease. In a slice without foliage, uncertain foliage is what the network may have
            missed.
        labels: For each section, the likeliest problem that the product does not treat.
        view_faults: For each section, why its band cannot prove a gap: "static", "washed_out",
            "discoloured", "blurred" or None.
        is_scene_cut: The image changed in a way that driving cannot explain.
    """

    at_s: float
    camera: str
    captured_s: float
    evidence: Array
    labels: tuple[str | None, ...] = ()
    view_faults: tuple[str | None, ...] = ()
    is_scene_cut: bool = False


@dataclass(frozen=True)
class CameraFault:
    at_s: float
    camera: str
    cause: str


@dataclass(frozen=True)
class ModeChanged:
    at_s: float
    mode: Mode


@dataclass(frozen=True)
class JobChanged:
    at_s: float
    job: str | None


@dataclass(frozen=True)
class PulseRequest:
    """A request to open one section briefly at a standstill, to identify it."""

    at_s: float
    section: str


@dataclass(frozen=True)
class AppliedReport:
    at_s: float
    run: str
    seq: int
    master: bool
    flows_l_min: Mapping[str, float]


@dataclass(frozen=True)
class FieldOverride:
    """The driver chose to spray on without a position, until a fix returns."""

    at_s: float


@dataclass(frozen=True)
class NewApplication:
    """The driver starts a new application, which resets overlap control's sprayed area."""

    at_s: float


Event = (
    SpeedReading
    | VisualMotion
    | ClassEvidence
    | SecondStageVerdict
    | FrameEvidence
    | CameraFault
    | ModeChanged
    | JobChanged
    | PulseRequest
    | AppliedReport
    | FieldOverride
    | NewApplication
)
