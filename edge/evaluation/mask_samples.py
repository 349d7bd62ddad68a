"""The images of a set with masks, and whether they show leaves or whole canopy frames."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edge.arrays import Grid
from edge.datasets import indexing
from edge.datasets.label_files import list_labelled_images
from edge.errors import EdgeError
from edge.imaging.reader import ImageReadError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskSet:
    images: Sequence[indexing.MaskedImage]
    is_canopy: bool
    lesion_labelled_paths: frozenset[Path]  # in the other masks, no lesion does not mean healthy


def read_mask_set(source: Path, canopy: bool) -> MaskSet:
    """List the masks under `source`. Mask files with lesions show leaves, unless `canopy`."""
    images = indexing.list_masked_images(source)
    if any(image.kind for image in images):
        return _select_editor_labels(source, images, canopy)
    if indexing.has_lesion_labels(_read_readable_masks(images)):
        return MaskSet(images, canopy, frozenset(image.path for image in images))
    return MaskSet(images, True, frozenset())


def _select_editor_labels(
    directory: Path, images: Sequence[indexing.MaskedImage], canopy: bool
) -> MaskSet:
    lesion_labelled_paths = frozenset(
        image.image_path
        for image in list_labelled_images(directory)
        if "lesion" in image.labelled_channels
    )
    frames = [image for image in images if image.kind == "canopy"]
    leaves = [
        image for image in images if image.kind != "canopy" and image.path in lesion_labelled_paths
    ]
    is_canopy = canopy or (bool(frames) and not leaves)
    selected = frames if is_canopy else leaves
    if not selected:
        expected = "canopy frame" if is_canopy else "leaf with labelled lesions"
        raise EdgeError(f"{directory}: `edge label` has finished no {expected} here")
    if frames and not is_canopy:
        logger.warning("edge: skipped %d canopy frames; --canopy measures those", len(frames))
    return MaskSet(selected, is_canopy, lesion_labelled_paths)


def _read_readable_masks(images: Sequence[indexing.MaskedImage]) -> Iterator[Grid]:
    for image in images:
        with suppress(ImageReadError):  # it is reported when the image is scored
            yield image.read_mask()
