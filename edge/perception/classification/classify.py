"""Classify the disease of one leaf, or of each cell of a frame."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from edge.arrays import Array, Grid, Image, softmax
from edge.inference.backend import ModelOutputs
from edge.inference.model import Model
from edge.perception.classification.heat_map import compute_symptom_levels
from edge.perception.results import LEAF, CanopyDiagnosis, Diagnosis, Prediction
from edge.perception.severity import compute_severity_pct
from edge.perception.tta import infer_with_tta, preprocess_image

MIN_CELL_FOLIAGE = 0.2  # a lower probability is the network's noise
MIN_LABEL_SEVERITY_PCT = 10.0  # from this, a canopy's label is that of its diseased cells


def diagnose_leaf(model: Model, image_bgr: Image) -> list[Prediction[Diagnosis]]:
    return [classify_leaf(model, infer_photo(model, image_bgr))]


def infer_photo(model: Model, image_bgr: Image) -> ModelOutputs:
    inputs = model.manifest.inputs
    return infer_with_tta(model, preprocess_image(image_bgr, inputs.photo), inputs.poses)


def classify_leaf(model: Model, outputs: ModelOutputs) -> Prediction[Diagnosis]:
    """Diagnose a photo from the leaf-weighted mean of its cells."""
    assert model.head is not None
    leaf = get_leaf_mask(model, outputs)
    features = pool_features(model, outputs)
    logits = model.head.compute_logits(features)
    if not has_leaf(model, outputs):
        diagnosis = Diagnosis(status="no_leaf")
        return Prediction(diagnosis, {LEAF: leaf}, logits=logits, features=features)
    probabilities = softmax(logits / model.head.temperature)
    class_index = int(model.head.select_labels(logits))
    label = model.manifest.classes[class_index]
    message = model.head.find_unsure_reason(features)
    diagnosis = Diagnosis(
        status="unsure" if message else "ok",
        message=message,
        label=label,
        confidence=round(float(probabilities[class_index]), 3),
    )
    cell_probabilities = _compute_cell_probabilities(model, outputs, is_frame=False)
    has_label = cell_probabilities.argmax(axis=-1) == class_index
    is_leaf = leaf >= model.manifest.thresholds.leaf
    heat_map = leaf * (cell_probabilities @ _mark_diseased_classes(model))
    heat_map *= compute_symptom_levels(
        model.head, _get_head_inputs(outputs), is_leaf, probabilities
    )
    return Prediction(
        diagnosis,
        {LEAF: leaf, label: is_leaf * has_label},
        logits=logits,
        features=features,
        probabilities=probabilities,
        heat_map=heat_map if heat_map.size > 1 else None,
    )


def diagnose_canopy(
    model: Model, image_bgr: Image, sections: int
) -> list[Prediction[CanopyDiagnosis]]:
    """Diagnose each of `sections` horizontal bands of a frame, from the top."""
    resized_bgr = preprocess_image(
        image_bgr, model.manifest.inputs.get_frame_input_size(image_bgr.shape)
    )
    foliage, probabilities = classify_cells(model, infer_with_tta(model, resized_bgr))
    row_count = len(foliage)
    predictions = []
    for index in range(sections):
        top = index * row_count // sections
        band = slice(top, max((index + 1) * row_count // sections, top + 1))
        diagnosis = replace(
            summarize_cells(model, foliage[band], probabilities[band]), section=index + 1
        )
        areas = compute_class_areas(model, foliage[band], probabilities[band])
        box = (0.0, band.start / row_count, 1.0, band.stop / row_count)
        mean = _average_cells(probabilities[band], foliage[band]) if diagnosis.label else None
        predictions.append(Prediction(diagnosis, areas, box, probabilities=mean))
    return predictions


def compute_class_areas(model: Model, foliage: Grid, probabilities: Grid) -> dict[str, Grid]:
    """Return the fraction of each cell that is foliage (as LEAF), and that is each class."""
    class_indices, areas = _assign_foliage(model, foliage, probabilities)
    classes = enumerate(model.manifest.classes)
    return {LEAF: foliage} | {name: areas * (class_indices == index) for index, name in classes}


def summarize_cells(model: Model, foliage: Grid, probabilities: Grid) -> CanopyDiagnosis:
    """Combine the cells from `classify_cells` into one diagnosis."""
    assert model.head is not None
    classes = model.manifest.classes
    foliage = foliage.ravel()
    foliage_area = float(foliage.sum())
    cover = foliage_area / foliage.size
    if cover < model.manifest.thresholds.least_leaf:
        return CanopyDiagnosis(status="no_leaf")
    probabilities = probabilities.reshape(foliage.size, -1)
    class_indices, areas = _assign_foliage(model, foliage, probabilities)
    diseased = areas * _mark_diseased_classes(model)[class_indices]
    severity_pct = compute_severity_pct(diseased.sum(), foliage_area)
    weights = diseased if severity_pct >= MIN_LABEL_SEVERITY_PCT else foliage
    mean_probabilities = _average_cells(probabilities, weights)
    class_index = int(mean_probabilities.argmax())
    is_confident = float(mean_probabilities[class_index]) >= float(model.head.unsure_below)
    fractions = (np.bincount(class_indices, areas, len(classes)) / foliage_area).tolist()
    return CanopyDiagnosis(
        status="ok" if is_confident else "unsure",
        message=None if is_confident else "low confidence",
        label=classes[class_index],
        confidence=round(float(mean_probabilities[class_index]), 3),
        canopy_cover=round(cover, 3),
        severity_pct=round(severity_pct, 1),
        shares={
            name: round(fraction, 3)
            for name, fraction in zip(classes, fractions, strict=True)
            if fraction
        },
    )


def classify_cells(model: Model, outputs: ModelOutputs) -> tuple[Grid, Grid]:
    """Return each cell's fraction of foliage, and its class probabilities."""
    leaf = get_leaf_mask(model, outputs)
    probabilities = _compute_cell_probabilities(model, outputs, is_frame=True)
    return leaf * (leaf >= MIN_CELL_FOLIAGE), probabilities


