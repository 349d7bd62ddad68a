"""The simulator's ground truth, and its model of perception errors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from edge.arrays import Array

STEP_M = 0.01
COVER = 0.5  # the fraction of a band that is foliage
SEVERITY = 0.15  # the fraction of diseased foliage that is lesion
PATCH_STEP_COUNT = 10  # consecutive steps that share one perception error
SLICE_COUNT = 20


@dataclass(frozen=True)
class PerceptionErrorRates:
    """Fractions of 10 cm patches. A patch has the same error in every frame that shows it."""

    missed_foliage: float = 0.0
    false_foliage: float = 0.0  # the far row or grass, seen through a gap
    false_disease: float = 0.0
    missed_disease: float = 0.0


@dataclass(frozen=True)
class SimulatedRow:
    """Boolean arrays with one element for each STEP_M from the nozzles' start position."""

    foliage: Array
    disease: Array

    @property
    def length_m(self) -> float:
        return len(self.foliage) * STEP_M

    def simulate_evidence(self, rng: Generator, error_rates: PerceptionErrorRates) -> Array:
        """Return (steps, 4) evidence: the foliage, uncertain, treated and untreated fractions."""

        def sample_patches(probability: float) -> Array:
            return np.repeat(rng.random(len(self.foliage)) < probability, PATCH_STEP_COUNT)[
                : len(self.foliage)
            ]

        is_missed = sample_patches(error_rates.missed_foliage)
        is_false_foliage = sample_patches(error_rates.false_foliage)
        cover = np.where(self.foliage, COVER * ~is_missed, 0.1 * is_false_foliage)
        severity = np.where(
            self.disease,
            SEVERITY * ~sample_patches(error_rates.missed_disease),
            0.04 * sample_patches(error_rates.false_disease),
        )
        zeros = np.zeros_like(cover)
        return np.stack([cover, zeros, cover * severity, zeros], axis=1)


def create_random_row(rng: Generator, length_m: float) -> SimulatedRow:
    """Return a row that is about 20% gaps of 1 to 3 m, and about 10% diseased."""
    foliage: list[bool] = []
    disease: list[bool] = []
    while len(foliage) * STEP_M < length_m:
        canopy_steps = round(rng.uniform(4, 12) / STEP_M)
        gap_steps = round(rng.uniform(1, 3) / STEP_M)
        diseased_steps = round(rng.uniform(0.5, 1.5) / STEP_M)
        start = int(rng.integers(canopy_steps - diseased_steps))
        foliage += [True] * canopy_steps + [False] * gap_steps
        disease += (
            [False] * start
            + [True] * diseased_steps
            + [False] * (canopy_steps + gap_steps - start - diseased_steps)
        )
    step_count = round(length_m / STEP_M)
    return SimulatedRow(np.array(foliage[:step_count]), np.array(disease[:step_count]))


def render_frame(evidence: Array, middle_m: float, view_length_m: float) -> Array:
    """Return (SLICE_COUNT, 4) means of `evidence` in a view.

    Steps beyond the row repeat its ends.
    """
    offsets_m = (np.arange(5 * SLICE_COUNT) + 0.5) / (
        5 * SLICE_COUNT
    ) * view_length_m - view_length_m / 2
    steps = ((middle_m + offsets_m) / STEP_M).astype(int).clip(0, len(evidence) - 1)
    return np.asarray(evidence[steps].reshape(SLICE_COUNT, 5, -1).mean(axis=1), np.float32)


class SpeedProfile:
    """A triangle wave of speed between `low_kmh` and `high_kmh`, at constant acceleration."""

    def __init__(self, low_kmh: float, high_kmh: float, acceleration_m_s2: float, length_m: float):
        low_m_s = low_kmh / 3.6
        high_m_s = high_kmh / 3.6
        self._times_s = np.arange(0, length_m / low_m_s + 30, 0.01)
        range_m_s = max(high_m_s - low_m_s, 1e-9)
        self._speeds_m_s = high_m_s - np.abs(
            self._times_s * acceleration_m_s2 % (2 * range_m_s) - range_m_s
        )
        steps_m = (self._speeds_m_s[1:] + self._speeds_m_s[:-1]) / 2 * 0.01
        self._distances_m = np.concatenate([[0], np.cumsum(steps_m)])

    def get_speed_m_s(self, at_s: Array) -> Array:
        return np.asarray(np.interp(at_s, self._times_s, self._speeds_m_s))

    def get_distance_m(self, at_s: Array) -> Array:
        return np.asarray(np.interp(at_s, self._times_s, self._distances_m))

    def get_time_s(self, at_m: Array) -> Array:
        return np.asarray(np.interp(at_m, self._distances_m, self._times_s))


def find_latest_indices(times_s: ArrayLike, at_s: Array) -> Array:
    """Return the index of the last of sorted `times_s` up to each of `at_s`, or 0 if none."""
    return (np.searchsorted(np.asarray(times_s), at_s, side="right") - 1).clip(min=0)
