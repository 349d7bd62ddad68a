"""Update a bundle's linear head for a new site or new classes, within a limit on what it loses.

Every change is a ridge regression on whitened features, so it is smallest along the directions in
which the bundle's training images vary. Held-out embeddings decide how far it may go.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from edge.arrays import Array
from edge.inference.model import Head
from edge.inference.similarity import ClassSimilarity
from edge_calibration.few_shot import ridge
from edge_calibration.few_shot.class_statistics import ClassStatistics
from edge_calibration.few_shot.heads import (
    FeatureSamples,
    FittedHead,
    count_correct,
    predict_labels,
    update_prototypes,
)
from edge_calibration.few_shot.holdout import Holdout, HoldoutSet
from edge_calibration.model.temperature import fit_temperature

SHRINKAGE = 1.0  # added to each variance before whitening, in units of the mean variance
LOGITS_PER_SCORE = 5.0  # calibrated logits for one unit of a ridge target, in a site update
OLD_SCORE_WEIGHTS = (1.0, 0.6, 0.35, 0.2)
STEP_SIZES = (1.0, 0.6, 0.35, 0.2, 0.1, 0.05)
NEW_CLASS_GAIN = 12.0  # calibrated logits by which new samples exceed the mean of the old images
OFFSET_MARGIN = 0.25  # calibrated logits kept clear of a sample that must not change class
MAX_OFFSET_DEVIATIONS = 3.0  # a larger offset would cost old classes and gain no recall
RESERVED_RANK = 0.5  # of the held-out images that a new class may take
MAX_LOG_ODDS = 14.0
BISECTION_STEP_COUNT = 30
MIN_POOL_ENRICHMENT = 4.0  # of a new class's rate in the unlabelled pool over its holdout rate
MAX_HEALTHY_CELL_LOSS = 0.05  # half the fraction of foliage from which a frame is diseased
MIN_HEALTHY_PROBABILITY = 0.7
NO_INDICES = np.zeros(0, int)


@dataclass(frozen=True)
class Whitening:
    mean: Array
    matrix: Array

    @classmethod
    def from_statistics(cls, statistics: ClassStatistics) -> Whitening:
        return cls.from_moments(
            statistics.compute_mean(), statistics.compute_total_covariance(), SHRINKAGE
        )

    @classmethod
    def from_similarity(cls, similarity: ClassSimilarity, statistics: ClassStatistics) -> Whitening:
        """Extend the whitening of `similarity` to the covariance between the classes."""
        offsets = similarity.whiten_features(statistics.means)
        covariance = np.eye(offsets.shape[1]) + offsets.T @ offsets / len(offsets)
        between_classes = cls.from_moments(similarity.centre, covariance, 0)
        return cls(similarity.centre, similarity.whitening @ between_classes.matrix)

    @classmethod
    def from_moments(cls, mean: Array, covariance: Array, shrinkage: float) -> Whitening:
        variances, axes = np.linalg.eigh(covariance)
        floor = shrinkage * variances.mean() + np.finfo(np.float32).eps
        return cls(mean, axes / np.sqrt(variances + floor))

    def transform_inputs(self, inputs: Array) -> Array:
        return np.asarray((inputs - self.mean) @ self.matrix)

    def scale_to_unit_length(self, inputs: Array) -> Whitening:
        """Return a copy that gives the rows of `inputs` a mean length of 1."""
        mean_length = np.linalg.norm(self.transform_inputs(inputs), axis=1).mean()
        return Whitening(self.mean, self.matrix / (mean_length + np.finfo(np.float32).eps))

    def fold_into(self, weight: Array) -> tuple[Array, Array]:
        """Convert a `weight` on whitened inputs to a weight and a bias on raw inputs."""
        raw_weight = self.matrix @ weight
        return raw_weight, -self.mean @ raw_weight


class HeadUpdater:
    """Fits updates of `head` that lose at most `max_loss`, a fraction, of each holdout set.

    Without `statistics`, features are only centred, on the mean of the holdout if there is one.
    """

    def __init__(
        self, head: Head, statistics: ClassStatistics | None, holdout: Holdout, max_loss: float
    ) -> None:
        assert head.weight is not None and head.bias is not None
        self._head = head
        self._holdout_sets = holdout.sets
        self._max_loss = max_loss
        self._healthy_cells = _select_healthy_cells(head, statistics)
        feature_count, self._old_class_count = head.weight.shape
        held_out_sets = [holdout_set for holdout_set in holdout.sets if holdout_set.is_held_out]
        self._has_held_out_sets = bool(held_out_sets)
        self._has_reference = bool(statistics or held_out_sets)
        if statistics:
            self._whitening = Whitening.from_statistics(statistics)
        else:
            means = [
                head.prepare_inputs(held_out.features).mean(axis=0) for held_out in held_out_sets
            ]
            mean = np.mean(means, axis=0) if means else np.zeros(feature_count)
            self._whitening = Whitening(mean, np.eye(feature_count))
        self._new_class_whitening = self._whitening
        if statistics and head.similarity:
            self._new_class_whitening = Whitening.from_similarity(head.similarity, statistics)

    def fit(self, samples: FeatureSamples) -> FittedHead:
        """Fit `samples`, whose labels from the old head's class count upward are new classes."""
        is_old = samples.labels < self._old_class_count
        fitted = FittedHead(self._head, NO_INDICES, NO_INDICES)
        if is_site_update(samples.labels, self._old_class_count):
            # New classes get the other half of the permitted loss.
            max_loss = self._max_loss if is_old.all() else self._max_loss / 2
            fitted = self._fit_site(samples.select_labelled(is_old), max_loss)
        if not is_old.all():
            fitted = self._add_classes(fitted, samples)
        return replace(fitted, head=update_prototypes(fitted.head, samples, self._old_class_count))

    def _fit_site(self, samples: FeatureSamples, max_loss: float) -> FittedHead:
        """Choose, within `max_loss`, the update with the best leave-one-out accuracy."""
        head = self._head
        labelled_count = len(samples.labels)
        features = np.vstack([samples.labelled, samples.unlabelled])
        inputs = head.prepare_inputs(features)
        whitening = self._whitening if self._has_reference else _fit_centring(inputs)
        whitening = whitening.scale_to_unit_length(inputs[:labelled_count])
        whitened = whitening.transform_inputs(inputs)
        logit_scale = LOGITS_PER_SCORE * float(head.temperature)
        old_scores = _centre_rows(head.compute_logits(features)) / logit_scale
        round_counts = (0, ridge.SELF_TRAINING_ROUNDS) if len(samples.unlabelled) else (0,)
        loss_limits = [(holdout_set, max_loss) for holdout_set in self._holdout_sets]
        if self._healthy_cells:
            loss_limits.append((self._healthy_cells, MAX_HEALTHY_CELL_LOSS))
        candidates = []
        for rounds, old_weight in product(round_counts, OLD_SCORE_WEIGHTS):
            fit = ridge.fit_residuals(whitened, old_weight * old_scores, samples.labels, rounds)
            weight, bias = whitening.fold_into(logit_scale * fit.weight)
            for step_size in STEP_SIZES:
                gain = step_size / old_weight
                updated = _replace_layer(head, head.weight + gain * weight, head.bias + gain * bias)
                scores = old_scores[:labelled_count] + gain * fit.leave_one_out
                excess_count = max(
                    [
                        0,
                        *(
                            -self._count_loss_budget(updated, holdout_set, loss_limit)
                            for holdout_set, loss_limit in loss_limits
                        ),
                    ]
                )
                correct_count = count_correct(scores, samples.labels)
                rank = (-excess_count, correct_count, step_size, rounds, old_weight)
                candidates.append((rank, updated, scores, fit))
        _, updated, scores, fit = max(candidates, key=lambda candidate: candidate[0])
        # The same predictions, with no more confidence than the left-out samples justify.
        divisor = max(fit_temperature([(LOGITS_PER_SCORE * scores, samples.labels)]), 1)
        assert updated.weight is not None and updated.bias is not None
        calibrated = _replace_layer(head, updated.weight / divisor, updated.bias / divisor)
        return FittedHead(calibrated, fit.pseudo_indices, fit.pseudo_labels)

    def _add_classes(self, fitted: FittedHead, samples: FeatureSamples) -> FittedHead:
        """Append the new classes, then fit them again with pseudo-labels, if there are any."""
        head = self._append_logits(fitted.head, samples, NO_INDICES, NO_INDICES, np.zeros(0))
        new_labels = samples.labels[samples.labels >= self._old_class_count]
        scores = head.compute_logits(samples.unlabelled) / (
            LOGITS_PER_SCORE * float(head.temperature)
        )
        indices, labels, weights = ridge.select_pseudo_labels(scores, new_labels, 1.0)
        is_enriched = np.array(
            [self._is_enriched(head, scores, label) for label in range(scores.shape[1])]
        )
        accepted = is_enriched[labels]
        indices = indices[accepted]
        labels = labels[accepted]
        weights = weights[accepted]
        if len(indices):
            head = self._append_logits(fitted.head, samples, indices, labels, weights)
        is_kept = ~np.isin(fitted.pseudo_indices, indices)
        return FittedHead(
            head,
            np.append(fitted.pseudo_indices[is_kept], indices),
            np.append(fitted.pseudo_labels[is_kept], labels),
        )

    def _is_enriched(self, head: Head, pool_scores: Array, label: int) -> bool:
        """Return whether the pool's predictions of `label` are too many to be false positives."""
        if label < self._old_class_count or not len(pool_scores):
            return False
        false_positive_rates = [
            (predict_labels(head, holdout_set.features) == label).mean()
            for holdout_set in self._holdout_sets
        ]
        pool_rate = (pool_scores.argmax(axis=1) == label).mean()
        return bool(pool_rate > MIN_POOL_ENRICHMENT * max(false_positive_rates, default=0))

    def _append_logits(
        self,
        head: Head,
        samples: FeatureSamples,
        pseudo_indices: Array,
        pseudo_labels: Array,
        pseudo_weights: Array,
    ) -> Head:
        """Add one logit for each new class. The order among the old classes does not change."""
        assert head.weight is not None and head.bias is not None
        labelled_count = len(samples.labels)
        inputs = head.prepare_inputs(
            np.vstack([samples.labelled, samples.unlabelled[pseudo_indices]])
        )
        labels = np.append(samples.labels, pseudo_labels)
        whitening = self._new_class_whitening.scale_to_unit_length(inputs[:labelled_count])
        gain = NEW_CLASS_GAIN * float(head.temperature)
        targets = gain * (labels[:, None] == np.arange(self._old_class_count, labels.max() + 1))
        sample_weights = np.append(np.ones(labelled_count), pseudo_weights)
        weight, leave_one_out = ridge.solve_ridge(
            whitening.transform_inputs(inputs), targets, sample_weights
        )
        weight, bias = whitening.fold_into(weight)
        # Only differences between logits have a meaning, so new ones start from the old mean.
        extended = _replace_layer(
            head,
            np.hstack([head.weight, weight + head.weight.mean(axis=1, keepdims=True)]),
            np.append(head.bias, bias + head.bias.mean()),
        )
        top_old_logits = _centre_rows(head.compute_logits(samples.labelled)).max(axis=1)
        margins = leave_one_out[:labelled_count].max(axis=1) - top_old_logits
        offset = min(
            [
                self._compute_sample_offset(margins, samples.labels),
                *(
                    self._compute_holdout_offset(head, extended, holdout_set, self._max_loss)
                    for holdout_set in self._holdout_sets
                ),
            ]
        )
        assert extended.weight is not None and extended.bias is not None
        is_new = np.arange(len(extended.bias)) >= self._old_class_count
        frame_bias = np.zeros(len(is_new), np.float32)
        if head.frame_bias is not None:
            frame_bias[~is_new] = head.frame_bias
        if cells := self._healthy_cells:
            cell_offset = self._compute_holdout_offset(head, extended, cells, MAX_HEALTHY_CELL_LOSS)
            frame_bias[is_new] = min(cell_offset - offset, 0)
        head = replace(head, frame_bias=frame_bias)
        return _replace_layer(head, extended.weight, extended.bias + offset * is_new)

    def _compute_sample_offset(self, margins: Array, labels: Array) -> float:
        """Compute the largest offset of the new logits that the labelled samples justify.

        `margins` are the leave-one-out leads of the best new logit over the best old one.
        """
        is_new = labels >= self._old_class_count
        new_margins = margins[is_new]
        if not self._has_held_out_sets:  # nothing shows the cost, so aim at a recall of one half
            offset = -float(np.median(new_margins))
            has_peers = len(new_margins) > len(np.unique(labels[is_new]))
            if not has_peers:  # a lone sample's leave-one-out logit is 0, and its fitted one `gain`
                offset -= 0.8 * NEW_CLASS_GAIN * float(self._head.temperature)
        else:
            spread = max(float(new_margins.std()), float(self._head.temperature))
            offset = MAX_OFFSET_DEVIATIONS * spread - float(new_margins.mean())
        if is_new.all():
            return offset
        ordered = np.sort(-margins)
        offsets = np.append((ordered[:-1] + ordered[1:]) / 2, offset).clip(max=offset)
        correct_counts = ((margins + offsets[:, None] > 0) == is_new).sum(axis=1)
        return float(np.median(offsets[correct_counts == correct_counts.max()]))

    def _compute_holdout_offset(
        self, head: Head, extended: Head, holdout_set: HoldoutSet, max_loss: float
    ) -> float:
        """Compute the largest offset of `extended`'s new logits that stays within the limit."""
        is_correct = predict_labels(head, holdout_set.features) == holdout_set.labels
        logits = extended.compute_logits(holdout_set.features[is_correct])
        offsets = np.sort(
            self._find_critical_offsets(extended, logits, holdout_set.labels[is_correct])
        )
        # An offset at the k-th of N images loses k / (N + 1) of other images on average.
        rank = max_loss * (len(holdout_set.labels) + 1) - RESERVED_RANK
        rank -= self._count_lost_images(head, holdout_set)
        if rank >= len(offsets):
            return np.inf
        if rank < 1:
            return float(offsets[0]) - OFFSET_MARGIN * float(head.temperature)
        return float(np.interp(rank, np.arange(1, len(offsets) + 1), offsets))

    def _find_critical_offsets(self, extended: Head, logits: Array, labels: Array) -> Array:
        """Bisect, for each row of `logits`, the offset from which it loses its label."""
        is_new = np.arange(logits.shape[1]) >= self._old_class_count
        offsets = np.zeros(len(logits))
        step = np.ptp(logits, axis=1) + MAX_LOG_ODDS * float(extended.temperature)
        for _ in range(BISECTION_STEP_COUNT):
            is_kept = extended.select_labels(logits + offsets[:, None] * is_new) == labels
            step = step / 2
            offsets += np.where(is_kept, step, -step)
        return offsets

    def _count_loss_budget(self, head: Head, holdout_set: HoldoutSet, max_loss: float) -> int:
        """Count the images that `head` may still lose. It is negative beyond `max_loss`.

        One image is held in reserve, since a limit tuned on a set is exceeded a little on others.
        """
        allowed_count = max(int(max_loss * len(holdout_set.labels)) - 1, 0)
        return allowed_count - self._count_lost_images(head, holdout_set)

    def _count_lost_images(self, head: Head, holdout_set: HoldoutSet) -> int:
        old_count, new_count = (
            (predict_labels(candidate, holdout_set.features) == holdout_set.labels).sum()
            for candidate in (self._head, head)
        )
        return int(old_count - new_count)


