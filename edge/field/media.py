"""Expand the paths given to `grade` and `diagnose` into photos, pages and recorded frames."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from edge.bundle.manifest import Precision, Runtime
from edge.bundle.starters import Purpose
from edge.errors import EdgeError
from edge.field.recordings import is_recording, read_recording
from edge.imaging.reader import ImageReadError, is_image_file, walk_files
from edge.imaging.sources import ImageSource, list_image_sources
from edge.inference.model import Model, load_photo_model

# Files that belong with photos, and are skipped with no message.
SIDECAR_SUFFIXES = frozenset(
    {".aae", ".csv", ".db", ".ini", ".json", ".md", ".toml", ".tsv", ".txt", ".xlsx", ".xmp"}
)
MAX_LISTED_NAMES = 10

logger = logging.getLogger(__name__)


def find_media_files(paths: Iterable[Path]) -> list[Path]:
    """Return each named file, and the photos under each named directory.

    A directory with no photos stands for its videos and logs. One with none of those is returned
    itself, so that reading it names the cause. Other files are listed in a warning.
    """
    media_paths = []
    for path in paths:
        if not path.is_dir():
            media_paths.append(path)
            continue
        files = [file for file in walk_files(path) if file.suffix.lower() not in SIDECAR_SUFFIXES]
        selected = [file for file in files if is_image_file(file) or file.is_dir()]
        selected = selected or list(filter(is_recording, files))
        media_paths += selected or [path]
        if skipped := sorted(set(files) - set(selected)):
            names = ", ".join(repr(file.name) for file in skipped[:MAX_LISTED_NAMES])
            logger.warning(
                "edge: %s: skipped %d files that are not photos: %s", path, len(skipped), names
            )
    return media_paths


def load_model_for_media(
    paths: Sequence[Path],
    bundle_path: Path | None,
    crop: str,
    canopy: bool,
    runtime: Runtime | None = None,
    precision: Precision | None = None,
) -> Model:
    """Load the model that suits `paths`, with the thread count that suits them."""
    # Recordings have too many frames for a large model.
    purpose: Purpose = "frames" if canopy and all(map(is_recording, paths)) else "photos"
    # Several images are processed in parallel, with one thread each.
    threads = None if len(paths) == 1 and is_image_file(paths[0]) else 1
    return load_photo_model(bundle_path, crop, runtime, precision, threads, purpose)


def read_media(path: Path, every_s: float = 0.0) -> Iterator[ImageSource]:
    """Yield the images in the file at `path`, with each camera's frames at least `every_s` apart.

    A recording that cannot be read to its end yields one last source that holds the error.
    """
    if not 0 <= every_s < math.inf:
        raise EdgeError(f"every_s is {every_s}; expected 0 or more seconds")
    if not is_recording(path):
        yield from list_image_sources(path)
        return
    frame_counts: Counter[str | None] = Counter()
    last_times_s: dict[str | None, float] = {}
    try:
        for camera, time_s, image_bgr in read_recording(path):
            index = frame_counts[camera]
            frame_counts[camera] += 1
            if time_s - last_times_s.get(camera, -math.inf) >= every_s - 1e-6:
                last_times_s[camera] = time_s
                yield ImageSource(
                    path, image_bgr, frame=index, time_s=round(time_s, 3), camera=camera
                )
    except EdgeError as error:
        yield ImageSource(path, ImageReadError(str(error)))
