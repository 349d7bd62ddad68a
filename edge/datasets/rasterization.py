"""Draw annotation shapes into a mask with pycocotools, whose polygons keep their exact area."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import cv2
import numpy as np

from edge.arrays import Array, Grid, Size
from edge.datasets.label_map import LEAF, LESION, UNLABELLED
from edge.imaging.reader import MAX_PIXELS

MAX_COORDINATE_PX = 2**16
MAX_DETACHED_LESION_FRACTION = 0.25
Rle = Mapping[str, Any]  # COCO's run-length encoding: `size` and `counts`
# Five bits a character. P to o continue a number, and 0 to O end it.
_COMPRESSED_COUNTS = re.compile(r"(?:[P-o]{0,6}[0-O])+")


def validate_size(height: Any, width: Any) -> Size:
    try:
        size = int(height), int(width)
    except (TypeError, ValueError, OverflowError):
        size = (0, 0)
    if min(size) <= 0 or size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"the image's width and height are {width!r} and {height!r}")
    return size


def parse_points(coordinates: Any) -> Array:
    """Return `coordinates` as an (N, 2) array of x and y."""
    points = np.array(coordinates, float).reshape(-1, 2)
    if not (len(points) and np.abs(points).max() < MAX_COORDINATE_PX):
        raise ValueError(
            "an outline is empty, or has a coordinate that is null or far off the image"
        )
    return points


def encode_polygons(polygons: Iterable[Array], size: Size) -> Rle:
    """Return the union of `polygons`. One with fewer than three points has no area."""
    from pycocotools import mask as coco_mask

    coordinates = [points.ravel().tolist() for points in polygons if len(points) >= 3]
    if not coordinates:
        return encode_mask(np.zeros(size, np.uint8))
    return coco_mask.merge(coco_mask.frPyObjects(coordinates, *size))


def encode_mask(mask: Grid) -> Rle:
    from pycocotools import mask as coco_mask

    return coco_mask.encode(np.asfortranarray(mask, np.uint8))


def parse_rle(segmentation: Mapping[str, Any], size: Size) -> Rle:
    """Validate a file's RLE, since pycocotools trusts its input."""
    from pycocotools import mask as coco_mask

    counts = segmentation["counts"]
    rle = {"size": list(size), "counts": counts}
    mismatch = ValueError(f"a run-length mask does not fit its {size[1]}×{size[0]} image")
    if tuple(segmentation.get("size", size)) != size:
        raise mismatch
    if not isinstance(counts, str):
        if sum(map(int, counts)) != size[0] * size[1] or min(counts) < 0:
            raise mismatch
        return coco_mask.frPyObjects(rle, *size)
    if not _COMPRESSED_COUNTS.fullmatch(counts):
        raise ValueError("a run-length mask's counts are damaged")
    mask = coco_mask.decode(rle)
    if np.count_nonzero(mask) != coco_mask.area(rle):
        raise mismatch
    return encode_mask(mask > 0)


def draw_shapes(shapes: Sequence[tuple[int, Rle]], size: Size, is_ordered: bool) -> Grid:
    """Return the mask of `shapes`, each a mask value and its region.

    Later shapes cover earlier ones, except that a leaf never covers a lesion or an ignored area.
    Unless `is_ordered`, smaller shapes count as later.
    """
    from pycocotools import mask as coco_mask

    if not is_ordered:
        shapes = sorted(shapes, key=lambda shape: -int(coco_mask.area(shape[1])))
    mask = np.zeros(size, np.uint8)
    for value, group in groupby(shapes, key=itemgetter(0)):
        region = coco_mask.decode(coco_mask.merge([rle for _, rle in group])) > 0
        if value == LEAF:
            region &= (mask != LESION) & (mask != UNLABELLED)
        mask[region] = value
    has_leaf_shape = any(value == LEAF for value, _ in shapes)
    if not has_leaf_shape or (mask == LEAF).any():  # a leaf may be wholly covered by lesions
        check_lesions_have_leaf(mask)
    return mask


def check_lesions_have_leaf(mask: Grid) -> None:
    """Raise ValueError if lesions lie apart from every leaf, and would read as 100% severity."""
    is_lesion = mask == LESION
    if not is_lesion.any():
        return
    is_tissue = cv2.dilate((is_lesion | (mask == LEAF)).view(np.uint8), np.ones((5, 5), np.uint8))
    count, labels = cv2.connectedComponents(is_tissue)
    has_leaf = np.zeros(count, bool)
    has_leaf[labels[mask == LEAF].astype(np.intp)] = True
    detached_fraction = 1 - has_leaf[labels[is_lesion].astype(np.intp)].mean()
    if detached_fraction > MAX_DETACHED_LESION_FRACTION:
        raise ValueError(
            "has lesions with no leaf outline around them, so its severity is unknown; "
            "outline the leaf as well"
        )
