"""Which images a bundle was trained on."""

from __future__ import annotations

from edge.arrays import Array
from edge.bundle.manifest import TRAINING_IMAGES_FILE
from edge.bundle.reader import Bundle
from edge.datasets.fingerprints import unpack_fingerprints


def read_training_fingerprints(bundle: Bundle | None) -> list[Array]:
    """Read the hashes of `bundle`'s training images. Bundles of 0.1.0 and 0.2.0 have none."""
    if bundle is None or TRAINING_IMAGES_FILE not in bundle.files:
        return []
    return list(unpack_fingerprints(bundle.read_arrays(TRAINING_IMAGES_FILE)))
