"""Fit a bundle's lesion forest to labelled leaves, and compare the result with the original."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge.arrays import Array, Box
from edge.bundle.manifest import FOREST_FILE, TRAINING_IMAGES_FILE, Method
from edge.bundle.writer import check_output_unused, derive_bundle, replace_second_stage, save_bundle
from edge.datasets.fingerprints import serialize_fingerprints
from edge.errors import EdgeError
from edge.evaluation import metrics
from edge.evaluation.metadata import MetadataTable
from edge.evaluation.report import Report
from edge.evaluation.segmentation import create_grading_job, get_grade_outcomes, merge_leaves
from edge.evaluation.training_overlap import read_training_fingerprints
from edge.inference.forest import serialize_forest
from edge.inference.model import Model, find_stages, load_model
from edge.perception.results import LeafGrade, Prediction
from edge.perception.segmentation.scale import GBT
from edge_calibration.model import lesion_forest
from edge_calibration.model.lesion_forest import LeafExample
from edge_calibration.refusal import UpdateRefusedError, check_permitted_loss

DEFAULT_MAX_LOSS_PTS = 0.5  # the allowed rise in mean severity error
MAX_FOLD_COUNT = 10
MIN_GROUP_COUNT = 3  # for cross-validation
MIN_GROUP_COUNT_FOR_MEAN = 10  # with fewer, the upper bound of the loss's 95% interval is tested


@dataclass(frozen=True)
class ForestCalibrationResult:
    """The old and the new bundle's grades of the labelled leaves, segmentation errors included."""

    groups: list[str]  # one for each leaf
    before: Report | None  # None if the old bundle finds no lesions at all
    after: Report | None  # cross-validated by group; None with too few groups
    objections: Sequence[str] = ()  # why the bundle needs `force`
    written: bool = False


def calibrate_forest(
    labels: Path,
    out: Path,
    bundle: Path | None = None,
    meta: Path | None = None,
    may_lose_pts: float | None = None,
    force: bool = False,
    as_published: bool = False,
) -> ForestCalibrationResult:
    """Write a copy of `bundle` to `out` that grades leaves with a forest fitted on `labels`.

    The `group` column of the CSV `meta` keeps photos of one leaf in one fold. Unless `force` is
    set, raises UpdateRefusedError if the mean severity error rises by more than `may_lose_pts`, or
    if that rise cannot be estimated.
    """
    check_permitted_loss(may_lose_pts)
    check_output_unused(out)
    first_stage, parent = find_stages(bundle, "grape")
    model = load_model(parent, threads=1)
    model.check_capabilities("grade a leaf", "subject_leaf")
    examples = lesion_forest.read_examples(labels)
    if not examples:
        raise EdgeError(f"{labels}: no leaf is labelled yet; run `edge label {labels}`")
    if not lesion_forest.has_both_classes(examples):
        raise EdgeError(f"{labels}: the forest needs both lesions and healthy leaf area")
    groups = read_groups(examples, meta)
    result = compare_forest(model, examples, groups, as_published)
    limit_pts = DEFAULT_MAX_LOSS_PTS if may_lose_pts is None else may_lose_pts
    result = replace(result, objections=_list_objections(result, limit_pts))
    if result.objections and not force:
        raise UpdateRefusedError(result.objections, result)
    files = {
        FOREST_FILE: serialize_forest(lesion_forest.fit_forest(examples, as_published)),
        TRAINING_IMAGES_FILE: serialize_fingerprints(
            [example.image_path for example in examples], read_training_fingerprints(parent)
        ),
    }
    calibrated = derive_bundle(out, parent, {"method": "paper"}, files, labels.resolve().name)
    # The forest grades only photos, so a first stage is unchanged.
    save_bundle(replace_second_stage(out, first_stage, calibrated) if first_stage else calibrated)
    return replace(result, written=True)


