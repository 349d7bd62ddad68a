"""Find near-duplicate images, including resized, recompressed, rotated and mirrored copies."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np

from edge.arrays import Array, Image

THUMBNAIL_SIZE = 32
NEIGHBOUR_COUNT = 6  # candidates compared with each image
MIN_DUPLICATE_CORRELATION = 0.9  # the minimum correlation between the thumbnails of duplicates
_PIXEL_INDICES = np.arange(THUMBNAIL_SIZE**2).reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE)
_POSE_INDICES = np.array(
    [
        np.rot90(indices, turns).ravel()
        for indices in (_PIXEL_INDICES, _PIXEL_INDICES[::-1])
        for turns in range(4)
    ]
)
_KEY_MASK = np.tri(6, dtype=bool)


def compute_thumbnail(image_bgr: Image) -> Array:
    """Return a band-passed thumbnail of unit norm. Leaves on one background share their shape."""
    grey = cv2.cvtColor(image_bgr, cv2.COLOR_BGR2GRAY)
    resized = cv2.resize(
        grey, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA
    ).astype(np.float32)
    detail = cv2.GaussianBlur(resized, (0, 0), 0.7) - cv2.GaussianBlur(resized, (0, 0), 2.5)
    return np.asarray(detail / (np.linalg.norm(detail) + 1e-3))


def group_duplicates(thumbnails: Sequence[Array]) -> Array:
    """Return a group number for each of `thumbnails`. Duplicates share theirs."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    count = len(thumbnails)
    keys = np.array([_compute_pose_invariant_key(thumbnail) for thumbnail in thumbnails])
    ranks = range(1, min(NEIGHBOUR_COUNT, count) + 1)
    neighbours = KDTree(keys).query(keys, ranks, eps=0.5)[1]
    correlations = np.array(
        [
            _correlate_poses(thumbnail, [thumbnails[index] for index in indices])
            for thumbnail, indices in zip(thumbnails, neighbours, strict=True)
        ]
    )
    rows, columns = np.nonzero(correlations >= MIN_DUPLICATE_CORRELATION)
    links = coo_array((np.ones(len(rows)), (rows, neighbours[rows, columns])), (count, count))
    return np.asarray(connected_components(links, directed=False)[1])


def _compute_pose_invariant_key(thumbnail: Array) -> Array:
    """Mirroring changes only the signs of a cosine transform, and a quarter turn transposes it."""
    spectrum = np.abs(cv2.dct(thumbnail.astype(np.float32))[: len(_KEY_MASK), : len(_KEY_MASK)])
    return np.asarray((spectrum + spectrum.T)[_KEY_MASK])


def _correlate_poses(thumbnail: Array, candidates: Sequence[Array]) -> Array:
    """Return each candidate's highest correlation with the eight poses of `thumbnail`."""
    poses = thumbnail.astype(np.float32).ravel()[_POSE_INDICES]
    stacked = np.array(candidates, np.float32).reshape(len(candidates), -1)
    return np.asarray((stacked @ poses.T).max(axis=1))
