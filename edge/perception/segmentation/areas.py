"""Leaf and lesion areas in cm², from a scan's resolution or from a marker of known area."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from edge.errors import EdgeError
from edge.imaging.reader import read_scan_dpi
from edge.imaging.sources import ImageSource
from edge.perception.results import LEAF, LeafGrade, Prediction
from edge.perception.segmentation.sheets import LeafSheet, find_sheet

CM_PER_INCH = 2.54
MEASURING_SIZE_PX = 1500  # a JPEG is decoded no smaller
MAX_MARKER_SPREAD = 1.1  # largest over smallest; markers that differ more are other objects


class _UnknownSizeError(Exception):
    pass


@dataclass(frozen=True)
class AreaReference:
    dpi: float | Literal["file"] | None = None
    marker_cm2: float | None = None


def parse_area_reference(dpi: float | str | None, marker_cm2: float | None) -> AreaReference | None:
    """Validate the options. Return None if no areas are asked for."""
    if dpi is not None and marker_cm2 is not None:
        raise EdgeError("give either dpi or marker_cm2, not both")
    if marker_cm2 is not None:
        return AreaReference(marker_cm2=_parse_positive("marker_cm2", marker_cm2))
    if dpi is None:
        return None
    return AreaReference("file" if dpi == "file" else _parse_positive("dpi", dpi))


def add_areas(
    predictions: list[Prediction[LeafGrade]], source: ImageSource, reference: AreaReference
) -> list[Prediction[LeafGrade]]:
    """Set the areas of each graded leaf, or a message that says why the size is unknown."""
    sheet = find_sheet(source.read(MEASURING_SIZE_PX))
    try:
        image_cm2 = _measure_image_cm2(source, sheet, reference)
    except _UnknownSizeError as error:
        return [_append_message(prediction, f"no area: {error}") for prediction in predictions]
    return [_add_area(prediction, sheet, image_cm2) for prediction in predictions]


def _measure_image_cm2(
    source: ImageSource, sheet: LeafSheet | None, reference: AreaReference
) -> float:
    if reference.marker_cm2:
        fractions = [sheet.measure_fraction(marker) for marker in sheet.markers] if sheet else []
        if not fractions:
            raise _UnknownSizeError("found no solid square or disc beside leaves on a plain card")
        if max(fractions) > MAX_MARKER_SPREAD * min(fractions):
            raise _UnknownSizeError(f"found {len(fractions)} markers of different sizes")
        return reference.marker_cm2 / fmean(fractions)
    dpi = None if reference.dpi == "file" else reference.dpi
    if dpi is None and source.path and source.is_photo_file:
        dpi = read_scan_dpi(source.path, source.page_index)
    if dpi is None:
        raise _UnknownSizeError("the file records no scanner's resolution; give dpi as a number")
    return math.prod(source.read_size()) * (CM_PER_INCH / dpi) ** 2


def _add_area(
    prediction: Prediction[LeafGrade], sheet: LeafSheet | None, image_cm2: float
) -> Prediction[LeafGrade]:
    finding = prediction.finding
    if finding.severity_pct is None or LEAF not in prediction.areas:
        return prediction
    x0, y0, x1, y1 = prediction.box
    fraction = float(prediction.areas[LEAF].mean()) * (x1 - x0) * (y1 - y0)
    # A leaf's outline on a card is finer than the network's mask, unless they are not one object.
    if sheet and not finding.corrected:
        outline_fraction = sheet.measure_fraction(sheet.find_nearest_leaf(prediction.box))
        if 0.7 < outline_fraction / max(fraction, 1e-9) < 1.4:
            fraction = outline_fraction
    leaf_cm2 = fraction * image_cm2
    lesion_cm2 = leaf_cm2 * finding.severity_pct / 100
    finding = replace(
        finding, leaf_area_cm2=round(leaf_cm2, 3), lesion_area_cm2=round(lesion_cm2, 3)
    )
    return replace(prediction, finding=finding)


def _append_message(prediction: Prediction[LeafGrade], message: str) -> Prediction[LeafGrade]:
    messages = filter(None, [prediction.finding.message, message])
    return replace(prediction, finding=replace(prediction.finding, message="; ".join(messages)))


def _parse_positive(name: str, value: float | str) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        alternative = " or 'file'" if name == "dpi" else ""
        raise EdgeError(f"{name} is {value!r}; expected a positive number{alternative}")
    return number
