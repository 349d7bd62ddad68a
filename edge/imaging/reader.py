"""Decode image files to upright 8-bit sRGB pixels, for training, the commands and the daemon."""

from __future__ import annotations

import io
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError
from PIL import Image as Pillow

from edge.arrays import Grid, Image
from edge.errors import EdgeError, create_missing_extra_error

HEIC_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
JPEG_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo"})
IMAGE_SUFFIXES = (
    HEIC_SUFFIXES
    | TIFF_SUFFIXES
    | JPEG_SUFFIXES
    | {".png", ".webp", ".bmp", ".avif", ".gif", ".jp2", ".ppm"}
)
RAW_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"})
MAX_PIXELS = 150_000_000  # decoded at once, at 4 bytes each; an A4 scan at 1200 dpi has 139 million
MAX_JPEG_PIXELS = 250_000_000  # a JPEG can be decoded at a half, a quarter or an eighth of its size
MAX_IMAGE_BYTES = 2_000_000_000
LARGE_IMAGE_PIXELS = 40_000_000  # larger images are decoded one at a time
STRIP_PIXELS = 4_000_000  # converted at once
PLACEHOLDER_DPI = (72, 96)  # what software writes when it knows no physical size
_HEIC_HEADER = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1(?!.*avif))", re.DOTALL)

# Pillow warns past its limit and refuses past twice that.
Pillow.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS // 2
warnings.filterwarnings("ignore", category=Pillow.DecompressionBombWarning)
_large_image_lock = threading.Lock()


class ImageReadError(EdgeError):
    """A file that cannot be read as an image."""


