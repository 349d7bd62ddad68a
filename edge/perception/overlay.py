"""Draw predictions on their image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import cv2
import numpy as np

from edge.arrays import Box, Grid, Image
from edge.bundle.agronomy import is_healthy_name
from edge.imaging.transforms import crop_to_box, resize_antialiased, resize_bilinear
from edge.perception.results import LEAF, Diagnosis, Prediction

Colour = tuple[int, int, int]
MIN_SIZE_PX = 640
MAX_SIZE_PX = 1280
OPACITY = 0.55
OUTLINE_BGR = (255, 255, 0)
WHITE_BGR = (255, 255, 255)
# No tint resembles a leaf. They are assigned to the areas in order, so lesions are magenta.
TINTS_BGR = [(255, 0, 255), (255, 110, 0), (0, 0, 255), (0, 140, 255), WHITE_BGR, (130, 0, 75)]
_FONT = (cv2.FONT_HERSHEY_SIMPLEX, 0.55)
_CAPTION_FORMATS = {"label": "{}", "severity_pct": "{}%", "grade": "grade {}", "status": "({})"}


def paint_areas(image_bgr: Image, areas: Mapping[str, Grid]) -> dict[str, Colour]:
    """Outline the leaf and colour the diseased `areas`, in place. Return the colours used."""
    size = image_bgr.shape[:2]
    legend = {}
    names = [name for name in areas if name != LEAF and not is_healthy_name(name)]
    for name, colour in zip(names, cycle(TINTS_BGR)):
        if areas[name].max() >= 0.5:
            _blend_colours(image_bgr, np.full_like(image_bgr, colour), areas[name])
            legend[name] = colour
    if LEAF in areas:
        is_leaf = (resize_bilinear(areas[LEAF].astype(np.float32), size) >= 0.5).astype(np.uint8)
        outlines = cv2.findContours(is_leaf, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        cv2.drawContours(image_bgr, outlines, -1, OUTLINE_BGR, 2)
    return legend


def shrink_for_overlay(image_bgr: Image) -> Image:
    """Return a copy of `image_bgr` at the size of its overlay."""
    long_side = max(image_bgr.shape[:2])
    factor = min(max(long_side, MIN_SIZE_PX), MAX_SIZE_PX) / long_side
    height, width = (max(round(side * factor), 1) for side in image_bgr.shape[:2])
    return resize_antialiased(image_bgr, (height, width))


def draw_overlay(image_bgr: Image, predictions: Sequence[Prediction[Any]]) -> Image:
    overlay_bgr = shrink_for_overlay(image_bgr)
    legend: dict[str, Colour] = {}
    for prediction in predictions:
        window_bgr = crop_to_box(overlay_bgr, prediction.box)
        if prediction.heat_map is None:
            legend |= paint_areas(window_bgr, prediction.areas)
        else:
            _draw_heat_map(window_bgr, prediction.heat_map)
            paint_areas(window_bgr, {LEAF: prediction.areas[LEAF]})
            legend["evidence of disease: blue low, red high"] = WHITE_BGR
    for prediction in predictions:
        finding = prediction.finding
        for leaf in finding.leaves if isinstance(finding, Diagnosis) else ():
            _draw_box(overlay_bgr, leaf.box, _format_caption(leaf.to_dict(), is_numbered=True))
        is_numbered = len(predictions) > 1
        corner = _get_corners(overlay_bgr, prediction.box)[0]
        caption = _format_caption(finding.to_dict(), is_numbered)
        _draw_text(overlay_bgr, caption, (corner[0] + 4, corner[1] + 20))
    for line, (name, colour) in enumerate(legend.items()):
        _draw_text(overlay_bgr, name, (4, len(overlay_bgr) - 8 - 22 * line), colour)
    return overlay_bgr


def _draw_heat_map(image_bgr: Image, heat_map: Grid) -> None:
    levels = resize_bilinear(heat_map.astype(np.float32), image_bgr.shape).clip(0, 1)
    colours_bgr = cv2.applyColorMap((levels * 230).astype(np.uint8), cv2.COLORMAP_TURBO)
    _blend_colours(image_bgr, colours_bgr, np.minimum(4 * levels, 1))


def _blend_colours(image_bgr: Image, colours_bgr: Image, coverage: Grid) -> None:
    alpha = OPACITY * resize_bilinear(coverage.astype(np.float32), image_bgr.shape)
    image_bgr[...] = cv2.blendLinear(colours_bgr, image_bgr, alpha, 1 - alpha)


def _draw_box(image_bgr: Image, box: Box, caption: str) -> None:
    top_left, bottom_right = _get_corners(image_bgr, box)
    cv2.rectangle(image_bgr, top_left, bottom_right, WHITE_BGR, 1)
    _draw_text(image_bgr, caption, (top_left[0] + 4, bottom_right[1] - 8))


def _get_corners(image_bgr: Image, box: Box) -> tuple[tuple[int, int], tuple[int, int]]:
    height, width = image_bgr.shape[:2]
    x0, y0, x1, y1 = box
    return (round(x0 * width), round(y0 * height)), (round(x1 * width), round(y1 * height))


def _draw_text(
    image_bgr: Image, text: str, origin: tuple[int, int], colour: Colour = WHITE_BGR
) -> None:
    (width, height), baseline = cv2.getTextSize(text, *_FONT, 1)
    x, y = origin
    cv2.rectangle(image_bgr, (x - 3, y - height - 3), (x + width + 3, y + baseline), (0, 0, 0), -1)
    cv2.putText(image_bgr, text, origin, *_FONT, colour, 1, cv2.LINE_AA)


def _format_caption(row: Mapping[str, Any], is_numbered: bool) -> str:
    formats = ({"leaf": "{}:", "section": "{}:"} if is_numbered else {}) | _CAPTION_FORMATS
    return " ".join(
        text.format(row[key]) for key, text in formats.items() if row.get(key) is not None
    )