def compare_forest(
    model: Model, examples: Sequence[LeafExample], groups: list[str], as_published: bool
) -> ForestCalibrationResult:
    """Grade `examples` by `model`'s own method, and by forests that did not see their group."""
    from sklearn.model_selection import GroupKFold

    before = None
    if model.forest is not None or model.manifest.lesion_channels:
        before = _build_report(examples, _grade_examples(model, examples, None))
    if len(set(groups)) < MIN_GROUP_COUNT:
        return ForestCalibrationResult(groups, before, None)
    predictions: dict[int, Prediction[LeafGrade]] = {}
    splitter = GroupKFold(min(MAX_FOLD_COUNT, len(set(groups))))
    for train_indices, validation_indices in splitter.split(groups, groups=groups):
        forest = lesion_forest.fit_forest(
            [examples[index] for index in train_indices], as_published
        )
        validation_examples = [examples[index] for index in validation_indices]
        graded = _grade_examples(replace(model, forest=forest), validation_examples, "paper")
        predictions |= dict(zip(validation_indices, graded, strict=True))
    after = _build_report(examples, [predictions[index] for index in range(len(examples))])
    return ForestCalibrationResult(groups, before, after)


def _list_objections(result: ForestCalibrationResult, limit_pts: float) -> list[str]:
    if result.before is None:
        return []
    group_count = len(set(result.groups))
    if result.after is None:
        return [
            f"the forest's error cannot be estimated from {group_count} photos or groups; "
            f"label {MIN_GROUP_COUNT_FOR_MEAN} or more"
        ]
    old_errors = _compute_errors(result.before)
    new_errors = _compute_errors(result.after)
    change = f"from {old_errors.mean():.1f} to {new_errors.mean():.1f} points"
    if new_errors.mean() - old_errors.mean() > limit_pts:
        return [f"the severity error would rise {change}, and --may-lose allows {limit_pts:g}"]
    if group_count >= MIN_GROUP_COUNT_FOR_MEAN:
        return []
    if (bound_pts := _compute_upper_bound(new_errors - old_errors, result.groups)) > limit_pts:
        return [
            f"the severity error goes {change}, but {group_count} photos or groups cannot rule "
            f"out a rise of {bound_pts:.1f}; label {MIN_GROUP_COUNT_FOR_MEAN} or more"
        ]
    return []


def _compute_errors(report: Report) -> Array:
    return np.asarray(abs(report.outcomes["found_pct"] - report.outcomes["true_pct"]))


def _compute_upper_bound(losses: Array, groups: list[str]) -> float:
    """Compute the upper end of Student's 95% interval for the mean of the groups' losses."""
    from scipy import stats

    means = [losses[np.array(groups) == group].mean() for group in set(groups)]
    radius = stats.t.ppf(0.975, len(means) - 1) * stats.sem(means)
    return min(float(np.mean(means) + radius), 100.0)


def read_groups(examples: Sequence[LeafExample], metadata_path: Path | None) -> list[str]:
    paths = [str(example.image_path) for example in examples]
    if metadata_path is None:
        return paths
    metadata = MetadataTable(metadata_path)
    column = metadata.table.find_column("group") or ""
    return [metadata.find_row(path).get(column) or path for path in paths]


def _grade_examples(
    model: Model, examples: Sequence[LeafExample], method: Method | None
) -> list[Prediction[LeafGrade]]:
    job = create_grading_job(method)
    results = job.predict_paths(model, [example.image_path for example in examples])
    return [
        Prediction(_select_leaf(leaves, example.box).finding)
        for example, leaves in zip(examples, results, strict=True)
    ]


def _select_leaf(leaves: list[Prediction[LeafGrade]], box: Box | None) -> Prediction[LeafGrade]:
    if box is None:
        return merge_leaves(leaves)
    return min(leaves, key=lambda leaf: float(np.abs(np.subtract(leaf.box, box)).sum()))


def _build_report(
    examples: Sequence[LeafExample], predictions: Sequence[Prediction[LeafGrade]]
) -> Report:
    rows = [
        get_grade_outcomes(prediction)
        | {
            "true_pct": example.severity_pct,
            "truth": GBT.compute_step(example.severity_pct),
            "ok": prediction.finding.status == "ok",
        }
        for example, prediction in zip(examples, predictions, strict=True)
    ]
    findings = [prediction.finding for prediction in predictions]
    return Report(findings, [], metrics.stack_outcomes(rows), metrics.compute_leaf_metrics)
