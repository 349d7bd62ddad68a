"""Adapt a classification bundle to a few labelled images, and compare it with the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.bundle.manifest import (
    CLASS_STATISTICS_FILE,
    HOLDOUT_FILE,
    LEAF_DETECTOR_FILE,
    SIMILARITY_FILE,
    TRAINING_IMAGES_FILE,
)
from edge.bundle.reader import Bundle
from edge.bundle.writer import check_output_unused, derive_bundle, save_bundle
from edge.datasets.fingerprints import serialize_fingerprints
from edge.errors import EdgeError
from edge.evaluation.training_overlap import read_training_fingerprints
from edge.files.tables import Row
from edge.inference.model import Head, find_stages, load_model, serialize_head_files
from edge_calibration.few_shot import assessment
from edge_calibration.few_shot.assessment import HoldoutLoss
from edge_calibration.few_shot.class_statistics import ClassStatistics, read_class_statistics
from edge_calibration.few_shot.embedding import ImageSource
from edge_calibration.few_shot.head_update import HeadUpdater, is_site_update
from edge_calibration.few_shot.heads import FeatureSamples, FittedHead, fit_new_head
from edge_calibration.few_shot.holdout import MIN_SET_SIZE, Holdout, HoldoutSet, read_holdout
from edge_calibration.few_shot.inputs import AdaptationInputs, read_inputs, read_user_holdout
from edge_calibration.model.similarity import add_prototypes
from edge_calibration.refusal import UpdateRefusedError, check_permitted_loss

NEW_CLASS_MAX_LOSS_PTS = 2.0
SITE_MAX_LOSS_PTS = 5.0
GALLERY_IMAGES_PER_CLASS = 6


@dataclass(frozen=True)
class AdaptationResult:
    """The old bundle against the new. A figure that cannot be measured is None."""

    before_pct: float | None  # accuracy on the labelled images
    after_pct: float | None  # the same, cross-validated
    after_interval_pct: tuple[float, float] | None
    forgotten_pct: float | None  # points lost on the held-out set that loses most
    forgotten_interval_pct: tuple[float, float] | None
    holdout: list[HoldoutLoss]
    classes: list[Row]
    pseudo_labels: dict[str, str]  # by file
    left_out: list[str]  # unusable unlabelled files
    picture: str | None = None
    objections: Sequence[str] = ()  # why the bundle needs `force`
    written: bool = False
    # Set for a two-stage bundle. The other fields then describe its second stage.
    first_stage: AdaptationResult | None = None

    def serialize(self) -> Row:
        """Return the object that `edge adapt --json` prints."""
        return {
            "before_pct": self.before_pct,
            "after_pct": self.after_pct,
            "after_interval_pct": self.after_interval_pct,
            "forgotten_pct": self.forgotten_pct,
            "forgotten_interval_pct": self.forgotten_interval_pct,
            "holdout": [loss.serialize() for loss in self.holdout],
            "classes": self.classes,
            "pseudo_labels": self.pseudo_labels,
            "left_out": self.left_out,
            "picture": self.picture,
            "objections": list(self.objections),
            "written": self.written,
            "first_stage": self.first_stage.serialize() if self.first_stage else None,
        }


@dataclass(frozen=True)
class _StageUpdate:
    """The new head of one stage, before it is written."""

    parent: Bundle
    outcome: AdaptationResult
    loss_objections: list[str]
    manifest_changes: dict[str, object]
    files: dict[str, bytes]
    pseudo_labels: list[tuple[ImageSource, str]]


def adapt_bundle(
    labelled: Path,
    out: Path,
    unlabelled: Path | None = None,
    bundle: Path | None = None,
    new_crop: bool = False,
    picture: Path | None = None,
    may_lose_pts: float | None = None,
    holdout: Path | None = None,
    force: bool = False,
) -> AdaptationResult:
    """Fit `bundle`'s head to the images in `labelled`, and write the result to `out`.

    A two-stage bundle, and a large starter with its nano, get a new head in each stage.
    `holdout` has labelled images of the old classes, which join those that the bundle holds.
    Unless `force` is set, raises UpdateRefusedError if the old classes lose more than
    `may_lose_pts`, if that loss cannot be estimated, or if the labels look wrong.
    """
    check_permitted_loss(may_lose_pts)
    check_output_unused(out)
    first_stage, parent = find_stages(bundle, "tomato")
    if parent.manifest.task == "segmentation":
        raise EdgeError(
            f"{bundle} is a segmentation bundle, and `edge adapt` fits classes; fine-tune it "
            f"with `edge train {labelled} --start {bundle} --out RUN`"
        )
    update, *first_updates = (
        _update_stage(stage, labelled, unlabelled, new_crop, may_lose_pts, holdout)
        for stage in filter(None, (parent, first_stage))
    )
    outcome = update.outcome
    objections = [*outcome.objections, *update.loss_objections]
    for first_update in first_updates:
        objections += [f"in the first stage, {text}" for text in first_update.loss_objections]
        outcome = replace(outcome, first_stage=replace(first_update.outcome, objections=()))
    outcome = replace(outcome, objections=objections)
    if objections and not force:
        raise UpdateRefusedError(objections, outcome)
    picture = picture or out.with_name(f"{out.stem}-pseudo-labels.png")
    if update.pseudo_labels:
        _save_gallery(update.pseudo_labels, picture)
        outcome = replace(outcome, picture=str(picture))
    adapted = None
    for stage in (update, *first_updates):
        adapted = derive_bundle(
            out,
            stage.parent,
            stage.manifest_changes,
            stage.files,
            labelled.resolve().name,
            second_stage=adapted,
        )
    assert adapted is not None
    save_bundle(adapted)
    return replace(outcome, written=True)


def _update_stage(
    parent: Bundle,
    labelled: Path,
    unlabelled: Path | None,
    new_crop: bool,
    may_lose_pts: float | None,
    holdout: Path | None,
) -> _StageUpdate:
    model = load_model(parent, threads=1)
    old_head = None if new_crop else model.head
    old_classes = model.manifest.classes if old_head else []
    inputs = read_inputs(model, labelled, unlabelled, old_classes)
    changes: dict[str, object] = {"classes": inputs.classes}
    if old_head:
        old_head = old_head.bind_manifest(parent.manifest.copy_with(**changes))
    else:  # a new head's probabilities are too flat to sum
        changes["thresholds"] = parent.manifest.thresholds.model_copy(update={"diseased_above": 1})
    if may_lose_pts is None:
        is_site = is_site_update(inputs.samples.labels, len(old_classes))
        may_lose_pts = SITE_MAX_LOSS_PTS if is_site else NEW_CLASS_MAX_LOSS_PTS
    reference = read_holdout(parent) if old_head else Holdout()
    if holdout and not old_head:
        raise EdgeError("--holdout measures the old classes, and a new crop keeps none of them")
    if holdout:
        reference = Holdout([*reference.sets, read_user_holdout(model, holdout, inputs)])
    fit_head: Callable[[FeatureSamples], FittedHead] = fit_new_head
    if old_head:
        statistics = read_class_statistics(parent)
        fit_head = HeadUpdater(old_head, statistics, reference, may_lose_pts / 100).fit
    fitted = fit_head(inputs.samples)
    predicted = assessment.cross_validate(fit_head, inputs.samples, inputs.groups, len(old_classes))
    outcome = _compare_heads(old_head, fitted, inputs, predicted, reference)
    loss_objections = []
    if old_head:
        outcome = replace(outcome, objections=_list_label_objections(outcome, old_head, inputs))
        loss_objections = _list_loss_objections(outcome, may_lose_pts)
    dataset_name = labelled.resolve().name
    files = _serialize_files(parent, fitted.head, inputs, reference, dataset_name, bool(old_head))
    pseudo_labels = _list_pseudo_labels(fitted, inputs)
    # The similarity describes the parent's classes, and `files` has its successor if they are kept.
    stale_names = {SIMILARITY_FILE, LEAF_DETECTOR_FILE} if new_crop else {SIMILARITY_FILE}
    inherited_files = {name: data for name, data in parent.files.items() if name not in stale_names}
    parent = replace(parent, files=inherited_files)
    return _StageUpdate(parent, outcome, loss_objections, changes, files, pseudo_labels)


def _compare_heads(
    old_head: Head | None,
    fitted: FittedHead,
    inputs: AdaptationInputs,
    predicted: Array,
    reference: Holdout,
) -> AdaptationResult:
    """Build the result from the cross-validated labels `predicted`."""
    labels = inputs.samples.labels
    is_validated = predicted != assessment.NOT_VALIDATED
    # As in `edge evaluate`, an image with no detected leaf gets no label, which is an error.
    is_correct = (predicted == labels) & inputs.has_leaf
    was_correct = np.zeros(len(labels), bool)
    old_class_count = 0
    losses = []
    if old_head:
        old_logits = old_head.compute_logits(inputs.samples.labelled)
        old_class_count = old_logits.shape[1]
        was_correct = (old_head.select_labels(old_logits) == labels) & inputs.has_leaf
        losses = [
            assessment.measure_holdout_loss(old_head, fitted.head, holdout_set)
            for holdout_set in reference.sets
        ]
    loss_pts = None
    loss_interval = None
    if reference.can_estimate_loss:
        loss_pts, loss_interval = assessment.estimate_worst_loss(losses)
    class_rows: list[Row] = [
        {
            "class": inputs.classes[label],
            "is": "new" if label >= old_class_count else "known",
            "photos": int((labels == label).sum()),
            "pseudo_labels": int((fitted.pseudo_labels == label).sum()),
            "no_leaf": int((~inputs.has_leaf[labels == label]).sum()),
            "before_pct": _compute_pct(was_correct[is_validated & (labels == label)]),
            "after_pct": _compute_pct(is_correct[is_validated & (labels == label)]),
        }
        for label in np.unique(labels)
    ]
    return AdaptationResult(
        before_pct=_compute_pct(was_correct[is_validated]),
        after_pct=_compute_pct(is_correct[is_validated]),
        after_interval_pct=assessment.predict_accuracy_interval(is_correct[is_validated]),
        forgotten_pct=loss_pts,
        forgotten_interval_pct=loss_interval,
        holdout=losses,
        classes=class_rows,
        pseudo_labels={
            str(source): name
            for source, name in _list_pseudo_labels(fitted, inputs)
            if isinstance(source, Path)
        },
        left_out=inputs.omitted,
    )


def _list_label_objections(
    outcome: AdaptationResult, old_head: Head, inputs: AdaptationInputs
) -> list[str]:
    objections = [
        f"the bundle takes most photos of {first} for {second} and the reverse, "
        "so their labels look swapped"
        for first, second in assessment.find_swapped_classes(
            old_head, inputs.samples, inputs.classes
        )
    ]
    if (outcome.after_pct or 0) < (outcome.before_pct or 0):
        objections.append(
            f"accuracy on your photos would fall from {outcome.before_pct:g}% "
            f"to {outcome.after_pct:g}%"
        )
    return objections


def _list_loss_objections(outcome: AdaptationResult, may_lose_pts: float) -> list[str]:
    objections = [
        f"accuracy on {loss.name} would fall from {loss.old_accuracy_pct:.1f}% "
        f"to {loss.new_accuracy_pct:.1f}%, and --may-lose allows {may_lose_pts:g} points"
        for loss in outcome.holdout
        if loss.loss_pts > may_lose_pts
    ]
    if outcome.forgotten_pct is None:
        objections.append(
            "the loss of the old classes cannot be estimated: give --holdout with at least "
            f"{MIN_SET_SIZE} labelled photos of them that the bundle was not trained on"
        )
    return objections


def _serialize_files(
    parent: Bundle,
    head: Head,
    inputs: AdaptationInputs,
    reference: Holdout,
    dataset_name: str,
    keeps_classes: bool,
) -> dict[str, bytes]:
    """Serialize the new head, and what the next `edge adapt` needs in order to protect it."""
    samples = inputs.samples
    if head.similarity:
        similarity = add_prototypes(head.similarity, samples.labelled, samples.labels)
        head = replace(head, similarity=similarity)
    fitted_set = HoldoutSet(dataset_name, samples.labelled, samples.labels, is_held_out=False)
    files = {
        **serialize_head_files(head),
        HOLDOUT_FILE: Holdout([*reference.sets, fitted_set]).serialize(),
        TRAINING_IMAGES_FILE: serialize_fingerprints(
            inputs.labelled_paths, read_training_fingerprints(parent)
        ),
    }
    head_inputs = head.prepare_inputs(samples.labelled)
    if not keeps_classes:
        new_statistics = ClassStatistics.from_features(head_inputs, samples.labels, samples.labels)
        files[CLASS_STATISTICS_FILE] = new_statistics.serialize()
    elif statistics := read_class_statistics(parent):
        files[CLASS_STATISTICS_FILE] = statistics.add_classes(
            head_inputs, samples.labels
        ).serialize()
    return files


def _list_pseudo_labels(
    fitted: FittedHead, inputs: AdaptationInputs
) -> list[tuple[ImageSource, str]]:
    return [
        (inputs.unlabelled_sources[index], inputs.classes[label])
        for index, label in zip(fitted.pseudo_indices, fitted.pseudo_labels, strict=True)
    ]


def _save_gallery(pseudo_labels: list[tuple[ImageSource, str]], path: Path) -> None:
    """Draw each class's pseudo-labels with the smallest margins."""
    from edge.evaluation.plots import plot_gallery

    shown = []
    for name in dict.fromkeys(name for _, name in pseudo_labels):
        shown += [entry for entry in pseudo_labels if entry[1] == name][-GALLERY_IMAGES_PER_CLASS:]
    path.parent.mkdir(parents=True, exist_ok=True)
    plot_gallery(shown, GALLERY_IMAGES_PER_CLASS).savefig(path, dpi=80)


def _compute_pct(is_correct: Array) -> float | None:
    return round(100 * float(is_correct.mean()), 1) if len(is_correct) else None
