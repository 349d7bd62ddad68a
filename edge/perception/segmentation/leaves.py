"""Grade the subject leaf of an image, or each leaf on a sheet."""

from __future__ import annotations

from dataclasses import replace

import cv2
import numpy as np

from edge.arrays import Box, Grid, Image
from edge.imaging.quality import detect_image_fault
from edge.imaging.transforms import (
    compute_square_box,
    crop_to_box,
    resize_antialiased,
    resize_bilinear,
)
from edge.inference.backend import ModelOutputs
from edge.inference.model import Model
from edge.perception.results import FULL_IMAGE_BOX, LEAF, LeafGrade, Prediction
from edge.perception.segmentation import grading
from edge.perception.segmentation.regions import split_leaf
from edge.perception.segmentation.scale import SeverityScale, get_bundle_scale
from edge.perception.segmentation.sheets import LeafSheet, SheetObject, find_sheet
from edge.perception.tta import PredictionError, infer_with_tta, preprocess_image

MIN_DECODE_SIDE_PX = 750  # pixels; a JPEG is decoded no smaller
CROP_MARGIN = 0.08  # of the leaf's size, on each side
LEAF_BRIGHTNESS = 125  # of 255: the network sees every leaf at this mean level
GAIN_RANGE = (0.75, 2.5)
MIN_LESION_FRACTION = 3e-4  # of the leaf; a smaller speck is not counted
COUNTING_SIZE_PX = 320
MIN_COMPONENT_RATIO = 0.25  # of the subject mask's largest component; a smaller one is noise


def grade_leaves(
    model: Model, image_bgr: Image, scale: SeverityScale | None, uses_forest: bool
) -> list[Prediction[LeafGrade]]:
    """Return one prediction for each leaf. A sheet's leaf that cannot be graded keeps its row."""
    scale = scale or get_bundle_scale(model.manifest)
    sheet = find_sheet(image_bgr)
    if sheet is None or len(sheet.leaves) < 2:
        return [_grade_leaf(model, image_bgr, scale, uses_forest)]
    predictions = [
        _grade_sheet_leaf(model, sheet, leaf, scale, uses_forest) for leaf in sheet.leaves
    ]
    has_green_leaf = any(leaf.is_green for leaf in sheet.leaves)
    if not (has_green_leaf or any(prediction.areas for prediction in predictions)):
        return [_grade_leaf(model, image_bgr, scale, uses_forest)]
    return [
        replace(prediction, finding=replace(prediction.finding, leaf=number))
        for number, prediction in enumerate(predictions, 1)
    ]


