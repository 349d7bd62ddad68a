"""Fit and calibrate the ClassSimilarity with which a classifier is `unsure` of unknown problems."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edge.arrays import Array, normalize_rows
from edge.inference.model import MIN_OK_CONFIDENCE, Head, compute_log_odds
from edge.inference.similarity import ClassSimilarity
from edge_calibration.few_shot.class_statistics import TrainingEmbeddings
from edge_calibration.few_shot.heads import predict_labels
from edge_calibration.few_shot.holdout import Holdout

MAX_RANK = 512
# The trace of the covariance of the cells within an image, relative to that within a class. It
# discounts pose, light and background, and has full rank even with few images.
CELL_WEIGHT = 0.4
BETWEEN_CLASS_WEIGHT = 0.1  # at 0 unknown problems are found best, and at 1 wrong labels
SHRINKAGE = 0.02  # added to each variance, in units of the mean variance
TARGET_OK_FRACTION = 0.55  # so that half of another sample is `ok`, despite the sampling error
MAX_OK_FRACTION_GAIN = 0.04  # over the fraction that is `ok` by confidence alone


def fit_similarity(
    training: TrainingEmbeddings, excluded_feature_count: int = 0
) -> ClassSimilarity | None:
    """Fit the whitening and the prototypes. Return None for a graph that has no cells.

    The last `excluded_feature_count` features get no weight.
    """
    statistics = training.statistics
    centre = statistics.compute_mean()
    used = slice(len(centre) - excluded_feature_count)
    cell_covariance = _compute_second_moments(training.cell_offsets[:, used])
    factor = statistics.covariance_factor[:, used].astype(float)
    covariance = factor.T @ factor
    if not (cell_covariance.any() and covariance.any()):
        return None
    covariance += CELL_WEIGHT * np.trace(covariance) / np.trace(cell_covariance) * cell_covariance
    variance_floor = SHRINKAGE * covariance.diagonal().mean()
    mean_offsets = statistics.means - centre
    covariance += BETWEEN_CLASS_WEIGHT * _compute_second_moments(mean_offsets[:, used])
    variances, axes = np.linalg.eigh(covariance)
    whitening = (axes / np.sqrt(variances + variance_floor))[:, -MAX_RANK:]
    whitening = np.pad(whitening, [(0, excluded_feature_count), (0, 0)])
    # Rounded as it is stored, so that the calibration holds for the written bundle.
    whitening = whitening.astype(np.float16).astype(np.float32)
    prototypes = normalize_rows(mean_offsets @ whitening)
    return ClassSimilarity(
        centre, whitening, prototypes, statistics.labels, np.zeros(len(prototypes))
    )


def calibrate_similarity(
    similarity: ClassSimilarity, head: Head, holdout: Holdout
) -> ClassSimilarity:
    """Set the slope and the neutral cosine on the set of `holdout` with the fewest `ok` images.

    There, similarity and confidence get equal variance, and about as many images stay `ok`.
    """
    if not holdout.sets:
        return similarity
    features = min(
        (holdout_set.features for holdout_set in holdout.sets),
        key=lambda features: _compute_confident_fraction(head, features),
    )
    labels = predict_labels(head, features)
    confidences = head.compute_probabilities(features)[np.arange(len(labels)), labels]
    log_odds = compute_log_odds(confidences)
    cosines = similarity.compute_excess(features, labels)
    is_eligible = confidences >= MIN_OK_CONFIDENCE
    if not (is_eligible.any() and log_odds.std() and cosines.std()):
        return similarity
    slope = float(log_odds.std() / cosines.std())
    old_fraction = _compute_confident_fraction(head, features)
    ok_fraction = np.clip(TARGET_OK_FRACTION, old_fraction, old_fraction + MAX_OK_FRACTION_GAIN)
    # The highest neutral cosine at which each image is `ok`, in descending order.
    limits = cosines + (log_odds - compute_log_odds(head.unsure_below)) / slope
    limits = np.sort(limits[is_eligible])[::-1]
    ok_count = int(np.clip(round(ok_fraction * len(features)), 1, len(limits)))
    neutral_cosine = np.append(limits, limits[-1] - limits.std())[ok_count - 1 :][:2].mean()
    neutral_cosines = np.full(len(similarity.labels), neutral_cosine)
    return replace(similarity, neutral_cosines=neutral_cosines, slope=slope)


def add_prototypes(similarity: ClassSimilarity, features: Array, labels: Array) -> ClassSimilarity:
    """Return a copy with one more prototype for each class that has several rows in `features`.

    The mean of a few images is noisy, so its neutral cosine is at most the median one between an
    image and the mean of the others.
    """
    whitened = similarity.whiten_features(features)
    for label in np.flatnonzero(np.bincount(labels) > 1):
        members = whitened[labels == label]
        total = members.sum(axis=0)
        peer_cosines = (normalize_rows(members) * normalize_rows(total - members)).sum(axis=1)
        neutral_cosine = min(np.median(peer_cosines), similarity.neutral_cosines.max())
        similarity = replace(
            similarity,
            prototypes=np.vstack([similarity.prototypes, normalize_rows(total)]),
            labels=np.append(similarity.labels, label),
            neutral_cosines=np.append(similarity.neutral_cosines, neutral_cosine),
        )
    return similarity


def _compute_confident_fraction(head: Head, features: Array) -> float:
    return float((head.compute_probabilities(features).max(axis=1) >= head.unsure_below).mean())


def _compute_second_moments(rows: Array) -> Array:
    return np.asarray(rows.T @ rows / len(rows), float)
