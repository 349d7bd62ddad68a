"""The similarity of an image to the training images of a class, which helps to decide `ok`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.arrays import Array, normalize_rows
from edge.bundle.manifest import SIMILARITY_FILE
from edge.bundle.reader import Bundle, BundleError
from edge.bundle.writer import serialize_arrays

FORMAT_VERSION = 1
_STORED_KEYS = ("centre", "whitening", "prototypes", "labels", "neutral", "slope")


@dataclass(frozen=True)
class ClassSimilarity:
    """The cosine between an image and a class's prototypes, in a whitened feature space.

    Attributes:
        centre: (D,), which is subtracted from the features.
        whitening: (D, R), which gives each class of the training images about unit covariance.
        prototypes: (G, R) unit vectors, one for each class of each training set.
        labels: (G,), the class index of each prototype.
        neutral_cosines: (G,), the cosine at which a prototype leaves the odds unchanged.
        slope: The log-odds for one unit of cosine; 0 if there were no images to calibrate it on.
    """

    centre: Array
    whitening: Array
    prototypes: Array
    labels: Array
    neutral_cosines: Array
    slope: float = 0.0

    def whiten_features(self, features: Array) -> Array:
        return np.asarray((features - self.centre) @ self.whitening)

    def compute_excess(self, features: Array, labels: Array | int) -> Array:
        """Compute by how much the cosine to class `labels` exceeds the neutral one.

        `features` are (D,) or (N, D). The result is 0 for a class that has no prototype.
        """
        cosines = normalize_rows(self.whiten_features(features)) @ self.prototypes.T
        is_own = self.labels == np.asarray(labels)[..., None]
        excess = np.where(is_own, cosines - self.neutral_cosines, -np.inf).max(axis=-1)
        return np.where(is_own.any(axis=-1), excess, 0)


def serialize_similarity(similarity: ClassSimilarity) -> bytes:
    return serialize_arrays(
        {
            "version": np.array(FORMAT_VERSION),
            "centre": similarity.centre.astype(np.float32),
            "whitening": similarity.whitening.astype(np.float16),
            "prototypes": similarity.prototypes.astype(np.float32),
            "labels": similarity.labels.astype(np.int32),
            "neutral": similarity.neutral_cosines.astype(np.float32),
            "slope": np.array(similarity.slope),
        }
    )


def read_similarity(bundle: Bundle, feature_count: int) -> ClassSimilarity:
    """Read SIMILARITY_FILE, which must be for a head with `feature_count` inputs."""
    arrays = bundle.read_versioned_arrays(SIMILARITY_FILE, FORMAT_VERSION, *_STORED_KEYS)
    if (row_count := len(arrays["whitening"])) != feature_count:
        raise BundleError(
            f"{bundle.path}: {SIMILARITY_FILE} is for {row_count} features, "
            f"but the head takes {feature_count}"
        )
    return ClassSimilarity(
        arrays["centre"],
        arrays["whitening"].astype(np.float32),
        arrays["prototypes"],
        arrays["labels"],
        arrays["neutral"],
        float(arrays["slope"]),
    )
