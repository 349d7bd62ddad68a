"""Each metric, once. Metrics are computed from outcomes: named arrays with one row an image.

`truth` and `found` hold class or grade indices, `true_pct` and `found_pct` severities, `odds` class
probabilities, and `pixels` the result of `count_pixels`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edge.arrays import Array
from edge.perception.segmentation.scale import GBT

Outcomes = Mapping[str, Array]
Metrics = dict[str, float]
MetricFunction = Callable[[Outcomes], Metrics]
Interval = tuple[float, float]
NO_ANSWER = -1
RESAMPLE_COUNT = 1000
Z_95 = 1.96
CONFIDENCE_BINS = 10
# The outcome of each of these holds a frame's number of matching cells, and of cells considered.
CELL_METRICS = ("foliage_called_gap_pct", "gap_called_foliage_pct", "foliage_called_diseased_pct")


def compute_class_metrics(outcomes: Outcomes) -> Metrics:
    """Compute classification metrics. An image that gets no label counts as an error."""
    truth = outcomes["truth"]
    predicted = outcomes["found"]
    is_ok = outcomes["ok"]
    is_correct = predicted == truth
    has_label = predicted != NO_ANSWER
    matrix = compute_confusion_matrix(truth, predicted, outcomes["odds"].shape[1])
    precision, recall, f1 = compute_class_scores(matrix)
    present = np.unique(truth)
    events = {
        "accuracy_pct": is_correct,
        "ok_pct": is_ok,
        "accuracy_when_ok_pct": is_correct[is_ok],
    }
    if "healthy" in outcomes:
        is_healthy = outcomes["healthy"]
        predicted_healthy = outcomes["called_healthy"]
        events |= {
            "sick_or_healthy_pct": has_label & (predicted_healthy == is_healthy),
            "healthy_recognised_pct": predicted_healthy[is_healthy],
            "diseased_recognised_pct": (has_label & ~predicted_healthy)[~is_healthy],
            "diseased_called_healthy_with_ok_pct": (predicted_healthy & is_ok)[~is_healthy],
        }
    confidences = outcomes["odds"].max(axis=1)
    return _compute_percentages(events) | {
        "worst_recall": float(recall[present].min()),
        "mean_precision": float(precision[present].mean()),
        "mean_recall": float(recall[present].mean()),
        "mean_f1": float(f1[present].mean()),
        "calibration_error": compute_calibration_error(
            confidences[has_label], is_correct[has_label]
        ),
    }


def compute_leaf_metrics(outcomes: Outcomes) -> Metrics:
    """Compute severity and grade metrics. A leaf that gets no severity counts as healthy."""
    predicted_pct = outcomes["found_pct"]
    predicted = outcomes["found"]
    truth = outcomes["truth"]
    events = {"exact_grade_pct": predicted == truth}
    if "lowest" in outcomes:
        in_range = (outcomes["lowest"] <= predicted) & (predicted <= outcomes["highest"])
        events["grade_in_range_pct"] = in_range
    events |= {"within_one_step_pct": abs(predicted - truth) <= 1, "ok_pct": outcomes["ok"]}
    low, high = np.array([GBT.get_band_pct(step) for step in range(len(GBT.grades))]).T[:, truth]
    outside_pct = np.maximum(low - predicted_pct, predicted_pct - high).clip(min=0)
    grade_error = 4 * float((outside_pct * (predicted != truth)).mean()) / 100  # Li et al.'s E_DG
    return (
        _compute_outline_metrics(outcomes, "subject_leaf")
        | _compute_severity_metrics(outcomes)
        | _compute_percentages(events)
        | {"grade_error": grade_error}
    )


def compute_canopy_metrics(outcomes: Outcomes) -> Metrics:
    totals = {name: outcomes[name].sum(axis=0) for name in CELL_METRICS}
    percentages = {
        name: float(100 * hits / cells) for name, (hits, cells) in totals.items() if cells
    }
    return (
        _compute_outline_metrics(outcomes, "foliage")
        | _compute_severity_metrics(outcomes)
        | percentages
    )


def count_pixels(predicted: Array, truth: Array) -> list[int]:
    """Count the pixels in the intersection of two masks, in their union, and in total."""
    intersection = int(np.count_nonzero(predicted & truth))
    return [intersection, int(np.count_nonzero(predicted | truth)), predicted.size]


def compute_confusion_matrix(truth: Array, predicted: Array, class_count: int) -> Array:
    """Count true class by predicted class. The last column is for NO_ANSWER."""
    column_count = class_count + 1
    cells = truth * column_count + predicted % column_count
    return np.bincount(cells, minlength=class_count * column_count).reshape(-1, column_count)


def compute_class_scores(matrix: Array) -> tuple[Array, Array, Array]:
    """Compute each class's precision, recall and F1 from a confusion `matrix`."""
    correct_counts = matrix.diagonal()
    predicted_counts = matrix.sum(axis=0)[:-1]
    true_counts = matrix.sum(axis=1)
    return (
        correct_counts / predicted_counts.clip(min=1),
        correct_counts / true_counts.clip(min=1),
        2 * correct_counts / (predicted_counts + true_counts).clip(min=1),
    )


