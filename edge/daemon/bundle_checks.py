"""Check a bundle's results on sample frames. Probes verify only its arithmetic."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from edge.arrays import Array, Image
from edge.bundle.reader import Bundle
from edge.config import THIN_COVER, Config, is_diseased
from edge.errors import EdgeError
from edge.field.log_images import list_log_images
from edge.field.maps.runs import find_log_files
from edge.field.recorded import open_log
from edge.imaging.quality import detect_image_fault
from edge.imaging.reader import ImageReadError
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import Model, load_model
from edge.perception.cell_readers import create_cell_reader
from edge.synthetic.rows import RowLayout, SyntheticRow

MAX_DRIVE_FRAMES = 40
MAX_SECOND_STAGE_CROPS = 4  # of each sample; a transformer takes a CPU 0.4 s for one
CELL_GRID = (10, 2)  # along and across the travel: about the cells that control decides on
MIN_FOLIAGE_CELLS = 10  # fewer give no verdict
ALL_DISEASED_PCT = 90.0


@dataclass(frozen=True)
class FrameSample:
    description: str
    images: Sequence[Image]
    is_cropped: bool = False  # the images are square crops, for a second stage

    def crop_centres(self) -> FrameSample:
        """Return the central squares of a few of the frames."""
        crops = []
        for image_bgr in self.images[:: math.ceil(len(self.images) / MAX_SECOND_STAGE_CROPS)]:
            side = min(image_bgr.shape[:2])
            top, left = ((length - side) // 2 for length in image_bgr.shape[:2])
            crops.append(image_bgr[top : top + side, left : left + side])
        return FrameSample(self.description, crops, is_cropped=True)


@dataclass(frozen=True)
class CellVerdicts:
    """What control would conclude for each cell of each frame of a sample."""

    is_foliage: Array
    is_gap: Array  # a cell with thin foliage is neither
    is_diseased: Array
    frame_time_s: float  # the shortest, which other processes have disturbed least

    @property
    def diseased_pct(self) -> float | None:
        """The diseased percentage of the foliage cells, or None if there are too few."""
        if self.is_foliage.sum() < MIN_FOLIAGE_CELLS:
            return None
        return 100 * float(self.is_diseased[self.is_foliage].mean())


def load_configured_model(bundle: Bundle, config: Config) -> Model:
    settings = config.inference
    batch_size = len(config.cameras)
    return load_model(bundle, settings.runtime, settings.precision, settings.threads, batch_size)


def find_second_stage_faults(
    model: Model, second_model: Model, config: Config, samples: Sequence[FrameSample]
) -> Iterator[str]:
    """Describe how `second_model` would confirm every suspicion of `model`, or clear every one."""
    crops = [sample.crop_centres() for sample in samples]
    percentages = measure_diseased_foliage(second_model, config, crops)
    if is_all_foliage_diseased(percentages):
        yield f"its second stage {describe_diseased_foliage(percentages)}"
    if is_drawn_disease_missed(second_model, model, config, is_cropped=True):
        yield "its second stage finds no disease on a drawn mildewed row, where the first does"


def is_drawn_disease_missed(
    model: Model, reference_model: Model, config: Config, is_cropped: bool = False
) -> bool:
    """Return whether a segmenter sees no lesions on a drawn row where `reference_model` does."""
    if model.manifest.task != "segmentation":
        return False  # the drawn lesions belong to none of a classifier's classes
    sample = draw_diseased_sample()
    verdicts = compute_verdicts(model, config, sample.crop_centres() if is_cropped else sample)
    if verdicts.diseased_pct != 0:
        return False
    return (compute_verdicts(reference_model, config, sample).diseased_pct or 0) >= 50


def draw_healthy_sample() -> FrameSample:
    row = SyntheticRow(RowLayout(3.0))
    return FrameSample(
        "a drawn healthy row", [row.render_view(start_m)[0] for start_m in (0.0, 1.5)]
    )


def draw_diseased_sample() -> FrameSample:
    row = SyntheticRow(RowLayout(3.0, mildew=((0.0, 3.0),)))
    return FrameSample(
        "a drawn mildewed row", [row.render_view(start_m)[0] for start_m in (0.0, 1.5)]
    )


def read_drive_sample(path: Path) -> FrameSample | None:
    """Sample the log at `path`, or the newest log in that directory that has usable images."""
    with suppress(EdgeError, OSError):  # no logs yet
        log_paths = sorted(find_log_files([path]), key=lambda log_path: -log_path.stat().st_mtime)
        for log_path in log_paths:
            with suppress(EdgeError):  # a damaged log
                if images := _read_log_images(log_path):
                    return FrameSample(f"{len(images)} frames of {log_path.name}", images)
    return None


def _read_log_images(path: Path) -> list[Image]:
    with open_log(path) as log:
        log_images = list_log_images(log)
    count = min(len(log_images), MAX_DRIVE_FRAMES)
    images = []
    for index in range(count):
        with suppress(ImageReadError):
            image_bgr = log_images[index * len(log_images) // count].read_image()
            if not detect_image_fault(resize_antialiased(image_bgr, (320, 512))):
                images.append(image_bgr)
    return images


def compute_verdicts(model: Model, config: Config, sample: FrameSample) -> CellVerdicts:
    reader = create_cell_reader(model)
    cells = []
    frame_times_s = []
    for image_bgr in sample.images:
        inputs = model.manifest.inputs
        size = inputs.photo if sample.is_cropped else inputs.get_frame_input_size(image_bgr.shape)
        network = model.network(size)
        started_s = time.perf_counter()
        outputs = network.run(resize_antialiased(image_bgr, size))
        maps = reader.compute_maps(reader.read_cells(outputs))
        frame_times_s.append(time.perf_counter() - started_s)
        areas = maps.foliage, reader.get_diseased_areas(maps)
        cells.append([cv2.resize(area, CELL_GRID, interpolation=cv2.INTER_AREA) for area in areas])
    cover, diseased = np.swapaxes(cells, 0, 1)
    disease_pct = config.control.disease_pct or model.manifest.thresholds.disease_pct
    return CellVerdicts(
        cover >= THIN_COVER,
        cover < config.control.gap_cover,
        is_diseased(diseased, cover, disease_pct),
        min(frame_times_s),
    )


def measure_diseased_foliage(
    model: Model, config: Config, samples: Sequence[FrameSample]
) -> dict[str, float]:
    """Return the diseased percentage of each sample in which `model` finds foliage."""
    percentages = {
        sample.description: compute_verdicts(model, config, sample).diseased_pct
        for sample in samples
    }
    return {description: pct for description, pct in percentages.items() if pct is not None}


def is_all_foliage_diseased(percentages: dict[str, float]) -> bool:
    """One sample is no proof: a drive may be all diseased, and a drawn row of another crop."""
    return bool(percentages) and min(percentages.values()) >= ALL_DISEASED_PCT


def describe_diseased_foliage(percentages: dict[str, float]) -> str:
    parts = [f"{pct:.0f}% of {description}" for description, pct in percentages.items()]
    return f"calls diseased {', and '.join(parts)}"
