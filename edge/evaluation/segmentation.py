"""Measure a segmenter on masks of leaves or canopy frames, or on visual severity scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from edge.arrays import Grid
from edge.bundle.manifest import Method
from edge.config import GAP_COVER, is_diseased
from edge.datasets.indexing import LESION, MaskedImage
from edge.datasets.label_masks import UNLABELLED_INDEX
from edge.evaluation import metrics
from edge.evaluation.mask_samples import MaskSet
from edge.evaluation.report import ImageOutcomes, Report, collect_report
from edge.evaluation.scores import RaterScore
from edge.imaging.reader import ImageReadError
from edge.imaging.transforms import crop_to_box, resize_bilinear
from edge.inference.model import Model
from edge.perception import jobs
from edge.perception.results import LEAF, CanopyGrade, Finding, LeafGrade, Prediction
from edge.perception.segmentation.scale import GBT
from edge.perception.severity import compute_severity_pct

GRADE_NAMES = [str(grade) for grade in GBT.grades]
MERGED_SIZE = (1024, 1024)
CELL_GRID = (10, 2)  # cells along a band, and bands


def create_grading_job(method: Method | None) -> jobs.PredictionJob[LeafGrade]:
    """Create the job that is measured: GB/T grades, without corrections from `edge label`."""
    return jobs.create_leaf_grading_job(GBT, method, corrected=False)


def measure_scores(model: Model, scores: Sequence[RaterScore], method: Method | None) -> Report:
    job = create_grading_job(method)
    report = collect_report(
        model, job, scores, _compare_with_score, metrics.compute_leaf_metrics, GRADE_NAMES
    )
    ranges = {(str(score.path), score.leaf): score.range_pct for score in scores}
    if not any(ranges.values()):
        return report
    keys = [(finding.path or "", getattr(finding, "leaf", 1)) for finding in report.findings]
    return report.attach_ranges([ranges.get(key) for key in keys])


def measure_masks(model: Model, mask_set: MaskSet, method: Method | None) -> Report:
    if mask_set.is_canopy:
        score_frame = partial(_compare_with_canopy_mask, model, mask_set)
        return collect_report(
            model, jobs.GRADE_CANOPY, mask_set.images, score_frame, metrics.compute_canopy_metrics
        )
    job = create_grading_job(method)
    return collect_report(
        model,
        job,
        mask_set.images,
        _compare_with_leaf_mask,
        metrics.compute_leaf_metrics,
        GRADE_NAMES,
    )


def merge_leaves(leaves: Sequence[Prediction[LeafGrade]]) -> Prediction[LeafGrade]:
    """Merge the graded leaves of a sheet into one prediction, weighting severities by area."""
    leaves = [leaf for leaf in leaves if leaf.areas] or leaves[:1]
    if len(leaves) == 1:
        return leaves[0]
    areas = [_paste_area(leaf, LEAF, MERGED_SIZE) for leaf in leaves]
    severities = [leaf.finding.severity_pct or 0.0 for leaf in leaves]
    mean_pct = float(np.average(severities, weights=[area.sum() + 1e-6 for area in areas]))
    finding = replace(leaves[0].finding, severity_pct=mean_pct, grade=GBT.grade(mean_pct))
    return Prediction(finding, {LEAF: np.max(areas, axis=0)})


def get_grade_outcomes(prediction: Prediction[LeafGrade]) -> ImageOutcomes:
    finding = prediction.finding
    return {"found_pct": finding.severity_pct or 0.0, "found": GBT.grades.index(finding.grade or 0)}


def _compare_with_score(
    score: RaterScore, leaves: list[Prediction[LeafGrade]]
) -> tuple[Finding, ImageOutcomes]:
    if score.leaf > len(leaves):
        raise ImageReadError(f"{score.path}: has no leaf {score.leaf}; {len(leaves)} found")
    if score.leaf_count not in (None, len(leaves)):  # a missed leaf shifts the others' numbers
        raise ImageReadError(f"{score.path}: {len(leaves)} leaves found, {score.leaf_count} scored")
    prediction = leaves[score.leaf - 1]
    outcomes = get_grade_outcomes(prediction) | {"truth": score.step}
    if score.severity_pct is not None:
        outcomes["true_pct"] = score.severity_pct
    return prediction.finding, outcomes


def _compare_with_leaf_mask(
    image: MaskedImage, leaves: list[Prediction[LeafGrade]]
) -> tuple[Finding, ImageOutcomes]:
    prediction = merge_leaves(leaves)
    mask = image.read_index_mask()
    true_pct = _compute_mask_severity_pct(mask)
    # The noise floor belongs to the model: a label with any lesion at all is not grade 0.
    truth = {"true_pct": true_pct, "truth": GBT.compute_step(true_pct)}
    pixels = {"pixels": _count_outline_pixels(prediction, mask)}
    return prediction.finding, get_grade_outcomes(prediction) | truth | pixels


def _compare_with_canopy_mask(
    model: Model, mask_set: MaskSet, image: MaskedImage, predictions: list[Prediction[CanopyGrade]]
) -> tuple[Finding, ImageOutcomes]:
    [prediction] = predictions
    mask = image.read_index_mask()
    has_severity = image.path in mask_set.lesion_labelled_paths
    disease_pct = model.manifest.thresholds.disease_pct
    outcomes = {
        "pixels": _count_outline_pixels(prediction, mask),
        "found_pct": prediction.finding.severity_pct or 0.0,
        "true_pct": _compute_mask_severity_pct(mask) if has_severity else np.nan,
    }
    return prediction.finding, outcomes | _count_cell_errors(prediction, mask, disease_pct)


def _get_outline(mask: Grid) -> Grid:
    return np.asarray((mask > 0) & (mask != UNLABELLED_INDEX))


def _compute_mask_severity_pct(mask: Grid) -> float:
    return compute_severity_pct(int((mask == LESION).sum()), int(_get_outline(mask).sum()))


def _paste_area(prediction: Prediction[Any], name: str, size: tuple[int, ...]) -> Grid:
    """Resize the area `name`, which covers the prediction's box, into an image of `size`."""
    canvas = np.zeros(size, np.float32)
    if name in prediction.areas:
        region = crop_to_box(canvas, prediction.box)
        region[...] = resize_bilinear(prediction.areas[name].astype(np.float32), region.shape)
    return canvas


