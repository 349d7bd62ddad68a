"""A photo's diagnosis in full: the decision steps, the likeliest classes, and each leaf."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np

from edge.arrays import Box, Grid, Image
from edge.errors import EdgeError
from edge.files.tables import normalize_name
from edge.imaging.transforms import compute_square_box, crop_to_box, resize_bilinear
from edge.inference.model import Model
from edge.perception.classification import classify
from edge.perception.results import LEAF, Diagnosis, LeafDiagnosis, Prediction
from edge.perception.segmentation.sheets import compute_reading_order, find_sheet
from edge.perception.tta import PredictionError

TOP_CLASS_COUNT = 3
MAX_SCENE_LEAVES = 12  # each costs an inference
MIN_LEAF_FRACTION = 0.01  # of the image
MIN_LEAF_RATIO = 0.15  # of the largest leaf
MAX_SCENE_LEAF_FRACTION = 0.5  # of the image; a larger leaf is the photo's only subject
MASK_SIZE_PX = 128
CROP_MARGIN = 0.08


def resolve_treats(model: Model, names: Sequence[str] | None) -> list[str]:
    """Return the bundle's spelling of the diseases in `names`, by default its own list."""
    if names is None:
        return list(model.manifest.default_treats)
    diseases = {normalize_name(name): name for name in model.manifest.diseases}
    if unknown := [name for name in names if normalize_name(name) not in diseases]:
        raise EdgeError(
            f"treats names {', '.join(map(repr, unknown))}, which the bundle does not have; "
            f"its diseases are {', '.join(diseases.values())}"
        )
    return [diseases[normalize_name(name)] for name in names]


def diagnose_photo(
    model: Model, image_bgr: Image, treats: Collection[str]
) -> list[Prediction[Diagnosis]]:
    """Return the photo's one prediction. `treats` is the diseases that the product treats."""
    outputs = classify.infer_photo(model, image_bgr)
    prediction = classify.classify_leaf(model, outputs)
    finding = _add_steps(model, prediction, treats)
    crops = list(_isolate_leaves(image_bgr, prediction.areas.get(LEAF)))
    if not crops and model.leaf_detector and finding.status != "no_leaf":
        boxes = _select_scene_boxes(model.leaf_detector.detect_boxes(outputs["features"]))
        crops = [(box, crop_to_box(image_bgr, box)) for box in boxes]
    leaves = tuple(
        _diagnose_crop(model, number, box, crop_bgr)
        for number, (box, crop_bgr) in enumerate(crops, 1)
    )
    healthy_classes = model.manifest.healthy_classes
    diseased_count = sum(
        leaf.status == "ok" and leaf.label not in healthy_classes for leaf in leaves
    )
    if diseased_count and finding.label in healthy_classes:
        message = f"{diseased_count} of its {len(leaves)} leaves look diseased"
        finding = replace(finding, status="unsure", message=message, diseased=None, treatable=None)
    return [replace(prediction, finding=replace(finding, leaves=leaves))]


