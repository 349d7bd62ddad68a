"""Temperature scaling (Guo et al. 2017), so that a confidence of 0.8 is right 80% of the time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.arrays import Array, softmax
from edge.evaluation.measure import measure_model
from edge.inference.model import Head, Model

UNSURE_BELOW = 0.62
CANDIDATES = np.geomspace(0.5, 4, 97)  # bounded, since a small set with no error would give 0


def calibrate_temperature(model: Model, held_out_sets: Sequence[Path]) -> Head:
    """Return the model's head with a temperature fitted on `held_out_sets`."""
    assert model.head is not None
    outcomes = [measure_model(model, source).outcomes for source in held_out_sets]
    temperature = fit_temperature([(outcome["logits"], outcome["truth"]) for outcome in outcomes])
    return replace(model.head, temperature=np.array(temperature, np.float32))


def fit_temperature(sets: Sequence[tuple[Array, Array]]) -> float:
    """Return the highest of the temperatures that fit each set's (logits, class indices).

    Pooled with easy laboratory photos, field photos would get too high a confidence.
    """
    return max(_maximize_likelihood(logits, labels) for logits, labels in sets)


def _maximize_likelihood(logits: Array, labels: Array) -> float:
    likelihoods = [
        softmax(logits / temperature)[np.arange(len(labels)), labels] for temperature in CANDIDATES
    ]
    return float(CANDIDATES[np.log(np.clip(likelihoods, 1e-12, 1)).mean(axis=1).argmax()])
