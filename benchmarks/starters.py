"""The starters' accuracy on the public sets, with 95% intervals.

    python benchmarks/starters.py DATA BUNDLE [--split val]

A bundle of either task gets that task's table. `test` is for reporting only.
"""

from __future__ import annotations

import argparse
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import cv2
import numpy as np
import shapely
from scipy.stats import binomtest, bootstrap

import edge
from edge.arrays import Grid, Image
from edge.camera.recordings import read_recorded_frames
from edge.config import GAP_COVER, Inference
from edge.datasets import indexing
from edge.evaluation import metrics
from edge.imaging.reader import find_images, read_image
from edge.imaging.transforms import resize_antialiased, resize_bilinear
from edge.inference.model import Model
from edge.perception.refinement import load_second_stage, run_both_stages
from edge.synthetic.corruptions import corrupt_image
from edge_training.data.boxes import find_boxes

Rows = Iterator[tuple[str, str]]
GAP_MIDDLE_FRAMES = (15, 38, 63, 72, 93, 129, 163, 171)  # of vineyard_drive.mp4; model-labelled
FULL_FRAME_SIZE = (1080, 1920)
SECOND_STAGE_CROP_COUNT = 2  # about what two cores afford for a metre of row at 5.4 km/h
STRENGTH_BY_LIGHT = {
    "warm_light": 1.0,
    "sunset": 1.0,
    "overexposure": 0.5,
    "copper_residue": 0.6,
    "sulphur_residue": 0.6,
}
HELD_OUT_GREENHOUSE = "greenhouse_[d-f]*"  # which the tomato recipes exclude


def format_rate(hits: Sequence[Any]) -> str:
    hit_count = int(np.sum(hits))
    low, high = binomtest(hit_count, len(hits)).proportion_ci(method="wilson")
    return f"{hit_count / len(hits):.1%} ({low:.0%} to {high:.0%}); {hit_count} of {len(hits)}"


def format_statistic(statistic: Callable[..., float], *samples: Sequence[float]) -> str:
    arrays = [np.array(sample) for sample in samples]
    low, high = bootstrap(
        arrays,
        statistic,
        paired=True,
        vectorized=False,
        n_resamples=1000,
        method="percentile",
        rng=0,
    ).confidence_interval
    return f"{statistic(*arrays):.3f} ({low:.2f} to {high:.2f})"


def read_images(*directories: Path) -> list[Image]:
    return [read_image(path) for path in find_images(directories)]


def read_masked_images(directory: Path) -> list[tuple[Image, Grid]]:
    return [image.read() for image in indexing.list_masked_images(directory)]


def vary_lights(images: Sequence[Image]) -> Iterator[tuple[str, list[Image]]]:
    for name, strength in STRENGTH_BY_LIGHT.items():
        yield (
            name,
            [corrupt_image(name, image, strength, seed) for seed, image in enumerate(images)],
        )


def grade_images(model: Model, images: Sequence[Image], canopy: bool = False) -> list[Any]:
    return [
        next(edge.grade(image, bundle=model, canopy=canopy, channel_order="bgr"))
        for image in images
    ]


def diagnose_frames(model: Model, images: Sequence[Image]) -> list[Any]:
    return [
        next(edge.diagnose(image, bundle=model, canopy=True, channel_order="bgr"))
        for image in images
    ]


def evaluate_set(model: Model, path: Path, split: str, names: Sequence[str]) -> Rows:
    report = edge.evaluate(path, bundle=model, split=split)
    intervals = report.intervals()
    for name in names:
        low, high = intervals[name]
        yield f"{path.name}: {name}", f"{report.figures[name]:.3f} ({low:.2f} to {high:.2f})"


def convert_to_daylight(image_bgr: Image, mask: Image) -> Image:
    """Brighten the plant to a mean green level of 120, and replace the night by a pale sky."""
    gain = 120 / image_bgr[..., 1][mask > 0].mean()
    sky_bgr = np.array([235, 215, 190], np.uint8)
    return np.where(mask[..., None] > 0, cv2.convertScaleAbs(image_bgr, alpha=gain), sky_bgr)


