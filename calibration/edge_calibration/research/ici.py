"""Kong et al. 2022: few-shot learning with instance credibility inference (ICI)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from edge.arrays import Array, normalize_rows

ClassifierName = Literal["svm", "knn", "forest", "logistic"]
Ranking = Callable[[Any, Array, Array], Array]  # from classifier, features and labels; low is best
DEFAULT_DIMENSIONS = 5
IMAGES_PER_ROUND = 5  # pseudo-labelled samples added to each class
PATH_STEPS = 100
PATH_END = 1e-3  # the smallest penalty over the largest, as in scikit-learn
IRLS_ITERATIONS = 12


def reduce_dimensions(
    training_features: Array, queries: Array, dimensions: int = DEFAULT_DIMENSIONS
) -> tuple[Array, Array]:
    """L2-normalize both arrays, and project them on the principal axes of the first."""
    from sklearn.decomposition import PCA

    pca = PCA(min(dimensions, *training_features.shape), svd_solver="randomized", random_state=0)
    pca.fit(normalize_rows(training_features))
    return (
        pca.transform(normalize_rows(training_features)).astype(float),
        pca.transform(normalize_rows(queries)).astype(float),
    )


def create_classifier(name: ClassifierName, shot_count: int) -> Any:
    from sklearn import ensemble, linear_model, neighbors, pipeline, preprocessing, svm

    match name:
        case "svm":
            return svm.SVC(C=10, kernel="linear")
        case "knn":
            return neighbors.KNeighborsClassifier(min(shot_count, 3))
        case "forest":
            return ensemble.RandomForestClassifier(random_state=0)
    # Scaling the inputs equals C=10, a parameter that scikit-learn 1.10 deprecates.
    scaler = preprocessing.FunctionTransformer(lambda features: features * 10**0.5)
    return pipeline.make_pipeline(scaler, linear_model.LogisticRegression(max_iter=1000))


def self_train(
    model: Any, labelled: Array, labels: Array, unlabelled: Array, ranking: Ranking
) -> Any:
    """Pseudo-label the remaining samples, add each class's best ranked, and repeat until done."""
    features = np.vstack([labelled, unlabelled])
    labels = np.append(labels, np.zeros(len(unlabelled), int))
    is_selected = np.arange(len(features)) < len(labelled)
    while True:
        model.fit(features[is_selected], labels[is_selected])
        if is_selected.all():
            return model
        remaining = np.flatnonzero(~is_selected)
        labels[remaining] = model.predict(features[remaining])
        remaining = remaining[
            np.argsort(ranking(model, features, labels)[remaining], kind="stable")
        ]
        for label in np.unique(labels[remaining]):
            is_selected[remaining[labels[remaining] == label][:IMAGES_PER_ROUND]] = True


def rank_by_confidence(model: Any, features: Array, labels: Array) -> Array:
    compute_scores = getattr(model, "predict_proba", None) or model.decision_function
    class_scores = compute_scores(features)
    return np.asarray(
        -np.abs(class_scores) if class_scores.ndim == 1 else -class_scores.max(axis=1)
    )


def rank_by_credibility(_: Any, features: Array, labels: Array) -> Array:
    return find_vanishing_penalties(
        *compute_incidental_path(features, np.eye(labels.max() + 1)[labels])
    )


def find_vanishing_penalties(penalties: Array, gamma_norms: Array) -> Array:
    """Return the smallest penalty at which each sample's γ is zero. Its norm breaks ties."""
    vanishing_penalties = np.where(gamma_norms > 0, penalties[0], penalties[:, None]).min(axis=0)
    return np.asarray(vanishing_penalties + 1e-6 * gamma_norms[-1])


def compute_incidental_path(
    features: Array, targets: Array, iterations: int = IRLS_ITERATIONS
) -> tuple[Array, Array]:
    """Return falling penalties λ and, for each, the norm of every row of the γ that minimises
    ½‖Y − Xβ − γ‖² + λ Σ‖γᵢ‖.

    For a given β, each row of γ is its residual shrunk by λ. What is left is Huber's regression
    in β, which is small, so reweighted least squares solves all penalties at once.
    """
    sample_count, feature_count = features.shape
    squares = np.einsum("ni,nj->nij", features, features).reshape(sample_count, -1)
    products = np.einsum("ni,nc->nic", features, targets).reshape(sample_count, -1)
    target_norms = (targets**2).sum(axis=1)
    ridge = 1e-10 * np.eye(feature_count)

    def compute_residual_norms(weights: Array) -> Array:
        normal = (weights @ squares).reshape(-1, feature_count, feature_count) + ridge
        beta = np.linalg.solve(
            normal, (weights @ products).reshape(len(weights), feature_count, -1)
        )
        fitted = (beta @ beta.swapaxes(1, 2)).reshape(len(beta), -1) @ squares.T
        cross_terms = beta.reshape(len(beta), -1) @ products.T
        return np.asarray(np.sqrt((target_norms - 2 * cross_terms + fitted).clip(min=1e-18)))

    residual_norms = compute_residual_norms(np.ones((1, sample_count)))
    penalties = residual_norms.max() * np.geomspace(1, PATH_END, PATH_STEPS)
    for _ in range(iterations):
        residual_norms = compute_residual_norms(np.minimum(penalties[:, None] / residual_norms, 1))
    return penalties, (residual_norms - penalties[:, None]).clip(min=0)
