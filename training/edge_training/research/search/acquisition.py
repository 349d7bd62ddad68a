"""Propose the child with the highest upper confidence bound, by annealed tree search."""

from __future__ import annotations

import heapq
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.random import Generator
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from edge.arrays import Array
from edge_training.research.search.architecture import Architecture, Morphism
from edge_training.research.search.kernel import BourgainEmbedding

BETA = 2.576
COOLING_RATE = 0.9
MIN_TEMPERATURE = 1e-4
NEIGHBOUR_COUNT = 8
MAX_MORPH_COUNT = 4  # between two trainings
KERNEL = kernels.RBF(1.0, "fixed")  # on the embedding


@dataclass(frozen=True)
class SearchCandidate:
    parent: int  # an index into the evaluated architectures
    morphs: tuple[Morphism, ...]
    architecture: Architecture

    def apply_morph(self, morph: Morphism) -> SearchCandidate:
        return SearchCandidate(
            self.parent, (*self.morphs, morph), self.architecture.apply_morph(morph)
        )


def fit_upper_bound(
    evaluated: Sequence[Architecture], scores: Array
) -> Callable[[list[Architecture]], Array]:
    embedding = BourgainEmbedding(evaluated)
    # A trial's accuracy is noisy by about a tenth of the spread between trials.
    process = GaussianProcessRegressor(KERNEL, alpha=0.01, normalize_y=len(evaluated) > 1)
    process.fit(embedding(evaluated), scores)

    def compute_upper_bound(architectures: list[Architecture]) -> Array:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about variances rounded to below zero
            mean, deviation = process.predict(embedding(architectures), return_std=True)
        return np.asarray(mean + BETA * deviation)

    return compute_upper_bound


def propose_candidate(
    evaluated: Sequence[Architecture],
    scores: Array,
    is_allowed: Callable[[SearchCandidate], bool],
    rng: Generator,
) -> SearchCandidate | None:
    """Return the allowed child with the highest bound. `scores` are accuracies from 0 to 1."""
    compute_upper_bound = fit_upper_bound(evaluated, scores)
    tie_breakers = count()
    queue = [
        (-score, next(tie_breakers), SearchCandidate(index, (), architecture))
        for index, (architecture, score) in enumerate(zip(evaluated, scores, strict=True))
    ]
    heapq.heapify(queue)
    best_child = None
    best_bound = -math.inf
    temperature = 1.0
    while queue and temperature > MIN_TEMPERATURE:
        negated_bound, _, node = heapq.heappop(queue)
        acceptance_probability = math.exp(min((-negated_bound - best_bound) / temperature, 0))
        temperature *= COOLING_RATE
        if len(node.morphs) >= MAX_MORPH_COUNT or rng.random() > acceptance_probability:
            continue
        morphs = dict.fromkeys(node.architecture.sample_morph(rng) for _ in range(NEIGHBOUR_COUNT))
        children = list(filter(is_allowed, map(node.apply_morph, morphs)))
        if not children:
            continue
        bounds = compute_upper_bound([child.architecture for child in children])
        for child, bound in zip(children, bounds, strict=True):
            heapq.heappush(queue, (-bound, next(tie_breakers), child))
            if bound > best_bound:
                best_child = child
                best_bound = bound
    return best_child


def propose_random_candidate(
    evaluated: Sequence[Architecture],
    scores: Array,
    is_allowed: Callable[[SearchCandidate], bool],
    rng: Generator,
) -> SearchCandidate | None:
    """Apply up to MAX_MORPH_COUNT random morphs to the architecture with the highest score."""
    child = SearchCandidate(int(scores.argmax()), (), evaluated[int(scores.argmax())])
    morph_count = rng.integers(MAX_MORPH_COUNT) + 1
    for _ in range(100):
        if len(child.morphs) < morph_count:
            extended = child.apply_morph(child.architecture.sample_morph(rng))
            child = extended if is_allowed(extended) else child
    return child if child.morphs else None
