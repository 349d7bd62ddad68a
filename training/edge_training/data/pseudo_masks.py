"""Pseudo-label masks from colour heuristics, for sets that have no masks."""

from __future__ import annotations

import cv2
import numpy as np

from edge.arrays import Grid, Image

MAX_FAR_SHIFT = 0.125  # fraction of the frame width, between consecutive frames


def find_green(image_bgr: Image) -> Grid:
    """Return the mask of the pixels that have a plant's colour."""
    lab = cv2.cvtColor(cv2.blur(image_bgr, (5, 5)), cv2.COLOR_BGR2Lab)
    return np.asarray((lab[..., 1] < 121) & (lab[..., 2] > 126))


def find_picked_leaf(image_bgr: Image) -> Grid:
    """Return the mask of one leaf on a grey, white or black background."""
    lab = cv2.cvtColor(cv2.blur(image_bgr, (3, 3)), cv2.COLOR_BGR2Lab).astype(np.float32)
    lab_a = lab[..., 1] - 128
    lab_b = lab[..., 2] - 128
    leaf_score = lab_b - 0.7 * lab_a  # high for green, yellow and brown; near 0 for grey and shadow
    border = np.concatenate([leaf_score[0], leaf_score[-1], leaf_score[:, 0], leaf_score[:, -1]])
    background_score = float(np.percentile(border, 30))
    foreground_score = float(np.percentile(leaf_score, 85))
    is_leaf = leaf_score > max(background_score + 0.35 * (foreground_score - background_score), 3)
    opened = cv2.morphologyEx(is_leaf.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    closed = cv2.morphologyEx(opened, cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8))
    outlines, _ = cv2.findContours(closed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    mask = np.zeros_like(closed)
    if outlines:
        cv2.drawContours(mask, [max(outlines, key=cv2.contourArea)], 0, 1, cv2.FILLED)
    return mask > 0


def draw_ellipse(
    image_bgr: Image, box: tuple[float, ...] = (0, 0, 1, 1), scale: float = 0.6
) -> Grid:
    """Return the mask of an ellipse over `scale` of `box`, which is x0, y0, x1, y1 as fractions."""
    height, width = image_bgr.shape[:2]
    x0, y0, x1, y1 = np.multiply(box, (width, height, width, height))
    mask = np.zeros((height, width), np.uint8)
    ellipse = (((x0 + x1) / 2, (y0 + y1) / 2), ((x1 - x0) * scale, (y1 - y0) * scale), 0.0)
    return cv2.ellipse(mask, ellipse, 1, cv2.FILLED) > 0


def find_discoloured(image_bgr: Image, leaf: Grid) -> Grid:
    """Return the pixels of `leaf` that are much browner or yellower than its greenest parts."""
    if not leaf.any():
        return leaf
    lab = cv2.cvtColor(cv2.blur(image_bgr, (3, 3)), cv2.COLOR_BGR2Lab).astype(np.float32)
    hue_deg = np.degrees(np.arctan2(lab[..., 2] - 128, lab[..., 1] - 128))
    greenest = lab[..., 1] <= np.percentile(lab[..., 1][leaf], 30)
    browned = lab[..., 1] > max(float(lab[..., 1][leaf & greenest].max()) + 10, 123)
    yellowed = (hue_deg < min(float(np.median(hue_deg[leaf & greenest])) - 14, 108)) & (
        lab[..., 2] > 150
    )
    inside = cv2.erode(leaf.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
    return np.asarray(inside & (browned | yellowed))


def fill_holes(mask: Grid) -> Grid:
    """Return `mask` with its small holes closed."""
    kernel = np.ones((max(mask.shape) // 16,) * 2, np.uint8)
    return cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_CLOSE, kernel) > 0


def find_plain_green(image_bgr: Image) -> Grid:
    """Return the green pixels that are close to the local median colour, which excludes spots."""
    lab = cv2.cvtColor(cv2.blur(image_bgr, (3, 3)), cv2.COLOR_BGR2Lab)
    coarse = cv2.resize(lab, (64, 64), interpolation=cv2.INTER_AREA)
    surround = cv2.resize(cv2.medianBlur(coarse, 21), lab.shape[1::-1])
    difference = lab.astype(np.float32) - surround
    is_outlier = (
        (difference[..., 0] > 14) | (difference[..., 1] > 3) | (abs(difference[..., 2]) > 6)
    )
    near_outlier = cv2.dilate(is_outlier.astype(np.uint8), np.ones((7, 7), np.uint8)) > 0
    return np.asarray(~near_outlier & (lab[..., 1] < 116))


def find_far_pixels(previous_bgr: Image, image_bgr: Image, next_bgr: Image) -> Grid:
    """Return the pixels of a side camera's frame that are far behind the near row.

    Parallax moves the near row several times as fast as the rows behind it. A pixel is far if
    optical flow matches it well in a neighbouring frame, and it moves under `MAX_FAR_SHIFT`.
    """
    height, width = image_bgr.shape[:2]
    grey = cv2.cvtColor(image_bgr, cv2.COLOR_BGR2GRAY)
    pixel_grid = np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    is_far = np.zeros((height, width), bool)
    for neighbour_bgr in (previous_bgr, next_bgr):
        neighbour = cv2.cvtColor(neighbour_bgr, cv2.COLOR_BGR2GRAY)
        flow = estimator.calc(grey, neighbour, None)  # type: ignore[call-overload]
        map_x, map_y = cv2.split(pixel_grid + flow)
        matched = cv2.remap(neighbour, map_x, map_y, cv2.INTER_LINEAR)
        is_slow = np.hypot(flow[..., 0], flow[..., 1]) < MAX_FAR_SHIFT * width
        is_far |= is_slow & (_compute_local_correlation(grey, matched) > 0.6)
    return cv2.morphologyEx(is_far.astype(np.uint8), cv2.MORPH_OPEN, np.ones((15, 15))) > 0


def _compute_local_correlation(first: Image, second: Image) -> Grid:
    """Correlate fine texture only: the edge of a leaf against the sky would match anywhere."""
    details = [np.float32(image) - cv2.blur(np.float32(image), (7, 7)) for image in (first, second)]
    first, second = (np.tanh(detail / 6) for detail in details)
    covariance = cv2.blur(first * second, (21, 21))
    variance_a = cv2.blur(first * first, (21, 21))
    variance_b = cv2.blur(second * second, (21, 21))
    return np.asarray(covariance / np.sqrt(variance_a * variance_b + 1e-3))
