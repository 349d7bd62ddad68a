"""A model's results on a labelled set, and the loop that collects them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from edge.arrays import Array, Image
from edge.datasets.fingerprints import FingerprintIndex
from edge.datasets.label_format import LabelFileError
from edge.errors import EdgeError
from edge.evaluation import metrics
from edge.evaluation.metrics import Interval, MetricFunction, Metrics, Outcomes
from edge.evaluation.training_overlap import read_training_fingerprints
from edge.imaging.reader import ImageReadError
from edge.inference.model import Model
from edge.perception.jobs import PredictionJob
from edge.perception.results import Finding, Prediction
from edge.perception.segmentation.scale import GBT

ImageOutcomes = dict[str, Any]  # one image's row of each array in Outcomes


class LabelledSample(Protocol):
    @property
    def path(self) -> Path: ...


Sample = TypeVar("Sample", bound=LabelledSample)


@dataclass(frozen=True)
class Report:
    findings: Sequence[Finding]  # of the images that could be read
    unreadable: Sequence[str]
    outcomes: Outcomes
    compute_metrics: MetricFunction
    classes: Sequence[str] = ()  # the classes or grades that `truth` and `found` index
    training_paths: frozenset[str] = frozenset()  # images that the bundle was trained on

    @cached_property
    def figures(self) -> Metrics:
        return self.compute_metrics(self.outcomes)

    @property
    def training_image_count(self) -> int:
        return sum(finding.path in self.training_paths for finding in self.findings)

    def intervals(self, groups: Sequence[str] | None = None) -> dict[str, Interval]:
        """Compute 95% intervals. Images of one of `groups`, such as a leaf, resample together."""
        units = np.array(groups) if groups else np.arange(len(self.findings))
        return metrics.compute_intervals(self.compute_metrics, self.outcomes, units)

    def confusion(self) -> Array:
        truth = self.outcomes["truth"]
        predicted = self.outcomes["found"]
        return metrics.compute_confusion_matrix(truth, predicted, len(self.classes))

    def select_images(self, is_selected: Sequence[bool]) -> Report:
        """Return the report of the images for which `is_selected` is true."""
        return self.select_rows(np.flatnonzero(is_selected).tolist())

    def select_rows(self, indices: Sequence[int]) -> Report:
        outcomes = metrics.select_outcomes(self.outcomes, np.array(indices, int))
        return replace(
            self, findings=[self.findings[index] for index in indices], outcomes=outcomes
        )

    def attach_ranges(self, ranges_pct: Sequence[tuple[float, float] | None]) -> Report:
        """Add each label's plausible range of severity, which gives `grade_in_range_pct`."""
        steps = [
            [true_step] * 2 if range_pct is None else [GBT.compute_step(end) for end in range_pct]
            for range_pct, true_step in zip(ranges_pct, self.outcomes["truth"], strict=True)
        ]
        lowest, highest = np.transpose(steps)
        return replace(self, outcomes={**self.outcomes, "lowest": lowest, "highest": highest})


def collect_report(
    model: Model,
    job: PredictionJob[Any],
    samples: Sequence[Sample],
    score_sample: Callable[[Sample, list[Prediction[Any]]], tuple[Finding, ImageOutcomes]],
    compute_metrics: MetricFunction,
    classes: Sequence[str] = (),
) -> Report:
    """Run `job` on `samples`. One whose image or label cannot be read is `unreadable`."""
    job.check_model(model)
    fingerprints = read_training_fingerprints(model.bundle)
    training_index = FingerprintIndex(np.array(fingerprints)) if fingerprints else None
    training_paths = set()

    def check_overlap(path: Path, image_bgr: Image, _: list[Prediction[Any]]) -> None:
        if training_index and training_index.contains_image(image_bgr):
            training_paths.add(str(path))

    findings = []
    rows = []
    unreadable = []
    results = job.predict_paths(model, [sample.path for sample in samples], check_overlap)
    for sample, predictions in zip(samples, results, strict=True):
        try:
            if predictions[0].finding.status == "error":
                raise ImageReadError(f"{sample.path}: {predictions[0].finding.message}")
            finding, row = score_sample(sample, predictions)
        except (ImageReadError, LabelFileError) as error:
            unreadable.append(str(error))
            continue
        findings.append(finding)
        rows.append(row | {"ok": finding.status == "ok"})
    if not rows:
        raise EdgeError(f"no photo could be read ({unreadable[0]})")
    outcomes = metrics.stack_outcomes(rows)
    return Report(
        findings, unreadable, outcomes, compute_metrics, classes, frozenset(training_paths)
    )
