"""Checks of a camera's view that do not rely on the network recognising every leaf.

A network that misses foliage reports a gap. These checks tell control when such a report cannot be
trusted. They run on a thumbnail that is oriented so that the scene moves left.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Literal

import cv2
import numpy as np

from edge.arrays import Array, Grid, Image
from edge.config import Direction
from edge.imaging.transforms import resize_antialiased
from edge.perception.block_matching import average_blocks, create_thumbnail
from edge.perception.foliage_search import FoliageSearch, Keyframe

AppearanceFault = Literal["washed_out", "discoloured", "blurred"]

MIN_FOLIAGE_FRACTION = 0.04  # less foliage gives no reliable statistics
BASELINE_S = 0.1  # minimum age of the frame that motion is measured against

# Appearance of the recognised foliage.
HAZE_DARK_LEVEL = 100  # of the darkest channel; shade is darker in clear air
MAX_HAZE_SHADE_FRACTION = 0.1
HAZE_CONTRAST = 0.13  # standard deviation over mean
CLIPPED_LEVEL = 250
MAX_CLIPPED_FRACTION = 0.5
MIN_GREEN_FRACTION = 0.3  # yellow counts as green
MAX_MAGENTA_FRACTION = 0.5
MIN_SHARPNESS_RATIO = 0.5  # gradient along the travel over gradient across it

CUT_LEVELS = 25  # a block this far from every block that could have moved there is new
CUT_FRACTION = 0.3
COVERED_FRACTION = 0.15
MIN_BACKGROUND_FRACTION = 0.25  # of a row of blocks
ACTIVE_LEVELS = 1.5  # mean change of a block that exceeds sensor noise
ACTIVE_RATIO = 0.15  # of the mean change on foliage
ACTIVITY_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class ViewReport:
    """The result for one frame. Grids are in image orientation.

    Attributes:
        appearance_fault: Why the recognised foliage does not look as foliage should.
        is_scene_cut: The picture changed in a way that driving cannot explain.
        activity: 1 where the picture has recently changed as passing foliage does.
        unrecognised: 1 where the network may have missed foliage. None if it was not searched for.
    """

    appearance_fault: AppearanceFault | None
    is_scene_cut: bool
    activity: Grid
    unrecognised: Grid | None


class ViewMonitor:
    """Inspects the consecutive frames of one camera."""

    def __init__(self, scene_moves: Direction) -> None:
        self._is_transposed = scene_moves in ("up", "down")
        self._is_flipped = scene_moves in ("right", "down")
        self._history: deque[Keyframe] = deque()
        self._gap_colours: Array = np.empty(0)  # of each block, at the start of this gap
        self._has_gap_colours: Array = np.empty(0, bool)  # for each row of blocks
        self._block_colours: Array = np.empty(0)
        self._active_s: Grid = np.empty(0)
        self._foliage_search = FoliageSearch()

    def inspect_frame(
        self, captured_s: float, image_bgr: Image, foliage: Grid, has_gap: bool
    ) -> ViewReport:
        """Update the monitor with one frame.

        Args:
            foliage: The network's foliage fraction for each cell of `image_bgr`.
            has_gap: Whether the network reports a gap. Only then is the costly search done.
        """
        thumbnail = create_thumbnail(image_bgr)
        mask = self._orient_grid(resize_antialiased(foliage, thumbnail.shape[:2]) > 0.5)
        thumbnail = self._orient_grid(thumbnail)
        current = Keyframe(captured_s, cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY), mask)
        colours = average_blocks(thumbnail)
        if colours.shape != self._block_colours.shape:
            self._foliage_search = FoliageSearch()
            self._reset_history(colours)
        is_scene_cut = _detect_scene_cut(self._block_colours, colours)
        if is_scene_cut:
            self._reset_history(colours)
        self._block_colours = colours
        appearance_fault = None
        if np.count_nonzero(mask) >= MIN_FOLIAGE_FRACTION * mask.size:
            appearance_fault = _detect_appearance_fault(thumbnail, current.grey, mask)
            self._foliage_search.learn_colours(thumbnail, mask)
        if not has_gap:
            self._has_gap_colours.fill(False)
        unrecognised = None
        if reference := self._advance_history(current):
            is_active = _find_active_blocks(current, reference)
            self._active_s[is_active] = captured_s
            if has_gap:
                is_scene_cut = self._detect_covered_gap(mask, is_active)
                missed = self._foliage_search.find_missed_foliage(thumbnail, current, reference)
                unrecognised = self._restore_orientation(missed)
        activity = self._restore_orientation(captured_s - self._active_s <= ACTIVITY_TIMEOUT_S)
        return ViewReport(appearance_fault, is_scene_cut, activity, unrecognised)

    def _reset_history(self, colours: Array) -> None:
        self._block_colours = colours
        self._active_s = np.full(colours.shape[:2], -np.inf)
        self._history.clear()
        self._gap_colours = np.zeros_like(colours)
        self._has_gap_colours = np.zeros(len(colours), bool)

    def _advance_history(self, current: Keyframe) -> Keyframe | None:
        """Add `current`, and return the frame to measure its motion against, if there is one."""
        history = self._history
        while len(history) > 1 and current.captured_s - history[1].captured_s >= BASELINE_S:
            history.popleft()
        history.append(current)
        return history[0] if history[0].captured_s < current.captured_s else None

    def _detect_covered_gap(self, mask: Grid, is_active: Grid) -> bool:
        """Detect something static, such as mud or sky, that slowly replaces a gap's background."""
        is_background = average_blocks(mask.astype(np.float32)) == 0
        is_static_background = is_background & ~is_active
        min_count = COVERED_FRACTION * is_active.size
        covered_count = 0
        if np.count_nonzero(is_static_background) >= min_count:
            covered_count = int(np.count_nonzero(is_static_background & self._find_new_colours()))
        is_new_row = ~self._has_gap_colours & (
            is_background.mean(axis=1) >= MIN_BACKGROUND_FRACTION
        )
        self._gap_colours[is_new_row] = self._block_colours[is_new_row]
        self._has_gap_colours |= is_new_row
        if covered_count < min_count:
            return False
        self._has_gap_colours.fill(False)
        return True

    def _find_new_colours(self) -> Grid:
        """Return the blocks that resemble none that their row had at the start of this gap."""
        row_count, column_count = self._block_colours.shape[:2]
        is_match = _match_colours(
            self._block_colours.repeat(column_count, axis=1),
            np.tile(self._gap_colours, (1, column_count, 1)),
        )
        has_match = is_match.reshape(row_count, column_count, column_count).any(axis=2)
        return np.asarray(self._has_gap_colours[:, None] & ~has_match)

    def _orient_grid(self, grid: Grid) -> Grid:
        grid = grid.swapaxes(0, 1) if self._is_transposed else grid
        return np.ascontiguousarray(grid[:, ::-1] if self._is_flipped else grid)

    def _restore_orientation(self, grid: Grid) -> Grid:
        grid = grid[:, ::-1] if self._is_flipped else grid
        return np.asarray(grid.T if self._is_transposed else grid, np.float32)


