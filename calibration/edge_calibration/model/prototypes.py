"""Class prototypes, with which a classifier is `unsure` of an image unlike its training data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.arrays import normalize_rows
from edge.datasets.indexing import list_class_images
from edge.inference.model import Head, Model
from edge_calibration.few_shot.class_statistics import ClassStatistics
from edge_calibration.few_shot.embedding import embed_images
from edge_calibration.few_shot.heads import predict_labels

MIN_IMAGE_COUNT = 10  # the lowest of N similarities rejects one in N + 1 good images
REJECTED_PCT = 2.0  # of the held-out images


def fit_prototypes(
    model: Model, statistics: ClassStatistics, held_out_sets: Sequence[Path]
) -> Head:
    """Return the model's head with each class's mean, and the cosine that held-out images reach.

    With fewer than MIN_IMAGE_COUNT held-out images, the head is unchanged.
    """
    head = model.head
    assert head is not None
    paths = [image.path for source in held_out_sets for image in list_class_images(source)]
    features = embed_images(model, paths).features
    if len(features) < MIN_IMAGE_COUNT:
        return head
    is_member = np.arange(len(model.manifest.classes))[:, None] == statistics.labels
    prototypes = normalize_rows(is_member @ statistics.means.astype(np.float32))
    has_prototype = is_member.any(axis=1)
    labels = predict_labels(head, features)
    similarities = (normalize_rows(features) * prototypes[labels]).sum(axis=1)
    lowest = np.percentile(similarities, REJECTED_PCT, method="lower")
    min_similarities = np.where(has_prototype, lowest, -1).astype(np.float32)
    return replace(head, prototypes=prototypes, min_similarity=min_similarities)
