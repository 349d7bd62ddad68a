"""A run's metrics on its validation images, computed with the device's inference code."""

from __future__ import annotations

import logging
import statistics
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edge.datasets.indexing import find_splits, list_class_images
from edge.evaluation.measure import Report, measure_classes, measure_model
from edge.files.tables import read_table, write_table
from edge.inference.forest import Forest
from edge.inference.model import Head, Model
from edge_calibration.model.temperature import UNSURE_BELOW
from edge_training.batching import BatchingBackend
from edge_training.models.export_wrapper import ExportWrapper
from edge_training.recipe import SINGLE_LEAF_KINDS, Recipe
from edge_training.run import RunDirectory, RunSettings
from edge_training.tasks import create_manifest

# The metrics on a run's curves, and the points that one unit of each adds to a check's score.
POINTS_BY_METRIC = {
    "accuracy_pct": 1,
    "severity_error_pts": -1,
    "subject_leaf_iou": 100,
    "foliage_iou": 100,
}
LOSS_POINT_COUNT = 100  # on a run's curve
EMPTY_FOREST = Forest(
    np.zeros(1, int), np.zeros(1, int), np.zeros(1), np.zeros((1, 2), int), np.zeros(1)
)
CurveRow = dict[str, float]
log = logging.getLogger("edge.train")


def wrap_network(settings: RunSettings, network: Any) -> Model:
    """Return `network` as a model that the device's perception code can run."""
    manifest = create_manifest(settings.recipe, settings.classes, network)
    head = None
    if manifest.classes:
        weight, bias = (parameter.detach().cpu().numpy() for parameter in network.head.parameters())
        head = Head(np.array(1, np.float32), np.array(UNSURE_BELOW, np.float32), weight.T, bias)
    get_backend = cache(lambda _size: BatchingBackend(ExportWrapper(network)))
    return Model(manifest, head, get_backend, "torch", "fp32")


def get_labelled_kinds(recipe: Recipe) -> tuple[str, ...]:
    """Return the kinds of set that `edge evaluate` can measure the recipe's task on."""
    return ("masked", "labelled") if recipe.task == "segmentation" else SINGLE_LEAF_KINDS


def find_validation_sets(run: RunDirectory, settings: RunSettings) -> dict[str, Path]:
    """Return the validation images of each measured set, by name. Never a `test` split."""
    sources = {}
    for index, image_set in enumerate(settings.recipe.sets):
        root = settings.data / image_set.path
        is_measured = image_set.measured and image_set.kind in get_labelled_kinds(settings.recipe)
        if is_measured and root.exists():
            listing_path = run.get_listing_path(index)
            if source := listing_path if listing_path.exists() else find_splits(root).get("val"):
                sources[f"{settings.get_set_name(image_set)}/val"] = source
    return sources


class Validator:
    """Write `curves.csv`, and save the weights with the best validation score."""

    def __init__(
        self, run: RunDirectory, settings: RunSettings, network: Any, completed_steps: int
    ) -> None:
        self._run = run
        self._settings = settings
        self._network = network
        self._recipe = settings.recipe
        self._best_reports: dict[str, Report] = {}
        self._losses: list[float] = []
        rows = _read_curves(run) if completed_steps and run.curves_path.exists() else []
        self._rows = [row for row in rows if row["step"] <= completed_steps]

    def record_loss(self, completed_steps: int, loss: float) -> None:
        self._losses.append(loss)
        interval_steps = -(-self._recipe.steps // LOSS_POINT_COUNT)
        if completed_steps % interval_steps == 0 or self.is_check_due(completed_steps):
            mean_loss = round(statistics.fmean(self._losses), 4)
            self._rows.append({"step": completed_steps, "loss": mean_loss})
            self._losses = []
            write_table(self._run.curves_path, self._rows)

    def is_check_due(self, completed_steps: int) -> bool:
        checks = self._recipe.checks
        steps = self._recipe.steps
        return completed_steps * checks // steps > (completed_steps - 1) * checks // steps

    def run_check(self, completed_steps: int) -> bool:
        """Validate, keep the weights if none were better, and return whether to stop early."""
        reports = self._measure_network()
        metrics = {
            f"{name} {metric}": round(report.figures[metric], 3)
            for name, report in reports.items()
            for metric in POINTS_BY_METRIC
            if metric in report.figures
            if metric != "severity_error_pts" or self._recipe.is_dense
        }
        if metrics:
            summary = ", ".join(f"{name} {value:g}" for name, value in metrics.items())
            log.info("Step %d: %s.", completed_steps, summary)
        self._rows[-1] |= metrics
        scores = _compute_scores(self._rows)
        if not scores or scores[-1] == max(scores):
            self._run.save_best_weights(self._network)
            self._best_reports = reports
        write_table(self._run.curves_path, self._rows)
        patience = self._recipe.patience
        return bool(patience and scores and np.argmax(scores) < len(scores) - patience)

    def save_figures(self) -> None:
        from edge.evaluation import plots

        if not self._best_reports:
            self._run.load_best_weights(self._network)
            self._best_reports = self._measure_network()
        plots.plot_curves(self._rows).savefig(self._run.directory / "curves.png")
        if self._best_reports:
            plots.save_figures(list(self._best_reports.values()), self._run.directory)

    def _measure_network(self) -> dict[str, Report]:
        model = wrap_network(self._settings, self._network)
        if model.manifest.method == "paper":  # export fits the forest; until then, none is lesion
            model = replace(model, forest=EMPTY_FOREST)
        sources = find_validation_sets(self._run, self._settings)
        return {name: measure_model(model, source) for name, source in sources.items()}


def read_best_score(run: RunDirectory) -> float:
    """Return the score of the weights that the run exports, in points; higher is better."""
    return max(_compute_scores(_read_curves(run)))


def measure_test_split(settings: RunSettings, network: Any) -> Report | None:
    """Measure a classifier on the `test` splits of its sets together, for reporting only."""
    images = []
    for image_set in settings.recipe.sets:
        if image_set.kind in SINGLE_LEAF_KINDS:
            test_directory = find_splits(settings.data / image_set.path).get("test")
            images += list_class_images(test_directory) if test_directory else []
    return measure_classes(wrap_network(settings, network), images) if images else None


def _read_curves(run: RunDirectory) -> list[CurveRow]:
    rows = read_table(run.curves_path, "step").rows
    return [{name: float(text) for name, text in row.items() if text} for row in rows]


def _compute_scores(rows: list[CurveRow]) -> list[float]:
    """Return the mean points of each row that has validation metrics, named `SET METRIC`."""
    points = [
        [value * POINTS_BY_METRIC[name.split()[-1]] for name, value in row.items() if " " in name]
        for row in rows
    ]
    return [statistics.fmean(row_points) for row_points in points if row_points]
