"""Measure the distance between architectures as Auto-Keras does (Jin et al. 2019)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.optimize import linear_sum_assignment

from edge.arrays import Array
from edge_training.research.search.architecture import Architecture, SkipConnection


@lru_cache(maxsize=100_000)
def compute_edit_distance(first: Architecture, second: Architecture) -> float:
    """Return the edit distance: 1 for a missing layer or skip, and less for one that differs."""
    widths = (
        [*(layer.width for layer in architecture.layers), architecture.dense]
        for architecture in (first, second)
    )
    return _compute_layer_distance(*widths) + _compute_skip_distance(first.skips, second.skips)


class BourgainEmbedding:
    """Embed architectures so that their edit distance becomes approximately Euclidean.

    An edit distance gives no valid kernel. Each coordinate is the distance to the nearest
    architecture in a random subset of `references`.
    """

    def __init__(self, references: Sequence[Architecture]) -> None:
        rng = np.random.default_rng(0)
        reference_count = len(references)
        scale_count = math.ceil(math.log2(reference_count))
        random_subsets = [
            rng.choice(reference_count, 2**scale, False)
            for scale in range(1, scale_count)
            for _ in range(scale_count)
        ]
        self._references = references
        self._subsets = [*np.arange(reference_count)[:, None], *random_subsets]

    def __call__(self, architectures: Sequence[Architecture]) -> Array:
        distances = np.array(
            [
                [compute_edit_distance(architecture, reference) for reference in self._references]
                for architecture in architectures
            ]
        )
        nearest = [distances[:, subset].min(axis=1) for subset in self._subsets]
        return np.asarray(np.column_stack(nearest) / math.sqrt(len(nearest)))


def _compute_layer_distance(first: list[int], second: list[int]) -> float:
    row = list(map(float, range(len(second) + 1)))
    for index, width in enumerate(first, 1):
        previous_row = row
        row = [float(index)]
        for other_index, other_width in enumerate(second):
            substitution_cost = previous_row[other_index] + abs(width - other_width) / max(
                width, other_width
            )
            row.append(
                min(substitution_cost, previous_row[other_index + 1] + 1, row[other_index] + 1)
            )
    return row[-1]


def _compute_skip_distance(
    first: Sequence[SkipConnection], second: Sequence[SkipConnection]
) -> float:
    def compute_pair_cost(skip: SkipConnection, other_skip: SkipConnection) -> float:
        spans = skip.end - skip.start, other_skip.end - other_skip.start
        displacement = abs(skip.start - other_skip.start) + abs(spans[0] - spans[1])
        return (
            displacement / (max(skip.start, other_skip.start) + max(spans))
            if skip.kind == other_skip.kind
            else 1.0
        )

    costs = np.reshape(
        [compute_pair_cost(skip, other_skip) for skip in first for other_skip in second],
        (len(first), len(second)),
    )
    return float(costs[linear_sum_assignment(costs)].sum() + abs(len(first) - len(second)))
