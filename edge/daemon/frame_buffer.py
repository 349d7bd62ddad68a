"""One camera's recent frames in shared memory. There is no lock, since its holder may be killed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from edge.arrays import Array, Grid, Image, Size
from edge.bundle.manifest import InputSpec
from edge.config import Camera
from edge.daemon.worker_process import SPAWN
from edge.imaging.transforms import resize_antialiased
from edge.perception.cell_readers import FrameMaps
from edge.perception.undistort import undistort_image

SLOT_COUNT = 8
MAX_MAP_CELLS = 160 * 256  # finer maps are shrunk
MAP_BYTES = len(FrameMaps._fields) * MAX_MAP_CELLS
MAX_CLASS_COUNT = 256


@dataclass(frozen=True)
class FrameMetadata:
    """Travels through the pipes in place of the pixels."""

    camera: str
    number: int
    captured_s: float  # on the monotonic clock, which all processes share
    size: Size  # of the network's input
    fault: str | None = None  # why the frame is unusable
    sequence: int = 0  # counts only the frames in the ring buffer; `number` counts skipped ones too


class _ArrayRing:
    """`slot_count` 3-dimensional arrays of up to `slot_bytes`, stamped with their capture time."""

    def __init__(self, slot_bytes: int, slot_count: int = SLOT_COUNT) -> None:
        self._slot_bytes = slot_bytes
        self._slot_count = slot_count
        self._content = SPAWN.RawArray("B", slot_count * slot_bytes)
        self._stamps = SPAWN.RawArray("d", slot_count)
        self._shapes = SPAWN.RawArray("i", 3 * slot_count)

    def write(self, metadata: FrameMetadata, array: Array) -> None:
        slot = metadata.sequence % self._slot_count
        self._stamps[slot] = math.nan
        self._shapes[3 * slot : 3 * slot + 3] = array.shape
        self._get_view(slot, array.shape)[...] = array
        self._stamps[slot] = metadata.captured_s

    def read(self, metadata: FrameMetadata) -> Array | None:
        slot = metadata.sequence % self._slot_count
        was_valid = self._stamps[slot] == metadata.captured_s
        shape = self._shapes[3 * slot : 3 * slot + 3]
        if not (was_valid and all(shape)) or self._stamps[slot] != metadata.captured_s:
            return None
        array = self._get_view(slot, shape).copy()
        return array if self._stamps[slot] == metadata.captured_s else None

    def _get_view(self, slot: int, shape: Sequence[int]) -> Array:
        return np.ndarray(shape, np.uint8, self._content, slot * self._slot_bytes)


class FrameRingBuffer:
    """Holds each frame at the network's size and at full resolution, with its maps."""

    def __init__(self, inputs: InputSpec, camera: Camera) -> None:
        self._camera = camera
        self._fitted = _ArrayRing(3 * max(map(math.prod, inputs.sizes)))
        self._full = _ArrayRing(3 * camera.max_pixel_count)
        self._maps = _ArrayRing(MAP_BYTES)
        # A verdict can outlast its frame's slot, so the second stage keeps its own copy.
        self._refined_frame = _ArrayRing(3 * camera.max_pixel_count, slot_count=1)
        self._refined_maps = _ArrayRing(MAP_BYTES, slot_count=1)
        self._is_treated = SPAWN.RawArray("B", MAX_CLASS_COUNT)

    def write(self, metadata: FrameMetadata, fitted_bgr: Image) -> None:
        self._fitted.write(metadata, fitted_bgr)

    def read(self, metadata: FrameMetadata) -> Image | None:
        """Return the frame at the network's size, or None if a newer frame has its slot."""
        return self._fitted.read(metadata)

    def write_full_frame(self, metadata: FrameMetadata, image_bgr: Image) -> None:
        """Store the decoded frame, shrunk to the camera's `max_pixel_count` if it has more."""
        height, width = image_bgr.shape[:2]
        scale = math.sqrt(self._camera.max_pixel_count / (height * width))
        if scale < 1:
            image_bgr = resize_antialiased(
                image_bgr, (max(int(scale * height), 1), max(int(scale * width), 1))
            )
        self._full.write(metadata, image_bgr)

    def read_full_frame(self, metadata: FrameMetadata) -> Image | None:
        """Return the frame at full resolution, corrected as the network's input is, or None."""
        image_bgr = self._full.read(metadata)
        return None if image_bgr is None else undistort_image(self._camera, image_bgr)

    def write_maps(self, metadata: FrameMetadata, maps: FrameMaps) -> None:
        self._maps.write(metadata, _encode_maps(maps))

    def read_maps(self, metadata: FrameMetadata) -> FrameMaps | None:
        """Return None before the frame's inference, and once a newer frame has its slot."""
        planes = self._maps.read(metadata)
        return None if planes is None else _decode_maps(planes)

    def write_refined_frame(
        self, metadata: FrameMetadata, image_bgr: Image, maps: FrameMaps
    ) -> None:
        """Keep a frame from `read_full_frame` and its maps after both stages, until the next."""
        self._refined_frame.write(metadata, image_bgr)
        self._refined_maps.write(metadata, _encode_maps(maps))

    def read_refined_frame(self, metadata: FrameMetadata) -> tuple[Image, dict[str, Grid]] | None:
        """Return the image of `write_refined_frame` with its overlay's grids, or None."""
        image_bgr = self._refined_frame.read(metadata)
        planes = self._refined_maps.read(metadata)
        if image_bgr is None or planes is None:
            return None
        return image_bgr, self._split_areas(_decode_maps(planes))

    def set_treated_classes(self, is_treated: Sequence[bool]) -> None:
        """Tell `read_areas`, in every process, which of the maps' classes the product treats."""
        flags = is_treated[:MAX_CLASS_COUNT]
        self._is_treated[: len(flags)] = flags

    def read_areas(self, metadata: FrameMetadata) -> dict[str, Grid]:
        """Return the overlay's grids, or an empty dict where `read_maps` returns None."""
        maps = self.read_maps(metadata)
        return {} if maps is None else self._split_areas(maps)

    def _split_areas(self, maps: FrameMaps) -> dict[str, Grid]:
        treated = maps.symptoms * np.frombuffer(self._is_treated, np.uint8)[maps.class_indices]
        return {"leaf": maps.foliage, "treated": treated, "untreated": maps.symptoms - treated}


def _encode_maps(maps: FrameMaps) -> Array:
    """Return `maps` as uint8 planes of at most MAX_MAP_CELLS cells."""
    stride = math.ceil(math.sqrt(maps.foliage.size / MAX_MAP_CELLS))
    height, width = (max(length // stride, 1) for length in maps.foliage.shape)
    planes = np.empty((len(maps), height, width), np.uint8)
    # Faint suspicion would round to zero, so its square root is stored.
    all_fractions = maps.foliage, maps.symptoms, np.sqrt(maps.suspicion)
    for plane, fractions in zip(planes, all_fractions, strict=False):
        shrunk = fractions if stride == 1 else resize_antialiased(fractions, (height, width))
        cv2.convertScaleAbs(shrunk, plane, alpha=255)
    planes[-1] = maps.class_indices[::stride, ::stride][:height, :width]
    return planes


def _decode_maps(planes: Array) -> FrameMaps:
    foliage, symptoms, suspicion_root = planes[:-1] / np.float32(255)
    return FrameMaps(foliage, symptoms, suspicion_root**2, planes[-1])
