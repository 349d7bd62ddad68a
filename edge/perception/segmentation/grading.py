"""Convert a segmenter's mask to areas of leaf and symptom, and grade a canopy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from edge.arrays import Grid, Image
from edge.bundle.manifest import Thresholds
from edge.inference.backend import ModelOutputs
from edge.inference.model import Model
from edge.perception.results import LEAF, CanopyGrade, Prediction, Status
from edge.perception.severity import compute_severity_pct
from edge.perception.tta import PredictionError, infer_with_tta, preprocess_image

MILDEW = "downy_mildew"
OTHER = "other_symptom"
EDGE_SOFTNESS = 0.1  # a probability this far from the leaf threshold is wholly inside or outside


def grade_canopy(model: Model, image_bgr: Image) -> list[Prediction[CanopyGrade]]:
    manifest = model.manifest
    resized_bgr = preprocess_image(image_bgr, manifest.inputs.get_frame_input_size(image_bgr.shape))
    areas = compute_canopy_areas(model, infer_with_tta(model, resized_bgr))
    cover, lesion_area, other_area = (float(areas[name].mean()) for name in (LEAF, "lesion", OTHER))
    if cover < manifest.thresholds.least_leaf:
        raise PredictionError("no_leaf")
    severity_pct, status, message = grade_symptom_fractions(
        manifest.thresholds, lesion_area / cover, other_area / cover, manifest.diseases
    )
    result = CanopyGrade(
        status=status, message=message, canopy_cover=round(cover, 3), severity_pct=severity_pct
    )
    return [Prediction(result, areas)]


def compute_canopy_areas(model: Model, outputs: ModelOutputs) -> dict[str, Grid]:
    """Return the fraction of each cell that is foliage (as LEAF), "lesion" and OTHER."""
    foliage = compute_leaf_area(model, outputs, "foliage")
    symptoms = {
        name: foliage * compute_symptom_area(model, outputs, name) for name in ("lesion", OTHER)
    }
    return {LEAF: foliage} | symptoms


def compute_disease_areas(model: Model, outputs: ModelOutputs, leaf: Grid) -> dict[str, Grid]:
    """Return, for each of `manifest.diseases`, the fraction of each cell that is its lesions."""
    areas: dict[str, Grid] = {}
    for channel, disease in model.manifest.lesion_channels.items():
        channel_area = leaf * _compute_channel_symptom(model, outputs, channel)
        areas[disease] = np.maximum(areas.get(disease, 0), channel_area)
    return areas


def grade_symptom_fractions(
    thresholds: Thresholds,
    lesion_fraction: float,
    other_fraction: float,
    diseases: Sequence[str] = (MILDEW,),
) -> tuple[float, Status, str | None]:
    """Return the severity, status and message of a leaf with these fractions of each symptom."""
    severity_pct = round(compute_severity_pct(lesion_fraction, 1.0), 1)
    if 100 * other_fraction > max(thresholds.other_pct, severity_pct * thresholds.other_ratio):
        disease_names = " or ".join(diseases).replace("_", " ")
        return severity_pct, "unsure", f"symptoms that may not be {disease_names}"
    return severity_pct, "ok", None


def compute_leaf_area(model: Model, outputs: ModelOutputs, channel: str) -> Grid:
    """Return the fraction of each cell that lies inside the leaf or foliage `channel`."""
    threshold = model.manifest.thresholds.leaf
    probabilities = get_mask_channel(model, outputs, channel)
    return _rescale_clipped(probabilities, threshold - EDGE_SOFTNESS, threshold + EDGE_SOFTNESS)


def compute_symptom_area(model: Model, outputs: ModelOutputs, name: str) -> Grid:
    """Return the fraction of each cell with the symptom. "lesion" unites all lesion channels."""
    channels = list(model.manifest.lesion_channels) if name == "lesion" else []
    fractions = (
        _compute_channel_symptom(model, outputs, channel) for channel in channels or [name]
    )
    return reduce(np.maximum, fractions)


def get_mask_channel(model: Model, outputs: ModelOutputs, channel: str) -> Grid:
    """Return the mask's `channel`, or zeros if the bundle lacks it."""
    mask = outputs["mask"]
    index = model.manifest.get_channel_index(channel)
    return np.zeros_like(mask[..., 0]) if index is None else mask[..., index]


def _compute_channel_symptom(model: Model, outputs: ModelOutputs, channel: str) -> Grid:
    # Speckles are finer than a cell, so the fractions are soft.
    thresholds = model.manifest.thresholds
    upper = 1 - thresholds.symptom_floor if channel == OTHER else thresholds.lesion_full
    return _rescale_clipped(
        get_mask_channel(model, outputs, channel), thresholds.symptom_floor, upper
    )


def _rescale_clipped(values: Grid, lower: float, upper: float) -> Grid:
    """Map `lower` to 0 and `upper` to 1, and clip to that range."""
    scaled = (values - np.float32(lower)) * np.float32(1 / (upper - lower))
    return np.asarray(scaled.clip(0, 1, out=scaled))
