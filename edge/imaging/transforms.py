"""Resizing and cropping. Normalisation is inside the graph."""

from __future__ import annotations

import cv2
import numpy as np

from edge.arrays import Box, Grid, Image, Size


def resize_antialiased(image_bgr: Image, size: Size) -> Image:
    """Resize the whole image to `size`, (height, width), with antialiasing and no padding."""
    height, width = size
    # Halving averages every pixel, at a fraction of the cost of a general area resize.
    while image_bgr.shape[0] >= 2 * height and image_bgr.shape[1] >= 2 * width:
        half_size = (image_bgr.shape[1] // 2, image_bgr.shape[0] // 2)
        image_bgr = cv2.resize(image_bgr, half_size, interpolation=cv2.INTER_LINEAR)
    return cv2.resize(image_bgr, (width, height), interpolation=cv2.INTER_LINEAR)


def resize_bilinear(grid: Grid, size: tuple[int, ...]) -> Grid:
    """Return `grid` interpolated bilinearly to `size`, which starts with height and width."""
    return cv2.resize(grid, (size[1], size[0]), interpolation=cv2.INTER_LINEAR)


def crop_to_box(grid: Grid, box: Box) -> Grid:
    """Return a view of `box` in `grid`, of at least one pixel."""
    height, width = grid.shape[:2]
    x0, y0, x1, y1 = np.rint(np.multiply(box, (width, height, width, height))).astype(int)
    top = min(y0, height - 1)
    left = min(x0, width - 1)
    return grid[top : max(y1, top + 1), left : max(x1, left + 1)]


def compute_square_box(mask: Grid, shape: tuple[int, ...], margin: float) -> Box:
    """Return the box around `mask` that is square in an image of `shape`, clipped to the image.

    `margin` is added on each side, as a fraction of the mask's longer side.
    """
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    mask_size = np.array(mask.shape[::-1])
    image_size = np.array(shape[1::-1])
    centre = (left + width / 2, top + height / 2) / mask_size
    radius = (0.5 + margin) * ((width, height) / mask_size * image_size).max() / image_size
    x0, y0, x1, y1 = np.clip([*(centre - radius), *(centre + radius)], 0, 1).tolist()
    return x0, y0, x1, y1