def measure_grape_frames(model: Model, data: Path, split: str) -> Rows:
    frames = read_images(data / "vineyard_sites" / split)
    results = grade_images(model, frames, canopy=True)
    is_clean = [result.status == "ok" and result.severity_pct < 2 for result in results]
    yield "vineyard_sites: ok and under 2%", format_rate(is_clean)
    for name, corrupted in vary_lights(frames):
        results = grade_images(model, corrupted, canopy=True)
        is_ok = [result.status == "ok" for result in results]
        is_raised = [result.status == "ok" and result.severity_pct >= 2 for result in results]
        yield f"  {name}: ok with 2% or more", f"{format_rate(is_raised)}; {sum(is_ok)} ok"

    pairs = read_masked_images(data / "downy_canopy_masks" / split)
    true_pct = [100 * (mask == indexing.LESION).sum() / (mask > 0).sum() for _, mask in pairs]
    for name, images in (
        ("as shot", [image for image, _ in pairs]),
        ("as daylight", [convert_to_daylight(*pair) for pair in pairs]),
    ):
        predicted_pct = [result.severity_pct or 0 for result in grade_images(model, images, True)]
        yield (
            f"downy_canopy_masks, {name}: concordance",
            f"{format_statistic(metrics.compute_concordance, predicted_pct, true_pct)}; "
            f"mean {np.mean(predicted_pct):.1f}% for {np.mean(true_pct):.1f}%",
        )
    for name in ("vineyard_apulia", "vineyard_canopy"):
        yield from evaluate_set(
            model, data / name, split, ["foliage_iou", "foliage_called_gap_pct"]
        )
    pairs = read_masked_images(data / "vineyard_apulia" / split)
    results = grade_images(model, [image for image, _ in pairs], canopy=True)
    errors = [
        100 * abs((result.canopy_cover or 0) - (mask > 0).mean())
        for result, (_, mask) in zip(results, pairs, strict=True)
    ]
    yield "vineyard_apulia: cover error, points", format_statistic(np.mean, errors)
    results = grade_images(model, read_images(data / "downy_canopy"), canopy=True)
    yield (
        "downy_canopy: severity",
        str([(result.severity_pct, result.status) for result in results]),
    )


def measure_drive_gaps(model: Model, data: Path, split: str) -> Rows:
    """Frames past 100 show the test vines, and were not trained on."""
    is_hidden = {}
    for index, (_, frame) in enumerate(read_recorded_frames(data / "videos/vineyard_drive.mp4", 1)):
        if index in GAP_MIDDLE_FRAMES and (split == "test" or index <= 100):
            size = model.manifest.inputs.frame
            mask = model.network(size).run(resize_antialiased(frame, size))["mask"]
            foliage = (
                mask[..., model.manifest.get_channel_index("foliage")]
                >= model.manifest.thresholds.leaf
            )
            cover = cv2.resize(foliage.astype(np.float32), (10, 2), interpolation=cv2.INTER_AREA)
            is_hidden[index] = (cover[:, 4:6] >= GAP_COVER).ravel()
    yield "drive: central gap cells called foliage", format_rate(np.ravel([*is_hidden.values()]))
    if unseen := [cells for index, cells in is_hidden.items() if index > 100]:
        yield "  past frame 100", format_rate(np.ravel(unseen))


