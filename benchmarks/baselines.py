"""Baselines for two of the papers' steps, written directly on scikit-learn and scikit-image."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from skimage import color, feature, io, transform
from sklearn.cluster import KMeans
from sklearn.linear_model import lasso_path

from edge.arrays import Array
from edge.inference.model import Model
from edge.perception.segmentation.regions import add_relative_colours
from edge_calibration.research import ici


def grade_with_scikit(model: Model, path: Path) -> float:
    image_rgb = io.imread(path)
    size = model.manifest.inputs.photo
    resized = transform.resize(image_rgb, size, preserve_range=True, anti_aliasing=False).astype(
        np.uint8
    )
    mask = model.network(size).run(np.ascontiguousarray(resized[..., ::-1]))["mask"]
    leaf = (
        transform.resize(
            mask[..., model.manifest.get_channel_index("subject_leaf")], image_rgb.shape[:2]
        )
        > 0.5
    )
    pixels = image_rgb[leaf][None]
    hsv, lab, ycc = (
        convert(pixels)[0] for convert in (color.rgb2hsv, color.rgb2lab, color.rgb2ycbcr)
    )
    colours = np.column_stack([255 * hsv[:, 1], 128 + lab[:, 1], ycc[:, 2], ycc[:, 1]])
    labels = np.full(leaf.shape, -1)
    labels[leaf] = cluster_labels = KMeans(10, n_init=1, random_state=0).fit_predict(colours)
    grey = (15.99 * color.rgb2gray(image_rgb)).astype(np.uint8)
    features = []
    for region in range(10):
        region_grey = np.where(labels == region, grey, 16)
        matrix = feature.graycomatrix(
            region_grey, [1], np.arange(4) * np.pi / 4, 17, symmetric=True
        )[:16, :16]
        texture = np.vstack(
            [
                feature.graycoprops(matrix, name)
                for name in ("ASM", "contrast", "entropy", "homogeneity")
            ]
        )
        region_colours = colours[cluster_labels == region]
        features.append(
            [
                *region_colours.mean(axis=0),
                *region_colours.var(axis=0),
                *texture.mean(axis=1),
                *texture.var(axis=1),
            ]
        )
    assert model.forest is not None
    area_fractions = np.bincount(cluster_labels, minlength=10) / len(cluster_labels)
    forest_inputs = add_relative_colours(np.array(features), area_fractions)
    return 100 * float(model.forest.predict(forest_inputs) @ area_fractions)


def rank_with_lasso_path(_: Any, features: Array, labels: Array) -> Array:
    targets = np.eye(labels.max() + 1)[labels]
    design = np.eye(len(features)) - features @ np.linalg.pinv(features)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it does not converge at the smallest penalties
        penalties, rows, _ = lasso_path(design, design @ targets)
    return ici.find_vanishing_penalties(penalties, np.linalg.norm(rows, axis=0).T)
