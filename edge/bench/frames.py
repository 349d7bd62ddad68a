"""The frames and videos that the benchmarks run on."""

from __future__ import annotations

from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from edge.arrays import Image
from edge.camera.recordings import read_recorded_frames
from edge.config import Camera
from edge.errors import EdgeError
from edge.synthetic.rows import VIEW_LENGTH_M, RowLayout, SyntheticRow

FPS = 30
FRAME_COUNT = 60
FRAME_SIZE = (1280, 720)
FRAME_STEP_M = 0.2
ROW = RowLayout(15.0, gaps=((2.5, 5.5), (11.0, 12.5)), mildew=((7.5, 9.5),))
# Disease is rarely out of view for long, so the second stage has work in any short window.
VIDEO_ROW = RowLayout(6.0, gaps=((2.5, 3.7),), mildew=((0.8, 1.8), (4.2, 5.2)))


def load_bench_frames(source: Path | None) -> list[Image]:
    """Return the first frames of the recording `source`, or frames of the drawn row."""
    if source is None:
        row = SyntheticRow(ROW)
        views = (row.render_view(FRAME_STEP_M * index)[0] for index in range(FRAME_COUNT))
        return [cv2.resize(view, FRAME_SIZE) for view in views]
    frames = [frame for _, frame in islice(read_recorded_frames(source, 1), FRAME_COUNT)]
    if errors := [frame for frame in frames if isinstance(frame, Exception)]:
        raise errors[0]
    return [frame for frame in frames if not isinstance(frame, Exception)]


def write_bench_video(directory: Path, camera: Camera, kmh: float, seconds: float) -> Path:
    """Write the drawn row as `camera` would film it, unless `directory` has that video already."""
    width, height = camera.resolution
    views_per_s = kmh / 3.6 / camera.view_length_m
    path = directory / f"{width}x{height}-{camera.scene_moves}-{views_per_s}-{seconds}.mp4"
    if path.exists():
        return path
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), FPS, camera.resolution)
    if not writer.isOpened():
        raise EdgeError(f"{path}: OpenCV cannot write an MPEG-4 video here; give --source")
    is_vertical = camera.scene_moves in ("up", "down")
    row = _draw_video_row(views_per_s * seconds * VIEW_LENGTH_M)
    for at_s in np.arange(0, seconds, 1 / FPS).tolist():
        view = row.render_view(at_s * views_per_s * VIEW_LENGTH_M)[0]
        frame = cv2.resize(view, (height, width) if is_vertical else (width, height))
        if camera.scene_moves in ("right", "down"):
            frame = cv2.flip(frame, 1)
        writer.write(cv2.transpose(frame) if is_vertical else frame)
    writer.release()
    return path


def _draw_video_row(distance_m: float) -> SyntheticRow:
    """Repeat the gaps and the mildew of VIDEO_ROW over `distance_m`."""
    offsets_m = np.arange(0, distance_m + VIEW_LENGTH_M, VIDEO_ROW.length_m).tolist()
    gaps, mildew = (
        tuple((start + offset, end + offset) for offset in offsets_m for start, end in spans)
        for spans in (VIDEO_ROW.gaps, VIDEO_ROW.mildew)
    )
    return SyntheticRow(RowLayout(distance_m + VIEW_LENGTH_M, gaps, mildew))
