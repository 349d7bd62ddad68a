"""Find picked leaves, and size markers, that lie apart on a plain card or a scanner.

Leaves are found and numbered from colour and shape alone. The numbering therefore does not depend
on whether a model can grade each leaf.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from statistics import fmean
from typing import Literal

import cv2
import numpy as np

from edge.arrays import Array, Box, Grid, Image
from edge.imaging.transforms import (
    compute_square_box,
    crop_to_box,
    resize_antialiased,
    resize_bilinear,
)
from edge.perception.segmentation.cards import BackgroundCard, find_cards, is_green, is_warm

DETECTION_SIZE_PX = 768
OUTLINE_SIZE_PX = 1024
SURROUND_PX = 6
CROP_MARGIN = 0.2  # of the leaf's size, on each side
NEUTRAL_BACKGROUND_BGR = (235, 235, 235)
MIN_OBJECT_FRACTION = 1e-4  # of the image
MIN_LARGEST_LEAF_FRACTION = 1e-3  # of the image
MAX_DARK_LEVEL = 30  # of 255, in the brightest channel
# The minimum area of a leaf, relative to the sheet's typical leaf. Anything smaller is debris.
MIN_GREEN_RATIO = 0.015
MIN_WARM_RATIO = 0.025
MIN_COLOURLESS_RATIO = 0.15
MIN_REGULAR_FILL = 0.9  # of the enclosing rectangle or circle

Bounds = tuple[int, int, int, int]  # left, top, width, height
Shape = Literal["irregular", "disc", "rectangle"]


@dataclass(frozen=True, eq=False)
class SheetObject:
    """A connected region that differs from the card. Coordinates are at the detection size."""

    contour: Array
    bounds: Bounds
    area_px: int
    shape: Shape
    elongation: float  # length over width
    solidity: float  # foreground pixels over the convex hull's
    edge_sharpness: float  # 1 if the card's colour surrounds it, 0 if it fades into its surround
    is_green: bool
    is_warm: bool  # green, yellow, brown or red
    is_dark: bool
    is_cut_off: bool = False  # runs far along the card's edge, as a stain or the table does


@dataclass(frozen=True, eq=False)
class LeafSheet:
    image_bgr: Image
    card: BackgroundCard
    leaves: list[SheetObject]  # in reading order
    markers: list[SheetObject]  # solid squares and discs that are not leaves

    def isolate_leaf(self, leaf: SheetObject) -> tuple[Box, Image]:
        """Return the leaf's box and its crop, with other leaves and the card's colour removed."""
        box, outline = self.trace_outline(leaf)
        crop_bgr = crop_to_box(self.image_bgr, box).copy()
        if not (self.card.is_neutral or self.card.resembles_lesions):
            crop_bgr[resize_bilinear(outline * 255, crop_bgr.shape) < 128] = NEUTRAL_BACKGROUND_BGR
            return box, crop_bgr
        others = self._draw_mask([other for other in self.leaves if other is not leaf])
        hidden = cv2.dilate(others, np.ones((9, 9), np.uint8)) * (self._draw_mask([leaf]) == 0)
        hidden[self.card.region == 0] = 1
        crop_bgr[resize_bilinear(crop_to_box(hidden, box), crop_bgr.shape) > 0] = (
            self.card.colour_bgr
        )
        return box, crop_bgr

    def trace_outline(self, sheet_object: SheetObject) -> tuple[Box, Grid]:
        """Return a box around `sheet_object`, and its filled 0/1 mask over that box."""
        coarse_mask = self._draw_mask([sheet_object])
        box = compute_square_box(coarse_mask > 0, self.image_bgr.shape, CROP_MARGIN)
        crop_bgr = _shrink_image(crop_to_box(self.image_bgr, box), OUTLINE_SIZE_PX)
        neighbourhood = cv2.dilate(coarse_mask, np.ones((5, 5), np.uint8))
        mask = self.card.segment_foreground(crop_bgr)
        mask &= resize_bilinear(crop_to_box(neighbourhood, box), mask.shape)
        # An edge lies where its contrast with the card is half of that just inside it.
        contrast = np.linalg.norm(crop_bgr - self.card.colour_bgr, axis=-1)
        kernel = np.ones((5, 5), np.uint8)
        is_edge = cv2.erode(_fill_holes(mask), kernel) == 0
        mask[is_edge & (contrast < 0.5 * cv2.dilate(contrast, kernel))] = 0
        return box, _fill_holes(mask)

    def measure_fraction(self, sheet_object: SheetObject) -> float:
        """Return the fraction of the image's area that `sheet_object` covers."""
        box, outline = self.trace_outline(sheet_object)
        return float(outline.mean() * crop_to_box(self.image_bgr, box).size / self.image_bgr.size)

    def find_nearest_leaf(self, box: Box) -> SheetObject:
        """Return the leaf whose centre is nearest to that of `box`."""
        height, width = self.card.region.shape
        centre = (box[0] + box[2]) / 2 * width, (box[1] + box[3]) / 2 * height

        def measure_distance(leaf: SheetObject) -> float:
            left, top, leaf_width, leaf_height = leaf.bounds
            return math.dist(centre, (left + leaf_width / 2, top + leaf_height / 2))

        return min(self.leaves, key=measure_distance)

    def _draw_mask(self, objects: list[SheetObject]) -> Grid:
        contours = [sheet_object.contour for sheet_object in objects]
        return cv2.drawContours(np.zeros_like(self.card.region), contours, -1, 1, cv2.FILLED)


