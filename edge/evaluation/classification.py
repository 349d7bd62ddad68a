"""Measure a classifier on images with class labels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from edge.arrays import softmax
from edge.bundle.agronomy import is_healthy_name
from edge.datasets.indexing import ClassImage
from edge.errors import EdgeError
from edge.evaluation import metrics
from edge.evaluation.report import ImageOutcomes, Report, collect_report
from edge.files.tables import normalize_name
from edge.inference.model import Model
from edge.perception.jobs import DIAGNOSE_LEAF
from edge.perception.results import Diagnosis, Finding, Prediction


def check_labels_known(source: Path, images: Sequence[ClassImage], classes: Sequence[str]) -> None:
    if unknown := _list_unknown_labels(images, classes):
        raise EdgeError(
            f"{source}: the bundle has no class {', '.join(sorted(unknown))}; "
            f"it has {', '.join(classes)}"
        )


def measure_classes(model: Model, images: Sequence[ClassImage]) -> Report:
    """Classify `images`. A label that `model` lacks joins the report's classes, as an error."""
    DIAGNOSE_LEAF.check_model(model)
    assert model.head is not None
    temperature = model.head.temperature
    model_classes = model.manifest.classes
    unknown_classes = _list_unknown_labels(images, model_classes)
    classes = [*model_classes, *unknown_classes]
    class_indices = {normalize_name(name): index for index, name in enumerate(classes)}
    healthy_classes = {*model.manifest.healthy_classes, *filter(is_healthy_name, unknown_classes)}

    def score_image(
        image: ClassImage, predictions: list[Prediction[Diagnosis]]
    ) -> tuple[Finding, ImageOutcomes]:
        [prediction] = predictions
        label = prediction.finding.label
        logits = np.zeros(len(model_classes)) if prediction.logits is None else prediction.logits
        truth = class_indices[normalize_name(image.label)]
        outcomes = {
            "truth": truth,
            "found": classes.index(label) if label else metrics.NO_ANSWER,
            "logits": logits,
            "odds": np.pad(softmax(logits / temperature), (0, len(unknown_classes))),
        }
        if healthy_classes:
            outcomes["healthy"] = classes[truth] in healthy_classes
            outcomes["called_healthy"] = label in healthy_classes
        return prediction.finding, outcomes

    return collect_report(
        model, DIAGNOSE_LEAF, images, score_image, metrics.compute_class_metrics, classes
    )


def _list_unknown_labels(images: Iterable[ClassImage], classes: Sequence[str]) -> list[str]:
    known_spellings = set(map(normalize_name, classes))
    labels = {normalize_name(image.label): image.label for image in images}
    return [label for key, label in labels.items() if key not in known_spellings]
