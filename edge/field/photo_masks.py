"""A stored photo with the network's masks in its JPEG comment.

The pixels stay unmarked, so the photo can be labelled and trained on, and the masks cannot be
separated from it. The comment is MASK_HEADER and a PNG with one binary channel for each mask.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
import PIL.Image

from edge.arrays import Grid, Image
from edge.perception.overlay import paint_areas

MASK_HEADER = b"edge-masks/1\n"
MASK_NAMES = ("leaf", "treated", "untreated")
MASK_SIZE = (128, 128)  # small enough for the 64 kB of a JPEG comment


def encode_photo(image_bgr: Image, masks: Mapping[str, Grid] | None, quality: int) -> bytes:
    """Encode `image_bgr` as JPEG, with `masks` (MASK_NAMES, from 0 to 1) if given."""
    comment = b""
    if masks:
        planes = np.dstack([cv2.resize(masks[name], MASK_SIZE) >= 0.5 for name in MASK_NAMES])
        comment = MASK_HEADER + cv2.imencode(".png", planes.astype(np.uint8))[1].tobytes()
    content = io.BytesIO()
    image = PIL.Image.fromarray(cv2.cvtColor(image_bgr, cv2.COLOR_BGR2RGB))
    image.save(content, "JPEG", quality=quality, comment=comment)
    return content.getvalue()


def render_marked_photo(path: Path, max_size: int = 1024) -> bytes | None:
    """Return the photo at `path` as JPEG with its masks drawn. None if it cannot be read."""
    try:
        with PIL.Image.open(path, formats=["JPEG"]) as image:
            comment = image.info.get("comment", b"")
            image.thumbnail((max_size, max_size))
            image_bgr = cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)
    except OSError:
        return None
    if comment.startswith(MASK_HEADER):
        encoded = np.frombuffer(comment.removeprefix(MASK_HEADER), np.uint8)
        if (planes := cv2.imdecode(encoded, cv2.IMREAD_COLOR)) is not None:
            masks = np.moveaxis(planes, -1, 0).astype(np.float32)
            paint_areas(image_bgr, dict(zip(MASK_NAMES, masks, strict=True)))
    return cv2.imencode(".jpg", image_bgr, (cv2.IMWRITE_JPEG_QUALITY, 85))[1].tobytes()