def find_sheet(image_bgr: Image, min_object_count: int = 1) -> LeafSheet | None:
    """Return the leaves on the image's plain card, or None if there is no leaf on a card.

    A card with fewer than `min_object_count` objects is skipped, which saves describing them.
    """
    small_bgr = cv2.blur(_shrink_image(image_bgr, DETECTION_SIZE_PX), (3, 3))
    sheets = []
    for card in find_cards(small_bgr):
        all_objects = _find_objects(small_bgr, card, min_object_count)
        objects = [item for item in all_objects if not item.is_cut_off]
        leaves = _select_leaves(objects, card)
        if not _has_distinct_outlines(leaves) or _is_canopy(all_objects, leaves):
            continue
        markers = [other for other in objects if other not in leaves and _is_marker(other)]
        order = compute_reading_order([leaf.bounds for leaf in leaves])
        sheets.append(LeafSheet(image_bgr, card, [leaves[index] for index in order], markers))
        if len(leaves) > 1:
            break
    return max(sheets, key=lambda sheet: len(sheet.leaves), default=None)


def compute_reading_order(bounds: Sequence[Bounds]) -> list[int]:
    """Return the indices of `bounds` row by row from the top, and from the left in each row.

    The sweep is from left to right, so that a tilted row, or one with a small leaf, stays one row.
    """
    centres_x = [left + width / 2 for left, _, width, _ in bounds]
    centres_y = [top + height / 2 for _, top, _, height in bounds]
    heights = [height for *_, height in bounds]

    def measure_offset(row: list[int], index: int) -> float:
        """Return the vertical distance from the row's last full-size leaf, in leaf heights."""
        max_height = max(heights[member] for member in row)
        anchor = next(member for member in reversed(row) if heights[member] >= 0.6 * max_height)
        return abs(centres_y[index] - centres_y[anchor]) / max(heights[index], heights[anchor], 1)

    rows: list[list[int]] = []
    for index in sorted(range(len(bounds)), key=centres_x.__getitem__):
        offsets = [measure_offset(row, index) for row in rows]
        if offsets and min(offsets) <= 0.5:
            rows[int(np.argmin(offsets))].append(index)
        else:
            rows.append([index])
    rows.sort(key=lambda row: fmean(centres_y[member] for member in row))
    return [index for row in rows for index in row]


