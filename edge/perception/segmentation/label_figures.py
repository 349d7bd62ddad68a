"""The severity of each leaf, or of the canopy, in a mask label."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from edge.arrays import Box, Grid
from edge.datasets.label_masks import IGNORE, MaskLabel, ModelFigures, get_outline_channel
from edge.imaging.transforms import compute_square_box, crop_to_box
from edge.perception.results import FULL_IMAGE_BOX, LEAF
from edge.perception.segmentation.leaves import count_lesions
from edge.perception.severity import compute_severity_pct

MIN_SHEET_LEAF_RATIO = 0.005  # of the largest leaf; a smaller component is a stray stroke


@dataclass(frozen=True)
class LabelledRegion:
    """One leaf, or the canopy. `areas` are 0/1 grids over `box`, as in a `Prediction`."""

    box: Box
    areas: dict[str, Grid]
    figures: ModelFigures
    has_model_figures: bool


def measure_label(label: MaskLabel) -> list[LabelledRegion]:
    """Measure each leaf of a sheet, or the whole outline of any other image.

    A region keeps the model's figures while its pixel counts are those of the model's mask.
    """
    labelled = ~label.get_mask(IGNORE)
    outline = label.get_mask(get_outline_channel(label.kind))
    symptoms = {name: label.get_mask(name) for name in ("lesion", "other_symptom")}
    regions = []
    for box, region_mask in _split_outline(label, outline):
        leaf = region_mask & crop_to_box(labelled, box)
        if not leaf.any():
            continue
        masks = {LEAF: leaf} | {
            name: leaf & crop_to_box(mask, box) for name, mask in symptoms.items()
        }
        areas = {name: mask.astype(np.float32) for name, mask in masks.items()}
        leaf_count = int(leaf.sum())
        lesion_count = int(masks["lesion"].sum())
        figures = _find_model_figures(label, leaf_count, lesion_count)
        has_model_figures = figures is not None
        figures = figures or ModelFigures(
            outline_pixel_count=leaf_count,
            lesion_pixel_count=lesion_count,
            severity_pct=_round_severity_pct(leaf_count, lesion_count),
            healthy_pct=0.0,  # a marked lesion is never noise
            lesion_count=count_lesions(areas[LEAF], areas["lesion"]),
            canopy_cover=round(leaf_count / int(labelled.sum()), 3),
        )
        regions.append(LabelledRegion(box, areas, figures, has_model_figures))
    return regions


def match_boxes(first_boxes: list[Box], second_boxes: list[Box]) -> dict[int, int]:
    """Pair boxes by nearest centre, where the second box contains the first one's centre."""
    from scipy.optimize import linear_sum_assignment

    first = np.reshape(first_boxes, (-1, 1, 2, 2))
    second = np.reshape(second_boxes, (1, -1, 2, 2))
    centres = first.mean(axis=2)
    inside = ((second[:, :, 0] <= centres) & (centres <= second[:, :, 1])).all(axis=-1)
    distances = np.linalg.norm(centres - second.mean(axis=2), axis=-1)
    pairs = zip(*linear_sum_assignment(np.where(inside, distances, 1e3)), strict=True)
    return {int(row): int(column) for row, column in pairs if inside[row, column]}


def _split_outline(label: MaskLabel, outline: Grid) -> list[tuple[Box, Grid]]:
    """Return the box of each region, and its mask over that box."""
    if label.kind == "canopy" or not outline.any():
        return [(FULL_IMAGE_BOX, outline)]
    if label.kind == "leaf":
        box = compute_square_box(outline, outline.shape, 0.01)
        return [(box, crop_to_box(outline, box))]
    _, components, statistics, _ = cv2.connectedComponentsWithStats(outline.astype(np.uint8))
    pixel_counts = statistics[1:, cv2.CC_STAT_AREA]
    height, width = outline.shape
    regions = []
    for index in 1 + np.flatnonzero(pixel_counts >= MIN_SHEET_LEAF_RATIO * pixel_counts.max()):
        left, top, box_width, box_height = statistics[index, :4].tolist()
        box = (left / width, top / height, (left + box_width) / width, (top + box_height) / height)
        regions.append((box, crop_to_box(components, box) == index))
    return regions


def _find_model_figures(
    label: MaskLabel, outline_pixel_count: int, lesion_pixel_count: int
) -> ModelFigures | None:
    for figures in label.model_figures:
        counts = (figures.outline_pixel_count, figures.lesion_pixel_count)
        if counts == (outline_pixel_count, lesion_pixel_count):
            return figures
    return None


def _round_severity_pct(outline_pixel_count: int, lesion_pixel_count: int) -> float:
    """Round to one decimal, but never round a marked lesion down to a healthy leaf."""
    severity_pct = round(compute_severity_pct(lesion_pixel_count, outline_pixel_count), 1)
    return max(severity_pct, 0.1) if lesion_pixel_count else 0.0