def paint_spots(image_bgr: Image, centres: Grid, diameter_px: int) -> Image:
    """Paint a yellow disc at each of `centres`, which are (y, x)."""
    spots = np.zeros(image_bgr.shape[:2], np.uint8)
    for y, x in centres.tolist():
        cv2.circle(spots, (x, y), diameter_px // 2, 255, cv2.FILLED, cv2.LINE_AA)
    yellow = (image_bgr[..., 1:2] * np.array([0.5, 1.3, 1.35]) + 8).clip(0, 255)
    return np.asarray(image_bgr + spots[..., None] / 255 * (yellow - image_bgr), np.uint8)


def measure_small_spots(model: Model, data: Path, split: str) -> Rows:
    """Paint discs on frames enlarged to 1080p. Diameters are in pixels of the network's input."""
    rng = np.random.default_rng(0)
    scale = FULL_FRAME_SIZE[1] / model.manifest.inputs.frame[1]
    second_stage = model.bundle and load_second_stage(model.bundle, Inference())
    for diameter_px in (6, 12):
        radius_px = round(scale * diameter_px / 2)
        is_detected = defaultdict(list)
        for image_bgr, mask in read_masked_images(data / "vineyard_canopy" / split):
            mask = resize_bilinear(mask, FULL_FRAME_SIZE)
            centres = rng.choice(np.argwhere(cv2.erode(mask, np.ones((61, 61), np.uint8))), 3)
            frame = paint_spots(
                resize_antialiased(image_bgr, FULL_FRAME_SIZE), centres, 2 * radius_px
            )
            masks = {"alone": grade_images(model, [frame], canopy=True)[0].masks["lesion"]}
            if second_stage:
                maps = run_both_stages(model, second_stage, frame, SECOND_STAGE_CROP_COUNT)
                lesions = maps.symptoms * (maps.class_indices == 0)
                masks["with the second stage"] = resize_bilinear(lesions, FULL_FRAME_SIZE) >= 0.5
            for name, is_lesion in masks.items():
                is_detected[name] += [
                    is_lesion[top : top + 2 * radius_px, left : left + 2 * radius_px].any()
                    for top, left in (centres - radius_px).clip(min=0)
                ]
        for name, hits in is_detected.items():
            yield f"painted spots {diameter_px} px across, {name}: found", format_rate(hits)


def measure_second_stage(model: Model, data: Path, split: str) -> Rows:
    """Count the frames whose symptoms reach the disease threshold after both stages."""
    second_stage = model.bundle and load_second_stage(model.bundle, Inference())
    if not second_stage:
        return
    if model.manifest.task == "segmentation":
        frames_by_name = {"vineyard_sites": read_images(data / "vineyard_sites" / split)}
    else:
        frames_by_name = read_tomato_frames(data, split)
    for name, frames in frames_by_name.items():
        is_over = []
        for frame in frames:
            maps = run_both_stages(model, second_stage, frame, SECOND_STAGE_CROP_COUNT)
            is_disease = maps.class_indices < len(model.manifest.diseases)
            severity_pct = 100 * (maps.symptoms * is_disease).sum() / max(maps.foliage.sum(), 1)
            is_over.append(severity_pct >= model.manifest.thresholds.disease_pct)
        yield f"{name}: over the threshold, both stages", format_rate(is_over)


def measure_grape_leaves(model: Model, data: Path, split: str) -> Rows:
    names = ["severity_error_pts", "exact_grade_pct", "within_one_step_pct", "subject_leaf_iou"]
    yield from evaluate_set(model, data / "downy_severity", split, names)
    results = grade_images(model, read_images(data / "downy_leaves" / split / "downy_mildew"))
    is_detected = [result.status == "ok" and result.grade > 0 for result in results]
    yield "downy_leaves: mildew found with ok", format_rate(is_detected)
    field = data / "grape_field" / split
    for name, images in (
        ("other disorders", read_images(field / "black_rot", field / "other_disorder")),
        ("mosaic virus", read_images(data / "downy_leaves" / split / "mosaic_virus")),
    ):
        is_wrong = [
            result.status == "ok" and result.grade >= 3 for result in grade_images(model, images)
        ]
        yield f"{name}: ok with grade 3 or more", format_rate(is_wrong)
    healthy = read_images(field / "healthy")
    for name, images in (("as shot", healthy), *vary_lights(healthy)):
        is_grade_0 = [result.grade == 0 for result in grade_images(model, images)]
        yield f"healthy leaves at grade 0, {name}", format_rate(is_grade_0)


def measure_tomato_leaves(model: Model, data: Path, split: str) -> Rows:
    names = ["accuracy_pct", "ok_pct", "accuracy_when_ok_pct", "calibration_error"]
    for name in ("tomato_field", "tomato_lab"):
        yield from evaluate_set(model, data / name, split, names)
    farms = data / "tomato_farms" / split
    for name in ("healthy", "leaf_mold") if farms.exists() else ():
        labels = [result.label for result in edge.diagnose(farms / name, bundle=model)]
        is_right = [label and (label == "healthy") == (name == "healthy") for label in labels]
        yield f"tomato_farms: {name} told healthy or not", format_rate([*map(bool, is_right)])
    for name in ("tomato_new_classes", "backgrounds/no_leaf", "grape_field"):
        if (data / name / split).exists():
            results = edge.diagnose(data / name / split, bundle=model)
            yield f"{name}: ok", format_rate([result.status == "ok" for result in results])


def measure_listed_leaves(model: Model, data: Path, split: str) -> Rows:
    """Match `leaves` with the set's boxes at an IoU of 0.5. Not every leaf has a box."""
    boxes_by_path = find_boxes(data / "tomato_scenes")
    is_listed = []
    is_recalled: list[bool] = []
    is_matched: list[bool] = []
    for result in edge.diagnose(data / "tomato_scenes" / split, bundle=model):
        true_boxes = shapely.box(*np.transpose(boxes_by_path[Path(result.path)]))
        boxes = np.array([shapely.box(*leaf.box) for leaf in result.leaves], object)[:, None]
        overlaps = shapely.area(shapely.intersection(boxes, true_boxes))
        is_match = overlaps >= 0.5 * shapely.area(shapely.union(boxes, true_boxes))
        is_listed.append(len(boxes) > 0)
        is_recalled += is_match.any(axis=0).tolist()
        is_matched += is_match.any(axis=1).tolist()
    yield "tomato_scenes: photos with leaves listed", format_rate(is_listed)
    yield "  boxed leaves that are listed", format_rate(is_recalled)
    if is_matched:
        yield "  listed leaves that have a box", format_rate(is_matched)
    results = edge.diagnose(data / "tomato_field" / split, bundle=model)
    yield (
        "tomato_field: photos with leaves listed",
        format_rate([bool(result.leaves) for result in results]),
    )


def read_tomato_frames(data: Path, split: str) -> dict[str, list[Image]]:
    scenes = indexing.list_class_images(data / "tomato_scenes" / split)
    greenhouse = sorted((data / "tomato_rows/train/greenhouse").glob(HELD_OUT_GREENHOUSE))
    video = (frame for _, frame in read_recorded_frames(data / "videos/tomato_row.mp4", 1))
    frames_by_name = {
        "diseased scenes": [read_image(scene.path) for scene in scenes if scene.label != "healthy"],
        "healthy scenes": [read_image(scene.path) for scene in scenes if scene.label == "healthy"],
        "vineyard frames": read_images(data / "vineyard_sites" / split),
    }
    if split == "test":
        frames_by_name["held-out greenhouse"] = [*map(read_image, greenhouse)]
        frames_by_name["second half of the video"] = [*islice(video, 465, None, 15)]
    return frames_by_name


def measure_tomato_frames(model: Model, data: Path, split: str) -> Rows:
    for name, frames in read_tomato_frames(data, split).items():
        results = diagnose_frames(model, frames)
        threshold_pct = model.manifest.thresholds.disease_pct
        is_over = [(result.severity_pct or 0) >= threshold_pct for result in results]
        certain = np.mean(
            [sum(result.shares.values()) for result in results if result.canopy_cover]
        )
        yield f"{name}: over the threshold", f"{format_rate(is_over)}; {certain:.0%} not in doubt"


def print_figures(model: Model, data: Path, split: str) -> None:
    parts = [measure_tomato_leaves, measure_listed_leaves, measure_tomato_frames]
    if model.manifest.task == "segmentation":
        parts = [
            measure_grape_frames,
            measure_drive_gaps,
            measure_small_spots,
            measure_grape_leaves,
        ]
    for part in (*parts, measure_second_stage):
        for name, value in part(model, data, split):
            print(f"{name:52} {value}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundle")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    arguments = parser.parse_args()
    print_figures(edge.load(arguments.bundle), arguments.data, arguments.split)
