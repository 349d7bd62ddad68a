"""Version 2 of a label file: JSON that holds a `MaskLabel` and identifies its image.

Version 1 holds colour regions, and `edge.perception.segmentation.region_marks` reads it.
"""

from __future__ import annotations

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import cv2
import numpy as np
from PIL import Image as Pillow
from pydantic import Field, ValidationError

from edge.arrays import Grid
from edge.datasets.image_identity import ImageIdentity, reorient_mask
from edge.datasets.label_masks import (
    MAX_BIT_MASK_VALUE,
    Channel,
    ImageKind,
    LabelStatus,
    MaskLabel,
    ModelFigures,
    normalize_bit_mask,
)
from edge.errors import EdgeError, format_validation_error
from edge.files.toml import StrictModel

FORMAT_VERSION = 2
MAX_FILE_BYTES = 20_000_000
MAX_MASK_SIDE = 2048

Percentage = Annotated[float, Field(ge=0, le=100)]


class LabelFileError(EdgeError):
    """A label file that cannot be read."""


@dataclass(frozen=True)
class LabelHeader:
    """The part of a label file of any version that is needed to find and list it."""

    version: int
    file_sha256: str
    pixel_sha256: str | None = None
    kind: ImageKind = "leaf"
    status: LabelStatus = "draft"
    labelled_channels: tuple[Channel, ...] = ()


class _StoredImage(StrictModel):
    file_sha256: str
    pixel_sha256: str
    exif_orientation: int = Field(ge=1, le=8)


class _StoredFigures(StrictModel):
    outline_px: int = Field(ge=0)
    lesion_px: int = Field(ge=0)
    severity_pct: Percentage
    healthy_pct: float = Field(ge=0)
    lesion_count: int | None = Field(ge=0)
    canopy_cover: float | None = Field(ge=0, le=1)


class _StoredLabel(StrictModel):
    """The field names are the file's keys."""

    version: Literal[2]
    kind: ImageKind
    status: LabelStatus
    image: _StoredImage
    labelled_channels: list[Channel]
    model_figures: list[_StoredFigures]
    mask_png: str


def serialize_label(label: MaskLabel, identity: ImageIdentity) -> bytes:
    """Return the content of the label file for the image with this `identity`."""
    mask_png = cv2.imencode(".png", label.bit_mask, (cv2.IMWRITE_PNG_COMPRESSION, 3))[1]
    document = {
        "version": FORMAT_VERSION,
        "kind": label.kind,
        "status": label.status,
        "image": {
            "file_sha256": identity.file_sha256,
            "pixel_sha256": identity.pixel_sha256,
            "exif_orientation": identity.orientation,
        },
        "labelled_channels": list(label.labelled_channels),
        "model_figures": [
            {
                "outline_px": figures.outline_pixel_count,
                "lesion_px": figures.lesion_pixel_count,
                "severity_pct": figures.severity_pct,
                "healthy_pct": figures.healthy_pct,
                "lesion_count": figures.lesion_count,
                "canopy_cover": figures.canopy_cover,
            }
            for figures in label.model_figures
        ],
        "mask_png": base64.b64encode(mask_png.tobytes()).decode(),
    }
    return json.dumps(document, indent=1).encode()


def read_label(label_path: Path, orientation: int) -> MaskLabel:
    """Read a version 2 file, with the mask upright for an image of EXIF `orientation`."""
    stored = _validate_document(label_path, read_label_document(label_path))
    bit_mask = _decode_mask(label_path, stored.mask_png)
    bit_mask = reorient_mask(bit_mask, stored.image.exif_orientation, orientation)
    model_figures = tuple(
        ModelFigures(
            outline_pixel_count=figures.outline_px,
            lesion_pixel_count=figures.lesion_px,
            severity_pct=figures.severity_pct,
            healthy_pct=figures.healthy_pct,
            lesion_count=figures.lesion_count,
            canopy_cover=figures.canopy_cover,
        )
        for figures in stored.model_figures
    )
    return MaskLabel(
        kind=stored.kind,
        status=stored.status,
        bit_mask=normalize_bit_mask(bit_mask, stored.kind),
        labelled_channels=tuple(stored.labelled_channels),
        model_figures=model_figures,
    )


def read_label_header(label_path: Path) -> LabelHeader:
    """Read a file of version 1 or 2 without decoding its mask."""
    document = read_label_document(label_path)
    if document.get("version", 1) == 1 and isinstance(document.get("photo_sha256"), str):
        return LabelHeader(version=1, file_sha256=document["photo_sha256"])
    stored = _validate_document(label_path, document)
    return LabelHeader(
        version=stored.version,
        file_sha256=stored.image.file_sha256,
        pixel_sha256=stored.image.pixel_sha256,
        kind=stored.kind,
        status=stored.status,
        labelled_channels=tuple(stored.labelled_channels),
    )


def read_label_document(label_path: Path) -> dict[str, Any]:
    """Parse a label file's JSON, and reject a version newer than `FORMAT_VERSION`."""
    try:
        if label_path.stat().st_size > MAX_FILE_BYTES:
            raise LabelFileError(f"{label_path}: larger than {MAX_FILE_BYTES // 10**6} MB")
        document = json.loads(label_path.read_bytes())
    except OSError as error:
        raise LabelFileError(f"{label_path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LabelFileError(f"{label_path}: damaged label file: {error}") from error
    if not isinstance(document, dict):
        raise LabelFileError(f"{label_path}: damaged label file: expected a JSON object")
    version = document.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise LabelFileError(
            f"{label_path}: label format version {version} is newer than {FORMAT_VERSION}; "
            "upgrade edge"
        )
    return document


def _validate_document(label_path: Path, document: dict[str, Any]) -> _StoredLabel:
    try:
        return _StoredLabel.model_validate(document)
    except ValidationError as error:
        raise LabelFileError(
            f"{label_path}: damaged label file: {format_validation_error(error)}"
        ) from error


def _decode_mask(label_path: Path, mask_png: str) -> Grid:
    try:
        with Pillow.open(io.BytesIO(base64.b64decode(mask_png)), formats=["PNG"]) as image:
            if image.mode != "L" or max(image.size) > MAX_MASK_SIDE:
                raise ValueError(f"expected 8-bit grey of at most {MAX_MASK_SIDE} pixels a side")
            bit_mask = np.array(image)
        if bit_mask.max() > MAX_BIT_MASK_VALUE:
            raise ValueError(f"value {bit_mask.max()} is above {MAX_BIT_MASK_VALUE}")
    except (OSError, ValueError, SyntaxError, Pillow.DecompressionBombError) as error:
        raise LabelFileError(f"{label_path}: damaged label file: mask_png: {error}") from error
    return bit_mask