def compute_calibration_error(confidences: Array, is_correct: Array) -> float:
    """Compute the expected calibration error over bins of equal width."""
    bins = np.minimum(confidences * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
    total_gap = np.abs(np.bincount(bins, confidences - is_correct)).sum()
    return float(total_gap / max(len(is_correct), 1))


def compute_concordance(predicted: Array, truth: Array) -> float:
    """Compute Lin's (1989) coefficient, which is 1 only on the line of equality."""
    denominator = predicted.var() + truth.var() + (predicted.mean() - truth.mean()) ** 2
    covariance = np.mean((predicted - predicted.mean()) * (truth - truth.mean()))
    return float(2 * covariance / denominator) if denominator else 1.0


def compute_mean_error(predicted: ArrayLike, truth: ArrayLike) -> float:
    return float(np.abs(np.asarray(predicted) - np.asarray(truth)).mean())


def compute_intervals(
    compute_metrics: MetricFunction, outcomes: Outcomes, groups: Array
) -> dict[str, Interval]:
    """Compute 95% bootstrap intervals, resampling whole `groups` of images.

    A set with no error has no resample with one, so a percentage gets at least Wilson's interval.
    """
    resampled = [
        compute_metrics(select_outcomes(outcomes, indices)) for indices in resample_groups(groups)
    ]
    intervals = {}
    for name, value in compute_metrics(outcomes).items():
        low, high = compute_percentile_interval(
            [sample[name] for sample in resampled if name in sample]
        )
        if name.endswith("_pct") and name not in CELL_METRICS:
            wilson_low, wilson_high = _compute_wilson_interval(value / 100, len(groups))
            low = min(low, 100 * wilson_low)
            high = max(high, 100 * wilson_high)
        intervals[name] = low, high
    return intervals


def compute_percentile_interval(values: Sequence[float]) -> Interval:
    low, high = np.percentile(values, (2.5, 97.5)).tolist()
    return low, high


def list_group_members(groups: Array) -> list[Array]:
    """List the row indices of each distinct value of `groups`."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.unique(groups[order], return_index=True)[1][1:])


def resample_groups(groups: Array) -> Iterator[Array]:
    """Yield the row indices of RESAMPLE_COUNT seeded bootstrap samples of whole `groups`."""
    members = list_group_members(groups)
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLE_COUNT):
        yield np.concatenate([members[i] for i in rng.integers(len(members), size=len(members))])


def select_outcomes(outcomes: Outcomes, indices: Array) -> Outcomes:
    return {name: values[indices] for name, values in outcomes.items()}


def stack_outcomes(rows: Sequence[Mapping[str, Any]]) -> Outcomes:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _compute_wilson_interval(fraction: float, count: int) -> Interval:
    centre = (count * fraction + Z_95**2 / 2) / (count + Z_95**2)
    radius = Z_95 * math.sqrt(count * fraction * (1 - fraction) + Z_95**2 / 4) / (count + Z_95**2)
    return max(centre - radius, 0), min(centre + radius, 1)


def _compute_severity_metrics(outcomes: Outcomes) -> Metrics:
    """Compute the metrics of the images whose `true_pct` is labelled, which is not NaN."""
    if "true_pct" not in outcomes or np.isnan(outcomes["true_pct"]).all():
        return {}
    is_labelled = ~np.isnan(outcomes["true_pct"])
    predicted_pct = outcomes["found_pct"][is_labelled]
    true_pct = outcomes["true_pct"][is_labelled]
    return {
        "severity_error_pts": compute_mean_error(predicted_pct, true_pct),
        "concordance": compute_concordance(predicted_pct, true_pct),
    }


def _compute_outline_metrics(outcomes: Outcomes, channel: str) -> Metrics:
    """Pool the pixels of all images. The paper's mIoU counts the background as a class."""
    if "pixels" not in outcomes:
        return {}
    intersection, union, total = outcomes["pixels"].sum(axis=0).tolist()
    if not total:
        return {}
    iou = intersection / union if union else 1.0
    background_iou = (total - union) / (total - intersection) if total > intersection else 1.0
    return {
        f"{channel}_iou": iou,
        "mean_iou": (iou + background_iou) / 2,
        "pixel_accuracy": 1 - (union - intersection) / total,
    }


def _compute_percentages(events: Mapping[str, Array]) -> Metrics:
    return {name: 100 * float(hits.mean()) for name, hits in events.items() if hits.size}