def _count_outline_pixels(prediction: Prediction[Any], mask: Grid) -> list[int]:
    is_labelled = mask != UNLABELLED_INDEX
    predicted = _paste_area(prediction, LEAF, mask.shape) >= 0.5
    return metrics.count_pixels(predicted[is_labelled], mask[is_labelled] > 0)


def _count_cell_errors(
    prediction: Prediction[CanopyGrade], mask: Grid, disease_pct: float
) -> ImageOutcomes:
    """Count the errors in control's decisions, over the cells that are mostly labelled."""

    def average_cells(grid: Grid) -> Grid:
        return cv2.resize(grid.astype(np.float32), CELL_GRID, interpolation=cv2.INTER_AREA)

    cover = average_cells(_paste_area(prediction, LEAF, mask.shape))
    lesion_cover = average_cells(_paste_area(prediction, "lesion", mask.shape))
    is_labelled = average_cells(mask != UNLABELLED_INDEX) > 0.5
    predicted_foliage = cover >= GAP_COVER
    is_foliage = (average_cells(_get_outline(mask)) >= GAP_COVER) & is_labelled
    is_healthy_foliage = is_foliage & (average_cells(mask == LESION) == 0)
    # An empty cell beside foliage is sprayed for its margin anyway, so it is not counted.
    is_gap = (cv2.dilate(is_foliage.astype(np.uint8), np.ones((1, 3))) == 0) & is_labelled
    predicted_disease = is_diseased(lesion_cover, cover, disease_pct)
    errors = {
        "foliage_called_gap_pct": ~predicted_foliage[is_foliage],
        "gap_called_foliage_pct": predicted_foliage[is_gap],
        "foliage_called_diseased_pct": predicted_disease[is_healthy_foliage],
    }
    return {name: (hits.sum(), hits.size) for name, hits in errors.items()}
