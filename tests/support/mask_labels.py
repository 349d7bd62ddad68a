"""Mask labels written as `edge label` writes them."""

import numpy as np

from edge.datasets.image_identity import read_image_identity
from edge.datasets.label_files import get_default_label_path
from edge.datasets.label_format import serialize_label
from edge.datasets.label_masks import BITS, MaskLabel, normalize_bit_mask
from edge.files.atomic import write_atomically
from edge.web.label_store import LabelStore


def write_label(image_path, masks, kind="leaf", status="done", labelled_channels=None):
    """Store `masks`, boolean arrays by channel name or `ignore`. Return the label's path."""
    bit_mask = sum(mask.astype(np.uint8) * np.uint8(BITS[name]) for name, mask in masks.items())
    channels = labelled_channels or tuple(name for name in masks if name != "ignore")
    label = MaskLabel(kind, status, normalize_bit_mask(bit_mask, kind), channels)
    label_path = get_default_label_path(image_path)
    write_atomically(label_path, serialize_label(label, read_image_identity(image_path)))
    return label_path


def accept_proposal(model, image_path, kind=None):
    store = LabelStore(model, kind)
    state = store.load_label(image_path)
    label = state.label
    store.save_label(
        image_path, state.revision, label.kind, "done", label.bit_mask, label.labelled_channels
    )


def create_box_mask(size, top, bottom, left, right):
    mask = np.zeros(size, bool)
    mask[top:bottom, left:right] = True
    return mask
