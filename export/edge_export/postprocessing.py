"""Fit the parts of a bundle that lie outside its graph: head, class statistics and thresholds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.bundle.manifest import (
    CLASS_STATISTICS_FILE,
    FOREST_FILE,
    HEAD_FILE,
    HOLDOUT_FILE,
    LEAF_DETECTOR_FILE,
    PROBES_FILE,
    TRAINING_IMAGES_FILE,
)
from edge.bundle.reader import Bundle
from edge.datasets.fingerprints import serialize_fingerprints
from edge.datasets.indexing import has_lesion_labels, list_images, list_masked_images
from edge.inference.forest import read_forest, serialize_forest
from edge.inference.leaf_detector import serialize_leaf_detector
from edge.inference.model import Head, Model, read_head, serialize_head_files
from edge_calibration.few_shot.class_statistics import embed_training_images
from edge_calibration.few_shot.embedding import embed_frame_cells, sample_evenly
from edge_calibration.few_shot.holdout import Holdout, compute_holdout
from edge_calibration.model.leaf_threshold import fit_leaf_threshold
from edge_calibration.model.lesion_forest import fit_forest, has_both_classes, read_mask_examples
from edge_calibration.model.prototypes import fit_prototypes
from edge_calibration.model.similarity import calibrate_similarity, fit_similarity
from edge_calibration.model.temperature import UNSURE_BELOW, calibrate_temperature
from edge_calibration.model.thresholds import fit_thresholds
from edge_export.inherited_head import inherit_head
from edge_export.output_cache import OutputCache
from edge_export.source import ExportSource

SINGLE_LEAVES_PER_SCENE = 0.8
Files = dict[str, bytes]


def fit_model(model: Model, source: ExportSource) -> tuple[Model, Files]:
    """Return `model` with its fitted parts and an output cache, and the files that store them."""
    cached_model = replace(model, network=OutputCache(model.network).get_network)
    if source.parent:
        return _inherit_parts(cached_model, source.parent)
    # A model is overconfident on the photos that it was trained on.
    datasets = source.validation or {}
    held_out = {name: path for name, path in datasets.items() if not name.endswith("/train")}
    files = _fingerprint_training_images(source)
    if (parent := source.frozen_parent) is not None:
        if source.manifest.task == "classification":
            fitted_model, head_files = inherit_head(cached_model, source, parent, held_out)
            return fitted_model, files | head_files
        if FOREST_FILE in parent.files:
            files[FOREST_FILE] = parent.files[FOREST_FILE]
            cached_model = replace(cached_model, forest=read_forest(parent))
        return cached_model, files
    if source.manifest.task == "segmentation":
        fitted_model, grading_files = _fit_grading(cached_model, source, list(held_out.values()))
        return fitted_model, files | grading_files
    if not source.manifest.classes:
        return cached_model, files
    head = _fit_head(cached_model, source, list(held_out.values()))
    fitted_model = replace(cached_model, head=head)
    holdout = Holdout()
    if source.weight is not None and held_out:
        holdout = compute_holdout(fitted_model, held_out)
        files[HOLDOUT_FILE] = holdout.serialize()
    if source.weight is not None and source.training_sets:
        uncached_model = replace(model, head=head)  # each of these photos is read only once
        training = embed_training_images(uncached_model, source.training_sets)
        statistics = training.statistics
        if "mask" in model.manifest.outputs:
            foliage, background = embed_frame_cells(uncached_model, source.calibration)
            statistics = replace(statistics, foliage_cells=foliage, background_cells=background)
        files[CLASS_STATISTICS_FILE] = statistics.serialize()
        if source.leaf_boxes:
            files[LEAF_DETECTOR_FILE] = _fit_leaf_detector(uncached_model, source)
        if source.needs_prototypes:
            head = fit_prototypes(fitted_model, statistics, list(held_out.values()))
        if similarity := fit_similarity(training, source.companion_feature_count):
            head = replace(head, similarity=calibrate_similarity(similarity, head, holdout))
        if source.needs_prototypes and "mask" in model.manifest.outputs:
            manifest = fit_leaf_threshold(fitted_model, [*held_out.values(), *source.training_sets])
            fitted_model = replace(fitted_model, manifest=manifest)
    return replace(fitted_model, head=head), files | serialize_head_files(head)


def _fingerprint_training_images(source: ExportSource) -> Files:
    paths = source.training_images
    if paths is None:
        paths = [path for directory in source.training_sets for path in list_images(directory)]
    if not (paths or source.inherited_fingerprints):
        return {}
    return {TRAINING_IMAGES_FILE: serialize_fingerprints(paths, source.inherited_fingerprints)}


def _inherit_parts(model: Model, parent: Bundle) -> tuple[Model, Files]:
    derived_names = {PROBES_FILE, *(variant.file for variant in parent.manifest.variants)}
    files = {name: content for name, content in parent.files.items() if name not in derived_names}
    head = read_head(parent) if HEAD_FILE in files else None
    forest = read_forest(parent) if FOREST_FILE in files else None
    return replace(model, head=head, forest=forest), files


def _fit_head(model: Model, source: ExportSource, held_out: Sequence[Path]) -> Head:
    temperature = np.array(1, np.float32)
    head = Head(temperature, np.array(UNSURE_BELOW, np.float32), source.weight, source.bias)
    head = head.bind_manifest(source.manifest)
    return calibrate_temperature(replace(model, head=head), held_out) if held_out else head


def _fit_leaf_detector(model: Model, source: ExportSource) -> bytes:
    from edge_export.leaf_detector_fitting import fit_leaf_detector  # which imports torch

    assert source.leaf_boxes
    leaf_count = SINGLE_LEAVES_PER_SCENE * len(source.leaf_boxes)
    leaves_per_set = math.ceil(leaf_count / len(source.training_sets))
    single_leaves = [
        path
        for directory in source.training_sets
        for path in sample_evenly(list_images(directory), leaves_per_set)
    ]
    return serialize_leaf_detector(
        fit_leaf_detector(model, source.leaf_boxes, single_leaves, source.companion_feature_count)
    )


def _fit_grading(
    model: Model, source: ExportSource, held_out: Sequence[Path]
) -> tuple[Model, Files]:
    examples = [
        example
        for directory in source.training_sets
        if has_lesion_labels(image.read_mask() for image in list_masked_images(directory))
        for example in read_mask_examples(directory)
    ]
    files = {}
    if has_both_classes(examples):
        forest = fit_forest(examples)
        model = replace(model, forest=forest)
        files[FOREST_FILE] = serialize_forest(forest)
    if model.manifest.lesion_channels:
        model = replace(model, manifest=fit_thresholds(model, held_out, source.negative_sets))
    return model, files
