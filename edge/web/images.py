"""Images as HTTP responses."""

from __future__ import annotations

from pathlib import Path

import cv2
from aiohttp import web

from edge.arrays import Image
from edge.imaging.reader import read_image
from edge.imaging.transforms import resize_antialiased
from edge.perception.segmentation.prelabelling import get_mask_size


def create_image_response(image_path: Path) -> web.Response:
    """Send the upright sRGB image at the size of its mask label."""
    size = get_mask_size(image_path)
    return create_jpeg_response(resize_antialiased(read_image(image_path, max(size)), size))


def create_jpeg_response(image_bgr: Image) -> web.Response:
    """Encode with full chroma resolution, which selection by colour needs."""
    sampling = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
    encoded = cv2.imencode(".jpg", image_bgr, (cv2.IMWRITE_JPEG_QUALITY, 95, *sampling))[1]
    return web.Response(body=encoded.tobytes(), content_type="image/jpeg")
