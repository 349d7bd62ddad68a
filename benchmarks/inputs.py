"""Synthetic inputs of any size for the benchmarks."""

from __future__ import annotations

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for its synthetic leaves and logs

PHONE_IMAGE_SIZE = (4032, 3024)
MAX_DISTINCT_IMAGES = 100
CLASS_NAMES = ("healthy", "early_blight", "late_blight", "leaf_mold", "target_spot")


class InputFactory:
    """Write each input once, under `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._output_numbers = count()

    def create_output_path(self, suffix: str = "") -> Path:
        return self._directory / f"output-{next(self._output_numbers)}{suffix}"

    def write_small_photos(self, photo_count: int) -> Path:
        return write_images(self._directory / f"small-{photo_count}", photo_count)

    def write_phone_photos(self, photo_count: int) -> Path:
        return write_images(self._directory / f"phone-{photo_count}", photo_count, PHONE_IMAGE_SIZE)

    def write_class_set(self, photo_count: int) -> Path:
        directory = self._directory / f"classes-{photo_count}"
        for index, name in enumerate(CLASS_NAMES):
            write_images(directory / name, photo_count // len(CLASS_NAMES), lesion_count=5 * index)
        return directory

    def write_video(self, seconds: int) -> Path:
        path = self._directory / f"{seconds}.mp4"
        return path if path.exists() else write_video(path, seconds, 15)

    def write_log(self, minutes: int) -> Path:
        path = self._directory / f"{minutes}.sqlite"
        return path if path.exists() else write_field_log(path, minutes / 60)

    def write_scores(self, leaf_count: int) -> Path:
        """Write a trial of ten treatments in four blocks."""
        rng = np.random.default_rng(0)
        lines = ["treatment,block,plot,severity_pct"]
        for index in range(leaf_count):
            block, treatment = divmod(index % 40, 10)
            lines.append(
                f"{treatment},{block},{index % 40},{rng.uniform(0, 50 - 4 * treatment):.1f}"
            )
        path = self._directory / f"{leaf_count}.csv"
        path.write_text("\n".join(lines))
        return path


def write_images(
    directory: Path, image_count: int, size: tuple[int, int] = (224, 224), lesion_count: int = 8
) -> Path:
    """Write JPEGs with sensor noise, so that they decode as slowly as real ones."""
    from support.synthetic_leaves import draw_vine_leaf

    if not directory.exists():
        directory.mkdir(parents=True)
        distinct_count = MAX_DISTINCT_IMAGES if max(size) < 1000 else 2
        for index in range(image_count):
            if index >= distinct_count:
                os.link(directory / f"{index % distinct_count}.jpg", directory / f"{index}.jpg")
                continue
            image = cv2.resize(
                draw_vine_leaf(lesion_count, 1000 * lesion_count + index, min(*size, 600)), size
            )
            noise = np.random.default_rng(index).integers(-7, 8, (*image.shape[:2], 1), np.int16)
            noisy = (image + noise).clip(0, 255).astype(np.uint8)
            cv2.imwrite(str(directory / f"{index}.jpg"), noisy, (cv2.IMWRITE_JPEG_QUALITY, 90))
    return directory


def write_video(path: Path, seconds: float, fps: int) -> Path:
    """Write the drawn row as H.264 at 1280×720, with noise."""
    from edge.synthetic.rows import RowLayout, SyntheticRow

    SyntheticRow(RowLayout(7.0, gaps=((2.5, 4.0),), mildew=((4.5, 6.0),))).write_video(
        path.with_suffix(".avi"), 1.5, fps
    )
    command = ["ffmpeg", "-v", "error", "-stream_loop", "-1", "-i", str(path.with_suffix(".avi"))]
    command += ["-t", str(seconds), "-vf", "scale=1280:720,noise=alls=6:allf=t"]
    command += ["-preset", "superfast", "-b:v", "4M", "-pix_fmt", "yuv420p", str(path)]
    subprocess.run(command, check=True)
    return path


def write_field_log(path: Path, hours: float) -> Path:
    """Write a log of four sections, two cameras at 15 frames a second, and 10 Hz fixes and flows.

    One lap of two rows is driven through the controller, and repeated further east.
    """
    import json

    from support.synthetic_logs import (
        PLANE,
        SPEED_M_S,
        TURN_M,
        create_machine_config,
        generate_drive_entries,
        write_log,
    )

    from edge.field.entries import to_row
    from edge.field.log import FORMAT_VERSION

    base_config = create_machine_config()
    cameras = [
        dict(base_config.cameras[0]) | {"name": side, "scene_moves": side}
        for side in ("left", "right")
    ]
    sections = [
        dict(section) | {"name": f"{camera['name']}-{section.name}", "camera": camera["name"]}
        for camera in cameras
        for section in base_config.sections
    ]
    config = create_machine_config(cameras=cameras, sections=sections)
    row_m = 101.0
    lap_s = 2 * (row_m + TURN_M) / SPEED_M_S
    entries = generate_drive_entries(config, lap_s, row_m, master_off=(50, 55), fps=15)
    lap = [to_row(at_s, _convert_to_class_evidence(entry)) for at_s, entry in entries]
    east_deg = 4 * TURN_M / np.pi / PLANE.lon_m

    def generate_rows() -> Iterator[tuple[Any, ...]]:
        for lap_index in range(math.ceil(3600 * hours / lap_s)):
            for index, (at_s, kind, text, evidence) in enumerate(lap):
                if at_s + lap_index * lap_s > 3600 * hours:
                    return
                if kind == "ClassEvidence":
                    head, rest = text.split('"captured_s": ')
                    text = f'{head}"captured_s": {at_s + lap_index * lap_s},{rest.split(",", 1)[1]}'
                elif kind == "SpeedReading":
                    fields = json.loads(text)
                    text = json.dumps(fields | {"lon": fields["lon"] + lap_index * east_deg})
                elif kind == "Command":  # a real speed, and so each flow, changes at every fix
                    text = text.replace(
                        '"kmh":5.4', f'"kmh":5.4{(index // 20 + lap_index * 997) % 9973:05d}'
                    )
                yield at_s + lap_index * lap_s, kind, text, evidence

    return write_log(path, config, generate_rows(), version=FORMAT_VERSION)


def _convert_to_class_evidence(entry: Any) -> Any:
    """Return a FrameEvidence in the form that the daemon logs, and any other entry as it is."""
    from edge.control.events import ClassEvidence, FrameEvidence
    from edge.perception.symptoms import DiseaseClasses, create_symptoms

    if not isinstance(entry, FrameEvidence):
        return entry
    classes = DiseaseClasses(("downy_mildew", "other"), ("downy_mildew",), 2, 1.0)
    areas = entry.evidence[..., 2].ravel()
    indices = np.flatnonzero(areas)
    symptoms = create_symptoms(classes, indices, areas[indices], np.array([1, 0]))
    canopy = entry.evidence[..., :2]
    return ClassEvidence(entry.at_s, entry.camera, entry.captured_s, canopy, symptoms)
