"""Turns a model's prediction for an image into a draft mask label."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edge.arrays import Grid, Image, Size
from edge.datasets.label_format import MAX_MASK_SIDE
from edge.datasets.label_masks import (
    BITS,
    SYMPTOM_CHANNELS,
    Channel,
    ImageKind,
    MaskLabel,
    get_outline_channel,
    normalize_bit_mask,
)
from edge.imaging.reader import read_image_size
from edge.imaging.transforms import crop_to_box, resize_antialiased, resize_bilinear
from edge.inference.model import Model
from edge.perception import jobs
from edge.perception.results import LEAF, Prediction
from edge.perception.segmentation import grading
from edge.perception.segmentation.corrections import apply_region_marks
from edge.perception.segmentation.label_figures import match_boxes, measure_label
from edge.perception.segmentation.region_marks import RegionMarks
from edge.perception.segmentation.scale import GBT
from edge.perception.tta import infer_with_tta

# An image shows one leaf if the pixels that the model is sure of cover one of these fractions.
CONFIDENT_PROBABILITY = 0.9
MIN_LEAF_IMAGE_FRACTION = 0.15
MIN_LEAF_FOLIAGE_FRACTION = 0.7


def get_mask_size(image_path: Path) -> Size:
    """Return the upright image's height and width, reduced to at most `MAX_MASK_SIDE`."""
    height, width = read_image_size(image_path)
    factor = min(MAX_MASK_SIDE / max(height, width), 1)
    return max(round(height * factor), 1), max(round(width * factor), 1)


def propose_label(
    model: Model,
    image_path: Path,
    kind: ImageKind | None = None,
    marks: RegionMarks | None = None,
) -> MaskLabel:
    """Return the model's masks and figures, exactly as `edge grade` computes them.

    `kind` is inferred if None; `leaf` becomes `sheet` if several leaves are found.
    Version 1 `marks` replace the model's lesions.
    """
    bit_mask = np.zeros(get_mask_size(image_path), np.uint8)
    frame_bgr = jobs.GRADE_CANOPY.read_image(model, image_path)
    predictions: list[Prediction[Any]] = list(jobs.GRADE_CANOPY.predict_image(model, frame_bgr))
    if (foliage := predictions[0].areas.get(LEAF)) is not None:
        bit_mask[resize_bilinear(foliage, bit_mask.shape) >= 0.5] = BITS["foliage"]

    if kind != "canopy" and model.manifest.get_channel_index("subject_leaf") is not None:
        job = jobs.create_leaf_grading_job(corrected=False)
        image_bgr = job.read_image(model, image_path)
        leaves = job.predict_image(model, image_bgr)
        if marks:
            leaves = apply_region_marks(marks, image_bgr, leaves, GBT)
        is_sheet = len(leaves) > 1 and 2 * sum(bool(leaf.areas) for leaf in leaves) >= len(leaves)
        if kind or marks or is_sheet or _shows_one_leaf(model, image_bgr):
            kind = "sheet" if len(leaves) > 1 else kind or "leaf"
            predictions = list(leaves)
    elif kind in ("leaf", "sheet"):
        predictions = []
    kind = kind or "canopy"

    predictions = [prediction for prediction in predictions if LEAF in prediction.areas]
    healthy_pct = model.manifest.thresholds.healthy_pct
    for prediction in predictions:
        _draw_prediction(bit_mask, prediction, kind, healthy_pct)
    channels = _list_predicted_channels(model, kind)
    label = MaskLabel(kind, "draft", normalize_bit_mask(bit_mask, kind), channels)
    return _attach_model_figures(label, predictions, healthy_pct)


def _shows_one_leaf(model: Model, image_bgr: Image) -> bool:
    outputs = infer_with_tta(model, resize_antialiased(image_bgr, model.manifest.inputs.photo))
    probabilities = grading.get_mask_channel(model, outputs, "subject_leaf")
    confident = _keep_largest_component(probabilities > 0.5) & (
        probabilities > CONFIDENT_PROBABILITY
    )
    foliage_fraction = float(grading.compute_leaf_area(model, outputs, "foliage").mean())
    min_fraction = min(MIN_LEAF_IMAGE_FRACTION, MIN_LEAF_FOLIAGE_FRACTION * foliage_fraction)
    return bool(confident.mean() >= min_fraction)


def _list_predicted_channels(model: Model, kind: ImageKind) -> tuple[Channel, ...]:
    """Return the channels that accepting the proposal labels."""
    is_predicted = {
        "lesion": bool(model.manifest.lesion_channels) or model.forest is not None,
        "other_symptom": model.manifest.get_channel_index("other_symptom") is not None,
    }
    return get_outline_channel(kind), *(name for name in SYMPTOM_CHANNELS if is_predicted[name])


def _draw_prediction(
    bit_mask: Grid, prediction: Prediction[Any], kind: ImageKind, healthy_pct: float
) -> None:
    window = crop_to_box(bit_mask, prediction.box)
    areas = {
        name: resize_bilinear(area.astype(np.float32), window.shape)
        for name, area in prediction.areas.items()
    }
    outline = areas[LEAF] >= 0.5
    if kind == "sheet":
        # A sheet's leaves are its connected components, so two must never touch.
        neighbours = cv2.dilate(window & BITS["subject_leaf"], np.ones((5, 5), np.uint8))
        outline = _keep_largest_component(outline & (neighbours == 0))
    window[outline] |= BITS[get_outline_channel(kind)]
    if "other_symptom" in areas:
        window[outline & (areas["other_symptom"] >= 0.5)] |= BITS["other_symptom"]
    finding = prediction.finding
    is_noise = kind != "canopy" and not finding.corrected and finding.severity_pct <= healthy_pct
    if "lesion" in areas and not is_noise:
        # Severity sums soft lesion fractions, so a fixed threshold would show another area.
        pixel_count = round(finding.severity_pct / 100 * int(outline.sum()))
        window[_select_highest(areas["lesion"], outline, pixel_count)] |= BITS["lesion"]


def _select_highest(scores: Grid, candidates: Grid, pixel_count: int) -> Grid:
    """Return a mask of the `pixel_count` candidates with the highest scores above zero."""
    indices = np.flatnonzero(candidates & (scores > 0))
    if pixel_count < len(indices):
        indices = indices[np.argpartition(-scores.ravel()[indices], pixel_count)[:pixel_count]]
    selected = np.zeros(scores.shape, bool)
    selected.flat[indices] = True
    return selected


def _keep_largest_component(mask: Grid) -> Grid:
    count, components, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    if count < 2:
        return mask
    return np.asarray(components == 1 + statistics[1:, cv2.CC_STAT_AREA].argmax())


def _attach_model_figures(
    label: MaskLabel, predictions: list[Prediction[Any]], healthy_pct: float
) -> MaskLabel:
    regions = measure_label(label)
    matches = match_boxes(
        [region.box for region in regions], [prediction.box for prediction in predictions]
    )
    model_figures = []
    for region_index, prediction_index in matches.items():
        finding = predictions[prediction_index].finding
        figures = replace(
            regions[region_index].figures,
            severity_pct=finding.severity_pct,
            healthy_pct=0.0 if finding.corrected else healthy_pct,
            lesion_count=getattr(finding, "lesion_count", None),
            canopy_cover=getattr(finding, "canopy_cover", None),
        )
        model_figures.append(figures)
    return replace(label, model_figures=tuple(model_figures))
