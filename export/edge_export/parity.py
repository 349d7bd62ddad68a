"""The accuracy check that a variant must pass before it is written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from edge.arrays import Array, Image, softmax
from edge.evaluation.measure import Report
from edge.evaluation.metrics import compute_mean_error
from edge.inference.backend import ModelOutputs
from edge.inference.model import Model
from edge.inference.probes import compute_relative_error
from edge.perception.classification import classify
from edge.perception.jobs import map_in_parallel
from edge.perception.segmentation import grading

LIMIT_PTS = 0.5
MAX_FEATURE_ERROR = 0.1  # relative, for a backbone that has no classes to compare
Reports = Mapping[str, Report]  # by dataset
Losses = Iterable[tuple[str, float]]  # a description, and its size in percentage points


def check_parity(variant: Reports, original: Reports) -> str | None:
    """Describe how the variant's metrics on labelled sets exceed LIMIT_PTS, or return None."""
    return _describe_excess(_compare_reports(variant, original))


def check_agreement(variant: Model, original: Model, images: Sequence[Image]) -> str | None:
    """Like `check_parity`, but without labels: compare the predictions on network-sized images."""
    variant_outputs = _infer_images(variant, images)
    original_outputs = _infer_images(original, images)
    if original.head is not None:
        return _describe_excess(_compare_classes(original, variant_outputs, original_outputs))
    if original.manifest.task == "segmentation":
        return _describe_excess(_compare_masks(original, variant_outputs, original_outputs))
    error = compute_relative_error(
        np.concatenate([outputs["features"].ravel() for outputs in variant_outputs]),
        np.concatenate([outputs["features"].ravel() for outputs in original_outputs]),
    )
    if error <= MAX_FEATURE_ERROR:
        return None
    return f"its features differ by {error:.0%}; the limit is {MAX_FEATURE_ERROR:.0%}"


def _describe_excess(losses: Losses) -> str | None:
    faults = [
        f"{description} by {points:.2f} points"
        for description, points in losses
        if not points <= LIMIT_PTS
    ]
    return f"{' and '.join(faults)}; the limit is {LIMIT_PTS}" if faults else None


def _compare_reports(variant: Reports, original: Reports) -> Iterator[tuple[str, float]]:
    accuracy_losses_pts = []
    image_counts = []
    for name, before in original.items():
        after = variant[name]
        if "accuracy_pct" in before.figures:
            loss_pts = before.figures["accuracy_pct"] - after.figures["accuracy_pct"]
            accuracy_losses_pts.append(loss_pts)
            image_counts.append(len(before.findings))
            continue
        shift_pts = compute_mean_error(_list_severities(after), _list_severities(before))
        yield f"severity on {name} shifts", shift_pts
        for metric, value in before.figures.items():
            if metric.endswith("_iou"):
                yield f"IoU on {name} falls", 100 * (value - after.figures[metric])
    if image_counts:  # pooled, since on a small set one photo is more than the limit
        yield "accuracy falls", float(np.average(accuracy_losses_pts, weights=image_counts))


def _list_severities(report: Report) -> list[float]:
    return [getattr(finding, "severity_pct", None) or 0.0 for finding in report.findings]


def _infer_images(model: Model, images: Sequence[Image]) -> list[ModelOutputs]:
    return list(map_in_parallel(lambda image: model.network(image.shape[:2]).run(image), images))


def _compare_classes(
    model: Model, variant: Sequence[ModelOutputs], original: Sequence[ModelOutputs]
) -> Losses:
    """Estimate the accuracy lost, taking the original's probabilities as the truth."""
    assert model.head is not None
    variant_logits = model.head.compute_logits(
        np.stack([classify.pool_features(model, outputs) for outputs in variant])
    )
    original_logits = model.head.compute_logits(
        np.stack([classify.pool_features(model, outputs) for outputs in original])
    )
    probabilities = softmax(original_logits / model.head.temperature)
    chosen = probabilities[np.arange(len(probabilities)), variant_logits.argmax(axis=1)]
    return [("expected accuracy falls", 100 * float((probabilities.max(axis=1) - chosen).mean()))]


def _compare_masks(
    model: Model, variant: Sequence[ModelOutputs], original: Sequence[ModelOutputs]
) -> Losses:
    """Estimate the IoU lost, taking the original's probabilities as the truth."""
    channel = "subject_leaf" if model.manifest.get_channel_index("foliage") is None else "foliage"
    truth = np.concatenate(
        [grading.get_mask_channel(model, outputs, channel).ravel() for outputs in original]
    )
    predicted = np.concatenate(
        [grading.get_mask_channel(model, outputs, channel).ravel() for outputs in variant]
    )
    original_iou = _compute_soft_iou(truth >= model.manifest.thresholds.leaf, truth)
    variant_iou = _compute_soft_iou(predicted >= model.manifest.thresholds.leaf, truth)
    original_lesions = np.array([_sum_lesion_area(model, outputs, channel) for outputs in original])
    variant_lesions = np.array([_sum_lesion_area(model, outputs, channel) for outputs in variant])
    # Weighted by leaf area, so that a frame with a sliver of foliage does not decide.
    severity_shift = np.abs(variant_lesions - original_lesions).sum() / (truth.sum() + 1)
    return [
        ("expected IoU falls", 100 * (original_iou - variant_iou)),
        ("severity shifts", 100 * float(severity_shift)),
    ]


def _compute_soft_iou(is_inside: Array, probabilities: Array) -> float:
    intersection = probabilities[is_inside].sum()
    return float(intersection / (is_inside.sum() + probabilities.sum() - intersection + 1))


def _sum_lesion_area(model: Model, outputs: ModelOutputs, leaf_channel: str) -> float:
    leaf = grading.compute_leaf_area(model, outputs, leaf_channel)
    return float((leaf * grading.compute_symptom_area(model, outputs, "lesion")).sum())
