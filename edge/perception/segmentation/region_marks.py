"""Version 1 of a label file: which of a leaf's ten colour regions are lesion.

These files store no outline, so they become masks only together with a model's leaf mask.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationError

from edge.arrays import Box, Grid, Image
from edge.datasets.label_files import list_label_files
from edge.datasets.label_format import LabelFileError, read_label_document
from edge.errors import format_validation_error
from edge.files.toml import StrictModel
from edge.perception.segmentation.regions import FEATURE_COUNT, REGION_COUNT, split_leaf


# The field names of these three classes are the file's keys.
class MarkedRegion(StrictModel):
    lesion: bool
    share: float = Field(ge=0, le=1)
    centre: tuple[float, float, float, float]
    features: Annotated[list[float], Field(min_length=FEATURE_COUNT, max_length=FEATURE_COUNT)]


class MarkedLeaf(StrictModel):
    box: Box
    regions: Annotated[list[MarkedRegion], Field(min_length=REGION_COUNT, max_length=REGION_COUNT)]

    @property
    def severity_pct(self) -> float:
        return round(100 * sum(region.share for region in self.regions if region.lesion), 1)

    def compute_lesion_mask(self, crop_bgr: Image, leaf_mask: Grid) -> Grid:
        """Return the marked regions of `leaf_mask`, which covers `crop_bgr`."""
        centres = np.array([region.centre for region in self.regions])
        is_lesion = np.array([region.lesion for region in self.regions])
        return split_leaf(crop_bgr, leaf_mask, centres).render_fractions(is_lesion)


class RegionMarks(StrictModel):
    version: Literal[1] = 1
    photo_sha256: str
    leaves: list[MarkedLeaf] = []

    def find_leaf(self, box: Box) -> MarkedLeaf | None:
        """Match by position, since another bundle may number a sheet's leaves differently."""
        return next((leaf for leaf in self.leaves if _overlaps_mostly(leaf.box, box)), None)


def read_region_marks(label_path: Path) -> RegionMarks:
    try:
        return RegionMarks.model_validate(read_label_document(label_path))
    except ValidationError as error:
        raise LabelFileError(
            f"{label_path}: damaged label file: {format_validation_error(error)}"
        ) from error


def list_marked_leaves(directory: Path) -> Iterator[tuple[Path, MarkedLeaf]]:
    """Yield the image path and marks of each leaf with version 1 marks under `directory`."""
    for image_path, label_path, header in list_label_files(directory):
        if header.version == 1:
            for leaf in read_region_marks(label_path).leaves:
                yield image_path, leaf


def _overlaps_mostly(first: Box, second: Box) -> bool:
    """Return whether the intersection covers more than half of the smaller box."""
    extents = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    smaller_area = min(np.subtract(box[2:], box[:2]).prod() for box in (first, second))
    return bool(extents.clip(min=0).prod() > 0.5 * smaller_area)
