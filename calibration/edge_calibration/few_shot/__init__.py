"""Fitting a classification head to a few labelled images, from their embeddings."""

from edge_calibration.few_shot.ridge import spread_labels

__all__ = ["spread_labels"]
