"""Measure `view_length_m` and `scene_moves` from a short drive at a known speed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import cv2
import numpy as np

from edge.arrays import Array, Image
from edge.config import Direction
from edge.errors import EdgeError
from edge.imaging.transforms import resize_antialiased

MATCHING_SIZE = 640  # the longer side of a frame, in pixels
STEP_M = 0.15  # the minimum travel between two frames that are matched
MAX_PAIRS = 200
MIN_MATCHES = 6
MIN_PAIRS = 5
MIN_SHIFT = 0.01  # fraction of the frame; smaller shifts are the machine's body or the sky
MIN_LAYER_SPEED_RATIO = 1.8  # between two depth layers, for them to count as separate rows


@dataclass(frozen=True)
class CameraGeometry:
    view_length_m: float
    scene_moves: Direction
    views_per_s: Array  # of every match
    near_views_per_s: float
    frame_bgr: Image


@dataclass(frozen=True)
class _FrameFeatures:
    timestamp_s: float
    positions: Array  # as fractions of the width and height
    descriptors: Any
    image_bgr: Image


def measure_drive(frames: Iterable[tuple[float, Image]], speed_m_s: float) -> CameraGeometry:
    """Track the fastest large layer, the near row: rows behind it often have more features."""
    matcher = cv2.BFMatcher(cv2.NORM_L2)
    velocities_by_pair = []
    frame_bgr = np.empty(0)
    for before, after in islice(pairwise(_detect_features(frames, STEP_M / speed_m_s)), MAX_PAIRS):
        frame_bgr = after.image_bgr
        if min(len(before.positions), len(after.positions)) >= MIN_MATCHES:
            candidates = matcher.knnMatch(before.descriptors, after.descriptors, 2)
            unambiguous = [
                best for best, second in candidates if best.distance < 0.75 * second.distance
            ]
            shifts = np.reshape(
                [
                    after.positions[match.trainIdx] - before.positions[match.queryIdx]
                    for match in unambiguous
                ],
                (-1, 2),
            )
            velocities_by_pair.append(
                shifts[np.abs(shifts).max(axis=1) > MIN_SHIFT]
                / (after.timestamp_s - before.timestamp_s)
            )
    moving = [shifts for shifts in velocities_by_pair if len(shifts) >= MIN_MATCHES]
    if len(moving) < max(MIN_PAIRS, len(velocities_by_pair) / 2):
        raise EdgeError("the picture hardly moves; film a few metres of row at a steady speed")
    median_velocity = np.median(np.vstack(moving), axis=0)
    axis = int(np.abs(median_velocity).argmax())
    sign = np.sign(median_velocity[axis])
    axial_speeds = [
        sign * velocities[np.abs(velocities[:, 1 - axis]) < 0.35 * sign * velocities[:, axis], axis]
        for velocities in moving
    ]
    speeds = np.concatenate(axial_speeds)
    if len(speeds) < sum(map(len, moving)) / 2:
        raise EdgeError("the scene moves no one way; aim the camera square to the row")
    min_near_speed = _find_near_layer_threshold(speeds)
    near_speeds = [
        np.median(pair_speeds[pair_speeds >= min_near_speed])
        for pair_speeds in axial_speeds
        if (pair_speeds >= min_near_speed).sum() >= MIN_MATCHES
    ]
    if len(near_speeds) < MIN_PAIRS:
        raise EdgeError(
            "too little of the near row can be followed; drive slower, or in more light"
        )
    directions: list[list[Direction]] = [["left", "right"], ["up", "down"]]
    views_per_s = float(np.median(near_speeds))
    return CameraGeometry(
        speed_m_s / views_per_s, directions[axis][int(sign > 0)], speeds, views_per_s, frame_bgr
    )


def _detect_features(
    frames: Iterable[tuple[float, Image]], interval_s: float
) -> Iterator[_FrameFeatures]:
    """Detect SIFT features in one frame every `interval_s`."""
    detector = cv2.SIFT.create(1500, contrastThreshold=0.02)
    next_frame_s = -np.inf
    for at_s, image_bgr in frames:
        if at_s >= next_frame_s:
            next_frame_s = at_s + interval_s - 1e-3
            scale = MATCHING_SIZE / max(image_bgr.shape)
            height, width = (round(side * scale) for side in image_bgr.shape[:2])
            small_bgr = resize_antialiased(image_bgr, (height, width))
            # Leaves are often dark against the sky.
            grey = cv2.createCLAHE(3.0).apply(cv2.cvtColor(small_bgr, cv2.COLOR_BGR2GRAY))
            points, descriptors = detector.detectAndCompute(grey, None)
            positions = np.reshape([point.pt for point in points], (-1, 2)) / (width, height)
            yield _FrameFeatures(at_s, positions, descriptors, small_bgr)


def _find_near_layer_threshold(speeds: Array) -> float:
    """Return Otsu's threshold on the log `speeds` if it separates two layers, else 0."""
    ordered = np.sort(np.log(speeds))
    lower_counts = np.arange(1, len(ordered))
    upper_counts = lower_counts[::-1]
    lower_sums = np.cumsum(ordered)[:-1]
    mean_gaps = (ordered.sum() - lower_sums) / upper_counts - lower_sums / lower_counts
    split = int((lower_counts * upper_counts * mean_gaps**2).argmax())
    are_separate = mean_gaps[split] > np.log(MIN_LAYER_SPEED_RATIO)
    has_two_layers = are_separate and upper_counts[split] > 0.03 * len(ordered)
    return float(np.exp(ordered[split])) if has_two_layers else 0.0
