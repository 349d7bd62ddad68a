"""Find the plain background, of any colour, on which picked leaves lie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from edge.arrays import Array, Grid, Image

MAX_NEUTRAL_CHROMA = 45  # between channels, as of white paper under a warm lamp
MIN_PLAIN_BORDER_FRACTION = 0.75
MIN_INNER_CARD_FRACTION = 0.2  # of the image
MAX_TEXTURE = 5  # levels between a plain pixel and the mean of its neighbours
# Distances in 8-bit levels from the card's colour, at any brightness.
MIN_COLOUR_DISTANCE = 13
MIN_BLUE_DISTANCE = 45  # shadows on paper are bluish
MIN_SHADOW_GAIN = 0.4  # anything darker, relative to the card, is an object


@dataclass(frozen=True, eq=False)
class BackgroundCard:
    colour_bgr: Array  # float32
    region: Grid  # 0/1: the part of the image that the card covers

    @property
    def is_neutral(self) -> bool:
        """Return True for white, grey or black."""
        chroma = np.ptp(self.colour_bgr)
        return bool(chroma < min(MAX_NEUTRAL_CHROMA, 12 + 0.25 * self.colour_bgr.max()))

    @property
    def resembles_lesions(self) -> bool:
        """Return True for yellow or brown."""
        blue, green, red = self.colour_bgr
        return not self.is_neutral and bool(blue < green and 0.5 * red < green < 1.08 * red)

    def compute_residual(self, image_bgr: Image) -> tuple[Grid, Grid, Grid]:
        """Split each pixel into a multiple of the card's colour and a residual.

        Returns:
            The multiple, the residual as three planes (blue, green, red), and its length.
        """
        colour_bgr = self.colour_bgr + 1
        planes = np.add(cv2.split(image_bgr), 1, dtype=np.float32)  # NumPy is slow across pixels
        gain = np.tensordot(colour_bgr / (colour_bgr @ colour_bgr), planes, 1)
        planes -= colour_bgr[:, None, None] * gain
        return gain, planes, np.sqrt(np.einsum("c...,c...", planes, planes))

    def segment_foreground(self, image_bgr: Image) -> Grid:
        """Return a 0/1 mask of the pixels that are neither the card nor a shadow on it."""
        gain, (blue, green, _), distance = self.compute_residual(image_bgr)
        if self.is_neutral:
            is_bluish = (blue > 3 * green) & (blue > 0)
            differs = (distance > MIN_BLUE_DISTANCE) | (distance > MIN_COLOUR_DISTANCE) & ~is_bluish
        else:
            differs = distance > gain * (MIN_COLOUR_DISTANCE + 0.06 * np.ptp(self.colour_bgr))
            differs &= distance > MIN_COLOUR_DISTANCE / 2
        if self.resembles_lesions:
            differs |= gain < 0.62
        contrast = (gain - 1) * (self.colour_bgr.max() + 1)
        is_darker = (gain < MIN_SHADOW_GAIN) & (contrast < -30)
        is_brighter = (gain > 1.8) & (contrast > 100)
        return np.asarray(differs | is_darker | is_brighter, np.uint8)

    def correct_white_balance(self, pixels_bgr: Array) -> Array:
        """Remove the lamp's tint, which a light neutral card shows."""
        if self.is_neutral and self.colour_bgr.min() > 80:
            return np.asarray(pixels_bgr * (self.colour_bgr.mean() / self.colour_bgr))
        return pixels_bgr.astype(np.float32)


def find_cards(image_bgr: Image) -> Iterator[BackgroundCard]:
    """Yield the card that fills the image, and then a card or dish that lies on a table."""
    for find_card in (_find_full_card, _find_inner_card):
        if card := find_card(image_bgr):
            yield card


def is_warm(pixels_bgr: Array) -> Array:
    """Green, yellow, brown and red all lack blue. Paper, shadows, metal and ink do not."""
    level = np.maximum(pixels_bgr[..., 1], pixels_bgr[..., 2])
    return np.asarray(level - pixels_bgr[..., 0] > 0.12 * level + 3)


def is_green(pixels_bgr: Array) -> Array:
    return np.asarray(is_warm(pixels_bgr) & (pixels_bgr[..., 1] > 1.08 * pixels_bgr[..., 2]))


def _find_full_card(image_bgr: Image) -> BackgroundCard | None:
    region = np.ones(image_bgr.shape[:2], np.uint8)
    inset = max(min(region.shape) // 50, 1)  # a scanner leaves a dark edge
    sides = (image_bgr[inset], image_bgr[-inset], image_bgr[:, inset], image_bgr[:, -inset])
    border_bgr = np.concatenate(sides)[None]
    is_plain = _measure_texture(border_bgr) < MAX_TEXTURE
    if is_plain.mean() < MIN_PLAIN_BORDER_FRACTION:
        return None
    card = BackgroundCard(np.median(border_bgr[is_plain], axis=0).astype(np.float32), region)
    if card.is_neutral:
        is_plain &= np.ptp(border_bgr, axis=-1) < MAX_NEUTRAL_CHROMA
    else:
        is_plain &= card.segment_foreground(border_bgr) == 0
    return card if is_plain.mean() >= MIN_PLAIN_BORDER_FRACTION else None


def _find_inner_card(image_bgr: Image) -> BackgroundCard | None:
    height, width = image_bgr.shape[:2]
    centre_bgr = image_bgr[height // 4 : -height // 4 : 4, width // 4 : -width // 4]
    is_plain = _measure_texture(centre_bgr) < MAX_TEXTURE
    is_plain &= ~is_warm(centre_bgr.astype(np.float32))
    if is_plain.mean() < 0.25:
        return None
    colour_bgr = np.median(centre_bgr[is_plain], axis=0).astype(np.float32)
    tolerance = 15 + 0.15 * colour_bgr.max()
    matches = cv2.inRange(image_bgr, colour_bgr - tolerance, colour_bgr + tolerance)
    contours = cv2.findContours(matches, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    if not contours:
        return None
    contour = max(contours, key=cv2.contourArea)
    hull = cv2.convexHull(contour)
    min_area_px = max(MIN_INNER_CARD_FRACTION * matches.size, 0.97 * cv2.contourArea(hull))
    if cv2.contourArea(contour) < min_area_px:
        return None
    region = cv2.fillPoly(np.zeros_like(matches), [hull], 1)
    region = cv2.erode(region, np.ones((19, 19), np.uint8), borderValue=0)
    # Gravel and foliage can match one colour too, but not along the whole of an outline.
    border = region > cv2.erode(region, np.ones((9, 9), np.uint8), borderValue=0)
    is_plain = (matches > 0) & (_measure_texture(image_bgr) < MAX_TEXTURE)
    return BackgroundCard(colour_bgr, region) if is_plain[border].mean() >= 0.9 else None


def _measure_texture(rows_bgr: Image) -> Grid:
    green = rows_bgr[..., 1].astype(np.float32)
    return np.abs(green - cv2.blur(green, (17, 1)))
