"""Correct a camera's lens distortion and colour cast, as `edge calibrate` measured them."""

from __future__ import annotations

from functools import lru_cache

import cv2
import numpy as np

from edge.arrays import Grid, Image
from edge.config import Camera


def undistort_image(camera: Camera, image_bgr: Image) -> Image:
    """Correct `image_bgr`. It may have any size, since `camera.lens` is in fractions of it."""
    if camera.lens:
        image_bgr = cv2.remap(
            image_bgr,
            *_build_undistortion_maps(camera.lens, image_bgr.shape[1::-1]),
            cv2.INTER_LINEAR,
        )
    if camera.colour_gains:
        image_bgr = cv2.transform(image_bgr, np.diag(camera.colour_gains[::-1]))
    return image_bgr


@lru_cache
def _build_undistortion_maps(lens: tuple[float, ...], size: tuple[int, int]) -> tuple[Grid, Grid]:
    """Return the maps for `cv2.remap`, cropped so that the image has no black corners."""
    fx, fy, cx, cy = np.multiply(lens[:4], size * 2)
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    distortion = np.array([*lens[4:], 0, 0])
    new_matrix = cv2.getOptimalNewCameraMatrix(matrix, distortion, size, 0)[0]
    return cv2.initUndistortRectifyMap(
        matrix, distortion, np.eye(3), new_matrix, size, cv2.CV_16SC2
    )
