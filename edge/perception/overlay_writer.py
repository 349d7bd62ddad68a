"""Write overlays in the inputs' own tree: a JPEG for a photo, and an MP4 for a video or log."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np

from edge.arrays import Image
from edge.errors import EdgeError
from edge.files.atomic import replace_atomically, write_atomically
from edge.imaging.transforms import resize_antialiased
from edge.perception.runner import ImageResult

TIMING_FRAME_COUNT = 12  # frames whose times set the video's frame rate
FPS_RANGE = (1.0, 120.0)


class OverlayWriter:
    def __init__(self, directory: Path, input_paths: Sequence[Path]) -> None:
        parents = [(path if path.is_dir() else path.parent).absolute() for path in input_paths]
        self._directory = directory
        self._input_root = Path(os.path.commonpath(map(os.path.normpath, parents)))
        if any(
            directory.resolve().is_relative_to(path.resolve())
            for path in input_paths
            if path.is_dir()
        ):
            raise EdgeError(f"{directory}: lies among the photos, where the next run would read it")

    def write_overlays(self, results: Iterable[ImageResult]) -> Iterator[ImageResult]:
        """Yield `results`, and write their overlays. A video appears after its last frame."""
        for path, file_results in groupby(results, key=lambda result: result.source.path):
            assert path is not None
            with ExitStack() as stack:
                videos: dict[str | None, _VideoEncoder] = {}
                for result in file_results:
                    source = result.source
                    if result.overlay_bgr is not None and source.time_s is None:
                        page = "" if source.page is None else f".{source.page}"
                        jpeg = cv2.imencode(".jpg", result.overlay_bgr)[1].tobytes()
                        write_atomically(self._get_path(path, f"{page}.overlay.jpg"), jpeg)
                    elif result.overlay_bgr is not None and source.time_s is not None:
                        if source.camera not in videos:
                            camera = re.sub(r"[^\w.-]", "_", f".{source.camera or ''}").rstrip(".")
                            video_path = self._get_path(path, f"{camera}.overlay.mp4")
                            videos[source.camera] = stack.enter_context(_open_video(video_path))
                        videos[source.camera].add_frame(result.overlay_bgr, source.time_s)
                    yield result

    def _get_path(self, input_path: Path, suffix: str) -> Path:
        name = os.path.relpath(input_path.absolute(), self._input_root)
        return self._directory / f"{name}{suffix}"


class _VideoEncoder:
    """Encodes every frame once, at the size of the first and the typical rate of the first few."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: list[tuple[float, Image]] = []
        self._writer = cv2.VideoWriter()
        self._size = (0, 0)

    def add_frame(self, frame_bgr: Image, time_s: float) -> None:
        self._pending.append((time_s, frame_bgr))
        if self._writer.isOpened() or len(self._pending) >= TIMING_FRAME_COUNT:
            self.flush()

    def flush(self) -> None:
        if self._pending and not self._writer.isOpened():
            self._open_writer()
        for _, frame_bgr in self._pending:
            self._writer.write(resize_antialiased(frame_bgr, self._size))
        self._pending.clear()

    def close(self) -> None:
        self._writer.release()

    def _open_writer(self) -> None:
        intervals_s = np.diff([time_s for time_s, _ in self._pending])
        interval_s = float(np.median(intervals_s)) if len(intervals_s) else 1.0
        fps = float(np.clip(1 / max(interval_s, 1e-6), *FPS_RANGE))
        height, width = (side + side % 2 for side in self._pending[0][1].shape[:2])
        self._size = (height, width)
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        if not self._writer.open(str(self._path), codec, round(fps, 2), (width, height)):
            raise EdgeError(f"{self._path.parent}: OpenCV cannot write an MPEG-4 video there")


@contextmanager
def _open_video(path: Path) -> Iterator[_VideoEncoder]:
    with replace_atomically(path) as temporary_path:
        encoder = _VideoEncoder(temporary_path)
        try:
            yield encoder
            encoder.flush()
        finally:
            encoder.close()
