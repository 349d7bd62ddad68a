"""Locate the symptoms in a diagnosed photo.

A network that is trained on whole photos gives every cell of a diseased leaf a high probability,
so the probability alone colours the whole leaf.
"""

from __future__ import annotations

import numpy as np

from edge.arrays import Array, Grid
from edge.inference.model import Head

LEVEL_PERCENTILES = (30, 98)  # of the leaf's cells; they map to the levels 0 and 1


def compute_symptom_levels(
    head: Head, cell_features: Grid, is_leaf: Grid, probabilities: Array
) -> Grid:
    """Rate each cell from 0 to 1 on the axis from the healthy mean to the likeliest disease's.

    Levels are relative to the photo's other leaf cells. They are all 1 if `head` lacks a mean.

    Args:
        cell_features: Height × width × features.
        probabilities: Of the classes, for the whole photo.
    """
    uniform_levels = np.ones(is_leaf.shape, np.float32)
    if head.class_means is None or head.mean_labels is None or not is_leaf.any():
        return uniform_levels
    is_healthy = np.isin(head.mean_labels, head.healthy_indices)
    if is_healthy.all() or not is_healthy.any():
        return uniform_levels
    disease_labels = head.mean_labels[~is_healthy]
    is_likeliest = head.mean_labels == disease_labels[probabilities[disease_labels].argmax()]
    axis = head.class_means[is_likeliest].mean(axis=0) - head.class_means[is_healthy].mean(axis=0)
    projections = head.prepare_inputs(cell_features) @ axis
    low, high = np.percentile(projections[is_leaf], LEVEL_PERCENTILES)
    return ((projections - low) / (high - low)).clip(0, 1) if high > low else uniform_levels
