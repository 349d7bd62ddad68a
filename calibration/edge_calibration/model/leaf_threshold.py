"""Fit the level from which a classifier finds a leaf, with no photo that lacks one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edge.bundle.manifest import Manifest
from edge.datasets.indexing import list_class_images
from edge.inference.model import Model
from edge.perception.jobs import DIAGNOSE_LEAF
from edge.perception.results import LEAF
from edge_calibration.few_shot.embedding import sample_evenly

MIN_IMAGE_COUNT = 10
MAX_IMAGES_PER_SET = 150
OUTLIER_PCT = 1.0
LOGIT_FRACTION = 0.7  # of the lowest logit; the rest is a margin for leaves of other sites
MAX_THRESHOLD = 0.995  # FP16 and INT8 resolve higher probabilities poorly


def fit_leaf_threshold(model: Model, class_sets: Sequence[Path]) -> Manifest:
    """Return the manifest with `thresholds.leaf` raised towards the level that every photo reaches.

    A network that has seen only synthetic negatives gives a real scene without a leaf more than
    0.5, but far less than a leaf. With under MIN_IMAGE_COUNT photos, the manifest is unchanged.
    """
    thresholds = model.manifest.thresholds
    paths = [
        path
        for source in class_sets
        for path in sample_evenly(
            [image.path for image in list_class_images(source)], MAX_IMAGES_PER_SET
        )
    ]
    levels = [
        np.quantile(predictions[0].areas[LEAF], 1 - thresholds.least_leaf)
        for predictions in DIAGNOSE_LEAF.predict_paths(model, paths)
        if LEAF in predictions[0].areas
    ]
    if len(levels) < MIN_IMAGE_COUNT:
        return model.manifest
    lowest = min(float(np.percentile(levels, OUTLIER_PCT, method="lower")), 1 - 1e-6)
    odds = (lowest / (1 - lowest)) ** LOGIT_FRACTION
    level = round(float(np.clip(odds / (1 + odds), thresholds.leaf, MAX_THRESHOLD)), 3)
    return model.manifest.copy_with(thresholds=thresholds.model_copy(update={"leaf": level}))
