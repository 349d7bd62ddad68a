"""Compare two models on the same labelled images, with paired intervals and a verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from edge.arrays import Array
from edge.errors import EdgeError
from edge.evaluation import metrics
from edge.evaluation.measure import EvaluationSet
from edge.evaluation.metadata import MetadataTable
from edge.evaluation.metrics import Interval, Metrics
from edge.evaluation.report import Report
from edge.files.tables import Row
from edge.inference.model import Model
from edge.perception.results import Finding

Verdict = Literal["better", "worse", "mixed", "no_clear_difference", "not_held_out"]
Change = Literal["better", "worse", "unclear"]

# The metrics that decide the verdict, where a set has them, each with the change in one image's
# value from which the image is listed as better or worse.
MIN_IMAGE_CHANGES = {
    "accuracy_pct": 50.0,
    "severity_error_pts": 1.0,
    "exact_grade_pct": 50.0,
    "foliage_iou": 0.02,
    "subject_leaf_iou": 0.02,
    "foliage_called_gap_pct": 10.0,
    "foliage_called_diseased_pct": 10.0,
}
# A smaller change of the whole set's metric has no practical effect, however consistent it is.
MIN_SET_CHANGES = {"severity_error_pts": 0.1, "foliage_iou": 0.005, "subject_leaf_iou": 0.005}
LOWER_IS_BETTER = {
    "severity_error_pts",
    "grade_error",
    "calibration_error",
    "diseased_called_healthy_with_ok_pct",
    *metrics.CELL_METRICS,
}
MIN_CHANGED_GROUPS = 6  # fewer changes, all one way, have a two-sided probability above 5%
DECIMALS = 3


@dataclass(frozen=True)
class MetricComparison:
    name: str
    old: float
    new: float
    interval: Interval  # 95%, of new less old
    change: Change
    is_decisive: bool  # whether it counts towards the verdict

    def serialize(self) -> Row:
        return {
            "old": round(self.old, DECIMALS),
            "new": round(self.new, DECIMALS),
            "difference": round(self.new - self.old, DECIMALS),
            "interval": [round(end, DECIMALS) for end in self.interval],
            "change": self.change,
            "decisive": self.is_decisive,
        }


@dataclass(frozen=True)
class ImageChange:
    """One image's label and both predictions or, for an outline, its value of `metric`."""

    path: str
    leaf: int
    metric: str
    truth: str | float | None
    old: str | float | None
    new: str | float | None

    def serialize(self) -> Row:
        return {
            "path": self.path,
            "leaf": self.leaf,
            "metric": self.metric,
            "truth": self.truth,
            "old": self.old,
            "new": self.new,
        }


@dataclass(frozen=True)
class DatasetComparison:
    verdict: Verdict
    image_count: int
    training_image_count: int  # of either model; they are excluded, unless no others remain
    metrics: Sequence[MetricComparison]
    better: Sequence[ImageChange]  # the largest change first
    worse: Sequence[ImageChange]
    unreadable: Sequence[str]

    def serialize(self) -> Row:
        return {
            "verdict": self.verdict,
            "photos": self.image_count,
            "training_photos": self.training_image_count,
            "metrics": {metric.name: metric.serialize() for metric in self.metrics},
            "better": [change.serialize() for change in self.better],
            "worse": [change.serialize() for change in self.worse],
            "unreadable": list(self.unreadable),
        }


def compare_on_dataset(
    old_model: Model,
    new_model: Model,
    source: Path,
    split: str | None = None,
    canopy: bool = False,
    meta: Path | None = None,
) -> DatasetComparison:
    """Measure both models on `source`. A class that only one knows is an error of the other.

    Images that share a value in the `group` column of the CSV `meta` are resampled together.
    """
    classes = [*old_model.manifest.classes, *new_model.manifest.classes]
    labelled_set = EvaluationSet(source, split, canopy)
    old_report = labelled_set.measure_model(old_model, extra_classes=classes)
    new_report = labelled_set.measure_model(new_model, extra_classes=classes)
    return compare_reports(old_report, new_report, MetadataTable(meta) if meta else None)