def read_image(path: Path, min_side_px: int | None = None, page_index: int | None = None) -> Image:
    """Return the image as a viewer shows it, in BGR. Transparent parts become white, like paper.

    With `min_side_px`, a large image may be decoded smaller, with both sides that long or longer.
    `page_index` is one of `list_page_indices(path)`.
    """
    with _open_image(path, page_index) as image:
        if min_side_px:
            image.draft(None, (min_side_px, min_side_px))
        elif image.width * image.height > MAX_PIXELS:
            image.draft(None, (image.width // 2, image.height // 2))
        _check_pixel_count(path, image)
        is_large = image.width * image.height > LARGE_IMAGE_PIXELS
        factor = max(min(image.size) // min_side_px, 1) if is_large and min_side_px else 1
        with _large_image_lock if is_large else nullcontext():
            try:
                ImageOps.exif_transpose(image, in_place=True)
                return convert_to_bgr(image, 1 << (factor.bit_length() - 1))
            finally:
                image.close()  # frees its pixels before the next large image is decoded


def convert_to_bgr(image: Pillow.Image, reduction: int = 1) -> Image:
    """Convert a Pillow image of any mode to sRGB, and divide its sides by `reduction`."""
    width, height = (side // reduction for side in image.size)
    image_bgr = np.empty((height, width, 3), np.uint8)
    strip_height = max(STRIP_PIXELS // (image.width * reduction), 1)
    for top in range(0, height, strip_height):
        bottom = min(top + strip_height, height)
        box = (0, top * reduction, width * reduction, bottom * reduction)
        strip = _convert_to_srgb(image if box[1:] == (0, *image.size) else image.crop(box))
        strip_rgb = np.asarray(strip.reduce(reduction) if reduction > 1 else strip)
        cv2.cvtColor(strip_rgb, cv2.COLOR_RGB2BGR, image_bgr[top:bottom])
    return image_bgr


def read_image_size(path: Path, page_index: int | None = None) -> tuple[int, int]:
    """Return the height and width as a viewer shows the image."""
    with _open_image(path, page_index) as image:
        width, height = image.size
        # The base class reads the header only. A PNG's own method would decode the pixels.
        is_transposed = Pillow.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (width, height) if is_transposed and image.format != "TIFF" else (height, width)


def read_scan_dpi(path: Path, page_index: int | None = None) -> float | None:
    """Return a scan's resolution. A camera's value, or a placeholder, gives None."""
    with _open_image(path, page_index) as image:
        exif = Pillow.Image.getexif(image).get_ifd(ExifTags.IFD.Exif)
        is_from_camera = ExifTags.Base.FocalLength in exif or ExifTags.Base.ExposureTime in exif
        x_dpi, y_dpi = map(float, image.info.get("dpi", (0, 0)))
        if is_from_camera or not min(x_dpi, y_dpi) > 10 or round(x_dpi) in PLACEHOLDER_DPI:
            return None
        return float(np.sqrt(x_dpi * y_dpi))


def list_page_indices(path: Path) -> list[int]:
    """Return the index of each page of a TIFF, without its thumbnails. Other files have [0]."""
    indices = []
    # A damaged file or page is reported when it is read.
    with suppress(ImageReadError), _open_image(path) as image:
        if image.format != "TIFF":
            return [0]
        try:
            for index, page in enumerate(ImageSequence.Iterator(image)):
                if not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1:
                    indices.append(index)
        except (OSError, SyntaxError, ValueError, TypeError):
            indices.append(max(indices, default=-1) + 1)
    return indices or [0]


def read_mask(path: Path) -> Grid:
    """Return the value of each pixel of a grey image, or its index in a palette image."""
    with _open_image(path) as mask:
        _check_pixel_count(path, mask)
        if len(mask.getbands()) == 1:
            values = np.asarray(mask)
        else:
            channels = np.asarray(mask.convert("RGB"))
            values = channels[..., 0]
            if (channels != values[..., None]).any():
                raise ImageReadError(
                    f"{path}: a colour mask needs a label map, such as labelmap.txt"
                )
        if values.min() < 0 or values.max() > 255:
            raise ImageReadError(f"{path}: holds the value {values.max()}; expected 0 to 255")
        return values.astype(np.uint8)


def read_colour_mask(path: Path, include_palette: bool) -> Grid | None:
    """Return each pixel's colour as 0xRRGGBB, or None if `read_mask` should read its indices."""
    with _open_image(path) as mask:
        _check_pixel_count(path, mask)
        if mask.mode not in ("RGB", "RGBA") and not (mask.mode == "P" and include_palette):
            return None
        red, green, blue = (np.asarray(band, np.int32) for band in mask.convert("RGB").split())
        if not include_palette and (red == green).all() and (red == blue).all():
            return None
        return np.asarray(red << 16 | green << 8 | blue)


def find_images(paths: Iterable[Path], keep_empty: bool = False) -> Iterator[Path]:
    """Yield each named file, and the images under each named directory, 2.jpg before 10.jpg.

    With `keep_empty`, a directory with no images is yielded itself, and reading it names the cause.
    """
    for path in paths:
        image_paths = list(filter(is_image_file, walk_files(path))) if path.is_dir() else [path]
        yield from image_paths or ([path] if keep_empty else [])


def is_image_file(path: Path) -> bool:
    """Decide by the suffix, or by the content where there is none."""
    if path.suffix:
        return path.suffix.lower() in IMAGE_SUFFIXES
    with suppress(ImageReadError):
        return path.is_file() and bool(read_image_size(path))
    return False


def walk_files(root: Path) -> Iterator[Path]:
    """Yield the visible files under `root` in natural order, and any unreadable directory.

    Symbolic links are followed, and no directory is listed twice.
    """
    linked_directories = [root.resolve()]
    errors: list[OSError] = []

    def should_enter(directory: Path) -> bool:
        target = directory.resolve()
        if not directory.is_symlink():
            return target not in linked_directories
        if any(map(target.is_relative_to, linked_directories)):
            return False
        if linked_directories[0].is_relative_to(target):
            return False
        linked_directories.append(target)
        return True

    for parent, directories, names in os.walk(root, onerror=errors.append, followlinks=True):
        visible = sorted(filter(is_visible, directories), key=get_natural_key)
        directories[:] = [name for name in visible if should_enter(Path(parent, name))]
        for name in sorted(filter(is_visible, names), key=get_natural_key):
            yield Path(parent, name)
    yield from (Path(error.filename) for error in errors)


def is_visible(name: str) -> bool:
    """Return False for what operating systems leave in directories, such as `._IMG_1.jpg`."""
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def get_natural_key(name: str) -> list[str | int]:
    """Return a sort key that compares the numbers in `name` by value."""
    parts = re.split(r"([0-9]+)", name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


@contextmanager
def _open_image(path: Path, page_index: int | None = None) -> Iterator[Pillow.Image]:
    """Open `path` by its content, and convert every failure in the block to an ImageReadError."""
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise ImageReadError(f"{path}: larger than {MAX_IMAGE_BYTES / 10**9:g} GB")
        if path.suffix.lower() in RAW_SUFFIXES:  # Pillow would read its thumbnail
            raise ImageReadError(f"{path}: a camera's raw file; export it as JPEG or TIFF")
        with path.open("rb") as file:
            if _HEIC_HEADER.match(file.read(32)):
                _enable_heic(path)
        with Pillow.open(path) as image:
            if page_index:
                image.seek(page_index)
            yield image
    except IsADirectoryError as error:
        raise ImageReadError(f"{path}: no photos in this directory") from error
    except UnidentifiedImageError as error:
        cause = "the file is empty" if path.stat().st_size == 0 else "not an image, or damaged"
        raise ImageReadError(f"{path}: {cause}") from error
    except Pillow.DecompressionBombError as error:
        raise ImageReadError(f"{path}: more than {MAX_JPEG_PIXELS // 10**6} megapixels") from error
    except ImageCms.PyCMSError as error:
        raise ImageReadError(f"{path}: its colour profile is damaged ({error})") from error
    except MemoryError as error:
        raise ImageReadError(f"{path}: not enough memory to decode it") from error
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or f"truncated or damaged ({error})"
        raise ImageReadError(f"{path}: {cause}") from error


def _check_pixel_count(path: Path, image: Pillow.Image) -> None:
    pixel_count = image.width * image.height
    if pixel_count > MAX_PIXELS:
        raise ImageReadError(
            f"{path}: has {pixel_count / 10**6:.0f} megapixels, and the limit for {image.format} "
            f"is {MAX_PIXELS // 10**6}; scale it down"
        )


def _enable_heic(path: Path) -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise ImageReadError(f"{path}: {create_missing_extra_error('HEIC', 'heic')}") from error
    pillow_heif.register_heif_opener()


def _convert_to_srgb(image: Pillow.Image) -> Pillow.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # Pillow narrows 16-bit colour itself, but clips 16-bit grey
        image = Pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK"):
        image = (image if alpha is None else image.convert("RGBA")).convert("RGB")
    if profile and (transform := _build_srgb_transform(profile, image.mode)):
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    return Pillow.composite(image, Pillow.new("RGB", image.size, "white"), alpha)


@lru_cache(maxsize=8)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is for another colour space than `mode`, as a grey image's is."""
    source = ImageCms.getOpenProfile(io.BytesIO(profile))
    if source.profile.xcolor_space.strip() != mode:
        return None
    return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
