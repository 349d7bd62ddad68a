"""Find foliage that the network missed, by parallax: the near row passes faster than all else.

Images are thumbnails in which the scene moves left.
"""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from edge.arrays import Array, Grid, Image
from edge.perception.block_matching import BLOCK_PX, average_blocks, compute_shift_costs

NEAR_SHIFT_RATIO = 0.65  # of the foliage's shift
FAR_SHIFT_RATIO = 0.45  # the next row moves at less than this
MIN_NEAR_SHIFT_PX = 2.5
MATCH_COST_RATIO = 0.8
MIN_FOLIAGE_BLOCKS = 4
MATCH_WINDOW = (5, 3)  # width and height in blocks
MIN_PLANT_MATCH = 0.45  # fraction of that window
MIN_OBJECT_MATCH = 0.7  # more than a post or a trunk fills
MAX_OCCLUDING_COVER = 0.2
BACKGROUND_MEMORY_VIEWS = 3.0
MIN_BACKGROUND_VIEWS = 0.1
MAX_NEAR_BACKGROUND = 0.3  # above this, gaps show the ground, which passes as fast as the row

HISTOGRAM_BIN_COUNT = 12  # for each channel
HISTOGRAM_DECAY = 0.8  # for each frame that shows foliage
MIN_BIN_FRACTION = 0.003
VIVID_HSV_RANGES = (((0, 150, 40), (35, 255, 255)), ((160, 150, 40), (180, 255, 255)))
_BIN_BY_LEVEL = np.arange(256, dtype=np.int16) * HISTOGRAM_BIN_COUNT // 256


class Keyframe(NamedTuple):
    captured_s: float
    grey: Image
    mask: Grid  # of the recognised foliage


class FoliageSearch:
    """Learns the colours and speed of one camera's recognised foliage, and looks for more of it."""

    def __init__(self) -> None:
        self._histogram: Array | None = None
        self._speed_px_s = 0.0
        # For each row of blocks, decaying sums of its background and of the near part of that.
        self._background: Array | float = 0.0
        self._near_background: Array | float = 0.0

    def learn_colours(self, thumbnail: Image, mask: Grid) -> None:
        """Add the pixels of `mask`, which must have some, to the foliage's colour histogram."""
        counts = cv2.calcHist(
            [thumbnail], [0, 1, 2], mask.view(np.uint8), [HISTOGRAM_BIN_COUNT] * 3, [0, 256] * 3
        )
        fractions = counts / counts.sum()
        previous = fractions if self._histogram is None else self._histogram
        self._histogram = HISTOGRAM_DECAY * previous + (1 - HISTOGRAM_DECAY) * fractions

    def find_missed_foliage(self, thumbnail: Image, current: Keyframe, reference: Keyframe) -> Grid:
        """Return the pixels outside the foliage of `current` that may be foliage all the same."""
        mask = current.mask
        elapsed_s = current.captured_s - reference.captured_s
        costs = compute_shift_costs(reference.grey, current.grey)
        block_cover = average_blocks(mask.astype(np.float32))
        is_matchable = np.arange(block_cover.shape[1]) < 2 * block_cover.shape[1] // 3
        is_foliage = (block_cover > 0.7) & is_matchable  # the rest may have just entered the view
        if is_foliage.sum() >= MIN_FOLIAGE_BLOCKS:
            self._speed_px_s = float(np.median(costs.argmin(axis=0)[is_foliage])) / elapsed_s
        shift_px = min(self._speed_px_s * elapsed_s, len(costs) - 1)
        if shift_px < MIN_NEAR_SHIFT_PX:
            return np.zeros_like(mask)
        near_cost = costs[round(NEAR_SHIFT_RATIO * shift_px) :].min(axis=0)
        far_cost = costs[: int(FAR_SHIFT_RATIO * shift_px) + 1].min(axis=0)
        # Background that foliage has just uncovered has no far match, yet it is not near.
        was_visible = average_blocks(reference.mask.astype(np.float32)) < MAX_OCCLUDING_COVER
        is_matched = (near_cost < MATCH_COST_RATIO * far_cost) & was_visible
        matched_fraction = cv2.blur(is_matched.astype(np.float32), MATCH_WINDOW)
        is_near = matched_fraction > MIN_PLANT_MATCH
        is_background = block_cover == 0
        is_new_object = (matched_fraction > MIN_OBJECT_MATCH) & is_background
        is_new_object &= self._find_far_rows()
        weight = shift_px / mask.shape[1]
        self._learn_background(is_matched, is_background & was_visible & is_matchable, weight)
        is_missed = _expand_blocks(is_new_object)
        if is_near.any():
            is_recognised = cv2.dilate(mask.view(np.uint8), np.ones((5, 5), np.uint8)) > 0
            is_missed |= (
                _expand_blocks(is_near) & self._find_plant_colours(thumbnail) & ~is_recognised
            )
        return is_missed

    def _find_far_rows(self) -> Grid:
        """Return the rows where gaps are usually far, so that any near object counts."""
        is_far = np.less(self._near_background, MAX_NEAR_BACKGROUND * self._background)
        return np.asarray(is_far & np.greater(self._background, MIN_BACKGROUND_VIEWS))

    def _learn_background(self, is_near: Grid, is_background: Grid, weight: float) -> None:
        added = weight * is_background.mean(axis=1, keepdims=True)
        near_added = weight * (is_background & is_near).mean(axis=1, keepdims=True)
        decay = 1 - added / BACKGROUND_MEMORY_VIEWS
        self._background = decay * self._background + added
        self._near_background = decay * self._near_background + near_added

    def _find_plant_colours(self, thumbnail: Image) -> Grid:
        """Return the pixels coloured like recent foliage, or vividly like autumn leaves."""
        hsv = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2HSV)
        is_plant = np.any([cv2.inRange(hsv, *bounds) for bounds in VIVID_HSV_RANGES], axis=0)
        if self._histogram is not None:
            blue, green, red = cv2.split(cv2.LUT(thumbnail, _BIN_BY_LEVEL))
            bins = (blue * HISTOGRAM_BIN_COUNT + green) * HISTOGRAM_BIN_COUNT + red
            is_plant |= (self._histogram >= MIN_BIN_FRACTION).take(bins)
        return np.asarray(is_plant)


def _expand_blocks(blocks: Grid) -> Grid:
    return blocks.repeat(BLOCK_PX, axis=0).repeat(BLOCK_PX, axis=1)
