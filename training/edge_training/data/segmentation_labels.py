"""The per-pixel labels that each kind of set gives a segmenter, with their weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edge.arrays import Box, Grid, Image
from edge.datasets import indexing
from edge.datasets.label_files import LabelledImage
from edge_training.augmentation.synthetic_lesions import CHANNELS, LESION
from edge_training.data import pseudo_masks
from edge_training.data.samples import ABSENT, UNKNOWN, Sample, create_sample

NO_SUBJECT = (0, 0.1)  # a zoomed crop of a frame may well have one


def label_masked_leaf(image_bgr: Image, mask: Grid) -> Sample:
    leaf = mask > 0  # other leaves in the photo may be diseased too
    foliage = (leaf | pseudo_masks.find_green(image_bgr), np.where(leaf, 0.5, 0.05))
    return create_sample(
        image_bgr, [foliage, (leaf, 1), (mask == indexing.LESION, leaf), (0, leaf)]
    )


def label_picked_leaf(image_bgr: Image, is_healthy: bool) -> Sample:
    leaf = pseudo_masks.find_picked_leaf(image_bgr)
    other = ABSENT if is_healthy else (pseudo_masks.find_discoloured(image_bgr, leaf), 1)
    return create_sample(image_bgr, [(leaf, 1), (leaf, 1), ABSENT, other])


def label_leaf_without_lesions(image_bgr: Image, is_healthy: bool) -> Sample:
    leaves, foliage = _estimate_close_up_foliage(image_bgr)
    if is_healthy:
        return create_sample(image_bgr, [foliage, UNKNOWN, ABSENT, ABSENT])
    discoloured = pseudo_masks.find_discoloured(image_bgr, leaves)  # the rest may be powdery too
    other = (discoloured, np.where(discoloured, 1, 0.25) * leaves)
    # Old mildew looks much like other disorders, so its absence is less certain.
    return create_sample(image_bgr, [foliage, UNKNOWN, (0, 0.6), other])


def label_diseased_leaf(image_bgr: Image) -> Sample:
    """The lesions are not located, but plain green tissue has none.

    Without those negatives the network could recognise such a set by its camera.
    """
    _, foliage = _estimate_close_up_foliage(image_bgr)
    lesion = (0, 0.6 * pseudo_masks.find_plain_green(image_bgr))
    return create_sample(image_bgr, [foliage, UNKNOWN, lesion, (0, 0.6)], label=LESION)


def label_healthy_canopy(image_bgr: Image, mask: Grid) -> Sample:
    return create_sample(image_bgr, [(mask > 0, 1), NO_SUBJECT, ABSENT, ABSENT])


def label_diseased_canopy(image_bgr: Image, mask: Grid) -> Sample:
    """Its plant class may include canes and bunches, so only green pixels are surely foliage."""
    plant = mask > 0
    lesion = mask == indexing.LESION
    is_certain = lesion | (plant & pseudo_masks.find_green(image_bgr))
    foliage = (plant, np.where(is_certain, 1, 0.35))
    return create_sample(image_bgr, [foliage, NO_SUBJECT, (lesion, 1), ABSENT])


def label_healthy_frame(image_bgr: Image, not_foliage: Grid) -> Sample:
    """Green is only a hint of foliage, since grass and far rows are green too."""
    green = pseudo_masks.find_green(image_bgr) & ~not_foliage
    foliage = (green, np.where(not_foliage, 0.6, 0.02))
    return create_sample(image_bgr, [foliage, NO_SUBJECT, ABSENT, ABSENT])


def label_channels(image_bgr: Image, image: LabelledImage) -> Sample:
    """Use the masks of `edge label`, which may leave channels or pixels unlabelled."""
    channels = image.read_masks((image_bgr.shape[0], image_bgr.shape[1]))
    return create_sample(
        image_bgr, [(channels.masks[name], channels.labelled[name]) for name in CHANNELS]
    )


def label_nothing(image_bgr: Image) -> Sample:
    return create_sample(image_bgr, [UNKNOWN] * len(CHANNELS))


def mark_box_centres(image_bgr: Image, boxes: Sequence[Box]) -> Grid:
    marked = np.zeros(image_bgr.shape[:2], bool)
    for box in boxes:
        marked |= pseudo_masks.draw_ellipse(image_bgr, box, 0.4)
    return marked


def _estimate_close_up_foliage(image_bgr: Image) -> tuple[Grid, tuple[Grid, Grid]]:
    leaves = pseudo_masks.fill_holes(pseudo_masks.find_green(image_bgr))
    return leaves, (leaves, np.where(leaves, 0.3, 0.03))
