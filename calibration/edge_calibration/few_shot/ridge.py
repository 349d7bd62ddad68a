"""Ridge regression with self-training, the default learner for a few embeddings.

Ridge regression gives every sample's leave-one-out prediction in closed form, so no pseudo-label
is accepted on its own evidence.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.arrays import Array, softmax
from edge.inference.model import apply_signed_root, normalize_features

L2_PENALTY = 0.1  # for inputs of about unit length
SELF_TRAINING_ROUNDS = 5
MIN_MARGIN = 0.1  # of a pseudo-label's score over the next class's; a label's target is 1
# A class's pseudo-labels together weigh less than its labels, so a pool that is dominated by one
# class or by outliers cannot move a decision boundary far.
MAX_PSEUDO_LABEL_WEIGHT = 0.5
MAX_PSEUDO_LABEL_WEIGHT_RATIO = 0.7
MAX_PSEUDO_LABELS = 1500
BIAS_FEATURE = 0.3
LOGIT_SCALE = 10.0


@dataclass(frozen=True)
class RidgeFit:
    weight: Array  # (D, C)
    leave_one_out: Array  # (N, C): each labelled sample's prediction by a fit without it
    pseudo_indices: Array  # into the unlabelled samples; by class, then by falling margin
    pseudo_labels: Array


def solve_ridge(inputs: Array, targets: Array, sample_weights: Array) -> tuple[Array, Array]:
    """Return the weight (D, C) and the leave-one-out predictions (N, C) of a weighted fit."""
    sample_count, feature_count = inputs.shape
    if sample_count <= feature_count:
        inverse = np.linalg.inv(inputs @ inputs.T + np.diag(L2_PENALTY / sample_weights))
        duals = inverse @ targets
        return inputs.T @ duals, targets - duals / inverse.diagonal()[:, None]
    weighted = inputs.T * sample_weights
    projection = np.linalg.solve(weighted @ inputs + L2_PENALTY * np.eye(feature_count), weighted)
    weight = projection @ targets
    leverages = np.einsum("nd,dn->n", inputs, projection)
    return weight, targets - (targets - inputs @ weight) / (1 - leverages[:, None])


def fit_residuals(
    inputs: Array, base_scores: Array, labels: Array, rounds: int = SELF_TRAINING_ROUNDS
) -> RidgeFit:
    """Fit what must be added to `base_scores` (N + U, C) to reach the one-hot `labels` (N,).

    The first N rows of `inputs` are labelled. Each of `rounds` pseudo-labels more of the others.
    """
    inputs = inputs.astype(np.float64)
    labelled_count = len(labels)
    class_count = base_scores.shape[1]
    indices = np.arange(labelled_count)
    all_labels = labels
    sample_weights = np.ones(labelled_count)
    if len(inputs) == labelled_count:
        rounds = 0
    for completed_rounds in range(rounds + 1):
        targets = np.eye(class_count)[all_labels] - 1 / class_count - base_scores[indices]
        weight, leave_one_out = solve_ridge(inputs[indices], targets, sample_weights)
        if completed_rounds == rounds:
            break
        residuals = inputs @ weight
        residuals[indices] = leave_one_out
        pseudo_indices, pseudo_labels, pseudo_weights = select_pseudo_labels(
            (base_scores + residuals)[labelled_count:], labels, (completed_rounds + 1) / rounds
        )
        indices = np.append(np.arange(labelled_count), labelled_count + pseudo_indices)
        all_labels = np.append(labels, pseudo_labels)
        sample_weights = np.append(np.ones(labelled_count), pseudo_weights)
    return RidgeFit(
        weight,
        leave_one_out[:labelled_count],
        indices[labelled_count:] - labelled_count,
        all_labels[labelled_count:],
    )


def fit_new_task(labelled: Array, labels: Array, unlabelled: Array) -> tuple[Array, RidgeFit]:
    """Fit a classifier from scratch. Return the centre for `prepare_inputs`, and the fit."""
    centre = apply_signed_root(labelled).mean(axis=0)
    inputs = prepare_inputs(np.vstack([labelled, unlabelled]), centre)
    return centre, fit_residuals(inputs, np.zeros((len(inputs), labels.max() + 1)), labels)


def prepare_inputs(features: Array, centre: Array) -> Array:
    """Normalize `features` about `centre`, and append the constant BIAS_FEATURE."""
    normalized = normalize_features(features, centre)
    return np.column_stack([normalized, np.full(len(features), BIAS_FEATURE, normalized.dtype)])


def spread_labels(labelled: Array, labels: Array, unlabelled: Array) -> Array:
    """Predict the class probabilities (U, C) of the `unlabelled` features."""
    stride = len(labelled) // MAX_PSEUDO_LABELS + 1
    first_indices = np.unique(labels, return_index=True)[1]
    sample = np.union1d(np.argsort(labels, kind="stable")[::stride], first_indices)
    centre, fit = fit_new_task(labelled[sample], labels[sample], unlabelled)
    return softmax(LOGIT_SCALE * prepare_inputs(unlabelled, centre) @ fit.weight)


def select_pseudo_labels(
    scores: Array, labels: Array, fraction: float
) -> tuple[Array, Array, Array]:
    """Select `fraction` of the confident predictions of each class in `labels`, by margin.

    Return their row indices in `scores`, their predicted classes and their sample weights.
    """
    sorted_scores = np.sort(scores, axis=1)
    margins = sorted_scores[:, -1] - sorted_scores[:, -2]
    predicted = scores.argmax(axis=1)
    classes = np.unique(labels)
    class_indices = []
    weights = []
    for label in classes:
        confident = np.flatnonzero((predicted == label) & (margins > MIN_MARGIN))
        count = min(int(np.ceil(fraction * len(confident))), MAX_PSEUDO_LABELS // len(classes))
        class_indices.append(confident[np.argsort(-margins[confident])][:count])
        total_weight = MAX_PSEUDO_LABEL_WEIGHT_RATIO * (labels == label).sum()
        weights += [min(MAX_PSEUDO_LABEL_WEIGHT, total_weight / max(count, 1))] * count
    indices = np.concatenate(class_indices)
    return indices, predicted[indices], np.array(weights)
