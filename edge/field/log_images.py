"""The video frames and photos that a field log refers to."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from edge.arrays import Image
from edge.field.entries import FrameEntry, PhotoEntry
from edge.field.recorded import FieldLogReader
from edge.imaging.reader import ImageReadError

FLAG_REASON = "flag"  # the photos that the driver's flag keeps


@dataclass(frozen=True)
class LogImage:
    """One JPEG: a whole file, or `length` bytes of a video file from `offset`."""

    name: str  # unique among the images of all runs, and usable as a file's stem
    camera: str
    captured_s: float
    photo_reason: str | None  # `PhotoEntry.reason`; None for a video frame
    path: Path
    offset: int = 0
    length: int | None = None

    def read_jpeg(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                return file.read(self.length)
        except OSError as error:
            raise ImageReadError(f"{self.path}: {error.strerror}") from error

    def read_image(self) -> Image:
        content = np.frombuffer(self.read_jpeg(), np.uint8)
        image_bgr = cv2.imdecode(content, cv2.IMREAD_COLOR) if len(content) else None
        if image_bgr is None:
            raise ImageReadError(f"{self.path}: the image at {self.captured_s:.2f} s is damaged")
        return image_bgr


def list_log_images(log: FieldLogReader) -> list[LogImage]:
    """List the images that still exist, by capture time. They stay readable after `log` closes.

    A photo replaces the video frame that it was taken from.
    """
    find_file = cache(log.find_file)
    get_file_size = cache(lambda path: path.stat().st_size)
    entries = [entry for _, entry in log.iter_entries("Frame", "Photo")]
    frames = [entry for entry in entries if isinstance(entry, FrameEntry)]
    capture_times_s = {(frame.camera, frame.at_s): frame.captured_s for frame in frames}
    images: dict[str, LogImage] = {}
    for frame in frames:
        path = find_file(frame.file)
        if path and 0 <= frame.start < frame.start + frame.length <= get_file_size(path):
            name = _create_name(log, frame.camera, frame.captured_s)
            images[name] = LogImage(
                name, frame.camera, frame.captured_s, None, path, frame.start, frame.length
            )
    photos = [entry for entry in entries if isinstance(entry, PhotoEntry)]
    for photo in sorted(photos, key=lambda photo: photo.reason == FLAG_REASON):
        if path := find_file(photo.file):
            captured_s = photo.at_s
            if photo.reason != FLAG_REASON:  # logged when it was processed, as its video frame was
                captured_s = capture_times_s.get((photo.camera, photo.at_s), photo.at_s)
            name = _create_name(log, photo.camera, captured_s)
            images[name] = LogImage(name, photo.camera, captured_s, photo.reason, path)
    return sorted(images.values(), key=lambda image: image.captured_s)


def _create_name(log: FieldLogReader, camera: str, captured_s: float) -> str:
    name = f"{log.metadata['run'][:12]}_{camera}_{round(1000 * captured_s):08d}"
    return re.sub(r"[^\w-]", "-", name)
