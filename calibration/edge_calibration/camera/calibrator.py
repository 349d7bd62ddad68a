"""Run each camera calibration: read its frames, fit its config values and plot the result."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib.figure import Figure

from edge.arrays import Image
from edge.camera.live import read_live_frames
from edge.camera.recordings import read_recorded_frames
from edge.config import is_live, read_config
from edge.errors import EdgeError
from edge.files.atomic import write_atomically
from edge.imaging.reader import IMAGE_SUFFIXES, read_image
from edge.perception.undistort import undistort_image
from edge.web.flash import FlashPage
from edge_calibration.camera import optics
from edge_calibration.camera.config_file import update_camera_config
from edge_calibration.camera.delay import LAGS_S, measure_delay
from edge_calibration.camera.geometry import measure_drive

Values = dict[str, Any]
PAGE_TIMEOUT_S = 300.0
SETTLE_S = 3.0  # frames are discarded while the screen is positioned and the stream's buffer drains
log = logging.getLogger("edge.calibrate")


def write_board(path: Path) -> None:
    if path.exists():
        raise EdgeError(f"{path}: exists already; it was not overwritten")
    write_atomically(path, cv2.imencode(".png", optics.draw_board())[1].tobytes())


class CameraCalibrator:
    def __init__(self, path: Path, name: str | None, duration_s: float, figure_path: Path) -> None:
        self._config_path = path
        self._duration_s = duration_s
        self._figure_path = figure_path
        self._config = read_config(path)
        matches = [camera for camera in self._config.cameras if name in (None, camera.name)]
        if len(matches) != 1:
            names = ", ".join(camera.name for camera in self._config.cameras)
            raise EdgeError(f"{path}: choose a camera with --camera; it has {names}")
        self.camera = matches[0]

    def save_values(self, values: Values) -> None:
        update_camera_config(self._config_path, self.camera.name, values)

    def fit_geometry(self, source: str, kmh: float | None) -> Values:
        if kmh is None:
            raise EdgeError("give the drive's speed with --kmh")
        frames = (
            (at_s, undistort_image(self.camera, frame)) for at_s, frame in self._read_frames(source)
        )
        geometry = measure_drive(frames, kmh / 3.6)
        figure, (frame_axes, histogram_axes) = _create_panels()
        height, width = geometry.frame_bgr.shape[:2]
        frame_axes.imshow(geometry.frame_bgr[..., ::-1])
        vectors = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
        direction_x, direction_y = vectors[geometry.scene_moves]
        frame_axes.arrow(
            width / 2,
            height / 2,
            direction_x * width / 5,
            direction_y * height / 5,
            width=6,
            color="magenta",
        )
        frame_axes.set_title(
            f"{geometry.view_length_m:.2f} m of row, moving {geometry.scene_moves}"
        )
        histogram_axes.hist(geometry.views_per_s, 80, (0, 2 * geometry.near_views_per_s))
        histogram_axes.axvline(geometry.near_views_per_s, color="magenta", label="the near row")
        histogram_axes.set(xlabel="view lengths per second", ylabel="matched features")
        histogram_axes.legend()
        figure.savefig(self._figure_path)
        return {
            "view_length_m": round(geometry.view_length_m, 3),
            "scene_moves": geometry.scene_moves,
        }

    def fit_lens(self, source: str) -> Values:
        lens, error_px, board_bgr = optics.fit_lens(
            frame for _, frame in self._read_frames(source, 0.5)
        )
        self._plot_correction(
            board_bgr, {"lens": tuple(lens)}, f"straightened, to {error_px:.2f} pixels"
        )
        return {"lens": lens}

    def fit_colour(self, source: str) -> Values:
        image_bgr = None
        for _, image_bgr in self._read_frames(source, 0.5):  # noqa: B007  # the last frame's exposure is stable
            pass
        if image_bgr is None:
            raise EdgeError(f"{source}: no photo could be read")
        gains = optics.fit_colour_gains(image_bgr)
        self._plot_correction(image_bgr, {"colour_gains": tuple(gains)}, "balanced")
        return {"colour_gains": gains}

    def fit_delay(self) -> Values:
        with FlashPage(self._config) as page:
            log.info("Open %s, and hold the screen in the camera's view.", page.url)
            if not page.opened.wait(PAGE_TIMEOUT_S):
                raise EdgeError(f"the page was not opened within {PAGE_TIMEOUT_S:g} s")
            start_s = time.monotonic() + SETTLE_S
            frames = self._read_frames("live", duration_s=SETTLE_S + self._duration_s)
            estimate = measure_delay(frame for frame in frames if frame[0] >= start_s)
        figure = Figure((7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(LAGS_S, estimate.correlations)
        axes.axvline(estimate.delay_s, color="magenta")
        axes.set(
            xlabel="delay, s", ylabel="correlation with the page", title=f"{estimate.delay_s:.3f} s"
        )
        figure.savefig(self._figure_path)
        return {"delay_s": round(estimate.delay_s, 3)}

    def _read_frames(
        self, source: str, interval_s: float = 0, duration_s: float = 0
    ) -> Iterator[tuple[float, Image]]:
        frames: Iterator[tuple[float, Image | Exception]]
        if source == "live":
            if not is_live(self.camera.source):
                raise EdgeError(f"camera {self.camera.name} is a recording, not a live camera")
            end_s = time.monotonic() + (duration_s or self._duration_s)
            arrivals = ((time.monotonic(), frame) for frame in read_live_frames(self.camera))
            frames = takewhile(lambda arrival: arrival[0] < end_s, arrivals)
        elif Path(source).suffix.lower() in IMAGE_SUFFIXES:
            frames = iter([(0.0, read_image(Path(source)))])
        else:
            frames = read_recorded_frames(Path(source), self.camera.folder_fps)
            if Path(source).is_dir():
                interval_s = 0
        next_frame_s = -np.inf
        for at_s, frame in frames:
            if at_s >= next_frame_s and not isinstance(frame, Exception):
                next_frame_s = at_s + interval_s
                yield at_s, frame

    def _plot_correction(self, image_bgr: Image, values: Values, title: str) -> None:
        figure, panels = _create_panels()
        after_bgr = undistort_image(self.camera.model_copy(update=values), image_bgr)
        for axes, panel_bgr, name in zip(
            panels, (image_bgr, after_bgr), ("as filmed", title), strict=True
        ):
            axes.imshow(panel_bgr[..., ::-1])
            axes.set_title(name)
        figure.savefig(self._figure_path)


def _create_panels() -> tuple[Figure, Any]:
    figure = Figure((12, 4.5), layout="constrained")
    return figure, figure.subplots(1, 2)
