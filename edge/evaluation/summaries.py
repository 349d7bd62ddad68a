"""The summary of `--by`. Where photos belong to plots, a group's figures come from plot means."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from edge.evaluation.metadata import NOT_LISTED
from edge.evaluation.trial_analysis import compute_standard_error
from edge.evaluation.trial_data import normalize_level
from edge.perception.segmentation.scale import GBT

ResultRow = Mapping[str, Any]


@dataclass(frozen=True)
class Grouping:
    keys: Sequence[str]  # of `--by`
    plot_keys: Sequence[str] = ()  # that identify a plot together; empty if there are no plots

    def split_groups(self, rows: Iterable[ResultRow]) -> dict[tuple[str, ...], list[ResultRow]]:
        groups = defaultdict(list)
        for row in rows:
            names = tuple(NOT_LISTED if row[key] is None else row[key] for key in self.keys)
            groups[names].append(row)
        return groups

    def split_plots(self, rows: Iterable[ResultRow]) -> list[list[ResultRow]]:
        plots = defaultdict(list)
        for row in rows:
            plots[tuple(normalize_level(row[key] or "") for key in self.plot_keys)].append(row)
        return list(plots.values())


@dataclass(frozen=True)
class _Sample:
    """A group's rows that have a result, split into independent units."""

    units: list[list[ResultRow]]
    plot_count: int | None

    def compute_mean(self, get_value: Callable[[ResultRow], float]) -> float | None:
        means = self._list_unit_means(get_value)
        return round(fmean(means), 2) if means else None

    def compute_error(self, get_value: Callable[[ResultRow], float]) -> float | None:
        error = compute_standard_error(self._list_unit_means(get_value))
        return None if error is None else round(error, 2)

    def _list_unit_means(self, get_value: Callable[[ResultRow], float]) -> list[float]:
        return [fmean(map(get_value, unit)) for unit in self.units]


def summarize_grades(
    rows: Iterable[ResultRow], grouping: Grouping, healthy_pct: float
) -> list[dict[str, Any]]:
    """Average percentages, never grades. `unsure` leaves are included, and counted."""

    def get_grade(row: ResultRow) -> int:
        # A corrected leaf has no noise floor, and its lesion count says whether it has lesions.
        has_labelled_lesions = row.get("corrected") and row.get("lesion_count") != 0
        return GBT.grade(row["severity_pct"], 0 if has_labelled_lesions else healthy_pct)

    summary = []
    for names, members in grouping.split_groups(rows).items():
        graded = [row for row in members if row["severity_pct"] is not None]
        sample = _create_sample(graded, grouping)
        summary.append(
            {
                **dict(zip(grouping.keys, names, strict=True)),
                "leaves": len(graded),
                "unsure": sum(row["status"] == "unsure" for row in graded),
                "not_graded": len(members) - len(graded),
                "incidence_pct": sample.compute_mean(lambda row: 100 * (get_grade(row) > 0)),
                "mean_severity_pct": sample.compute_mean(_get_severity),
                "severity_se": sample.compute_error(_get_severity),
                "disease_index": sample.compute_mean(
                    lambda row: GBT.compute_disease_index(get_grade(row))
                ),
                "plots": sample.plot_count,
            }
        )
    return summary


def summarize_diagnoses(
    rows: Iterable[ResultRow],
    grouping: Grouping,
    classes: Sequence[str],
    healthy_classes: Collection[str],
) -> list[dict[str, Any]]:
    """Give the percentage of each group's photos with any disease, and with each of `classes`."""

    def get_incidence(row: ResultRow) -> float:
        return 100 * (row["label"] not in healthy_classes)

    summary = []
    for names, members in grouping.split_groups(rows).items():
        diagnosed = [row for row in members if row["label"] is not None]
        sample = _create_sample(diagnosed, grouping)
        metrics = {
            **dict(zip(grouping.keys, names, strict=True)),
            "photos": len(diagnosed),
            "unsure": sum(row["status"] == "unsure" for row in diagnosed),
            "not_diagnosed": len(members) - len(diagnosed),
            "incidence_pct": sample.compute_mean(get_incidence),
            "incidence_se": sample.compute_error(get_incidence),
            "plots": sample.plot_count,
        }
        if "section" in members[0]:
            metrics["mean_severity_pct"] = sample.compute_mean(_get_severity)
            metrics["severity_se"] = sample.compute_error(_get_severity)
        percentages = {name: sample.compute_mean(_create_indicator(name)) for name in classes}
        metrics["classes_pct"] = {name: value for name, value in percentages.items() if value}
        summary.append(metrics)
    return summary


def _create_sample(rows: list[ResultRow], grouping: Grouping) -> _Sample:
    """The unit is the plot. It is the leaf if there are no plots, or if each group is a plot."""
    if not grouping.plot_keys:
        return _Sample([[row] for row in rows], None)
    plots = grouping.split_plots(rows)
    is_plot_summary = len(plots) == 1 and grouping.plot_keys[-1] in grouping.keys
    return _Sample([[row] for row in rows] if is_plot_summary else plots, len(plots))


def _create_indicator(label: str) -> Callable[[ResultRow], float]:
    return lambda row: 100 * (row["label"] == label)


def _get_severity(row: ResultRow) -> float:
    return float(row["severity_pct"])
