"""Li et al.'s sub-regions: K-means on a leaf's colours, and 16 features of each cluster.

K-means runs on a weighted histogram of the colours, and a look-up table labels the pixels.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from edge.arrays import Array, Grid, Image
from edge.imaging.transforms import resize_bilinear

REGION_COUNT = 10
OUTSIDE_LABEL = REGION_COUNT  # of pixels outside the leaf
FEATURE_COUNT = 16
BIN_COUNT = 64  # for each of blue, green and red
MAX_CLUSTERED_BINS = 4000  # the commonest; the rest join their nearest centre
GREY_LEVEL_COUNT = 16
TEXTURE_SIZE_PX = 512  # texture is measured as if the leaf were this many pixels across
RENDER_SIZE_PX = 640


@dataclass(frozen=True)
class LeafRegions:
    labels: Grid  # of each pixel
    centres: Array  # regions × (S, a, Cr, Cb)
    area_fractions: Array  # of the leaf
    features: Array  # regions × FEATURE_COUNT

    @property
    def forest_inputs(self) -> Array:
        return add_relative_colours(self.features, self.area_fractions)

    def compute_area_fraction(self, fractions: Array) -> float:
        return float(self.area_fractions @ fractions)

    def downscale_labels(self) -> Grid:
        """Return `labels` with at most RENDER_SIZE_PX along each side."""
        scale = min(RENDER_SIZE_PX / max(self.labels.shape), 1)
        return cv2.resize(self.labels, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)

    def render_fractions(self, fractions: Array) -> Grid:
        return np.asarray(np.pad(fractions.astype(np.float32), (0, 1))[self.downscale_labels()])

    def compute_overlaps(self, area: Grid) -> Array:
        """Return the fraction of each region that `area`, a mask over the same box, covers."""
        labels = self.downscale_labels()
        coverage = resize_bilinear(area.astype(np.float32), labels.shape[:2]).ravel()
        pixel_counts = np.bincount(labels.ravel(), minlength=OUTSIDE_LABEL + 1)
        covered_counts = np.bincount(labels.ravel(), coverage, OUTSIDE_LABEL + 1)
        return np.asarray(covered_counts / pixel_counts.clip(min=1))[:REGION_COUNT]


def split_leaf(image_bgr: Image, leaf: Grid, centres: Array | None = None) -> LeafRegions:
    """Cluster the colours inside `leaf`, a soft mask that is resized to `image_bgr`.

    With `centres`, pixels are assigned to those and nothing is fitted.
    """
    image_bgr = np.ascontiguousarray(image_bgr)
    soft_mask = resize_bilinear((255 * leaf).astype(np.uint8), image_bgr.shape[:2])
    leaf_mask = cv2.threshold(soft_mask, 127, 255, cv2.THRESH_BINARY)[1]
    histogram = cv2.calcHist([image_bgr], [0, 1, 2], leaf_mask, [BIN_COUNT] * 3, [0, 256] * 3)
    occupied_bins = np.nonzero(histogram)
    weights = histogram[occupied_bins].astype(float)
    colours = _convert_bins_to_colours(np.stack(occupied_bins, axis=-1))
    if centres is None:
        centres = _fit_centres(colours, weights)
    nearest_centres = ((centres**2).sum(axis=1) - 2 * colours @ centres.T).argmin(axis=1)
    label_by_bin = np.zeros_like(histogram)
    label_by_bin[occupied_bins] = nearest_centres
    labels = cv2.calcBackProject(
        [image_bgr], [0, 1, 2], cv2.Mat(label_by_bin, wrap_channels=False), [0, 256] * 3, 1
    )
    labels = cv2.max(labels, cv2.threshold(leaf_mask, 0, OUTSIDE_LABEL, cv2.THRESH_BINARY_INV)[1])
    member_weights = (nearest_centres == np.arange(REGION_COUNT)[:, None]) * weights
    sizes = member_weights.sum(axis=1, keepdims=True)
    mean = member_weights @ colours / sizes.clip(min=1)
    variance = member_weights @ colours**2 / sizes.clip(min=1) - mean**2
    features = np.hstack([mean, variance, compute_texture_features(image_bgr, labels)])
    return LeafRegions(labels, centres, sizes.ravel() / max(sizes.sum(), 1), features)


def add_relative_colours(features: Array, area_fractions: Array) -> Array:
    """Append 12 columns to one leaf's `features`, which compare each region with the leaf.

    They hold its mean colour less the leaf's, the same in standard deviations, and its colour less
    the greenest region's. Unlike absolute colours, they vary little with camera and variety.
    """
    colours = features[:, :4]
    offsets = colours - area_fractions @ colours
    deviations = np.sqrt(area_fractions @ offsets**2) + 1
    return np.hstack([features, offsets, offsets / deviations, colours - colours[0]])


def _convert_bins_to_colours(bins: Array) -> Array:
    """Return HSV's S, Lab's a, Cr and Cb at the centre of each of `bins`."""
    if not len(bins):
        return np.zeros((0, 4))
    bgr = ((bins + 0.5) * 256 / BIN_COUNT).astype(np.uint8)[None]
    hsv, lab, ycc = (
        cv2.cvtColor(bgr, code)[0]
        for code in (cv2.COLOR_BGR2HSV, cv2.COLOR_BGR2Lab, cv2.COLOR_BGR2YCrCb)
    )
    return np.column_stack([hsv[:, 1], lab[:, 1], ycc[:, 1:]]).astype(float)


def _fit_centres(colours: Array, weights: Array) -> Array:
    """Return K-means centres from green to red. With too few colours, the last one repeats."""
    from sklearn.cluster import KMeans

    frequent_indices = np.argsort(-weights, kind="stable")[:MAX_CLUSTERED_BINS]
    centres = (
        np.unique(colours[frequent_indices], axis=0) if len(frequent_indices) else np.zeros((1, 4))
    )
    if len(centres) > REGION_COUNT:
        kmeans = KMeans(REGION_COUNT, n_init=1, random_state=0)
        centres = kmeans.fit(
            colours[frequent_indices], sample_weight=weights[frequent_indices]
        ).cluster_centers_
    centres = centres[np.argsort(centres[:, 1], kind="stable")]
    return np.pad(centres, ((0, REGION_COUNT - len(centres)), (0, 0)), "edge")


def compute_texture_features(image_bgr: Image, labels: Grid) -> Array:
    """Return (regions, 8) statistics of each region's grey-level co-occurrence matrices (GLCM).

    They are the mean and variance, over four directions, of energy, contrast, entropy and inverse
    difference moment. One histogram of (region, grey level) pairs holds every GLCM.
    """
    step = max(round(max(labels.shape) / TEXTURE_SIZE_PX), 1)
    grey = cv2.cvtColor(np.ascontiguousarray(image_bgr[::step, ::step]), cv2.COLOR_BGR2GRAY)
    grey_levels = grey // np.uint8(256 // GREY_LEVEL_COUNT)
    codes = labels[::step, ::step] * np.uint8(GREY_LEVEL_COUNT) + grey_levels
    codes = np.pad(codes, 1, constant_values=OUTSIDE_LABEL * GREY_LEVEL_COUNT)
    neighbours = (codes[1:-1, 2:], codes[2:, 2:], codes[2:, 1:-1], codes[2:, :-2])
    code_count = REGION_COUNT * GREY_LEVEL_COUNT
    region_indices = np.arange(REGION_COUNT)
    pair_counts = [
        cv2.calcHist(
            [codes[1:-1, 1:-1], neighbour], [0, 1], None, [code_count] * 2, [0, code_count] * 2
        )
        for neighbour in neighbours
    ]
    shape = (len(neighbours), REGION_COUNT, GREY_LEVEL_COUNT, REGION_COUNT, GREY_LEVEL_COUNT)
    counts = np.reshape(pair_counts, shape)[:, region_indices, :, region_indices]
    counts = counts + counts.swapaxes(-1, -2)
    probabilities = counts / counts.sum(axis=(-1, -2), keepdims=True).clip(min=1)
    squared_differences = (
        np.subtract.outer(np.arange(GREY_LEVEL_COUNT), np.arange(GREY_LEVEL_COUNT)) ** 2
    )
    terms = (
        probabilities * probabilities,
        probabilities * squared_differences,
        -probabilities * np.log(probabilities.clip(min=1e-12)),
        probabilities / (1 + squared_differences),
    )
    measures = np.stack([term.sum(axis=(-1, -2)) for term in terms], axis=-1)
    return np.hstack([measures.mean(axis=1), measures.var(axis=1)])
