"""Applies a product to evidence by class, which splits disease into treated and untreated."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from edge.arrays import Array
from edge.config import Product
from edge.control.events import ClassEvidence, FrameEvidence, SecondStageVerdict
from edge.perception.symptoms import PROBABILITY_SCALE, DiseaseClasses, Symptoms

# The channels of `FrameEvidence.evidence`.
FOLIAGE, UNCERTAIN, TREATED, UNTREATED = range(4)
CHANNEL_COUNT = 4
# The last channels of `SecondStageVerdict.canopy`.
EXAMINED_WEIGHT, TOTAL_WEIGHT, EXAMINED_SYMPTOMS = range(2, 5)


def apply_product(event: ClassEvidence | SecondStageVerdict, product: Product) -> FrameEvidence:
    """Return the evidence of `event` for `product`."""
    evidence = split_evidence(event.canopy, event.symptoms, product)
    labels = _find_untreated_labels(evidence, event.symptoms, product)
    if isinstance(event, SecondStageVerdict):
        return FrameEvidence(event.at_s, event.camera, event.captured_s, evidence, labels)
    return FrameEvidence(
        at_s=event.at_s,
        camera=event.camera,
        captured_s=event.captured_s,
        evidence=evidence,
        labels=labels,
        view_faults=event.view_faults,
        is_scene_cut=event.is_scene_cut,
    )


def split_evidence(
    canopy: Array, symptoms: Symptoms | None, product: Product, slice_offsets: Array | int = 0
) -> Array:
    """Return `canopy` with the channels of `FrameEvidence.evidence`.

    Probabilities are summed first, so two diseases that `product` treats need not be told apart.
    A symptom that is neither certainly treated nor certainly untreated counts as uncertain.

    Args:
        slice_offsets: For a stack of frames, the flat index of each symptom's frame in `canopy`.
    """
    evidence = np.zeros((*canopy.shape[:-1], CHANNEL_COUNT), np.float32)
    evidence[..., :TREATED] = canopy[..., :TREATED]
    if symptoms is None:
        return evidence
    records = symptoms.records
    groups, thresholds = _get_groups(symptoms.classes, product)
    is_certain = records["probabilities"] @ groups >= thresholds
    channels = np.where(is_certain[:, 0], TREATED, np.where(is_certain[:, 1], UNTREATED, UNCERTAIN))
    indices = (records["slice"].astype(np.intp) + slice_offsets) * CHANNEL_COUNT + channels
    evidence += np.bincount(indices, records["area"], evidence.size).reshape(evidence.shape)
    return evidence


def _find_untreated_labels(
    evidence: Array, symptoms: Symptoms | None, product: Product
) -> tuple[str | None, ...]:
    """Return each section's likeliest untreated class, or None if it has no such symptom."""
    if symptoms is None or not any(has_untreated := evidence[..., UNTREATED].any(axis=1).tolist()):
        return (None,) * len(evidence)
    records = symptoms.records
    groups, thresholds = _get_groups(symptoms.classes, product)
    class_indices = groups[:, 1].nonzero()[0].tolist() * len(evidence)
    if len(class_indices) > len(evidence):  # there is more than one untreated class
        is_untreated = records["probabilities"] @ groups[:, 1] >= thresholds[1]
        is_in_section = records["slice"] // evidence.shape[1] == np.arange(len(evidence))[:, None]
        weights = is_in_section * (is_untreated * records["area"].astype(np.float32))
        class_indices = (weights @ records["probabilities"] * groups[:, 1]).argmax(axis=1)
    return tuple(
        symptoms.classes.names[index] if is_present else None
        for index, is_present in zip(class_indices, has_untreated, strict=True)
    )


def _get_groups(classes: DiseaseClasses, product: Product) -> tuple[Array, Array]:
    treats = classes.default_treats if product.treats is None else tuple(product.treats)
    return _build_groups(classes, treats)


@lru_cache
def _build_groups(classes: DiseaseClasses, treats: tuple[str, ...]) -> tuple[Array, Array]:
    """Return a 0/1 matrix of classes × (treated, untreated), and the sum that each must reach."""
    is_treated = np.isin(classes.names, treats)
    groups = np.stack([is_treated, ~is_treated], axis=1).astype(np.float32)
    thresholds = PROBABILITY_SCALE * classes.compute_threshold(groups.sum(axis=0, dtype=float))
    return groups, np.maximum(thresholds, 1)  # an empty group is never certain
