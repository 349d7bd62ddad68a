"""Drawn sheets of picked leaves whose severities and areas are known."""

import cv2
import numpy as np
from support.synthetic_leaves import GREEN, PAPER, YELLOW

CELL_PX = 300


def draw_leaf_mask(radius_px, aspect=1.0, lobe_depth=0.18):
    """Return a CELL_PX square 0/1 mask of a five-lobed leaf. With no lobes it is a disc."""
    angles = np.linspace(-np.pi, np.pi, 200)
    radii = radius_px * (1 - lobe_depth + lobe_depth * np.cos(5 * angles))
    points = CELL_PX / 2 + np.stack([aspect * radii * np.sin(angles), -radii * np.cos(angles)], 1)
    return cv2.fillPoly(np.zeros((CELL_PX, CELL_PX), np.uint8), [np.int32(points.round())], 1)


def draw_cell(severity_pct=0, card_bgr=PAPER, radius_px=110, gain=1.0, blur_px=0, **shape):
    """Return one leaf on a card. The top `severity_pct` of its pixels are lesion."""
    rows, columns = np.nonzero(draw_leaf_mask(radius_px, **shape))
    colours = np.full((len(rows), 3), GREEN, float)
    colours[: round(len(rows) * severity_pct / 100)] = YELLOW
    colours += np.random.default_rng(0).normal(0, 6, colours.shape)
    cell = np.full((CELL_PX, CELL_PX, 3), card_bgr, np.uint8)
    cell[rows, columns] = (gain * colours).clip(0, 255)
    return cv2.GaussianBlur(cell, (0, 0), blur_px) if blur_px else cell


def draw_blank_cell(card_bgr=PAPER):
    return np.full((CELL_PX, CELL_PX, 3), card_bgr, np.uint8)


def arrange_cells(cells, column_count=3):
    rows = [cells[start : start + column_count] for start in range(0, len(cells), column_count)]
    return np.vstack([np.hstack(row) for row in rows])
