"""A run's photos and video, beside its log, under a quota. No other file is ever deleted."""

from __future__ import annotations

import queue
import re
import shutil
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import cv2

from edge.arrays import Grid, Image
from edge.config import Config
from edge.field.entries import FrameEntry, PhotoEntry
from edge.field.log import FieldLog
from edge.field.photo_masks import encode_photo

SEGMENT_FRAMES = 300
JPEG_QUALITY = 92
MAX_QUEUED_IMAGES = 64  # further images are dropped
RESERVE_BYTES = 200_000_000  # of the disk, left for the field log
DISK_CHECK_INTERVAL_S = 5.0
EVICTION_ORDER = ("video", "photo", "flag")
_MANAGED_FILE = re.compile(r"(\d+)/(?:evidence|unsure|alert|flag|video-\d+)/(\d+)\.(jpg|mjpeg)")


@dataclass(frozen=True)
class _WriteRequest:
    entry: PhotoEntry | FrameEntry
    image_bgr: Image
    masks: Mapping[str, Grid] | None


class ImageStore:
    """Writes on its own thread.

    The quota evicts the oldest video, then photos, then flagged photos. A low disk evicts video
    only: it stops new photos and reports an error, since something else has filled the disk.
    """

    def __init__(self, config: Config, log: FieldLog) -> None:
        self._directory = config.log_dir
        self._quota_bytes = config.log.quota_mb * 1e6
        self._log = log
        self._camera_names = [camera.name for camera in config.cameras]
        self._counters: Counter[str] = Counter()
        # Bytes by category and path, oldest first.
        self._file_sizes: dict[str, dict[Path, int]] = {name: {} for name in EVICTION_ORDER}
        self._total_bytes = 0
        self._evicted_paths: deque[Path] = deque(maxlen=64)
        self._requests: queue.Queue[_WriteRequest | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run_writer, daemon=True)
        self._disk_error: str | None = None
        self._write_error: str | None = None

    def __enter__(self) -> ImageStore:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._requests.put(None)
        self._thread.join(5.0)

    @property
    def error(self) -> str | None:
        """Why photos are not being stored, for as long as that holds."""
        return self._disk_error or self._write_error

    def enqueue_image(
        self,
        entry: PhotoEntry | FrameEntry,
        image_bgr: Image,
        masks: Mapping[str, Grid] | None = None,
    ) -> str | None:
        """Queue `image_bgr` and return its path under log_dir, or None if it is dropped."""
        if self._log.path is None or not self._quota_bytes or self._disk_error:
            return None
        if self._requests.qsize() >= MAX_QUEUED_IMAGES:
            return None
        if isinstance(entry, PhotoEntry):
            name = f"{entry.reason}/{self._increment_counter('photo'):06d}.jpg"
        else:
            video = f"video-{self._camera_names.index(entry.camera) + 1}"
            segment_number = (self._increment_counter(video) - 1) // SEGMENT_FRAMES + 1
            name = f"{video}/{segment_number:06d}.mjpeg"
        entry = replace(entry, file=f"{self._log.path.stem}/{name}")
        self._requests.put(_WriteRequest(entry, image_bgr, masks))
        return entry.file

    def _increment_counter(self, name: str) -> int:
        self._counters[name] += 1
        return self._counters[name]

    def _run_writer(self) -> None:
        with suppress(OSError):  # the log reports a directory that cannot be used
            self._index_files()
            self._check_disk()
        while True:
            try:
                request = self._requests.get(timeout=DISK_CHECK_INTERVAL_S)
            except queue.Empty:
                with suppress(OSError):
                    self._check_disk()
                continue
            if request is None:
                return
            try:
                self._write_image(request)
                self._write_error = None
            except OSError as error:
                self._write_error = f"photos cannot be written: {error}"

    def _index_files(self) -> None:
        files = []
        for path in self._directory.glob("*/*/*"):
            if match := _MANAGED_FILE.fullmatch(path.relative_to(self._directory).as_posix()):
                files.append((int(match[1]), int(match[2]), path))
        for *_, path in sorted(files):
            size = path.stat().st_size
            self._file_sizes[_get_category(path)][path] = size
            self._total_bytes += size

    def _check_disk(self) -> None:
        """Evict video until RESERVE_BYTES are free, and set the error if that is not enough."""
        if not self._quota_bytes:
            return
        missing_bytes = RESERVE_BYTES - shutil.disk_usage(self._directory).free
        if self._evict_files(["video"], self._total_bytes - missing_bytes):
            self._disk_error = None
        else:
            self._disk_error = (
                f"under {RESERVE_BYTES / 1e6:.0f} MB are free in {self._directory}, "
                "so no new photos are stored; free some disk space"
            )

    def _write_image(self, request: _WriteRequest) -> None:
        entry = request.entry
        path = self._directory / entry.file
        if isinstance(entry, PhotoEntry):
            content = encode_photo(request.image_bgr, request.masks, JPEG_QUALITY)
        else:
            parameters = (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY)
            content = cv2.imencode(".jpg", request.image_bgr, parameters)[1].tobytes()
        self._check_disk()
        limit_bytes = self._quota_bytes - len(content)
        if self._disk_error or limit_bytes < 0:
            return
        evictable = EVICTION_ORDER if isinstance(entry, PhotoEntry) else ["video"]
        # An evicted video segment must not restart under the offsets of its earlier frames.
        if not self._evict_files(evictable, limit_bytes) or path in self._evicted_paths:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            start = file.tell()
            file.write(content)
        self._file_sizes[_get_category(path)][path] = start + len(content)
        self._total_bytes += len(content)
        if isinstance(entry, FrameEntry):
            entry = replace(entry, start=start, length=len(content))
        self._log.append_entry(entry.at_s, entry)

    def _evict_files(self, categories: Sequence[str], limit_bytes: float) -> bool:
        """Delete the oldest files of `categories`. Return whether `limit_bytes` is now kept."""
        for category in categories:
            sizes = self._file_sizes[category]
            while self._total_bytes > limit_bytes and sizes:
                oldest_path = next(iter(sizes))
                self._total_bytes -= sizes.pop(oldest_path)
                oldest_path.unlink(missing_ok=True)
                self._evicted_paths.append(oldest_path)
        return self._total_bytes <= limit_bytes


def _get_category(path: Path) -> str:
    if path.suffix == ".mjpeg":
        return "video"
    return "flag" if path.parent.name == "flag" else "photo"
