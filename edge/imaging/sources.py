"""One image to process, whether it is a file, a page, a frame or an array."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

from edge.arrays import Image, Size
from edge.errors import EdgeError
from edge.imaging import reader
from edge.imaging.reader import ImageReadError

ChannelOrder = Literal["bgr", "rgb"]
MIN_FOLIAGE_FRACTION = 0.005
MAX_BLUE_EXCESS = 0.2  # blue minus red, over the saturation; some tomato foliage is bluish
SWAPPED_CHANNELS_MESSAGE = (
    "the array was read as BGR, but its foliage looks like RGB; "
    "pass channel_order='rgb', or 'bgr' if that is right"
)


@dataclass(frozen=True, eq=False)
class ImageSource:
    path: Path | None
    content: Image | ImageReadError | None = None  # None if the pixels are still in the file
    page: int | None = None  # from 1, if the file has several
    page_index: int | None = None
    frame: int | None = None
    time_s: float | None = None
    camera: str | None = None
    warning: str | None = None  # makes the results `unsure`

    @property
    def is_photo_file(self) -> bool:
        return self.content is None

    def read(self, min_side_px: int | None = None) -> Image:
        if isinstance(self.content, ImageReadError):
            raise self.content
        if self.content is not None:
            return self.content
        assert self.path is not None
        return reader.read_image(self.path, min_side_px, self.page_index)

    def read_size(self) -> Size:
        if self.path and self.is_photo_file:
            return reader.read_image_size(self.path, self.page_index)
        height, width = self.read().shape[:2]
        return height, width


def list_image_sources(path: Path) -> list[ImageSource]:
    """Return the source of the photo at `path`, or of each page of a TIFF."""
    indices = reader.list_page_indices(path) if path.suffix.lower() in reader.TIFF_SUFFIXES else [0]
    return [
        ImageSource(path, page=page if len(indices) > 1 else None, page_index=index)
        for page, index in enumerate(indices, 1)
    ]


def create_memory_sources(
    image: Image | Pillow.Image, channel_order: ChannelOrder | None
) -> Iterator[ImageSource]:
    """Yield a copy of a Pillow image, of an array, or of each image in a batch.

    Without `channel_order`, an array is read as BGR and checked for signs of RGB.
    """
    if isinstance(image, Pillow.Image):
        if not image.width * image.height:
            raise EdgeError(f"the Pillow image is empty: {image.width}×{image.height} pixels")
        yield ImageSource(None, reader.convert_to_bgr(ImageOps.exif_transpose(image)))
        return
    if (
        image.dtype != np.uint8
        or image.ndim not in (3, 4)
        or image.shape[-1] != 3
        or not image.size
    ):
        raise EdgeError(
            f"the image array is {image.dtype} of shape {image.shape}; "
            "expected uint8 of shape (height, width, 3), or (count, height, width, 3)"
        )
    for pixels in image if image.ndim == 4 else [image]:
        image_bgr = np.array(pixels[..., ::-1] if channel_order == "rgb" else pixels, order="C")
        is_suspect = channel_order is None and has_swapped_channels(image_bgr)
        yield ImageSource(None, image_bgr, warning=SWAPPED_CHANNELS_MESSAGE if is_suspect else None)


def has_swapped_channels(image_bgr: Image) -> bool:
    """Foliage and its yellow lesions hold more red than blue. Swapped, they are teal and cyan."""
    step = max(min(image_bgr.shape[:2]) // 96, 1)
    blue, green, red = np.moveaxis(image_bgr[::step, ::step].astype(np.int16), -1, 0)
    saturation = green - np.minimum(blue, red)
    is_foliage = (saturation > 0.2 * green + 5) & (green > 0.92 * np.maximum(blue, red))
    if is_foliage.mean() < MIN_FOLIAGE_FRACTION:
        return False
    saturation = saturation[is_foliage]
    # The most vivid pixels decide, since the sky's reflection turns dull ones blue.
    blue_excess = np.average((blue - red)[is_foliage] / saturation, weights=saturation**6.0)
    return bool(blue_excess > MAX_BLUE_EXCESS)
