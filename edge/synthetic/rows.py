"""Render a synthetic vine row with gaps and mildew at known positions."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from edge.arrays import Array, Grid, Image
from edge.datasets.indexing import LEAF, LESION
from edge.errors import EdgeError

Span = tuple[float, float]  # start and end, in metres along the row
DRAWN_ROWS = "drawn rows"  # the name of this set in a manifest's training data
FRAME_HEIGHT = 384
FRAME_WIDTH = 640
VIEW_LENGTH_M = 1.0
PX_PER_M = FRAME_WIDTH / VIEW_LENGTH_M
PARALLAX = 0.2  # the far row's image speed, relative to the near row's


@dataclass(frozen=True)
class RowLayout:
    length_m: float
    gaps: tuple[Span, ...] = ()
    mildew: tuple[Span, ...] = ()


class SyntheticRow:
    """The near row as one long strip, in front of a far row, grass and sky."""

    def __init__(self, layout: RowLayout, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self.layout = layout
        width = round(layout.length_m * PX_PER_M)
        self._background_bgr = _draw_landscape(rng, FRAME_WIDTH + round(width * PARALLAX))
        self._foreground_bgra = np.zeros((FRAME_HEIGHT, width, 4), np.uint8)
        self._mask = np.zeros((FRAME_HEIGHT, width), np.uint8)
        self._draw_trellis(rng)
        self._draw_leaves(rng)

    def render_view(self, start_m: float) -> tuple[Image, Grid]:
        """Return the frame whose left edge is at `start_m`, and its mask of LEAF and LESION."""
        left = min(round(start_m * PX_PER_M), self._mask.shape[1] - FRAME_WIDTH)
        foreground_bgra = self._foreground_bgra[:, left : left + FRAME_WIDTH]
        frame = self._background_bgr[:, round(left * PARALLAX) :][:, :FRAME_WIDTH].copy()
        cv2.copyTo(foreground_bgra[..., :3], foreground_bgra[..., 3], frame)
        return cv2.GaussianBlur(frame, (3, 3), 0.7), self._mask[:, left : left + FRAME_WIDTH]

    def write_video(self, path: Path, speed_m_s: float, fps: float = 15.0) -> None:
        """Write the drive along the row as an `.avi` video. The scene moves left."""
        writer = cv2.VideoWriter(
            str(path), cv2.VideoWriter.fourcc(*"MJPG"), fps, (FRAME_WIDTH, FRAME_HEIGHT)
        )
        if not writer.isOpened():
            raise EdgeError(f"{path}: cannot open an MJPEG video for writing")
        for start_m in np.arange(0, self.layout.length_m - VIEW_LENGTH_M + 1e-6, speed_m_s / fps):
            writer.write(self.render_view(float(start_m))[0])
        writer.release()

    def _draw_trellis(self, rng: Generator) -> None:
        width = self._mask.shape[1]
        for height_fraction in (0.15, 0.45, 0.8):
            y = round(FRAME_HEIGHT * height_fraction)
            cv2.line(self._foreground_bgra, (0, y), (width, y), (120, 120, 120, 255), 1)
        for x in range(rng.integers(500), width, round(1.1 * PX_PER_M)):
            wood_bgra = (*(np.array([50, 70, 95]) * rng.uniform(0.6, 1.4)), 255)
            top = FRAME_HEIGHT // 2 if _is_within_spans(x / PX_PER_M, self.layout.gaps) else 0
            cv2.line(
                self._foreground_bgra,
                (x, FRAME_HEIGHT),
                (x + int(rng.integers(-25, 25)), top),
                wood_bgra,
                14,
            )

    def _draw_leaves(self, rng: Generator) -> None:
        leaf_count = round(self.layout.length_m * rng.uniform(90, 130))
        green_bgr = np.array([rng.uniform(30, 70), rng.uniform(115, 160), rng.uniform(45, 90)])
        for brightness in np.linspace(
            0.45, 1.1, leaf_count
        ):  # leaves drawn first lie deeper, in shade
            radius = rng.uniform(26, 46)
            x = rng.uniform(0, self._mask.shape[1])
            y = rng.uniform(0.03, 0.78) * FRAME_HEIGHT
            ends_m = ((x - radius) / PX_PER_M, (x + radius) / PX_PER_M)
            if any(_is_within_spans(end_m, self.layout.gaps) for end_m in ends_m):
                continue
            is_diseased = all(_is_within_spans(end_m, self.layout.mildew) for end_m in ends_m)
            colour_bgr = green_bgr * brightness * rng.uniform(0.88, 1.12, 3)
            spot_count = int(rng.integers(2, 7)) if is_diseased else 0
            sprite, mask = _draw_leaf(rng, radius, colour_bgr, spot_count)
            self._paste_sprite(sprite, mask, x, y)

    def _paste_sprite(self, sprite: Image, mask: Grid, x: float, y: float) -> None:
        top = round(y) - len(mask) // 2
        left = round(x) - len(mask) // 2
        canvas_slice = np.s_[max(top, 0) : top + len(mask), max(left, 0) : left + len(mask)]
        height, width = self._mask[canvas_slice].shape
        sprite_slice = np.s_[
            max(-top, 0) : max(-top, 0) + height, max(-left, 0) : max(-left, 0) + width
        ]
        np.copyto(
            self._foreground_bgra[canvas_slice],
            sprite[sprite_slice],
            where=mask[sprite_slice][..., None] > 0,
        )
        np.copyto(self._mask[canvas_slice], mask[sprite_slice], where=mask[sprite_slice] > 0)


def _is_within_spans(at_m: float, spans: tuple[Span, ...]) -> bool:
    return any(start <= at_m <= end for start, end in spans)


def _draw_leaf(
    rng: Generator, radius: float, colour_bgr: Array, spot_count: int
) -> tuple[Image, Grid]:
    """Return a BGRA sprite of a five-lobed leaf with veins and oil spots, and its mask."""
    centre = int(radius) + 2
    size = 2 * centre + 1
    heading = rng.normal(np.pi / 2, 0.7)

    def compute_points(angles: Array, distances: Array | float) -> Array:
        offsets = distances * np.array([np.cos(angles + heading), np.sin(angles + heading)])
        return np.asarray(centre + offsets.T, np.int32)

    angles = np.linspace(-np.pi, np.pi, 72)
    lobes = 0.72 + 0.13 * np.cos(5 * angles) + 0.1 * np.cos(angles) + 0.05 * np.cos(35 * angles)
    outline = compute_points(angles, radius * lobes)
    mask = cv2.fillPoly(np.zeros((size, size), np.uint8), [outline], LEAF)
    sprite = np.full((size, size, 3), colour_bgr, np.float32)
    for tip in compute_points(np.arange(-2, 3) * 0.4 * np.pi, 0.75 * radius):
        cv2.line(sprite, (centre, centre), tip.tolist(), (colour_bgr * 1.25).tolist(), 1)
    spot_mask = np.zeros_like(mask)
    for spot in compute_points(
        rng.uniform(-np.pi, np.pi, spot_count), rng.uniform(0, 0.6 * radius, spot_count)
    ):
        cv2.circle(spot_mask, spot.tolist(), round(radius * rng.uniform(0.1, 0.22)), 1, cv2.FILLED)
    sprite[spot_mask > 0] = colour_bgr[1] * np.array([0.45, 1.35, 1.45])
    mask[(spot_mask > 0) & (mask > 0)] = LESION
    cv2.polylines(sprite, [outline], True, (colour_bgr * 0.7).tolist(), 2)
    illumination = cv2.resize(
        rng.uniform(0.8, 1.2, (3, 3)), (size, size), interpolation=cv2.INTER_CUBIC
    )
    shaded = np.clip(sprite * illumination[..., None], 0, 255).astype(np.uint8)
    return cv2.cvtColor(shaded, cv2.COLOR_BGR2BGRA), mask


def _draw_landscape(rng: Generator, width: int) -> Image:
    def generate_noise(size_px: int) -> Grid:
        noise = rng.standard_normal((FRAME_HEIGHT // size_px, width // size_px), dtype=np.float32)
        return cv2.resize(noise, (width, FRAME_HEIGHT), interpolation=cv2.INTER_CUBIC)

    depth_fraction = np.linspace(0, 1, FRAME_HEIGHT, dtype=np.float32)[
        :, None
    ] + 0.015 * generate_noise(16)
    horizon = rng.uniform(0.3, 0.5)
    zone = np.digitize(depth_fraction, [horizon, horizon + 0.22, 0.93])
    sky = (245, 225, 200)
    far_row = (85, 120, 85)
    grass = (85, 155, 125)
    soil = (85, 115, 140)
    colours = np.array([sky, far_row, grass, soil]) * rng.uniform(0.9, 1.1, (4, 3))
    texture = 1 + np.array([0.005, 0.13, 0.06, 0.08])[zone] * (
        generate_noise(3) + 0.6 * generate_noise(9)
    )
    return np.clip(colours[zone] * texture[..., None], 0, 255).astype(np.uint8)
