"""Groups passes into blocks, each of which gets its own maps and prescription."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from edge.arrays import Array
from edge.field.maps.passes import Pass, get_date_order

MAX_BLOCK_GAP_DEG = 0.003  # about 300 m; passes further apart are in different fields


@dataclass(frozen=True)
class Block:
    name: str  # empty without a job
    passes_by_date: dict[str, list[Pass]]  # oldest first

    @property
    def passes(self) -> list[Pass]:
        return [pass_ for passes in self.passes_by_date.values() for pass_ in passes]


def group_into_blocks(passes: Sequence[Pass]) -> list[Block]:
    """Group `passes` by block name, and split a name that is used in distant fields."""
    passes_by_name = defaultdict(list)
    for pass_ in passes:
        passes_by_name[pass_.block].append(pass_)
    blocks = []
    for name, named_passes in passes_by_name.items():
        for suffix, field_passes in _split_by_field(named_passes).items():
            passes_by_date = defaultdict(list)
            for pass_ in sorted(field_passes, key=lambda pass_: get_date_order(pass_.date)):
                passes_by_date[pass_.date].append(pass_)
            blocks.append(Block(", ".join(filter(None, (name, suffix))), dict(passes_by_date)))
    return blocks


def compute_bounds(corner_arrays: Iterable[Array]) -> Array:
    """Return [[min x, min y], [max x, max y]] of arrays of (..., 2), ignoring NaN."""
    extremes = [
        [reduce(corners[..., axis], axis=None) for axis in (0, 1)]
        for corners in corner_arrays
        for reduce in (np.fmin.reduce, np.fmax.reduce)
    ]
    return np.array([np.fmin.reduce(extremes), np.fmax.reduce(extremes)])


def _split_by_field(passes: Sequence[Pass]) -> dict[str, list[Pass]]:
    """Return the passes by a suffix for the block's name, which is empty for a single field."""
    fields = defaultdict(list)
    positioned = [pass_ for pass_ in passes if pass_.stretches.has_position.any()]
    if positioned:
        bounds = np.array([compute_bounds([pass_.stretches.corners]) for pass_ in positioned])
        is_near = (bounds[:, None, 0] - bounds[None, :, 1] <= MAX_BLOCK_GAP_DEG).all(axis=-1)
        _, labels = connected_components(is_near & is_near.T, directed=False)
        for pass_, label in zip(positioned, labels, strict=True):
            fields[f"area {label + 1}"].append(pass_)
    for pass_ in passes:
        if not pass_.stretches.has_position.any():  # it is mapped along distance, on its own
            fields[f"{pass_.machine} without GNSS"].append(pass_)
    if len(fields) == 1:
        return {"": list(passes)}
    if "area 2" not in fields:
        return {"" if suffix == "area 1" else suffix: group for suffix, group in fields.items()}
    return fields
