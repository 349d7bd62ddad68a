"""The head files of a classifier that was fine-tuned with its parent's features frozen.

The parent's calibration and statistics still hold, and rest on far more images than a site has.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from edge.bundle.manifest import CLASS_STATISTICS_FILE, HOLDOUT_FILE, LEAF_DETECTOR_FILE
from edge.bundle.reader import Bundle
from edge.inference.model import Head, Model, read_head, serialize_head_files
from edge_calibration.few_shot.class_statistics import (
    embed_training_images,
    map_class_indices,
    read_class_statistics,
)
from edge_calibration.few_shot.heads import predict_labels
from edge_calibration.few_shot.holdout import Holdout, compute_holdout, read_holdout
from edge_calibration.model.prototypes import fit_prototypes
from edge_calibration.model.similarity import add_prototypes
from edge_export.source import ExportSource

log = logging.getLogger("edge.export")


def inherit_head(
    model: Model, source: ExportSource, parent: Bundle, held_out: Mapping[str, Path]
) -> tuple[Model, dict[str, bytes]]:
    """Return `model` with the head of `source`, calibrated as that of `parent`, and its files."""
    classes = source.manifest.classes
    parent_head = read_head(parent)
    head = Head(parent_head.temperature, parent_head.unsure_below, source.weight, source.bias)
    head = head.bind_manifest(source.manifest)
    model = replace(model, head=head)
    training = embed_training_images(model, source.training_sets)
    statistics = read_class_statistics(parent)
    assert statistics is not None
    statistics = statistics.reindex_classes(parent.manifest.classes, classes)
    statistics = statistics.add_classes(training.features, training.labels)

    class_indices = map_class_indices(parent.manifest.classes, classes)
    holdout_sets = []
    for holdout_set in read_holdout(parent).sets:
        is_kept = class_indices[holdout_set.labels] >= 0
        if not is_kept.any():
            continue
        features = holdout_set.features[is_kept]
        labels = class_indices[holdout_set.labels[is_kept]]
        holdout_sets.append(replace(holdout_set, features=features, labels=labels))
        log.info(
            "On the parent's %s, accuracy goes from %.1f%% to %.1f%%.",
            holdout_set.name,
            100 * (class_indices[predict_labels(parent_head, features)] == labels).mean(),
            100 * (predict_labels(head, features) == labels).mean(),
        )
    holdout = Holdout([*holdout_sets, *compute_holdout(model, held_out).sets])

    if parent_head.prototypes is not None:
        head = fit_prototypes(model, statistics, list(held_out.values()))
    if similarity := parent_head.similarity:
        # A prototype of a dropped class gets the label -1, which no image has.
        similarity = replace(similarity, labels=class_indices[similarity.labels])
        head = replace(
            head, similarity=add_prototypes(similarity, training.features, training.labels)
        )
    files = {CLASS_STATISTICS_FILE: statistics.serialize(), HOLDOUT_FILE: holdout.serialize()}
    if LEAF_DETECTOR_FILE in parent.files:
        files[LEAF_DETECTOR_FILE] = parent.files[LEAF_DETECTOR_FILE]
    return replace(model, head=head), files | serialize_head_files(head)
