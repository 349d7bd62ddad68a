"""Converts a mask to polygons that follow its pixel edges, so that they keep its exact area."""

from __future__ import annotations

import cv2
import numpy as np

from edge.arrays import Array, Grid


def trace_polygons(mask: Grid, tolerance_px: float = 0.0) -> list[Array]:
    """Return an (N, 2) array of x and y for each connected component of the boolean `mask`.

    Pixel (x, y) covers the square from (x, y) to (x + 1, y + 1). COCO, LabelMe and YOLO polygons
    cannot have holes, so each hole is joined to its outline by a cut of zero width.
    A polygon may deviate from the pixel edges by `tolerance_px`.
    """
    count, components, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    polygons = []
    for index in range(1, count):
        left, top, width, height = statistics[index, :4].tolist()
        component = components[top : top + height, left : left + width] == index
        outline, *holes = (_simplify_ring(ring, tolerance_px) for ring in _trace_rings(component))
        polygons.append(_join_holes(outline, holes) + np.array([left, top]))
    return polygons


def _trace_rings(component: Grid) -> list[Array]:
    """Return the outline of one component, followed by the outlines of its holes."""
    # OpenCV traces pixel centres. At twice the size, these round to the original's corners.
    doubled = component.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = []
    for index in np.argsort(hierarchy[0, :, 3], kind="stable"):  # the outline's parent is -1
        corners = (contours[index][:, 0] + 1) // 2
        rings.append(corners[(corners != np.roll(corners, 1, axis=0)).any(axis=1)])
    return rings


def _simplify_ring(ring: Array, tolerance_px: float) -> Array:
    simplified = cv2.approxPolyDP(ring, tolerance_px, closed=True)[:, 0] if tolerance_px else ring
    return simplified if len(simplified) >= 4 else ring


def _join_holes(outline: Array, holes: list[Array]) -> Array:
    if not holes:
        return outline
    from scipy.spatial import KDTree

    anchor_indices = KDTree(outline).query([hole[0] for hole in holes])[1].tolist()
    parts = []
    start = 0
    for anchor, hole in sorted(zip(anchor_indices, holes, strict=True), key=lambda pair: pair[0]):
        parts += [outline[start : anchor + 1], hole, hole[:1]]
        start = anchor
    return np.concatenate([*parts, outline[start:]])
