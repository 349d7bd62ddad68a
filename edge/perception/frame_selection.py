"""Score camera frames by their value for labelling, and select a diverse subset."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Literal

import cv2
import numpy as np

from edge.arrays import Array, Grid, Image
from edge.datasets import duplicates
from edge.imaging.transforms import resize_antialiased, resize_bilinear
from edge.inference.model import Model
from edge.perception.classification import classify
from edge.perception.segmentation import grading
from edge.perception.tta import infer_with_tta, preprocess_image

SelectionReason = Literal["flagged", "disagreement", "uncertain", "unfamiliar", "unusual"]

AREA_SIZE = (48, 48)
MIN_AREA_FRACTION = 0.01  # of the frame; a difference in a smaller area counts for less


@dataclass(frozen=True, eq=False)
class FrameScore:
    """One model's uncertainty and predictions for one frame."""

    uncertainty: float  # 0 if the model is sure of every cell
    is_unfamiliar: bool  # its features are unlike the training data's; classifiers only
    areas: dict[str, Grid]  # foliage and each symptom or class, at AREA_SIZE
    colour_histogram: Array
    thumbnail: Array


@dataclass(frozen=True, eq=False)
class FrameCandidate:
    score: FrameScore
    is_flagged: bool = False
    disagreement: float | None = None  # None if no second model saw the frame


def score_frame(model: Model, image_bgr: Image) -> FrameScore:
    """Run `model` on a whole frame. Raises PredictionError if the frame is unusable."""
    resized_bgr = preprocess_image(
        image_bgr, model.manifest.inputs.get_frame_input_size(image_bgr.shape)
    )
    outputs = infer_with_tta(model, resized_bgr)
    is_unfamiliar = False
    if model.manifest.task == "classification":
        assert model.head is not None
        foliage, probabilities = classify.classify_cells(model, outputs)
        areas = classify.compute_class_areas(model, foliage, probabilities)
        uncertainty = float((foliage * (1 - probabilities.max(axis=-1))).mean())
        features = classify.pool_features(model, outputs)
        class_index = int(model.head.compute_logits(features).argmax())
        is_unfamiliar = classify.has_leaf(model, outputs) and model.head.is_out_of_distribution(
            features, class_index
        )
    else:
        areas = grading.compute_canopy_areas(model, outputs)
        foliage = grading.get_mask_channel(model, outputs, "foliage")
        symptoms = [*model.manifest.lesion_channels, grading.OTHER]
        variance = foliage * (1 - foliage)
        for channel in symptoms:
            probability = grading.get_mask_channel(model, outputs, channel)
            variance += foliage * probability * (1 - probability)
        uncertainty = float(variance.mean())
    small_lab = cv2.cvtColor(resize_antialiased(resized_bgr, (64, 64)), cv2.COLOR_BGR2Lab)
    histogram = cv2.calcHist([small_lab], [0, 1, 2], None, [4, 16, 16], [0, 256] * 3).ravel()
    return FrameScore(
        uncertainty=uncertainty,
        is_unfamiliar=is_unfamiliar,
        areas={
            name: resize_bilinear(area.astype(np.float32), AREA_SIZE)
            for name, area in areas.items()
        },
        colour_histogram=histogram / histogram.sum(),
        thumbnail=duplicates.compute_thumbnail(resized_bgr),
    )


def compute_disagreement(first: FrameScore, second: FrameScore) -> float:
    """Sum one minus the soft IoU over the areas that both models give."""
    disagreement = 0.0
    for name in sorted(first.areas.keys() & second.areas.keys()):
        difference = np.abs(first.areas[name] - second.areas[name]).mean()
        union = np.maximum(first.areas[name], second.areas[name]).mean()
        disagreement += float(difference / (union + MIN_AREA_FRACTION))
    return disagreement


def select_frames(
    candidates: Sequence[FrameCandidate],
    count: int,
    overlaps: Callable[[int, int], bool] = lambda _first, _second: False,
    labelled_indices: Iterable[int] = (),
) -> dict[int, SelectionReason]:
    """Select up to `count` candidates, and return the reason for each by its index.

    Flagged frames take up to half of `count`. Then the criteria take turns, so their scores need
    no common scale. No selected frame looks like, or `overlaps`, a selected or labelled one.
    """
    rankings = {reason: iter(indices) for reason, indices in _rank_candidates(candidates).items()}
    taken_indices = list(labelled_indices)
    selected: dict[int, SelectionReason] = {}

    def is_duplicate(index: int, other: int) -> bool:
        product = candidates[index].score.thumbnail * candidates[other].score.thumbnail
        return (
            index == other
            or product.sum() >= duplicates.MIN_DUPLICATE_CORRELATION
            or overlaps(index, other)
        )

    def take_next(reason: SelectionReason) -> None:
        for index in rankings.get(reason, ()):
            if not any(is_duplicate(index, other) for other in taken_indices):
                taken_indices.append(index)
                selected[index] = reason
                return
        rankings.pop(reason, None)

    for _ in range((count + 1) // 2):
        take_next("flagged")
    for reason in cycle(list(rankings)):
        if len(selected) >= count or not rankings:
            break
        take_next(reason)
    return selected


def _rank_candidates(candidates: Sequence[FrameCandidate]) -> dict[SelectionReason, list[int]]:
    """List the indices that each criterion would select, the best first."""
    if not candidates:
        return {}
    uncertainties = [candidate.score.uncertainty for candidate in candidates]
    by_uncertainty = np.argsort(uncertainties, kind="stable")[::-1].tolist()
    disagreements = {
        index: candidate.disagreement
        for index, candidate in enumerate(candidates)
        if candidate.disagreement
    }
    histograms = np.array([candidate.score.colour_histogram for candidate in candidates])
    typicality = np.sqrt(histograms * histograms.mean(axis=0)).sum(axis=1)  # Bhattacharyya
    return {
        "disagreement": sorted(disagreements, key=disagreements.__getitem__, reverse=True),
        "uncertain": by_uncertainty,
        "unfamiliar": [index for index in by_uncertainty if candidates[index].score.is_unfamiliar],
        "unusual": np.argsort(typicality, kind="stable").tolist(),
        "flagged": [index for index in by_uncertainty if candidates[index].is_flagged],
    }
