"""Read a video or a directory of images as frames with times from its start."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import cv2

from edge.arrays import Image
from edge.errors import EdgeError
from edge.imaging.reader import ImageReadError, find_images, read_image

DEFAULT_FPS = 30.0  # for a video that states none


def read_recorded_frames(
    path: Path,
    directory_fps: float,
    select_frame: Callable[[float], bool] = lambda _: True,
    thread_count: int = 0,
) -> Iterator[tuple[float, Image | ImageReadError]]:
    """Yield the frames whose time `select_frame` accepts. An unreadable photo is a lost frame.

    Args:
        thread_count: Of the video decoder; 0 is one for each core.
    """
    if path.is_dir():
        return _iter_directory_frames(path, directory_fps, select_frame)
    return _iter_video_frames(path, select_frame, thread_count)


def _iter_directory_frames(
    directory: Path, fps: float, select_frame: Callable[[float], bool]
) -> Iterator[tuple[float, Image | ImageReadError]]:
    paths = list(find_images([directory]))
    if not paths:
        raise EdgeError(f"{directory}: no photos")
    for index, path in enumerate(paths):
        if not select_frame(index / fps):
            continue
        try:
            yield index / fps, read_image(path, min_side_px=1280)
        except ImageReadError as error:
            yield index / fps, error


def _iter_video_frames(
    path: Path, select_frame: Callable[[float], bool], thread_count: int
) -> Iterator[tuple[float, Image]]:
    if not path.exists():
        raise EdgeError(f"{path}: no such video or directory")
    if not path.stat().st_size:
        raise EdgeError(f"{path}: the file is empty")
    video = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, thread_count])
    try:
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        step_s = 1 / (video.get(cv2.CAP_PROP_FPS) or DEFAULT_FPS)
        at_s = 0.0
        for index in count():
            if not video.grab():
                break
            timestamp_s = video.get(cv2.CAP_PROP_POS_MSEC) / 1000  # a phone's frame rate varies
            at_s = timestamp_s if timestamp_s > at_s or not index else at_s + step_s
            if select_frame(at_s):
                is_retrieved, image_bgr = video.retrieve()
                if not is_retrieved:
                    break
                yield at_s, image_bgr
        if not index:
            raise EdgeError(f"{path}: not a video, or truncated")
        expected_count = video.get(cv2.CAP_PROP_FRAME_COUNT)  # an estimate in some containers
        if index < 0.9 * expected_count - 2 and at_s < 0.9 * expected_count * step_s - 1:
            raise EdgeError(
                f"{path}: truncated or damaged after {index} of {expected_count:.0f} frames"
            )
    finally:
        video.release()