def compare_reports(
    old: Report, new: Report, meta: MetadataTable | None = None
) -> DatasetComparison:
    unreadable = list(dict.fromkeys([*old.unreadable, *new.unreadable]))
    old_indices, new_indices = (
        {_get_key(finding): index for index, finding in enumerate(report.findings)}
        for report in (old, new)
    )
    keys = [key for key in old_indices if key in new_indices]
    if not keys:
        raise EdgeError("no photo has a result from both bundles")
    training_paths = old.training_paths | new.training_paths
    held_out_keys = [key for key in keys if key[0] not in training_paths]
    training_image_count = len(keys) - len(held_out_keys)
    keys = held_out_keys or keys
    old = old.select_rows([old_indices[key] for key in keys])
    new = new.select_rows([new_indices[key] for key in keys])
    column = (meta and meta.table.find_column("group")) or ""
    groups = np.array([(meta and meta.find_row(*key).get(column)) or key[0] for key in keys])
    names = [name for name in old.figures if name in new.figures]
    decisive_names = [name for name in MIN_IMAGE_CHANGES if name in names]
    if "severity_error_pts" in names and "exact_grade_pct" in names:
        decisive_names.remove("exact_grade_pct")  # a coarser measure of the same thing
    comparisons = _compare_metrics(old, new, groups, names, decisive_names)
    better, worse = _list_image_changes(old, new, decisive_names)
    verdict = _decide_verdict(comparisons) if held_out_keys else "not_held_out"
    return DatasetComparison(
        verdict, len(keys), training_image_count, comparisons, better, worse, unreadable
    )


def _get_key(finding: Finding) -> tuple[str, int]:
    return finding.path or "", getattr(finding, "leaf", 1)


def _compute_subset_metrics(report: Report, indices: Array) -> Metrics:
    return report.compute_metrics(metrics.select_outcomes(report.outcomes, indices))


def _compute_differences(old: Report, new: Report, indices: Array) -> Metrics:
    """Compute new less old on the rows `indices`, for each metric that both have there."""
    before, after = (_compute_subset_metrics(report, indices) for report in (old, new))
    return {name: after[name] - before[name] for name in before if name in after}


def _get_direction(name: str) -> int:
    return -1 if name in LOWER_IS_BETTER else 1


def _compare_metrics(
    old: Report, new: Report, groups: Array, names: Sequence[str], decisive_names: Sequence[str]
) -> list[MetricComparison]:
    resampled = [_compute_differences(old, new, rows) for rows in metrics.resample_groups(groups)]
    by_group = [_compute_differences(old, new, rows) for rows in metrics.list_group_members(groups)]
    comparisons = []
    for name in names:
        difference = new.figures[name] - old.figures[name]
        low, high = metrics.compute_percentile_interval(
            [sample[name] for sample in resampled if name in sample]
        )
        changed_group_count = sum(bool(differences.get(name)) for differences in by_group)
        change: Change = "unclear"
        if (
            (low > 0 or high < 0)
            and changed_group_count >= MIN_CHANGED_GROUPS
            and abs(difference) > MIN_SET_CHANGES.get(name, 0)
        ):
            change = "better" if _get_direction(name) * difference > 0 else "worse"
        comparisons.append(
            MetricComparison(
                name,
                old.figures[name],
                new.figures[name],
                (low, high),
                change,
                name in decisive_names,
            )
        )
    return comparisons


def _decide_verdict(comparisons: Sequence[MetricComparison]) -> Verdict:
    changes = {comparison.change for comparison in comparisons if comparison.is_decisive}
    if "better" in changes:
        return "mixed" if "worse" in changes else "better"
    return "worse" if "worse" in changes else "no_clear_difference"


def _list_image_changes(
    old: Report, new: Report, names: Sequence[str]
) -> tuple[list[ImageChange], list[ImageChange]]:
    """List the better and the worse images, each by the metric that changed most for it."""
    changes = []
    for index in range(len(old.findings)):
        differences = _compute_differences(old, new, np.array([index]))
        gains = {
            name: _get_direction(name) * differences.get(name, 0) / MIN_IMAGE_CHANGES[name]
            for name in names
        }
        name = max(gains, key=lambda metric: abs(gains[metric]), default=None)
        if name and abs(gains[name]) >= 1:
            changes.append((gains[name], _describe_change(old, new, index, name)))
    changes.sort(key=lambda change: -abs(change[0]))
    return [change for gain, change in changes if gain > 0], [
        change for gain, change in changes if gain < 0
    ]


def _describe_change(old: Report, new: Report, index: int, name: str) -> ImageChange:
    def get_label(report: Report, outcome: str) -> str | None:
        label = report.outcomes[outcome][index]
        return None if label == metrics.NO_ANSWER else report.classes[label]

    def get_severity(report: Report, outcome: str) -> float:
        return round(float(report.outcomes[outcome][index]), 1)

    def get_metric(report: Report) -> float:
        return round(_compute_subset_metrics(report, np.array([index]))[name], DECIMALS)

    path, leaf = _get_key(old.findings[index])
    if name in ("accuracy_pct", "exact_grade_pct"):
        labels = get_label(old, "truth"), get_label(old, "found"), get_label(new, "found")
        return ImageChange(path, leaf, name, *labels)
    if name == "severity_error_pts":
        predicted = get_severity(old, "found_pct"), get_severity(new, "found_pct")
        return ImageChange(path, leaf, "severity_pct", get_severity(old, "true_pct"), *predicted)
    return ImageChange(path, leaf, name, None, get_metric(old), get_metric(new))
