"""The work left in `edge label` after the model's draft: `python benchmarks/labelling.py DATA`.

A simulated user corrects each connected error of a draft with one stroke or polygon, skips the
small ones, and accepts. The public masks of the `val` splits are the truth.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from edge.arrays import Grid
from edge.cli.output import print_table
from edge.datasets.indexing import list_masked_images
from edge.datasets.label_map import UNLABELLED
from edge.datasets.label_masks import BITS, Channel
from edge.files.tables import Row
from edge.inference.model import Model, load_photo_model
from edge.web.label_store import LabelStore

# Each set's labelled channel, its value in the set's masks, and the smallest error to correct, as
# a fraction of the frame.
SETS: tuple[tuple[str, Channel, int, float], ...] = (
    ("vineyard_apulia", "foliage", 1, 0.005),
    ("vineyard_canopy", "foliage", 1, 0.005),
    ("downy_canopy_masks", "lesion", 2, 0.0005),
)


def find_errors(draft: Grid, truth: Grid, min_fraction: float) -> list[Grid]:
    """Return the mask of each connected region to paint or to erase."""
    errors = []
    for difference in (truth & ~draft, draft & ~truth):
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(difference.astype(np.uint8))
        is_large = statistics[1:, cv2.CC_STAT_AREA] >= min_fraction * truth.size
        errors += [labels == index + 1 for index in np.flatnonzero(is_large)]
    return errors


def compute_iou(first: Grid, second: Grid) -> float:
    return float(((first & second).sum() + 1) / ((first | second).sum() + 1))


def label_frame(
    model: Model, path: Path, mask: Grid, channel: Channel, value: int, min_fraction: float
) -> dict[str, float]:
    """Correct and accept one frame through the editor's store, and time its requests."""
    store = LabelStore(model, "canopy")
    started_s = time.process_time()
    state = store.load_label(path)
    draft_cpu_s = time.process_time() - started_s
    draft = state.label.get_mask(channel)
    mask = cv2.resize(mask, draft.shape[::-1], interpolation=cv2.INTER_NEAREST)
    truth = np.where(mask == UNLABELLED, draft, mask >= value)
    errors = find_errors(draft, truth, min_fraction)
    label = state.label
    for error in errors:
        label = replace(label, bit_mask=label.bit_mask ^ (error * np.uint8(BITS[channel])))
    started_s = time.process_time()
    state = store.save_label(
        path, state.revision, "canopy", "done", label.bit_mask, label.labelled_channels
    )
    return {
        "strokes": len(errors),
        "draft_iou": compute_iou(draft, truth),
        "final_iou": compute_iou(state.label.get_mask(channel), truth),
        "draft_cpu_s": draft_cpu_s,
        "save_cpu_s": time.process_time() - started_s,
    }


def measure_set(
    model: Model, source: Path, channel: Channel, value: int, min_fraction: float
) -> Row:
    """Return the medians over the frames of `source`."""
    frames = []
    with tempfile.TemporaryDirectory() as directory:
        for image in list_masked_images(source):
            path = Path(shutil.copy(image.path, directory))
            frames.append(
                label_frame(model, path, image.read_index_mask(), channel, value, min_fraction)
            )
    medians = {
        key: round(float(np.median([frame[key] for frame in frames])), 2) for key in frames[0]
    }
    most_strokes = max(frame["strokes"] for frame in frames)
    return {"set": source.parent.name, "frames": len(frames), **medians, "most": most_strokes}


if __name__ == "__main__":
    bundle_path = Path(sys.argv[2]) if len(sys.argv) > 2 else None
    starter = load_photo_model(bundle_path, "grape", threads=1)
    print_table(
        measure_set(starter, Path(sys.argv[1], name, "val"), channel, value, min_fraction)
        for name, channel, value, min_fraction in SETS
    )
