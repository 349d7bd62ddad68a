"""Estimate from one camera whether the machine drives or stands, as a check on its speed."""

from __future__ import annotations

from collections import deque
from itertools import product

import cv2
import numpy as np

from edge.arrays import Grid, Image
from edge.config import Camera
from edge.perception.block_matching import average_blocks, create_thumbnail
from edge.perception.camera_reports import Motion

INTERVAL_S = 0.15
MIN_SPEED_M_S = 0.15  # low, since the match may lock on to a far row, which passes slowly
MIN_MATCH = 0.12
SIDEWAYS_RATIO = 3.0

STILL_BASELINE_S = 1.0  # long enough for a far row to move visibly at creeping speed
MIN_NOISE_FRACTION = 0.05  # of the pixel values that sensor noise changes from frame to frame
MIN_LIVE_FRACTION = 0.6  # of the frames within the baseline
TEXTURE_LEVELS = 3.0  # mean absolute Laplacian of a block
MIN_TEXTURED_FRACTION = 0.4
SWAY_PX = 2  # wind and vibration, in a thumbnail
MAX_RESIDUAL_RATIO = 0.5  # of a block's mean absolute deviation
NOISE_LEVELS = 1.5
MIN_STATIONARY_FRACTION = 0.9  # of the textured blocks
_AXIS_AND_SIGN = {"left": (0, -1), "right": (0, 1), "up": (1, -1), "down": (1, 1)}


class MotionEstimator:
    def __init__(self, camera: Camera) -> None:
        self._axis, self._sign = _AXIS_AND_SIGN[camera.scene_moves]
        self._view_length_m = camera.view_length_m
        self._thumbnails: deque[tuple[float, Grid]] = deque()
        self._liveness: deque[tuple[float, bool]] = deque()

    def record_noise(self, at_s: float, changed_fraction: float) -> None:
        """Call for every frame, frozen ones included: only live frames prove a standstill."""
        self._liveness.append((at_s, changed_fraction >= MIN_NOISE_FRACTION))
        while self._liveness[0][0] < at_s - STILL_BASELINE_S:
            self._liveness.popleft()

    def estimate_motion(
        self, at_s: float, fitted_bgr: Image, interval_s: float = INTERVAL_S
    ) -> Motion | None:
        """Return None for the first frame, and for one within `interval_s` of the last compared."""
        thumbnails = self._thumbnails
        if thumbnails and at_s - thumbnails[-1][0] < interval_s:
            return None
        current = create_thumbnail(cv2.cvtColor(fitted_bgr, cv2.COLOR_BGR2GRAY)).astype(np.float32)
        if thumbnails and thumbnails[-1][1].shape != current.shape:
            thumbnails.clear()
        thumbnails.append((at_s, current))
        if len(thumbnails) == 1:
            return None
        while len(thumbnails) > 2 and at_s - thumbnails[1][0] >= STILL_BASELINE_S:
            thumbnails.popleft()
        previous_s, previous = thumbnails[-2]
        if direction := self._estimate_direction(previous, current, at_s - previous_s):
            return direction
        live_count = sum(is_live for _, is_live in self._liveness)
        is_live = live_count > MIN_LIVE_FRACTION * len(self._liveness)
        return "still" if is_live and _is_stationary(thumbnails[0][1], current) else "unclear"

    def _estimate_direction(self, previous: Grid, current: Grid, elapsed_s: float) -> Motion | None:
        window = cv2.createHanningWindow(current.shape[::-1], cv2.CV_32F)
        shift_px, match = cv2.phaseCorrelate(previous * window, current * window)
        metres_per_px = self._view_length_m / current.shape[1 - self._axis]
        along_m = self._sign * shift_px[self._axis] * metres_per_px
        across_m = abs(shift_px[1 - self._axis]) * metres_per_px
        min_distance_m = MIN_SPEED_M_S * elapsed_s
        if match < MIN_MATCH:
            return None
        if abs(along_m) >= min_distance_m:
            return "forward" if along_m > 0 else "backward"
        return "sideways" if across_m >= SIDEWAYS_RATIO * min_distance_m else None


def _is_stationary(reference: Grid, current: Grid) -> bool:
    """Return whether `current` has enough texture, and nearly all of it is where it was."""
    is_textured = average_blocks(np.abs(cv2.Laplacian(current, cv2.CV_32F))) > TEXTURE_LEVELS
    if is_textured.mean() < MIN_TEXTURED_FRACTION:
        return False
    height, width = current.shape
    padded = np.pad(reference + (current.mean() - reference.mean()), SWAY_PX, mode="edge")
    residuals = [
        average_blocks(cv2.absdiff(current, padded[top : top + height, left : left + width]))
        for top, left in product(range(2 * SWAY_PX + 1), repeat=2)
    ]
    deviations = average_blocks(np.abs(current - cv2.blur(current, (9, 9))))
    is_in_place = np.min(residuals, axis=0) < NOISE_LEVELS + MAX_RESIDUAL_RATIO * deviations
    return bool(is_in_place[is_textured].mean() >= MIN_STATIONARY_FRACTION)
