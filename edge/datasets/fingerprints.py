"""Perceptual hashes by which a bundle recognises its training images, also renamed or resized."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from edge.arrays import Array, Image
from edge.errors import EdgeError
from edge.imaging.reader import ImageReadError, read_image

FORMAT_VERSION = 1
THUMBNAIL_SIZE = 64
FREQUENCY_COUNT = 16  # along each axis; the hash has one bit for each pair
BIT_COUNT = FREQUENCY_COUNT**2
MAX_DIFFERING_BITS = 32  # recompressed copies differ in under 20 bits, other leaves in over 60


def compute_fingerprint(image_bgr: Image) -> Array:
    """Hash the signs of the lowest DCT coefficients of `image_bgr` into BIT_COUNT / 8 bytes."""
    grey = cv2.cvtColor(image_bgr, cv2.COLOR_BGR2GRAY)
    thumbnail = cv2.resize(grey, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    coefficients = cv2.dct(thumbnail.astype(np.float32))[:FREQUENCY_COUNT, :FREQUENCY_COUNT]
    return np.packbits(coefficients > 0)


def serialize_fingerprints(image_paths: Iterable[Path], inherited: Iterable[Array] = ()) -> bytes:
    """Return a `training_images.npz` with the `inherited` hashes and the readable `image_paths`."""
    fingerprints = list(inherited)
    for path in dict.fromkeys(image_paths):
        with suppress(ImageReadError):
            fingerprints.append(compute_fingerprint(read_image(path, 4 * THUMBNAIL_SIZE)))
    stacked = np.array(fingerprints, np.uint8).reshape(-1, BIT_COUNT // 8)
    buffer = io.BytesIO()
    np.savez(buffer, version=FORMAT_VERSION, fingerprints=stacked)
    return buffer.getvalue()


def unpack_fingerprints(arrays: Mapping[str, Array]) -> Array:
    """Return the (N, BIT_COUNT / 8) hashes among the `arrays` of a `training_images.npz`."""
    version = arrays.get("version")
    if version != FORMAT_VERSION or "fingerprints" not in arrays:
        raise EdgeError(
            f"training_images.npz has version {version} and the arrays {sorted(arrays)}; "
            f"expected version {FORMAT_VERSION} with `fingerprints`"
        )
    return arrays["fingerprints"]


class FingerprintIndex:
    """A set of hashes that tolerates MAX_DIFFERING_BITS."""

    def __init__(self, fingerprints: Array) -> None:
        self._signs = _convert_to_signs(fingerprints)

    def contains_image(self, image_bgr: Image) -> bool:
        correlations = self._signs @ _convert_to_signs(compute_fingerprint(image_bgr))
        return bool((correlations >= BIT_COUNT - 2 * MAX_DIFFERING_BITS).any())


def _convert_to_signs(fingerprints: Array) -> Array:
    return 2 * np.unpackbits(fingerprints, axis=-1).astype(np.float32) - 1
