"""The lesion forest on labelled leaf outlines: `python benchmarks/lesion_forest.py SET...`.

Each set has masks in `train`, `val` and `test`. Forests are fitted on the first two and measured on
`test`, and also cross-validated on the first two, by the `group` column of a `severity.csv`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.model_selection import GroupKFold

from edge.arrays import Array
from edge.bundle.manifest import Thresholds
from edge.cli.metric_output import format_estimate
from edge.cli.output import print_table
from edge.evaluation import metrics
from edge.files.tables import Row
from edge.perception.segmentation.regions import add_relative_colours
from edge.perception.segmentation.scale import GBT
from edge_calibration.model.forest_calibration import read_groups
from edge_calibration.model.lesion_forest import (
    LeafExample,
    fit_forest,
    read_examples,
    read_mask_examples,
)

SEED_COUNT = 3
FOLD_COUNT = 5
METRIC_NAMES = ("severity_error_pts", "exact_grade_pct", "within_one_step_pct")
Examples = Sequence[LeafExample]
Predictor = Callable[[Examples, Examples], Array]  # gives severities: seeds × test leaves


def predict_median(train: Examples, test: Examples) -> Array:
    return np.full((1, len(test)), np.median([leaf.severity_pct for leaf in train]))


def predict_perfect_regions(_: Examples, test: Examples) -> Array:
    return np.array([[100 * leaf.area_fractions @ (leaf.lesion_fractions > 0.5) for leaf in test]])


def predict_with_forest(train: Examples, test: Examples, as_published: bool) -> Array:
    inputs = [add_relative_colours(leaf.features, leaf.area_fractions) for leaf in test]
    area_fractions = np.array([leaf.area_fractions for leaf in test])
    forests = [fit_forest(train, as_published, seed) for seed in range(SEED_COUNT)]
    lesion_fractions = [
        [forest.predict(leaf_inputs) for leaf_inputs in inputs] for forest in forests
    ]
    return np.asarray(100 * (area_fractions * lesion_fractions).sum(axis=-1))


PREDICTORS: dict[str, Predictor] = {
    "the training median": predict_median,
    "as published": partial(predict_with_forest, as_published=True),
    "perfect calls on whole regions": predict_perfect_regions,
    "the default": partial(predict_with_forest, as_published=False),
}


def cross_validate(predict: Predictor, examples: Examples, groups: list[str]) -> Array:
    folds = list(GroupKFold(FOLD_COUNT).split(groups, groups=groups))
    predictions = [
        predict(*([examples[index] for index in part] for part in fold)) for fold in folds
    ]
    return np.hstack(predictions)[:, np.argsort(np.concatenate([test for _, test in folds]))]


def summarize_metrics(predicted_pct: Array, examples: Examples, groups: list[str]) -> Row:
    """Average the metrics over the seeds, with 95% intervals over groups of leaves."""
    seed_count = len(predicted_pct)
    true_pct = np.tile([leaf.severity_pct for leaf in examples], seed_count)
    outcomes = {
        "true_pct": true_pct,
        "found_pct": predicted_pct.ravel(),
        "truth": GBT.compute_steps(true_pct),
        "found": GBT.compute_steps(predicted_pct.ravel(), Thresholds().healthy_pct),
        "ok": np.ones(len(true_pct), bool),
    }
    values = metrics.compute_leaf_metrics(outcomes)
    units = np.tile(groups, seed_count)
    intervals = metrics.compute_intervals(metrics.compute_leaf_metrics, outcomes, units)
    return {name: format_estimate(values[name], intervals[name]) for name in METRIC_NAMES}


def measure_set(directory: Path) -> Iterator[Row]:
    train = read_examples(directory)
    test = read_mask_examples(directory / "test")
    metadata_path = next(directory.glob("severity.csv"), None)
    train_groups, test_groups = (read_groups(examples, metadata_path) for examples in (train, test))
    for name, predict in PREDICTORS.items():
        row = summarize_metrics(cross_validate(predict, train, train_groups), train, train_groups)
        yield {"set": directory.name, "on": f"{len(train)}, in folds", "method": name, **row}
        row = summarize_metrics(predict(train, test), test, test_groups)
        yield {"set": directory.name, "on": f"{len(test)} of test", "method": name, **row}


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print_table(sorted(measure_set(Path(argument)), key=lambda row: str(row["on"])))
