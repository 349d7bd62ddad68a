"""Reads the frames of a video file or of a field log, through one interface."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from edge.arrays import Image
from edge.camera.recordings import read_recorded_frames
from edge.errors import EdgeError
from edge.imaging.reader import ImageReadError

if TYPE_CHECKING:
    from edge.field.log_images import LogImage
    from edge.field.recorded import FieldLogReader

LOG_SUFFIX = ".sqlite"
VIDEO_SUFFIXES = frozenset(
    {".avi", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm"}
)


class RecordedFrame(NamedTuple):
    camera: str | None  # None in a video file
    time_s: float
    image_bgr: Image


def is_log(path: Path) -> bool:
    return path.suffix.lower() == LOG_SUFFIX and not path.is_dir()


def is_recording(path: Path) -> bool:
    return is_log(path) or (path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir())


def read_recording(path: Path) -> Iterator[RecordedFrame]:
    """Yield the frames of a video, or a log's video frames and photos, in order of time."""
    if not is_log(path):
        for time_s, image_bgr in read_recorded_frames(path, directory_fps=1.0):
            if not isinstance(image_bgr, ImageReadError):
                yield RecordedFrame(None, time_s, image_bgr)
        return
    # Imported late: the log's models add a tenth to the start-up time of the photo commands.
    from edge.field.log_images import list_log_images
    from edge.field.recorded import open_log

    with open_log(path) as log:
        images = list_log_images(log)
    require_images(log, images)
    for image in images:
        with suppress(ImageReadError):  # a power cut can damage the last frames
            yield RecordedFrame(image.camera, image.captured_s, image.read_image())


def require_images(log: FieldLogReader, images: list[LogImage]) -> None:
    if not images:
        raise EdgeError(
            f"{log.path}: no video or photo beside the log; copy the directory {log.path.stem}/ "
            "with it, and record with `video = true` under [log]"
        )
