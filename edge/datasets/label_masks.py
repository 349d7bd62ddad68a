"""The content of a mask label: one bit for each channel of each pixel, and what is labelled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

import cv2
import numpy as np

from edge.arrays import Grid, Size

Channel = Literal["subject_leaf", "foliage", "lesion", "other_symptom"]
ImageKind = Literal["leaf", "sheet", "canopy"]
LabelStatus = Literal["draft", "done", "set_aside"]

CHANNELS: tuple[Channel, ...] = get_args(Channel)
SYMPTOM_CHANNELS: tuple[Channel, ...] = ("lesion", "other_symptom")
IGNORE = "ignore"
# Stored in label files: never renumber.
BITS = {"foliage": 1, "subject_leaf": 2, "lesion": 4, "other_symptom": 8, IGNORE: 16}
MAX_BIT_MASK_VALUE = sum(BITS.values())
UNLABELLED_INDEX = 255


@dataclass(frozen=True)
class ModelFigures:
    """What the model reported for a leaf or canopy whose masks have these pixel counts.

    The figures hold for as long as the counts are unchanged, so accepting a mask, or undoing
    every edit, gives exactly the model's figures and no recount of a thresholded mask.
    """

    outline_pixel_count: int
    lesion_pixel_count: int
    severity_pct: float
    healthy_pct: float
    lesion_count: int | None = None
    canopy_cover: float | None = None


@dataclass(frozen=True)
class ChannelMasks:
    """Boolean (height, width) arrays by channel. `masks` is False wherever `labelled` is."""

    kind: ImageKind
    masks: dict[Channel, Grid]
    labelled: dict[Channel, Grid]

    def to_index_mask(self) -> Grid:
        """Return 0 for background, 1 for leaf or foliage, 2 for lesion, 255 for unlabelled."""
        outline_channel = get_outline_channel(self.kind)
        index_mask = self.masks[outline_channel].astype(np.uint8)
        index_mask[~self.labelled[outline_channel]] = UNLABELLED_INDEX
        index_mask[self.masks["lesion"]] = 2
        return index_mask


@dataclass(frozen=True, eq=False)
class MaskLabel:
    """The label of one image. `bit_mask` covers the upright image, possibly at a smaller size."""

    kind: ImageKind
    status: LabelStatus
    bit_mask: Grid
    labelled_channels: tuple[Channel, ...]
    model_figures: tuple[ModelFigures, ...] = ()

    def get_mask(self, name: str) -> Grid:
        """Return the boolean mask of a channel, or of `ignore`."""
        return np.asarray(self.bit_mask & BITS[name] > 0)

    def to_channel_masks(self, size: Size) -> ChannelMasks:
        """Return each channel's mask and labelled pixels at `size` (height, width)."""
        bit_mask = cv2.resize(self.bit_mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        usable = bit_mask & BITS[IGNORE] == 0
        masks = {channel: bit_mask & BITS[channel] > 0 for channel in CHANNELS}
        labelled = {channel: usable & (channel in self.labelled_channels) for channel in CHANNELS}
        if self.kind != "canopy":
            # Leaves in the background may have symptoms too, and nobody marks those.
            for channel in SYMPTOM_CHANNELS:
                labelled[channel] &= masks["subject_leaf"]
        labelled["foliage"] |= masks["subject_leaf"] & labelled["subject_leaf"]
        known_masks = {channel: masks[channel] & labelled[channel] for channel in CHANNELS}
        return ChannelMasks(self.kind, known_masks, labelled)


def get_outline_channel(kind: ImageKind) -> Channel:
    """Return the channel whose area is the denominator of the severity."""
    return "foliage" if kind == "canopy" else "subject_leaf"


def normalize_bit_mask(bit_mask: Grid, kind: ImageKind) -> Grid:
    """Make subject leaves foliage, and keep one symptom a pixel, inside the outline only."""
    normalized = bit_mask.copy()
    symptom_bits = np.uint8(BITS["lesion"] | BITS["other_symptom"])
    normalized[normalized & BITS["subject_leaf"] > 0] |= BITS["foliage"]
    normalized[normalized & BITS[get_outline_channel(kind)] == 0] &= ~symptom_bits
    normalized[normalized & BITS["lesion"] > 0] &= ~np.uint8(BITS["other_symptom"])
    return normalized
