"""Lens distortion from a printed board, and colour from a grey card."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

import cv2
import numpy as np

from edge.arrays import Array, Image
from edge.errors import EdgeError

CORNERS = (9, 6)  # the chessboard's inner corners
MIN_VIEWS = 5
MAX_VIEWS = 30
MAX_REPROJECTION_ERROR = 0.002  # fraction of the image's width
MIN_COVERAGE = 0.5  # the fraction of the image's width and height that the boards must span
CARD_FRACTION = 0.2  # the central region that is measured, as a fraction of each side
MAX_GAIN_RATIO = 2.0


def draw_board() -> Image:
    """Draw the chessboard, which may be printed at any scale."""
    squares = np.indices((CORNERS[1] + 1, CORNERS[0] + 1)).sum(axis=0) % 2
    return np.pad(np.kron(squares, np.full((200, 200), 255)), 150, constant_values=255).astype(
        np.uint8
    )


def fit_lens(frames: Iterable[Image]) -> tuple[list[float], float, Image]:
    """Return `Camera.lens`, the reprojection error in pixels, and a frame that shows the board."""
    views: list[Array] = []
    board_bgr = np.empty(0)
    for image_bgr in islice(frames, 40 * MAX_VIEWS):
        if views and image_bgr.shape != board_bgr.shape:
            raise EdgeError("the pictures of the board differ in size; take all with one camera")
        grey = cv2.cvtColor(image_bgr, cv2.COLOR_BGR2GRAY)
        has_board, corners = cv2.findChessboardCornersSB(grey, CORNERS)
        # A board that has not moved adds no constraint.
        if has_board and all(
            np.abs(corners - view).mean() > 0.01 * grey.shape[1] for view in views
        ):
            views.append(corners)
            board_bgr = image_bgr
        if len(views) == MAX_VIEWS:
            break
    if len(views) < MIN_VIEWS:
        raise EdgeError(
            f"the whole board is seen in {len(views)} poses, and {MIN_VIEWS} are needed; "
            "print it with --print-board, and tilt and move it about the picture"
        )
    size = board_bgr.shape[1::-1]
    if (np.ptp(np.reshape(views, (-1, 2)), axis=0) < MIN_COVERAGE * np.array(size)).any():
        raise EdgeError("the board stays in one part of the picture; take it to the corners too")
    board_points = np.mgrid[: CORNERS[0], : CORNERS[1], :1].T.reshape(-1, 3).astype(np.float32)
    flags = cv2.CALIB_FIX_K3 | cv2.CALIB_ZERO_TANGENT_DIST  # few views would overfit these terms
    error_px, matrix, distortion, *_ = cv2.calibrateCamera(
        [board_points] * len(views), views, size, np.eye(3), np.zeros(5), flags=flags
    )
    if error_px > MAX_REPROJECTION_ERROR * size[0]:
        raise EdgeError(
            f"the fit is {error_px:.1f} pixels off; keep the board flat, and the picture sharp"
        )
    intrinsics = matrix[[0, 1, 0, 1], [0, 1, 2, 2]] / (size * 2)
    return np.round([*intrinsics, *distortion.ravel()[:2]], 5).tolist(), error_px, board_bgr


def fit_colour_gains(image_bgr: Image) -> list[float]:
    """Return the RGB gains that make the image centre grey at the same brightness."""
    row_slice, column_slice = (
        slice(round(length * (1 - CARD_FRACTION) / 2), round(length * (1 + CARD_FRACTION) / 2))
        for length in image_bgr.shape[:2]
    )
    card = cv2.blur(image_bgr[row_slice, column_slice], (5, 5)).reshape(-1, 3)
    levels = np.median(card, axis=0)
    if not (levels.min() >= 30 and levels.max() <= 240):
        raise EdgeError("the card is too dark or too bright to show its colour")
    if (card.std(axis=0) > 0.12 * levels).any():
        raise EdgeError("the middle of the picture is not plain; fill it with the card, evenly lit")
    if levels.max() > MAX_GAIN_RATIO * levels.min():
        raise EdgeError("the middle of the picture is too strongly coloured to be a grey card")
    return np.round(levels.mean() / levels[::-1], 3).tolist()
