"""The groups of near-duplicates in a list of images, cached until one of the files changes."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from edge.arrays import Array
from edge.datasets.duplicates import compute_thumbnail, group_duplicates
from edge.errors import EdgeError
from edge.files.atomic import replace_atomically
from edge.imaging.reader import ImageReadError, read_image
from edge.perception.jobs import map_in_parallel

INDEX_VERSION = 1  # increase it when `group_duplicates` gives other groups
DECODE_SIZE_PX = 128


def load_duplicate_groups(paths: Sequence[Path]) -> Array:
    """Return a group number for each of `paths`. One EdgeError names every unreadable image."""
    cache_path = user_cache_path("edge") / "duplicates" / f"{_hash_file_statuses(paths)}.npy"
    with suppress(FileNotFoundError):
        return np.asarray(np.load(cache_path, allow_pickle=False))
    results = list(map_in_parallel(_read_thumbnail, paths))
    if errors := [str(result) for result in results if isinstance(result, ImageReadError)]:
        raise EdgeError("; ".join(errors))
    groups = group_duplicates(
        [result for result in results if not isinstance(result, ImageReadError)]
    )
    with replace_atomically(cache_path) as temporary_path:
        np.save(temporary_path, groups)
    return groups


def _hash_file_statuses(paths: Sequence[Path]) -> str:
    """Hash the files' identities in order. The change time reveals a copy that keeps `mtime`."""
    digest = hashlib.sha256(bytes([INDEX_VERSION]))
    for path in paths:
        with suppress(OSError):  # `read_image` then reports the file
            status = path.stat()
            digest.update(repr((status.st_ino, status.st_size, status.st_ctime_ns)).encode())
        digest.update(ascii(path.name).encode())
    return digest.hexdigest()


def _read_thumbnail(path: Path) -> Array | ImageReadError:
    try:
        thumbnail = compute_thumbnail(read_image(path, DECODE_SIZE_PX))
        return thumbnail.astype(np.float16)  # to save memory
    except ImageReadError as error:
        return error
