"""An image and the source of its mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.arrays import Grid, Image
from edge.datasets.label_map import BACKGROUND, LABEL_MAP_NAME, LESION, UNLABELLED
from edge.imaging.reader import ImageReadError, read_image, read_image_size, read_mask


@dataclass(frozen=True)
class MaskedImage:
    path: Path
    mask_path: Path
    # None if the file at `mask_path` holds the mask values themselves.
    draw_mask: Callable[[], Grid] | None = None
    kind: str | None = None  # "leaf", "sheet" or "canopy", where the label states it

    def read(self) -> tuple[Image, Grid]:
        return read_image(self.path), self.read_mask()

    def read_mask(self) -> Grid:
        """Return 0 for background or unlabelled pixels, 1 for leaf or foliage, 2 for lesion."""
        mask = self.read_index_mask()
        return np.where(mask == UNLABELLED, np.uint8(BACKGROUND), mask)

    def read_index_mask(self) -> Grid:
        """Return the mask with 255 for unlabelled pixels."""
        height, width = read_image_size(self.path)
        mask = self.draw_mask() if self.draw_mask else read_mask(self.mask_path)
        if mask.shape != (height, width):
            is_rotated = mask.shape == (width, height)
            hint = "; it was drawn without the photo's EXIF rotation" if is_rotated else ""
            raise ImageReadError(
                f"{self.mask_path}: {mask.shape[1]}×{mask.shape[0]} pixels, but {self.path.name} "
                f"has {width}×{height}{hint}"
            )
        if (value := mask.max(where=mask != UNLABELLED, initial=0)) > LESION:
            raise ImageReadError(
                f"{self.mask_path}: holds the value {value}; expected 0 (background), 1 (leaf or "
                f"foliage) and 2 (lesion), or a {LABEL_MAP_NAME}"
            )
        return mask
