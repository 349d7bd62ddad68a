"""Block matching along one axis, on thumbnails whose sides are multiples of BLOCK_PX."""

from __future__ import annotations

import cv2
import numpy as np

from edge.arrays import Array, Grid, Image
from edge.imaging.transforms import resize_antialiased

THUMBNAIL_SIZE = (80, 128)  # height and width, for a landscape frame
BLOCK_PX = 8
NOISE_LEVELS = 1.0  # added to every cost, so that ratios between blank blocks stay near 1


def create_thumbnail(image: Image) -> Image:
    """Return `image` at THUMBNAIL_SIZE, or at its transpose for a portrait frame."""
    is_portrait = image.shape[0] > image.shape[1]
    return resize_antialiased(image, THUMBNAIL_SIZE[::-1] if is_portrait else THUMBNAIL_SIZE)


def average_blocks(grid: Grid) -> Grid:
    """Return the mean of each block of `grid`."""
    block_counts = (grid.shape[1] // BLOCK_PX, grid.shape[0] // BLOCK_PX)
    return cv2.resize(grid, block_counts, interpolation=cv2.INTER_AREA)


def compute_shift_costs(reference: Image, current: Image) -> Array:
    """Return the mean absolute difference of each block of `current` for each leftward shift.

    Args:
        reference: An earlier grey frame with the shape of `current`.

    Returns:
        Shifts (0 to half the width, in pixels) × block rows × block columns. The cost is infinite
        where the block was not yet in view.
    """
    height, width = current.shape
    shift_count = width // 2 + 1
    padded = cv2.copyMakeBorder(reference, 0, 0, 0, shift_count, cv2.BORDER_REPLICATE)
    differences = np.empty((shift_count, height, width), np.uint8)
    for shift in range(shift_count):
        cv2.absdiff(current, padded[:, shift : shift + width], differences[shift])
    costs = average_blocks(differences.reshape(-1, width))
    costs = costs.reshape(shift_count, height // BLOCK_PX, -1)
    block_ends = np.arange(BLOCK_PX, width + 1, BLOCK_PX)
    is_in_view = np.arange(shift_count)[:, None, None] + block_ends <= width
    return np.asarray(costs + np.where(is_in_view, np.float32(NOISE_LEVELS), np.float32(np.inf)))
