"""Measure `delay_s` with a camera that films a page which flashes by this computer's clock."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from edge.arrays import Array, Image
from edge.errors import EdgeError
from edge.web.flash import is_lit_at

LAGS_S = np.arange(-0.05, 3.0, 0.002)
MIN_CORRELATION = 0.7
MIN_FRAME_COUNT = 30
GRID_SIZE = (16, 12)


@dataclass(frozen=True)
class DelayEstimate:
    delay_s: float
    correlations: Array  # at each of LAGS_S


def measure_delay(frames: Iterable[tuple[float, Image]]) -> DelayEstimate:
    """Correlate `frames`, stamped on the monotonic clock, with the page in any part of the view."""
    times_s = []
    cells = []
    for at_s, image_bgr in frames:
        times_s.append(at_s)
        cells.append(
            cv2.resize(image_bgr[::4, ::4, 1], GRID_SIZE, interpolation=cv2.INTER_AREA).ravel()
        )
    if len(times_s) < MIN_FRAME_COUNT:
        raise EdgeError(f"the camera gave only {len(times_s)} frames, expected {MIN_FRAME_COUNT}")
    page_signals = _standardize_columns(is_lit_at(np.array(times_s)[:, None] - LAGS_S))
    cell_correlations = page_signals.T @ _standardize_columns(np.array(cells, float)) / len(times_s)
    correlations = cell_correlations[:, cell_correlations.max(axis=0).argmax()]
    if correlations.max() < MIN_CORRELATION:
        raise EdgeError("the camera does not see the page flash; hold the screen in its view")
    # Frames are far apart, so a range of lags fits equally well.
    return DelayEstimate(
        max(float(LAGS_S[correlations >= correlations.max() - 0.02].mean()), 0.0), correlations
    )


def _standardize_columns(columns: Array) -> Array:
    return np.asarray((columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-6))