def _detect_scene_cut(previous_colours: Image, colours: Image) -> bool:
    """Compare the rear half's block colours with every position they could have come from."""
    row_count, column_count = colours.shape[:2]
    source_columns, target_columns = _list_column_pairs(column_count // 2)
    is_match = _match_colours(
        previous_colours.take(source_columns, 1), colours.take(target_columns, 1)
    )
    has_source = is_match.reshape(row_count, -1, column_count // 2).any(axis=1)
    return bool(np.count_nonzero(~has_source) / has_source.size >= CUT_FRACTION)


def _match_colours(first_bgr: Image, second_bgr: Image) -> Grid:
    """Return a mask that is nonzero where no channel differs by more than CUT_LEVELS."""
    return cv2.inRange(cv2.absdiff(first_bgr, second_bgr), (0, 0, 0), (CUT_LEVELS,) * 3)


@cache
def _list_column_pairs(half_count: int) -> tuple[Array, Array]:
    """Return the source and target of each rear column, for each shift from 0 to `half_count`."""
    shifts, columns = np.indices((half_count + 1, half_count))
    return (shifts + columns).ravel(), columns.ravel()


def _find_active_blocks(current: Keyframe, reference: Keyframe) -> Grid:
    change = cv2.subtract(current.grey, reference.grey, dtype=cv2.CV_32F)
    # The variance within a block ignores a change of exposure.
    variance = average_blocks(change * change) - average_blocks(change) ** 2
    foliage_change = cv2.meanStdDev(change, mask=current.mask.view(np.uint8))[1].item()
    return np.asarray(variance > max(ACTIVE_LEVELS, ACTIVE_RATIO * foliage_change) ** 2)


def _detect_appearance_fault(thumbnail: Image, grey: Image, mask: Grid) -> AppearanceFault | None:
    sparse_bgr = cv2.resize(thumbnail, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_NEAREST)
    pixels = sparse_bgr.reshape(-1, 3).compress(mask[::2, ::2].ravel(), axis=0)
    if not pixels.size:
        return None
    planes = pixels.T.astype(np.float32, order="C")  # NumPy is slow along an axis of length 3
    blue, green, red = planes
    mask_bytes = mask.view(np.uint8)
    if _compute_fraction(planes.max(axis=0) > CLIPPED_LEVEL) > MAX_CLIPPED_FRACTION:
        return "washed_out"
    if _compute_fraction(planes.min(axis=0) < HAZE_DARK_LEVEL) <= MAX_HAZE_SHADE_FRACTION:
        mean, deviation = cv2.meanStdDev(grey, mask=mask_bytes)
        if deviation.item() < HAZE_CONTRAST * mean.item():
            return "washed_out"
    if _compute_fraction((red > green) & (blue > 0.95 * green)) > MAX_MAGENTA_FRACTION:
        return "discoloured"
    if _measure_green_fraction(planes) < MIN_GREEN_FRACTION:
        # Warm light turns green leaves orange, so retry with the brightest pixels as white.
        white = np.percentile(sparse_bgr, 98, axis=(0, 1)).clip(min=1)
        if _measure_green_fraction(planes / white[:, None]) < MIN_GREEN_FRACTION:
            return "discoloured"
    along = cv2.mean(cv2.absdiff(grey[:, 1:], grey[:, :-1]), mask_bytes[:, 1:])[0]
    across = cv2.mean(cv2.absdiff(grey[1:], grey[:-1]), mask_bytes[1:])[0]
    return "blurred" if along < MIN_SHARPNESS_RATIO * across else None


def _measure_green_fraction(planes_bgr: Array) -> float:
    blue, green, red = planes_bgr
    return _compute_fraction((green > 0.88 * red) & (green > 1.04 * blue))


def _compute_fraction(flags: Array) -> float:
    return float(np.count_nonzero(flags) / flags.size)
