"""Fit a segmenter's thresholds for lesion, grade 0 and `unsure` on held-out leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge.bundle.agronomy import is_healthy_name
from edge.bundle.manifest import Manifest, Thresholds
from edge.datasets import indexing
from edge.evaluation.measure import measure_model
from edge.inference.model import Model
from edge.perception.jobs import create_leaf_grading_job
from edge.perception.results import LEAF
from edge.perception.segmentation.grading import OTHER, grade_symptom_fractions
from edge.perception.segmentation.scale import GBT

# On unseen leaves a network gives real lesions a low probability, so severity reads low.
LESION_FULL_CANDIDATES = (0.95, 0.8, 0.65, 0.55, 0.45)
HEALTHY_PCT_CANDIDATES = (1.0, 1.5, 2.0)
OTHER_PCT_CANDIDATES = (3.0, 2.0, 1.0)
OTHER_RATIO_CANDIDATES = (0.5, 0.35, 0.25, 0.15, 0.1)
WRONG_GRADE_COST = 2.0  # relative to one diseased leaf that is reported as `unsure`


class SymptomFractions(NamedTuple):
    lesion: float
    other: float


def fit_thresholds(
    model: Model, masked_sets: Sequence[Path], lesion_free_sets: Sequence[Path]
) -> Manifest:
    """Return the manifest with fitted thresholds. One that has no data to fit on is unchanged.

    Args:
        masked_sets: Sets with masks. Those without lesion labels are ignored.
        lesion_free_sets: Class sets of healthy leaves, and of leaves with other disorders.
    """
    leaf_sets = [
        source
        for source in masked_sets
        if indexing.has_lesion_labels(
            image.read_mask() for image in indexing.list_masked_images(source)
        )
    ]
    if leaf_sets:
        model = _fit_lesion_threshold(model, leaf_sets)
    images = [image for source in lesion_free_sets for image in indexing.list_class_images(source)]
    healthy = _measure_symptoms(
        model, [image.path for image in images if is_healthy_name(image.label)]
    )
    if healthy:
        noise_pct = 100 * np.percentile([fractions.lesion for fractions in healthy], 80)
        sufficient = [pct for pct in HEALTHY_PCT_CANDIDATES if pct >= noise_pct]
        healthy_pct = min(sufficient, default=HEALTHY_PCT_CANDIDATES[-1])
        model = _replace_thresholds(model, healthy_pct=healthy_pct)
    disordered = _measure_symptoms(
        model, [image.path for image in images if not is_healthy_name(image.label)]
    )
    diseased_paths = [path for source in leaf_sets for path in indexing.list_images(source)]
    diseased = _measure_symptoms(model, diseased_paths)
    if disordered and diseased:
        model = _fit_unsure_thresholds(model, disordered, diseased)
    return model.manifest


def _fit_lesion_threshold(model: Model, leaf_sets: Sequence[Path]) -> Model:
    def measure_error(candidate: Model) -> float:
        return sum(
            measure_model(candidate, source).figures["severity_error_pts"] for source in leaf_sets
        )

    candidates = [_replace_thresholds(model, lesion_full=full) for full in LESION_FULL_CANDIDATES]
    return min(candidates, key=measure_error)


def _fit_unsure_thresholds(
    model: Model, disordered: Sequence[SymptomFractions], diseased: Sequence[SymptomFractions]
) -> Model:
    def compute_cost(thresholds: Thresholds) -> float:
        results = [grade_symptom_fractions(thresholds, *fractions) for fractions in disordered]
        is_wrong = [status == "ok" and GBT.grade(pct) >= 3 for pct, status, _ in results]
        is_unsure = [
            grade_symptom_fractions(thresholds, *fractions)[1] != "ok" for fractions in diseased
        ]
        return float(WRONG_GRADE_COST * np.mean(is_wrong) + np.mean(is_unsure))

    pairs = [(pct, ratio) for pct in OTHER_PCT_CANDIDATES for ratio in OTHER_RATIO_CANDIDATES]
    candidates = [
        _replace_thresholds(model, other_pct=pct, other_ratio=ratio)
        for pct, ratio in sorted(pairs, key=lambda pair: pair[0] * pair[1])
    ]
    costs = [compute_cost(candidate.manifest.thresholds) for candidate in candidates]
    best_indices = np.flatnonzero(np.equal(costs, min(costs)))
    # A small set leaves many ties, and the median one has the largest margin on both sides.
    return candidates[int(best_indices[len(best_indices) // 2])]


def _measure_symptoms(model: Model, paths: Sequence[Path]) -> list[SymptomFractions]:
    results = create_leaf_grading_job(corrected=False).predict_paths(model, paths)
    leaf_areas = [leaf.areas for leaves in results for leaf in leaves if leaf.areas]
    return [
        SymptomFractions(*(areas[name].sum() / areas[LEAF].sum() for name in ("lesion", OTHER)))
        for areas in leaf_areas
    ]


def _replace_thresholds(model: Model, **changes: float) -> Model:
    thresholds = model.manifest.thresholds.model_copy(update=changes)
    return replace(model, manifest=model.manifest.model_copy(update={"thresholds": thresholds}))