def is_site_update(labels: Array, old_class_count: int) -> bool:
    """Return whether the old classes are refitted. One beside new classes is only a contrast."""
    old_labels = np.unique(labels[labels < old_class_count])
    return len(old_labels) > (1 if (labels >= old_class_count).any() else 0)


def _select_healthy_cells(head: Head, statistics: ClassStatistics | None) -> HoldoutSet | None:
    """The daemon applies the head to cells of frames, so those must stay healthy too."""
    if statistics is None or not len(statistics.foliage_cells):
        return None
    cells = statistics.foliage_cells.astype(np.float32)
    probabilities = head.compute_probabilities(cells)[:, list(head.healthy_indices)]
    cells = cells[probabilities.sum(axis=1) > MIN_HEALTHY_PROBABILITY]
    return HoldoutSet("cells", cells, predict_labels(head, cells), False) if len(cells) else None


def _fit_centring(inputs: Array) -> Whitening:
    return Whitening(inputs.mean(axis=0), np.eye(inputs.shape[1]))


def _centre_rows(logits: Array) -> Array:
    return np.asarray(logits - logits.mean(axis=1, keepdims=True))


def _replace_layer(head: Head, weight: Array, bias: Array) -> Head:
    return replace(head, weight=weight.astype(np.float32), bias=bias.astype(np.float32))