def _find_objects(small_bgr: Image, card: BackgroundCard, min_count: int) -> list[SheetObject]:
    foreground = card.segment_foreground(small_bgr) * card.region
    closed = cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    min_area_px = max(MIN_OBJECT_FRACTION * closed.size, 16)
    all_contours = cv2.findContours(closed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    contours = [contour for contour in all_contours if cv2.contourArea(contour) >= min_area_px]
    if len(contours) < min_count:
        return []
    card_edge = card.region - cv2.erode(card.region, np.ones((3, 3), np.uint8), borderValue=0)
    objects = []
    for contour in contours:
        left, top, width, height = cv2.boundingRect(contour)
        x0 = max(left - SURROUND_PX, 0)
        y0 = max(top - SURROUND_PX, 0)
        window = np.s_[y0 : top + height + SURROUND_PX, x0 : left + width + SURROUND_PX]
        mask = np.zeros_like(closed[window])
        cv2.drawContours(mask, [contour], -1, 1, cv2.FILLED, offset=(-x0, -y0))
        item = _describe_object(contour, small_bgr[window], mask, foreground[window], card)
        edge_length_px = (card_edge[window] & mask).sum()
        objects.append(replace(item, is_cut_off=edge_length_px >= 0.6 * item.area_px**0.5))
    return objects


def _describe_object(
    contour: Array, window_bgr: Image, mask: Grid, foreground: Grid, card: BackgroundCard
) -> SheetObject:
    """`mask` and `foreground` cover `window_bgr`, a crop of the object and its surround."""
    pixels_bgr = window_bgr.reshape(-1, 3).compress(mask.ravel() > 0, axis=0)
    differs = foreground[mask > 0]
    surround = cv2.dilate(mask, np.ones((3, 3), np.uint8), iterations=SURROUND_PX) > mask
    colour_distance = card.compute_residual(window_bgr)[2]
    inside_distance = np.median(colour_distance[mask > 0])
    surround_distance = np.median(colour_distance[surround])
    contour_area = cv2.contourArea(contour)
    width, length = sorted(cv2.minAreaRect(contour)[1])
    radius = cv2.minEnclosingCircle(contour)[1]
    shape: Shape = "irregular"
    if contour_area > MIN_REGULAR_FILL * width * length:
        shape = "rectangle"
    elif contour_area > MIN_REGULAR_FILL * np.pi * radius**2:
        shape = "disc"
    balanced_bgr = card.correct_white_balance(pixels_bgr)
    left, top, bounds_width, bounds_height = cv2.boundingRect(contour)
    return SheetObject(
        contour=contour,
        bounds=(left, top, bounds_width, bounds_height),
        area_px=len(pixels_bgr),
        shape=shape,
        elongation=length / max(width, 1),
        solidity=float(differs.mean()) * contour_area / cv2.contourArea(cv2.convexHull(contour)),
        edge_sharpness=float(1 - surround_distance / max(inside_distance, 1)),
        is_green=bool((is_green(balanced_bgr) & (differs > 0)).mean() > 0.3),
        is_warm=bool((is_warm(balanced_bgr) & (differs > 0)).mean() > 0.3),
        is_dark=bool(np.median(reduce(np.maximum, pixels_bgr.T)) <= MAX_DARK_LEVEL),
    )


def _select_leaves(objects: list[SheetObject], card: BackgroundCard) -> list[SheetObject]:
    """Compare each object with the sheet's clear leaves, to tell it from labels, ink and debris."""
    min_area_px = MIN_LARGEST_LEAF_FRACTION * card.region.size
    references = [item for item in objects if item.is_green and item.area_px >= min_area_px]
    if is_green(card.colour_bgr) and len(references) < 2:
        return []  # the "card" is one leaf that fills the image, and the objects are its lesions
    references = references or [
        item for item in objects if item.is_warm and item.area_px >= min_area_px
    ]
    if not references:
        return []
    largest_px = max(reference.area_px for reference in references)
    references = [item for item in references if item.area_px >= 0.1 * largest_px]
    typical_px = float(np.median([reference.area_px for reference in references]))
    typical_elongation = float(np.median([reference.elongation for reference in references]))
    shape_counts = Counter(reference.shape for reference in references)
    typical_shape = max(shape_counts, key=lambda name: (shape_counts[name], name == "irregular"))

    def is_leaf(candidate: SheetObject) -> bool:
        area_ratio = candidate.area_px / typical_px
        has_leaf_shape = candidate.shape in ("irregular", typical_shape)
        if area_ratio < MIN_COLOURLESS_RATIO and _is_fragment(candidate, references):
            return False
        if candidate.is_green:
            return area_ratio >= MIN_GREEN_RATIO and (has_leaf_shape or candidate.shape == "disc")
        if candidate.is_warm:
            return area_ratio >= MIN_WARM_RATIO and has_leaf_shape
        return (
            area_ratio >= MIN_COLOURLESS_RATIO
            and candidate.shape == typical_shape
            and candidate.solidity > 0.65
            and 0.5 < candidate.elongation / typical_elongation < 2
            and (candidate.is_dark or typical_shape == "irregular")
        )

    return list(filter(is_leaf, objects))


def _has_distinct_outlines(leaves: list[SheetObject]) -> bool:
    """Return False for the ragged, faint patches of a scene that only resembles a card."""
    if not leaves:
        return False
    areas_px = [leaf.area_px for leaf in leaves]
    solidity = np.average([leaf.solidity for leaf in leaves], weights=areas_px)
    sharpness = np.median([leaf.edge_sharpness for leaf in leaves])
    return bool(solidity * sharpness > 0.42)


def _is_canopy(objects: list[SheetObject], leaves: list[SheetObject]) -> bool:
    """Return True for foliage against the sky or the dark, which runs out of the image."""
    cut_off_px = sum(item.area_px for item in objects if item.is_cut_off and item.is_green)
    return cut_off_px > 0.5 * sum(leaf.area_px for leaf in leaves)


def _is_fragment(candidate: SheetObject, leaves: list[SheetObject]) -> bool:
    """Return True for a small object that nearly touches a leaf, such as a piece of petiole."""
    points = candidate.contour[:: 1 + len(candidate.contour) // 16, 0].astype(float).tolist()
    return any(
        -cv2.pointPolygonTest(leaf.contour, point, True) < 0.06 * leaf.area_px**0.5
        for leaf in leaves
        if leaf is not candidate
        for point in points
    )


def _is_marker(candidate: SheetObject) -> bool:
    is_compact = candidate.shape != "irregular" and candidate.elongation < 1.15
    return is_compact and candidate.solidity > 0.9 and candidate.area_px >= 150


def _fill_holes(mask: Grid) -> Grid:
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return cv2.drawContours(np.zeros_like(mask), contours, -1, 1, cv2.FILLED)


def _shrink_image(image_bgr: Image, long_side_px: int) -> Image:
    factor = min(long_side_px / max(image_bgr.shape[:2]), 1)
    height, width = (max(round(side * factor), 16) for side in image_bgr.shape[:2])
    return resize_antialiased(image_bgr, (height, width))
