"""Kong et al.'s protocol: many small tasks drawn from classes that the backbone has not seen."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator

from edge.arrays import Array
from edge.errors import EdgeError
from edge.evaluation.metrics import Z_95, compute_class_scores, compute_confusion_matrix
from edge.files.tables import Row
from edge_calibration.few_shot import ridge
from edge_calibration.research import ici

Learner = Literal["default", "ici", "confidence"]
QUERY_COUNT = 15
TARGET_CLASSES = (
    "cherry_powdery_mildew",
    "corn_common_rust",
    "corn_healthy",
    "early_blight",
    "grape_black_rot",
    "grape_esca",
    "grape_leaf_blight",
    "potato_early_blight",
    "potato_late_blight",
    "strawberry_leaf_scorch",
)


@dataclass(frozen=True)
class Episode:
    labelled: Array
    labels: Array
    unlabelled: Array
    queries: Array
    query_labels: Array


@dataclass(frozen=True)
class EpisodeProtocol:
    learner: Learner = "default"
    classifier: ici.ClassifierName = "svm"
    ways: int = 10
    shots: int = 5
    unlabelled: int = 50
    transductive: bool = False  # the queries are the unlabelled photos
    dimensions: int = ici.DEFAULT_DIMENSIONS

    def draw_episode(self, features: Mapping[str, Array], rng: Generator) -> Episode:
        image_count = self.shots + QUERY_COUNT + self.unlabelled
        if shortages := [
            f"{name} has {len(class_features)}"
            for name, class_features in features.items()
            if len(class_features) < image_count
        ]:
            raise EdgeError(
                f"an episode needs {image_count} photos of each class, but {', '.join(shortages)}"
            )
        names = rng.choice(sorted(features), min(self.ways, len(features)), replace=False)
        # A full permutation keeps the support and the queries the same for any unlabelled count.
        drawn = np.stack(
            [features[name][rng.permutation(len(features[name]))[:image_count]] for name in names]
        )
        labelled, queries, unlabelled = (
            part.reshape(-1, drawn.shape[-1])
            for part in np.split(drawn, [self.shots, self.shots + QUERY_COUNT], axis=1)
        )
        classes = np.arange(len(names))
        unlabelled = queries if self.transductive else unlabelled
        return Episode(
            labelled, classes.repeat(self.shots), unlabelled, queries, classes.repeat(QUERY_COUNT)
        )

    def predict(self, episode: Episode, ranking: ici.Ranking | None = None) -> Array:
        """Predict the labels of the episode's queries. `ranking` replaces the learner's own."""
        if self.learner == "default":
            centre, fit = ridge.fit_new_task(episode.labelled, episode.labels, episode.unlabelled)
            scores = ridge.prepare_inputs(episode.queries, centre) @ fit.weight
            return np.asarray(scores.argmax(axis=1))
        reduced, queries = ici.reduce_dimensions(
            np.vstack([episode.labelled, episode.unlabelled]), episode.queries, self.dimensions
        )
        labelled, unlabelled = np.split(reduced, [len(episode.labelled)])
        if ranking is None:
            ranking = ici.rank_by_credibility if self.learner == "ici" else ici.rank_by_confidence
        model = ici.create_classifier(self.classifier, self.shots)
        return np.asarray(
            ici.self_train(model, labelled, episode.labels, unlabelled, ranking).predict(queries)
        )

    def run(self, features: Mapping[str, Array], episode_count: int, seed: int = 0) -> Row:
        """Average over `episode_count` episodes. One `seed` gives all learners the same ones."""
        accuracies = []
        class_scores = []
        started_s = time.perf_counter()
        for index in range(episode_count):
            episode = self.draw_episode(features, np.random.default_rng([seed, index]))
            predicted = self.predict(episode)
            accuracies.append(100 * np.mean(predicted == episode.query_labels))
            matrix = compute_confusion_matrix(
                episode.query_labels, predicted, episode.query_labels.max() + 1
            )
            class_scores.append(np.mean(compute_class_scores(matrix), axis=1))
        elapsed_ms = 1000 * (time.perf_counter() - started_s)
        precision, recall, f1 = np.mean(class_scores, axis=0).round(4).tolist()
        return {
            "learner": self.learner,
            "classifier": "ridge" if self.learner == "default" else self.classifier,
            "shots": self.shots,
            "unlabelled": "the queries" if self.transductive else self.unlabelled,
            "accuracy_pct": round(float(np.mean(accuracies)), 2),
            "interval_95": round(Z_95 * float(np.std(accuracies, ddof=1)) / episode_count**0.5, 2),
            "ms_an_episode": round(elapsed_ms / episode_count, 1),
            "mean_precision": precision,
            "mean_recall": recall,
            "mean_f1": f1,
            "seed": seed,
        }