def _add_steps(
    model: Model, prediction: Prediction[Diagnosis], treats: Collection[str]
) -> Diagnosis:
    """Classes are summed at each step, so a step can be certain while the disease's name is not."""
    probabilities = prediction.probabilities
    steps = {}
    if LEAF in prediction.areas:
        # The level that the least area of a leaf reaches, which is what `no_leaf` is decided on.
        quantile = 1 - model.manifest.thresholds.least_leaf
        steps["foliage"] = round(float(np.quantile(prediction.areas[LEAF], quantile)), 3)
    if probabilities is None:
        return replace(prediction.finding, steps=steps or None)
    classes = model.manifest.classes
    is_diseased = np.array([name not in model.manifest.healthy_classes for name in classes])
    is_treatable = is_diseased & np.array([name in treats for name in classes])
    steps["diseased"] = round(float(probabilities[is_diseased].sum()), 3)
    steps["treatable"] = round(float(probabilities[is_treatable].sum()), 3)
    steps["disease"] = round(float(probabilities[is_diseased].max(initial=0)), 3)

    def is_certain(group: Grid) -> bool:
        members = np.stack([group, ~group], axis=1).astype(np.float32)
        return bool(group.any() and classify.is_certain(model, probabilities, members)[0])

    diseased = treatable = None
    if is_certain(~is_diseased):
        diseased = treatable = False
    elif is_certain(is_treatable):
        diseased = treatable = True
    elif is_certain(is_diseased & ~is_treatable):
        diseased = True
        treatable = False
    elif is_certain(is_diseased):
        diseased = True
    top_indices = np.argsort(-probabilities, kind="stable")[:TOP_CLASS_COUNT]
    return replace(
        prediction.finding,
        diseased=diseased,
        treatable=treatable,
        steps=steps,
        top_classes={
            classes[index]: round(float(probabilities[index]), 3) for index in top_indices
        },
    )


def _isolate_leaves(image_bgr: Image, foliage: Grid | None) -> Iterator[tuple[Box, Image]]:
    """Yield each leaf's box and crop in reading order, if two or more lie apart."""
    masks = [] if foliage is None else _split_foliage(foliage)
    # A sheet with one leaf matters only if it overrules the network's masks.
    if sheet := find_sheet(image_bgr, min_object_count=1 if masks else 2):
        yield from map(sheet.isolate_leaf, sheet.leaves if len(sheet.leaves) > 1 else [])
    else:
        for mask in masks:
            box = compute_square_box(mask, image_bgr.shape, CROP_MARGIN)
            yield box, crop_to_box(image_bgr, box)


def _split_foliage(foliage: Grid) -> list[Grid]:
    is_foliage = resize_bilinear(foliage.astype(np.float32), (MASK_SIZE_PX, MASK_SIZE_PX)) >= 0.5
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9))  # wider than a stem
    opened = cv2.morphologyEx(is_foliage.astype(np.uint8), cv2.MORPH_OPEN, kernel)
    count, labels, statistics, _ = cv2.connectedComponentsWithStats(opened)
    areas = {label: int(statistics[label, cv2.CC_STAT_AREA]) for label in range(1, count)}
    min_area = max(MIN_LEAF_FRACTION * opened.size, MIN_LEAF_RATIO * max(areas.values(), default=0))
    largest = sorted(areas, key=areas.__getitem__, reverse=True)[:MAX_SCENE_LEAVES]
    kept = [label for label in largest if areas[label] >= min_area]
    order = compute_reading_order([statistics[label, :4].tolist() for label in kept])
    return [labels == kept[index] for index in order] if len(kept) > 1 else []


def _select_scene_boxes(boxes: Sequence[Box]) -> list[Box]:
    """Return the first MAX_SCENE_LEAVES of `boxes` in reading order, if they show a scene."""
    boxes = boxes[:MAX_SCENE_LEAVES]
    bounds = np.array([(x0, y0, x1 - x0, y1 - y0) for x0, y0, x1, y1 in boxes])
    if len(boxes) < 2 or bounds[:, 2:].prod(axis=1).max() > MAX_SCENE_LEAF_FRACTION:
        return []
    order = compute_reading_order((MASK_SIZE_PX * bounds).astype(int).tolist())
    return [boxes[index] for index in order]


def _diagnose_crop(model: Model, number: int, box: Box, crop_bgr: Image) -> LeafDiagnosis:
    try:
        finding = classify.diagnose_leaf(model, crop_bgr)[0].finding
    except PredictionError as error:
        finding = Diagnosis(status=error.status)
    x0, y0, x1, y1 = (round(value, 3) for value in box)
    return LeafDiagnosis(
        leaf=number,
        box=(x0, y0, x1, y1),
        status=finding.status,
        label=finding.label,
        confidence=finding.confidence,
    )
