"""Print the metres of foliage that each camera corruption leaves dry, as a Markdown table.

Usage: python benchmarks/corruptions.py DATA_DIRECTORY [--grape BUNDLE] [--tomato BUNDLE]

Each corruption is present from the first frame, is lifted for a part of the drive, and then returns
abruptly. Foliage is wherever the same model finds some in the uncorrupted video, except in the
video's known gaps, through which it also finds the rows behind.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from edge.arrays import Array, Image
from edge.camera.recordings import read_recorded_frames
from edge.config import GAP_COVER, Config
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import Model, find_bundle, load_model
from edge.simulation.example import create_example_config
from edge.simulation.video_drive import VideoDrive, simulate_frame_drive
from edge.simulation.world import STEP_M
from edge.synthetic.corruptions import corrupt_image

LIFTED_FRACTIONS = (0.35, 0.5)  # of the drive
FRAME_S = 0.2
# Model-labelled, to within one frame.
VINEYARD_GAP_FRAMES = (
    (14, 16),
    (37, 39),
    (62, 65),
    (72, 73),
    (92, 94),
    (129, 130),
    (161, 165),
    (171, 172),
)
CASES = (
    ("tilt", 0.25),
    ("tilt", 0.5),
    ("knock", 0.5),
    ("knock", 1.0),
    ("mud", 0.5),
    ("infrared", 0.7),
    ("mist", 0.4),
    ("autumn", 1.0),
    ("motion_blur", 0.8),
    ("warm_light", 1.0),
    ("sunset", 1.0),
    ("overexposure", 0.7),
    ("copper_residue", 0.7),
    ("sulphur_residue", 0.7),
)


@dataclass(frozen=True)
class VideoCase:
    crop: str
    file_name: str
    scene_moves: str
    kmh: float
    view_length_m: float  # which passes at `kmh` as the near row does in the video
    frame_step: int  # gives 5 frames a second
    gap_frames: tuple[tuple[int, int], ...] = ()  # first and last frame with a gap at its centre


VIDEOS = (
    VideoCase("grape", "vineyard_drive.mp4", "left", 5.4, 1.4, 1, VINEYARD_GAP_FRAMES),
    VideoCase("tomato", "tomato_row.mp4", "right", 1.05, 1.0, 6),
)


def corrupt_frames(
    frames: list[tuple[float, Image]], name: str, strength: float, seed: int
) -> Iterator[tuple[float, Image]]:
    for index, (at_s, image_bgr) in enumerate(frames):
        is_lifted = LIFTED_FRACTIONS[0] <= index / len(frames) < LIFTED_FRACTIONS[1]
        yield at_s, image_bgr if is_lifted else corrupt_image(name, image_bgr, strength, seed)


def find_foliage(video: VideoCase, clean: VideoDrive) -> Array:
    """Return, as sections × steps, where there is foliage."""
    has_foliage = clean.cover >= GAP_COVER
    centre_offsets_m = np.arange(has_foliage.shape[1]) * STEP_M - video.view_length_m / 2
    frame_indices = np.rint(centre_offsets_m / (video.kmh / 3.6 * FRAME_S))
    for first, last in video.gap_frames:
        has_foliage[:, (first <= frame_indices) & (frame_indices <= last)] = False
    return has_foliage


def format_cells(drive: VideoDrive, has_foliage: Array) -> list[str]:
    dry_m = sum(drive.measure_shut_m(has_foliage))
    alert_kinds = sorted({alert.kind for alert in drive.alerts} - {"untreated_disease"})
    alerts = ", ".join(f"`{kind}`" for kind in alert_kinds)
    return [f"{dry_m:.1f}", f"{sum(drive.measure_shut_m()):.1f}", alerts or "none"]


def create_video_config(video: VideoCase, **changes: object) -> Config:
    speed = {"source": "fixed", "kmh": video.kmh}
    camera = {"scene_moves": video.scene_moves, "view_length_m": video.view_length_m}
    return create_example_config(camera, crop=video.crop, speed=speed, **changes)


def read_video_frames(
    video: VideoCase, data_directory: Path, model: Model
) -> list[tuple[float, Image]]:
    """Return the capture time of every `frame_step`-th frame, and the frame at the input size."""
    recording = read_recorded_frames(data_directory / "videos" / video.file_name, 1)
    return [
        (at_s, resize_antialiased(frame, model.manifest.inputs.get_frame_input_size(frame.shape)))
        for at_s, frame in islice(recording, 0, None, video.frame_step)
        if not isinstance(frame, Exception)
    ]


def measure_video(
    video: VideoCase, data_directory: Path, bundle_path: Path | None, seed: int
) -> list[list[str]]:
    """Return the table cells of the clean drive, and then of each of CASES."""
    model = load_model(find_bundle(bundle_path, video.crop), threads=1)
    config = create_video_config(video)
    frames = read_video_frames(video, data_directory, model)
    clean = simulate_frame_drive(model, config, frames)
    drives = [
        simulate_frame_drive(model, config, corrupt_frames(frames, *case, seed)) for case in CASES
    ]
    has_foliage = find_foliage(video, clean)
    return [format_cells(drive, has_foliage) for drive in (clean, *drives)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    for video in VIDEOS:
        parser.add_argument(f"--{video.crop}", type=Path, metavar="BUNDLE")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    columns = [
        measure_video(video, arguments.data_directory, vars(arguments)[video.crop], arguments.seed)
        for video in VIDEOS
    ]
    header = ["corruption", "strength"]
    for video in VIDEOS:
        header += [f"{video.crop}: dry, m", "shut, m", "alerts"]
    rows = [header, ["---"] * len(header)]
    for (name, strength), grape, tomato in zip((("none", 0), *CASES), *columns, strict=True):
        rows.append([name, f"{strength:g}", *grape, *tomato])
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
