"""Evidence by class: what a network found, before any product is applied to it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from edge.arrays import Array

AREA_DTYPE = np.dtype("<f2")
PROBABILITY_SCALE = 255  # the stored value of probability 1


@dataclass(frozen=True)
class DiseaseClasses:
    """The classes that a symptom's probabilities refer to.

    Attributes:
        names: Every class that is not healthy.
        default_treats: The names that a product without `treats` treats.
        class_count: Including the healthy classes.
        min_confidence: See `compute_threshold`.
    """

    names: tuple[str, ...]
    default_treats: tuple[str, ...]
    class_count: int
    min_confidence: float

    def compute_threshold(self, group_size: Any) -> Any:
        """Return the summed probability from which a group of `group_size` classes is certain.

        It covers the fraction `min_confidence` of the distance from chance to 1.
        """
        chance = group_size / self.class_count
        return chance + (1 - chance) * self.min_confidence - 1e-6


@dataclass(frozen=True)
class Symptoms:
    """The regions of a frame that some product could find diseased.

    Attributes:
        records: One for each region, of the type that `get_record_dtype` returns.
    """

    classes: DiseaseClasses
    records: Array


@cache
def get_record_dtype(disease_count: int) -> np.dtype[Any]:
    """Return the layout of one symptom, in memory and in the field log.

    `slice` indexes the flattened sections × slices. `area` is a fraction of that slice.
    `probabilities` has one value for each disease, multiplied by PROBABILITY_SCALE.
    """
    return np.dtype(
        [("slice", "<u2"), ("area", AREA_DTYPE), ("probabilities", "u1", (disease_count,))]
    )


def create_symptoms(
    classes: DiseaseClasses, slice_indices: Array, areas: Array, probabilities: Array
) -> Symptoms | None:
    """Round the values to their stored precision. Return None if there are no regions."""
    if not len(areas):
        return None
    records = np.empty(len(areas), get_record_dtype(len(classes.names)))
    records["slice"] = slice_indices
    records["area"] = areas
    records["probabilities"] = np.rint(probabilities * PROBABILITY_SCALE)
    return Symptoms(classes, records)