def pool_features(model: Model, outputs: ModelOutputs) -> Array:
    """Return the mean of the cells' features, or scores, weighted by their leaf area."""
    return _average_cells(_get_head_inputs(outputs), get_leaf_mask(model, outputs) + 1e-6)


def has_leaf(model: Model, outputs: ModelOutputs) -> bool:
    thresholds = model.manifest.thresholds
    return bool((get_leaf_mask(model, outputs) >= thresholds.leaf).mean() >= thresholds.least_leaf)


def is_certain(model: Model, probabilities: Grid, groups: Array) -> Grid:
    """Return whether each group's summed probability is far enough above chance.

    `groups` is a 0/1 matrix of classes × groups. The sum must cover the fraction
    `head.unsure_below` of the distance from chance to 1.
    """
    assert model.head is not None
    chance = groups.sum(axis=0) / len(groups)
    return probabilities @ groups >= chance + (1 - chance) * float(model.head.unsure_below) - 1e-6


def _assign_foliage(model: Model, foliage: Grid, probabilities: Grid) -> tuple[Grid, Grid]:
    """Give the foliage of each certainly healthy or certainly diseased cell to its likeliest class.

    Returns:
        Each cell's class index, and its area: 0 where neither group is certain.
    """
    groups = _get_health_groups(model)
    certain_classes = is_certain(model, probabilities, groups) @ groups.T
    class_indices = (probabilities * certain_classes).argmax(axis=-1)
    return class_indices, foliage * certain_classes.any(axis=-1)


def _mark_diseased_classes(model: Model) -> Array:
    """Return 1 for each class that is a disease, and 0 for each healthy one."""
    return _get_health_groups(model)[:, 1]


def _get_health_groups(model: Model) -> Array:
    manifest = model.manifest
    return _build_health_groups(tuple(manifest.classes), tuple(manifest.healthy_classes))


@lru_cache
def _build_health_groups(classes: tuple[str, ...], healthy_classes: tuple[str, ...]) -> Array:
    """Return a 0/1 matrix of classes × (healthy, diseased)."""
    is_healthy = np.array([name in healthy_classes for name in classes])
    return np.stack([is_healthy, ~is_healthy], axis=1).astype(np.float32)


def _average_cells(values: Grid, weights: Grid) -> Array:
    return np.asarray(weights.ravel() @ values.reshape(weights.size, -1) / weights.sum())


def _compute_cell_probabilities(model: Model, outputs: ModelOutputs, is_frame: bool) -> Grid:
    assert model.head is not None
    logits = model.head.compute_logits(_get_head_inputs(outputs))
    if is_frame and model.head.frame_bias is not None:
        logits = logits + model.head.frame_bias
    return softmax(logits / model.head.temperature)


def _get_head_inputs(outputs: ModelOutputs) -> Grid:
    return outputs["features" if "features" in outputs else "scores"]


def get_leaf_mask(model: Model, outputs: ModelOutputs) -> Grid:
    channel = model.manifest.get_channel_index("foliage")
    if channel is None:  # a plain classifier takes the whole photo as leaf
        return np.ones(_get_head_inputs(outputs).shape[:2], np.float32)
    return outputs["mask"][..., channel]