def count_lesions(leaf: Grid, lesion: Grid) -> int:
    is_lesion = resize_bilinear(lesion, (COUNTING_SIZE_PX, COUNTING_SIZE_PX)) >= 0.5
    areas_px = cv2.connectedComponentsWithStats(is_lesion.astype(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    return int((areas_px >= MIN_LESION_FRACTION * leaf.mean() * is_lesion.size).sum())


def _grade_sheet_leaf(
    model: Model, sheet: LeafSheet, leaf: SheetObject, scale: SeverityScale, uses_forest: bool
) -> Prediction[LeafGrade]:
    box, crop_bgr = sheet.isolate_leaf(leaf)
    if fault := "dark" if leaf.is_dark else _detect_leaf_fault(model, sheet, leaf, crop_bgr):
        return Prediction(LeafGrade(status="unusable", message=f"the leaf is {fault}"), box=box)
    try:
        prediction = _grade_leaf(model, crop_bgr, scale, uses_forest, is_isolated=True)
    except PredictionError as error:
        return Prediction(LeafGrade(status=error.status, message=error.message), box=box)
    if sheet.card.resembles_lesions:
        message = "the card has the colour of lesions; use white, grey, black or blue card"
        finding = replace(prediction.finding, status="unsure", message=message)
        prediction = replace(prediction, finding=finding)
    return replace(prediction, box=_compose_boxes(box, prediction.box))


def _detect_leaf_fault(
    model: Model, sheet: LeafSheet, leaf: SheetObject, crop_bgr: Image
) -> str | None:
    """Check the leaf's bounding box alone: the blank card around a narrow leaf reads as blur."""
    resized_bgr = resize_antialiased(crop_bgr, model.manifest.inputs.photo)
    outline = resize_bilinear(sheet.trace_outline(leaf)[1], resized_bgr.shape)
    left, top, width, height = cv2.boundingRect(cv2.dilate(outline, np.ones((17, 17), np.uint8)))
    if min(width, height) < 8:
        return "too small"
    return detect_image_fault(resized_bgr[top : top + height, left : left + width])


def _grade_leaf(
    model: Model,
    image_bgr: Image,
    scale: SeverityScale,
    uses_forest: bool,
    is_isolated: bool = False,
) -> Prediction[LeafGrade]:
    """With `is_isolated`, the image is a checked crop of one leaf, which may cover little of it."""
    manifest = model.manifest
    thresholds = manifest.thresholds
    min_fraction = thresholds.least_leaf * (0.2 if is_isolated else 1)
    prepare = resize_antialiased if is_isolated else preprocess_image
    resized_bgr = prepare(image_bgr, manifest.inputs.photo)
    box, outputs, leaf, warning = _segment_leaf(model, image_bgr, resized_bgr, min_fraction)
    if manifest.lesion_channels:
        other = leaf * grading.compute_symptom_area(model, outputs, grading.OTHER)
        lesion = leaf * grading.compute_symptom_area(model, outputs, "lesion")
    else:
        other = lesion = np.zeros_like(leaf)
    if not (warning or is_isolated) and (leaf_count := _count_separate_leaves(leaf)) > 1:
        warning = f"no one leaf stands out; {leaf_count} separate leaves are counted together"
    if uses_forest:
        assert model.forest is not None
        regions = split_leaf(crop_to_box(image_bgr, box), leaf)
        region_fractions = model.forest.predict(regions.forest_inputs)
        lesion_fraction = regions.compute_area_fraction(region_fractions)
        lesion = regions.render_fractions(region_fractions)
    else:
        lesion_fraction = float(lesion.sum() / leaf.sum())
    other_fraction = float(other.sum() / leaf.sum())
    severity_pct, status, message = grading.grade_symptom_fractions(
        thresholds, lesion_fraction, other_fraction, manifest.diseases
    )
    step = scale.compute_step(severity_pct, thresholds.healthy_pct)
    finding = LeafGrade(
        status="unsure" if warning else status,
        message=warning or message,
        severity_pct=severity_pct,
        grade=scale.grades[step],
        lesion_count=count_lesions(leaf, lesion) if step else 0,
    )
    return Prediction(finding, {LEAF: leaf, "lesion": lesion, grading.OTHER: other}, box)


def _segment_leaf(
    model: Model, image_bgr: Image, resized_bgr: Image, min_fraction: float
) -> tuple[Box, ModelOutputs, Grid, str | None]:
    """Locate the leaf, then run the network again on a crop of it at a fixed brightness.

    Return the crop's box, the last outputs, the leaf's mask over the box, and any warning.
    """
    inputs = model.manifest.inputs
    if inputs.leaf_passes == 1:
        outputs = infer_with_tta(model, resized_bgr)
        return FULL_IMAGE_BOX, outputs, *_extract_leaf_mask(model, outputs, min_fraction)
    highlight_level = np.percentile(resized_bgr[::4, ::4], 98)
    brightened_bgr = _apply_gain(resized_bgr, max(200 / highlight_level, 1))
    outputs = infer_with_tta(model, brightened_bgr, min(inputs.poses, 2))
    leaf, warning = _extract_leaf_mask(model, outputs, min_fraction)
    box = compute_square_box(leaf >= 0.5, image_bgr.shape, CROP_MARGIN)
    leaf = crop_to_box(resize_bilinear(leaf, inputs.photo), box)
    if not model.manifest.lesion_channels:
        return box, outputs, leaf, warning
    resized_bgr = resize_antialiased(crop_to_box(image_bgr, box), inputs.photo)
    grey = cv2.cvtColor(resize_antialiased(resized_bgr, leaf.shape[:2]), cv2.COLOR_BGR2GRAY)
    leaf_level = float(np.average(grey, weights=leaf + 1e-6))
    brightened_bgr = _apply_gain(resized_bgr, LEAF_BRIGHTNESS / max(leaf_level, 1))
    outputs = infer_with_tta(model, brightened_bgr, inputs.poses)
    return box, outputs, *_extract_leaf_mask(model, outputs, min_fraction)


def _extract_leaf_mask(
    model: Model, outputs: ModelOutputs, min_fraction: float
) -> tuple[Grid, str | None]:
    """Return the subject mask without its small components, or else all foliage and a warning."""
    leaf = grading.compute_leaf_area(model, outputs, "subject_leaf")
    count, labels = cv2.connectedComponents((leaf > 0).astype(np.uint8))
    components = labels.astype(np.intp)
    sizes = np.bincount(components.ravel(), leaf.ravel(), count)
    leaf = leaf * (sizes >= MIN_COMPONENT_RATIO * sizes.max())[components]
    if (leaf >= 0.5).mean() >= min_fraction:
        return leaf, None
    foliage = grading.compute_leaf_area(model, outputs, "foliage")
    if (foliage >= 0.5).mean() >= min_fraction:
        return foliage, "no one leaf stands out; all foliage counted"
    raise PredictionError("no_leaf")


def _count_separate_leaves(leaf: Grid) -> int:
    statistics = cv2.connectedComponentsWithStats((leaf >= 0.5).astype(np.uint8))[2]
    areas = statistics[1:, cv2.CC_STAT_AREA]
    return int((areas >= MIN_COMPONENT_RATIO * areas.max(initial=0)).sum())


def _apply_gain(image_bgr: Image, gain: float) -> Image:
    return cv2.convertScaleAbs(image_bgr, alpha=float(np.clip(gain, *GAIN_RANGE)))


def _compose_boxes(outer: Box, inner: Box) -> Box:
    """Convert `inner` from fractions of `outer` to fractions of the image."""
    left, top, right, bottom = outer
    width = right - left
    height = bottom - top
    x0, y0, x1, y1 = inner
    return left + x0 * width, top + y0 * height, left + x1 * width, top + y1 * height
