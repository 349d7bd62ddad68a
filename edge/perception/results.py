"""The results of grading and diagnosis, and their keys in JSON and CSV."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from edge.arrays import Array, Box, Grid
from edge.errors import EdgeError

if TYPE_CHECKING:
    from PIL import Image as Pillow

Status = Literal["ok", "unsure", "no_leaf", "unusable", "error"]
FULL_IMAGE_BOX: Box = (0.0, 0.0, 1.0, 1.0)
LEAF = "leaf"  # the area that the others lie in
THUMBNAIL_SIZE_PX = 480


class ResultDetails(Protocol):
    """The data behind a result, which is not part of its JSON."""

    @property
    def provenance(self) -> Mapping[str, Any]: ...
    def compute_masks(self) -> dict[str, Grid]: ...
    def get_probabilities(self) -> dict[str, float]: ...
    def draw(self) -> Pillow.Image: ...


class _DetailedResult:
    """Keeps the details in a slot, so `vars`, `asdict`, `==` and pickles see only the fields."""

    __slots__ = ("__dict__", "__weakref__", "_details")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def attach_details(self, details: ResultDetails) -> None:
        object.__setattr__(self, "_details", details)

    @property
    def masks(self) -> dict[str, Grid]:
        """Boolean masks of the leaf and of each symptom or class, at the image's size."""
        return self._require_details().compute_masks()

    @property
    def probabilities(self) -> dict[str, float]:
        """The probability of each class, the highest first. Empty for a grade."""
        return self._require_details().get_probabilities()

    def plot(self) -> Pillow.Image:
        """Return the image with this result drawn on it."""
        return self._require_details().draw()

    def _find_details(self) -> ResultDetails | None:
        return getattr(self, "_details", None)

    def _require_details(self) -> ResultDetails:
        if details := self._find_details():
            return details
        raise EdgeError(
            "only the results of edge.grade and edge.diagnose have masks and an image; "
            "a copy or a pickle keeps the figures alone"
        )


@dataclass(frozen=True, kw_only=True)
class Finding(_DetailedResult):
    """The result for one image.

    With the status `unsure`, its values are the best estimate; with `no_leaf`, `unusable` or
    `error`, they are None.
    """

    path: str | None = None
    status: Status
    message: str | None = None  # why the status is not `ok`, or why a figure is missing
    page: int | None = field(default=None, repr=False)  # of a TIFF with several, from 1
    frame: int | None = field(default=None, repr=False)  # of a video or a log's camera, from 0
    time_s: float | None = field(default=None, repr=False)
    camera: str | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the row that `--json` prints."""
        optional = {
            **self._serialize_optional_values(),
            "page": self.page,
            "camera": self.camera,
            "frame": self.frame,
            "time_s": self.time_s,
        }
        details = self._find_details()
        return {
            "path": self.path,
            "status": self.status,
            **self._serialize_values(),
            "message": self.message,
            **{key: value for key, value in optional.items() if value is not None},
            **(details.provenance if details else {}),
        }

    def _serialize_values(self) -> dict[str, Any]:
        return {}

    def _serialize_optional_values(self) -> dict[str, Any]:
        return {}

    def _repr_html_(self) -> str:
        cells = "".join(
            f"<tr><th>{key}</th><td>{html.escape(str(value))}</td></tr>"
            for key, value in self.to_dict().items()
            if value is not None and key != "bundle_sha256"
        )
        if self.status == "error" or not self._find_details():
            return f"<table>{cells}</table>"
        thumbnail = self.plot()
        thumbnail.thumbnail((THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX))
        thumbnail.save(buffer := io.BytesIO(), "JPEG", quality=90)
        uri = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        return f'<img src="{uri}" alt="The image with its overlay"><table>{cells}</table>'


@dataclass(frozen=True, kw_only=True)
class LeafGrade(Finding):
    severity_pct: float | None = None
    grade: int | None = None
    lesion_count: int | None = None
    leaf: int = 1  # on a sheet, in reading order
    corrected: bool = False  # by `edge label`
    leaf_area_cm2: float | None = None
    lesion_area_cm2: float | None = None

    def _serialize_values(self) -> dict[str, Any]:
        return {
            "severity_pct": self.severity_pct,
            "grade": self.grade,
            "lesion_count": self.lesion_count,
            "leaf": self.leaf,
            "corrected": self.corrected,
        }

    def _serialize_optional_values(self) -> dict[str, Any]:
        return {"leaf_area_cm2": self.leaf_area_cm2, "lesion_area_cm2": self.lesion_area_cm2}


@dataclass(frozen=True, kw_only=True)
class CanopyGrade(Finding):
    canopy_cover: float | None = None
    severity_pct: float | None = None
    corrected: bool = False  # by `edge label`

    def _serialize_values(self) -> dict[str, Any]:
        return {
            "canopy_cover": self.canopy_cover,
            "severity_pct": self.severity_pct,
            "corrected": self.corrected,
        }


@dataclass(frozen=True, kw_only=True)
class LeafDiagnosis:
    """One of several leaves in a photo."""

    leaf: int  # in reading order
    box: Box
    status: Status
    label: str | None
    confidence: float | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "leaf": self.leaf,
            "box": list(self.box),
            "status": self.status,
            "label": self.label,
            "confidence": self.confidence,
        }


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Finding):
    label: str | None = None
    confidence: float | None = None
    diseased: bool | None = None  # None where the model is not sure either way
    treatable: bool | None = None
    # The probability of each step: foliage, diseased, treatable, and the likeliest disease.
    steps: dict[str, float] | None = field(default=None, hash=False)
    top_classes: dict[str, float] | None = field(default=None, hash=False)
    leaves: tuple[LeafDiagnosis, ...] = ()  # if the photo has several

    def _serialize_values(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "confidence": self.confidence,
            "diseased": self.diseased,
            "treatable": self.treatable,
            "steps": self.steps,
            "top_classes": self.top_classes,
            "leaves": [leaf.to_dict() for leaf in self.leaves],
        }


@dataclass(frozen=True, kw_only=True)
class CanopyDiagnosis(Diagnosis):
    canopy_cover: float | None = None
    severity_pct: float | None = None  # the diseased percentage of the foliage
    shares: dict[str, float] | None = None  # of the foliage, by class; the rest is uncertain
    section: int = 1  # from the top

    def _serialize_values(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "confidence": self.confidence,
            "canopy_cover": self.canopy_cover,
            "severity_pct": self.severity_pct,
            "shares": self.shares,
            "section": self.section,
        }


ResultT = TypeVar("ResultT", bound=Finding, covariant=True)


@dataclass(frozen=True)
class Prediction(Generic[ResultT]):
    """A finding, and the model outputs behind it."""

    finding: ResultT
    areas: dict[str, Grid] = field(default_factory=dict)  # the fraction of each cell, over `box`
    box: Box = FULL_IMAGE_BOX
    logits: Array | None = None
    features: Array | None = None
    probabilities: Array | None = None  # of `manifest.classes`
    heat_map: Grid | None = None  # each cell's evidence of disease, 0 to 1, over `box`
