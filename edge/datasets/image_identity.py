"""Identifies an image by its content, whatever its file name and metadata are."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, wraps
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import ExifTags
from PIL import Image as Pillow

from edge.arrays import Grid
from edge.imaging.reader import ImageReadError, read_image_size

MAX_CACHED_FILES = 100_000
# By EXIF orientation, the operation that makes stored pixels upright.
_UPRIGHT_TRANSPOSES = {
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other operation is its own inverse

Value = TypeVar("Value")


@dataclass(frozen=True)
class ImageIdentity:
    file_sha256: str
    pixel_sha256: str
    orientation: int


def cache_until_modified(read_value: Callable[[Path], Value]) -> Callable[[Path], Value]:
    """Cache the result of `read_value(path)` until the file is modified or replaced."""

    @lru_cache(MAX_CACHED_FILES)
    def read_version(path: Path, _file_version: tuple[int, ...]) -> Value:
        return read_value(path)

    @wraps(read_value)
    def read_cached(path: Path) -> Value:
        stat = path.stat()
        return read_version(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))

    return read_cached


def read_image_identity(image_path: Path) -> ImageIdentity:
    return ImageIdentity(
        hash_file(image_path), hash_pixels(image_path), read_orientation(image_path)
    )


@cache_until_modified
def hash_file(image_path: Path) -> str:
    return hashlib.sha256(image_path.read_bytes()).hexdigest()


@cache_until_modified
def hash_pixels(image_path: Path) -> str:
    """Hash the size and the decoded pixels, before any EXIF rotation or colour profile."""
    with _open_image(image_path) as image:
        digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
        digest.update((image.convert("RGB") if image.mode == "P" else image).tobytes())
    return digest.hexdigest()


def read_orientation(image_path: Path) -> int:
    """Return the EXIF orientation that remains to be applied to the decoded pixels."""
    with _open_image(image_path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        # Pillow's TIFF decoder applies the orientation itself.
        if image.format == "TIFF" or orientation not in _UPRIGHT_TRANSPOSES:
            return 1
        return int(orientation)


def reorient_mask(mask: Grid, old_orientation: int, new_orientation: int) -> Grid:
    """Keep a uint8 `mask` aligned with an image whose EXIF orientation was changed."""
    if old_orientation == new_orientation:
        return mask
    image = Pillow.fromarray(mask)
    inverse_orientation = _INVERSE_ORIENTATIONS.get(old_orientation, old_orientation)
    for orientation in (inverse_orientation, new_orientation):
        if orientation in _UPRIGHT_TRANSPOSES:
            image = image.transpose(_UPRIGHT_TRANSPOSES[orientation])
    return np.array(image)


@contextmanager
def _open_image(image_path: Path) -> Iterator[Pillow.Image]:
    read_image_size(image_path)  # applies the reader's limits and loads its format plugins
    try:
        with Pillow.open(image_path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise ImageReadError(f"{image_path}: truncated or damaged ({error})") from error
