"""What `edge adapt` learns from five photos: `python benchmarks/adapting.py DATA [SPLIT [BUNDLE]]`.

The photos come from `train`, and results are measured on SPLIT, by default `test`. Adapting
changes only the head, so each image is embedded once.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.cli.output import print_table
from edge.datasets.indexing import list_class_images
from edge.files.tables import Row
from edge.inference.model import Head, Model, find_bundle, load_model
from edge_calibration.adapting import NEW_CLASS_MAX_LOSS_PTS
from edge_calibration.few_shot import assessment
from edge_calibration.few_shot.class_statistics import read_class_statistics
from edge_calibration.few_shot.embedding import embed_images
from edge_calibration.few_shot.head_update import HeadUpdater
from edge_calibration.few_shot.heads import FeatureSamples, fit_new_head, predict_labels
from edge_calibration.few_shot.holdout import read_holdout

SHOT_COUNT = 5
DRAW_COUNT = 30
MAX_LOSS_PTS = (NEW_CLASS_MAX_LOSS_PTS, 5.0)
NEW_CROPS = (("apple_fruit", ""), ("other_crops_lab", "corn_"))  # a set, and its classes' prefix


@dataclass(frozen=True)
class EmbeddedSet:
    features: Array
    names: Array  # of each image's class
    has_leaf: Array

    def check_predictions(self, head: Head, classes: list[str]) -> Array:
        """Return whether `edge evaluate` would count each image as correct."""
        predicted = np.array(classes)[predict_labels(head, self.features)]
        return np.asarray((predicted == self.names) & self.has_leaf)

    def draw_indices(self, names: list[str], rng: np.random.Generator) -> Array:
        """Draw SHOT_COUNT images of each class in `names`."""
        class_indices = (np.flatnonzero(self.names == name) for name in names)
        return np.concatenate(
            [rng.choice(indices, SHOT_COUNT, replace=False) for indices in class_indices]
        )


def embed_set(model: Model, directory: Path, prefix: str = "", stride: int = 1) -> EmbeddedSet:
    images = [image for image in list_class_images(directory) if image.label.startswith(prefix)]
    names = {image.path: image.label for image in images[::stride]}
    embedded = embed_images(model, list(names))
    return EmbeddedSet(
        embedded.features, np.array([names[path] for path in embedded.paths]), embedded.has_leaf
    )


def measure_new_classes(model: Model, data: Path, split: str) -> Iterator[Row]:
    assert model.head is not None and model.bundle is not None
    train, test = (
        embed_set(model, data / "tomato_new_classes" / name) for name in ("train", split)
    )
    field = embed_set(model, data / "tomato_field" / split)
    old_classes = model.manifest.classes
    old_accuracy = field.check_predictions(model.head, old_classes).mean()
    statistics = read_class_statistics(model.bundle)
    holdout = read_holdout(model.bundle)
    new_classes = np.unique(train.names).tolist()
    for may_lose_pts in MAX_LOSS_PTS:
        updater = HeadUpdater(model.head, statistics, holdout, may_lose_pts / 100)
        rng = np.random.default_rng(0)
        for names in (*([name] for name in new_classes), new_classes):
            classes = [*old_classes, *names]
            labels = np.arange(len(old_classes), len(classes)).repeat(SHOT_COUNT)
            draws = []
            for _ in range(DRAW_COUNT):
                features = train.features[train.draw_indices(names, rng)]
                head = updater.fit(FeatureSamples(features, labels, features[:0])).head
                losses = map(
                    partial(assessment.measure_holdout_loss, model.head, head), holdout.sets
                )
                estimate_pts, (low, high) = assessment.estimate_worst_loss(list(losses))
                loss_pts = 100 * (old_accuracy - field.check_predictions(head, classes).mean())
                is_correct = test.check_predictions(head, classes)
                recalls = [is_correct[test.names == name].mean() for name in names]
                draws.append(
                    {
                        "recall_pct": 100 * np.mean(recalls),
                        "field_loss_pts": loss_pts,
                        "estimate_pts": estimate_pts,
                        "in_interval_pct": 100 * (low <= round(loss_pts, 1) <= high),
                    }
                )
            yield {"may_lose": may_lose_pts, "classes": ", ".join(names), **average_draws(draws)}


def measure_new_crops(model: Model, data: Path, split: str) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for set_name, prefix in NEW_CROPS:
        train = embed_set(model, data / set_name / "train", prefix, stride=4)
        test = embed_set(model, data / set_name / split, prefix)
        classes = np.unique(train.names).tolist()
        labels = np.arange(len(classes)).repeat(SHOT_COUNT)
        draws = []
        for _ in range(DRAW_COUNT):
            indices = train.draw_indices(classes, rng)
            samples = FeatureSamples(train.features[indices], labels, train.features[:0])
            predicted = assessment.cross_validate(fit_new_head, samples, indices, 0)
            is_correct = (predicted == labels) & train.has_leaf[indices]
            low, high = assessment.predict_accuracy_interval(is_correct) or (0, 100)
            accuracy_pct = 100 * test.check_predictions(fit_new_head(samples).head, classes).mean()
            draws.append(
                {
                    "accuracy_pct": accuracy_pct,
                    "estimate_pct": 100 * is_correct.mean(),
                    "in_interval_pct": 100 * (low <= accuracy_pct <= high),
                }
            )
        yield {"new crop": f"{set_name}/{prefix}*", **average_draws(draws)}


def average_draws(draws: list[dict[str, float]]) -> Row:
    return {key: round(float(np.mean([draw[key] for draw in draws])), 1) for key in draws[0]}


if __name__ == "__main__":
    data_directory = Path(sys.argv[1])
    split_name = sys.argv[2] if len(sys.argv) > 2 else "test"
    bundle_path = Path(sys.argv[3]) if len(sys.argv) > 3 else None
    starter = load_model(find_bundle(bundle_path, "tomato", "photos"), threads=1)
    for measure_part in (measure_new_classes, measure_new_crops):
        print_table(measure_part(starter, data_directory, split_name))
        print(flush=True)
