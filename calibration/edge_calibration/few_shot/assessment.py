"""Old head against new: on held-out embeddings, and cross-validated on the user's images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from edge.arrays import Array
from edge.files.tables import Row
from edge.inference.model import Head
from edge_calibration.few_shot.heads import FeatureSamples, FittedHead, predict_labels
from edge_calibration.few_shot.holdout import HoldoutSet

FOLD_COUNT = 5
NOT_VALIDATED = -1
TAIL_PROBABILITY = 0.025
MIN_SWAPPED_IMAGES = 4
MAX_SWAPPED_AGREEMENT = 0.25


@dataclass(frozen=True)
class HoldoutLoss:
    name: str
    is_held_out: bool
    image_count: int
    old_accuracy_pct: float
    new_accuracy_pct: float
    interval_pts: tuple[float, float]  # 95%, for the loss on another set of this size and source

    @property
    def loss_pts(self) -> float:
        return round(self.old_accuracy_pct - self.new_accuracy_pct, 6)

    def serialize(self) -> Row:
        return {
            "set": self.name,
            "held_out": self.is_held_out,
            "photos": self.image_count,
            "before_pct": round(self.old_accuracy_pct, 1),
            "after_pct": round(self.new_accuracy_pct, 1),
            "loss_pts": round(self.loss_pts, 1),
            "low_pts": round(self.interval_pts[0], 1),
            "high_pts": round(self.interval_pts[1], 1),
        }


def measure_holdout_loss(old_head: Head, new_head: Head, holdout_set: HoldoutSet) -> HoldoutLoss:
    was_correct = predict_labels(old_head, holdout_set.features) == holdout_set.labels
    is_correct = predict_labels(new_head, holdout_set.features) == holdout_set.labels
    image_count = len(holdout_set.labels)
    lost_count = int((was_correct & ~is_correct).sum())
    gained_count = int((is_correct & ~was_correct).sum())
    lost_below, lost_above = _predict_count_deviations(lost_count, image_count)
    gained_below, gained_above = _predict_count_deviations(gained_count, image_count)
    # Deviations of the two counts add in quadrature (Newcombe 1998).
    low = lost_count - gained_count - float(np.hypot(lost_below, gained_above))
    high = lost_count - gained_count + float(np.hypot(lost_above, gained_below))
    return HoldoutLoss(
        holdout_set.name,
        holdout_set.is_held_out,
        image_count,
        100 * float(was_correct.mean()),
        100 * float(is_correct.mean()),
        (100 * low / image_count, 100 * high / image_count),
    )


def estimate_worst_loss(losses: Sequence[HoldoutLoss]) -> tuple[float, tuple[float, float]]:
    """Return the largest loss among the held-out sets, and its interval, in points."""
    held_out = [loss for loss in losses if loss.is_held_out]
    low, high = np.max([loss.interval_pts for loss in held_out], axis=0).round(1).tolist()
    return round(max(loss.loss_pts for loss in held_out), 1), (low, high)


def predict_accuracy_interval(is_correct: Array) -> tuple[float, float] | None:
    """Predict, with 95% coverage, the accuracy in percent on as many other images."""
    if not (total := len(is_correct)):
        return None
    count = int(is_correct.sum())
    below, above = _predict_count_deviations(count, total)
    return round(100 * (count - below) / total, 1), round(100 * (count + above) / total, 1)


def _predict_count_deviations(count: int, total: int) -> tuple[float, float]:
    """Return how far below and above `count` the count in another `total` trials may lie.

    The bounds are beta-binomial, with the priors of the Clopper-Pearson interval.
    """
    from scipy.stats import betabinom

    low = betabinom.ppf(TAIL_PROBABILITY, total, count, total - count + 1) if count else 0
    high = (
        betabinom.ppf(1 - TAIL_PROBABILITY, total, count + 1, total - count)
        if count < total
        else total
    )
    return count - float(low), float(high) - count


def cross_validate(
    fit_head: Callable[[FeatureSamples], FittedHead],
    samples: FeatureSamples,
    groups: Array,
    old_class_count: int,
) -> Array:
    """Predict each labelled sample with a head that was fitted and tuned without its group.

    A sample is NOT_VALIDATED if its group is the only one, or the only one of a new class.
    """
    pairs, pair_indices = np.unique(
        np.column_stack([samples.labels, groups]), axis=0, return_inverse=True
    )
    pair_labels = pairs[:, 0]
    can_leave_out = (np.bincount(pair_labels)[pair_labels] > 1) | (pair_labels < old_class_count)
    predicted = np.full(len(samples.labels), NOT_VALIDATED)
    if len(pairs) == 1:
        return predicted
    # `pairs` is sorted by class, so consecutive folds spread every class evenly.
    pair_folds = np.where(can_leave_out, np.arange(len(pairs)) % FOLD_COUNT, NOT_VALIDATED)
    folds = pair_folds[pair_indices.ravel()]
    for fold in np.unique(pair_folds[can_leave_out]):
        head = fit_head(samples.select_labelled(folds != fold)).head
        predicted[folds == fold] = predict_labels(head, samples.labelled[folds == fold])
    return predicted


def find_swapped_classes(
    head: Head, samples: FeatureSamples, classes: Sequence[str]
) -> list[list[str]]:
    """Find pairs of old `classes` whose samples `head` mostly assigns to each other."""
    logits = head.compute_logits(samples.labelled)
    old_labels = np.unique(samples.labels[samples.labels < logits.shape[1]])
    swapped = []
    for first, second in combinations(old_labels, 2):
        prefers_first = logits[:, first] > logits[:, second]
        agreements = [
            prefers_first[samples.labels == first],
            ~prefers_first[samples.labels == second],
        ]
        pooled = np.concatenate(agreements)
        if (
            len(pooled) >= MIN_SWAPPED_IMAGES
            and pooled.mean() <= MAX_SWAPPED_AGREEMENT
            and all(agreement.mean() < 0.5 for agreement in agreements)
        ):
            swapped.append([classes[first], classes[second]])
    return swapped
