"""Finds the files that `edge label` keeps in `edge-labels/`, beside the images.

A label belongs to an image's pixels. Its file name, `<image name>.json`, is only the first
candidate, so renaming an image or editing its metadata keeps the label.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path

from edge.arrays import Size
from edge.datasets import label_format
from edge.datasets.image_identity import (
    cache_until_modified,
    hash_file,
    hash_pixels,
    read_orientation,
)
from edge.datasets.label_format import LabelFileError, LabelHeader
from edge.datasets.label_masks import Channel, ChannelMasks, ImageKind, MaskLabel
from edge.errors import EdgeError
from edge.imaging.reader import IMAGE_SUFFIXES, ImageReadError, is_visible, read_image_size

LABEL_DIRECTORY_NAME = "edge-labels"

logger = logging.getLogger(__name__)
read_header = cache_until_modified(label_format.read_label_header)


@dataclass(frozen=True)
class LabelledImage:
    """An image whose mask label is finished."""

    image_path: Path
    label_path: Path
    kind: ImageKind
    labelled_channels: tuple[Channel, ...]

    def read_masks(self, size: Size | None = None) -> ChannelMasks:
        """Return the masks at `size` (height, width), by default that of the upright image."""
        label = read_mask_label(self.image_path, self.label_path)
        return label.to_channel_masks(size or read_image_size(self.image_path))


def list_labelled_images(directory: Path) -> list[LabelledImage]:
    """List the images at any depth under `directory` whose mask label has the status `done`.

    A damaged label file is skipped with a warning.
    """
    return [
        LabelledImage(image_path, label_path, header.kind, header.labelled_channels)
        for image_path, label_path, header in list_label_files(directory)
        if header.status == "done"
    ]


def list_label_files(directory: Path) -> list[tuple[Path, Path, LabelHeader]]:
    """List the image path, label path and header of each readable label under `directory`."""
    label_files = []
    for label_directory in sorted(directory.rglob(LABEL_DIRECTORY_NAME)):
        if not all(map(is_visible, label_directory.relative_to(directory).parts)):
            continue
        for image_path, label_path in match_label_files(label_directory.parent).items():
            try:
                label_files.append((image_path, label_path, read_header(label_path)))
            except LabelFileError as error:
                _warn_once(f"edge: skipped {error}")
    return label_files


def read_mask_label(image_path: Path, label_path: Path) -> MaskLabel:
    return label_format.read_label(label_path, read_orientation(image_path))


def get_default_label_path(image_path: Path) -> Path:
    return image_path.parent / LABEL_DIRECTORY_NAME / f"{image_path.name}.json"


def find_unused_path(path: Path) -> Path:
    """Return `path`, with a number before its suffix if that is needed to make it new."""
    candidates = (path.with_suffix(f".{number}{path.suffix}") for number in count(2))
    return (
        next(candidate for candidate in candidates if not candidate.exists())
        if path.exists()
        else path
    )


def find_label_path(image_path: Path) -> Path | None:
    """Return the label file of the image, or the unreadable file that has the image's name."""
    default_path = get_default_label_path(image_path)
    if not default_path.parent.is_dir():
        return None
    if default_path.is_file() and _may_describe(default_path, image_path):
        return default_path
    modification_times = (
        image_path.parent.stat().st_mtime_ns,
        default_path.parent.stat().st_mtime_ns,
    )
    label_path = _match_unchanged_directory(image_path.parent, modification_times).get(image_path)
    if label_path and label_path.is_file() and _may_describe(label_path, image_path):
        return label_path
    return None


def match_label_files(image_directory: Path) -> dict[Path, Path]:
    """Map images directly in `image_directory` to their label files, as `find_label_path` does.

    Images are hashed only while some label file is unmatched. Those that remain are logged.
    """
    label_directory = image_directory / LABEL_DIRECTORY_NAME
    unmatched_paths = set(label_directory.glob("[!.]*.json"))
    image_paths = [
        path
        for path in sorted(image_directory.iterdir())
        if path.suffix.lower() in IMAGE_SUFFIXES and is_visible(path.name) and path.is_file()
    ]
    matches = {}
    for image_path in image_paths:
        label_path = get_default_label_path(image_path)
        if label_path in unmatched_paths and _may_describe(label_path, image_path):
            matches[image_path] = label_path
            unmatched_paths.remove(label_path)

    headers = {}
    for label_path in sorted(unmatched_paths):
        try:
            headers[label_path] = read_header(label_path)
        except LabelFileError as error:
            _warn_once(f"edge: skipped {error}")
    _match_by_hash(image_paths, hash_file, lambda header: header.file_sha256, headers, matches)
    _match_by_hash(image_paths, hash_pixels, lambda header: header.pixel_sha256, headers, matches)
    for label_path in headers:
        _warn_once(f"edge: {label_path} is unused: no image in {image_directory} matches it")
    return dict(sorted(matches.items()))


def _match_by_hash(
    image_paths: list[Path],
    hash_image: Callable[[Path], str],
    get_stored_hash: Callable[[LabelHeader], str | None],
    headers: dict[Path, LabelHeader],
    matches: dict[Path, Path],
) -> None:
    """Move each label whose hash is that of an unmatched image from `headers` to `matches`."""
    paths_by_hash: dict[str, list[Path]] = {}
    for label_path, header in headers.items():
        if stored_hash := get_stored_hash(header):
            paths_by_hash.setdefault(stored_hash, []).append(label_path)
    for image_path in image_paths:
        if image_path in matches or not (headers and paths_by_hash):
            continue
        with suppress(ImageReadError, OSError):
            if label_paths := paths_by_hash.get(hash_image(image_path)):
                matches[image_path] = label_paths.pop(0)
                del headers[matches[image_path]]


@lru_cache(64)
def _match_unchanged_directory(
    image_directory: Path, _modification_times: tuple[int, int]
) -> dict[Path, Path]:
    return match_label_files(image_directory)


def _may_describe(label_path: Path, image_path: Path) -> bool:
    """Return False only if both files are readable and the label is for other pixels."""
    try:
        header = read_header(label_path)
        if header.file_sha256 == hash_file(image_path):
            return True
        return header.pixel_sha256 is not None and header.pixel_sha256 == hash_pixels(image_path)
    except (EdgeError, OSError):
        return True


@lru_cache(4096)
def _warn_once(message: str) -> None:
    logger.warning(message)
