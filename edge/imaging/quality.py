"""Detect images that are unusable for inference."""

from __future__ import annotations

import cv2
import numpy as np

from edge.arrays import Image

DARK_LEVEL = 24  # of 255; upper bound of a dark image's 99th percentile
OVEREXPOSED_LEVEL = 235  # lower bound of a blinded image's 1st percentile
MIN_LEVEL_RANGE = 12  # between those two percentiles
MAX_GREY_SPREAD = 3  # between the channels of any pixel of a grey image
MIN_DETAIL_RATIO = 0.1  # detail two pixels wide, over detail eight pixels wide
ROUNDING_DETAIL = 1.0  # what rounding to 8 bits leaves in an image with no detail


def detect_image_fault(fitted_bgr: Image) -> str | None:
    """Return why `fitted_bgr`, at a network's input size, is unusable, or None."""
    height, width = fitted_bgr.shape[:2]
    half = cv2.resize(fitted_bgr, (width // 2, height // 2), interpolation=cv2.INTER_LINEAR)
    grey = cv2.cvtColor(half, cv2.COLOR_BGR2GRAY)
    coarse: Image = cv2.resize(grey, (width // 8, height // 8), interpolation=cv2.INTER_AREA)
    cumulative_counts = np.bincount(coarse.ravel(), minlength=256).cumsum()
    low, high = np.searchsorted(cumulative_counts, (0.01 * coarse.size, 0.99 * coarse.size))
    if high < DARK_LEVEL:
        return "dark"
    if low > OVEREXPOSED_LEVEL:
        return "blinded"
    if high - low < MIN_LEVEL_RANGE:
        return "covered"
    sparse = cv2.resize(half, coarse.shape[::-1], interpolation=cv2.INTER_NEAREST)
    blue, green, red = cv2.split(sparse)
    spread = max(cv2.norm(blue, green, cv2.NORM_INF), cv2.norm(red, green, cv2.NORM_INF))
    if spread <= MAX_GREY_SPREAD:
        return "grey, and symptoms are told by colour"
    if _measure_detail(grey) - ROUNDING_DETAIL < MIN_DETAIL_RATIO * _measure_detail(coarse):
        return "blurred"
    return None


def _measure_detail(grey: Image) -> float:
    return cv2.norm(cv2.Laplacian(grey, cv2.CV_16S), cv2.NORM_L1) / grey.size
