"""Reuse a network's outputs across calibration and the parity check, which read the same photos."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

from edge.arrays import Array, Size
from edge.inference.backend import BlockingBackend, InferenceBackend, ModelOutputs

MAX_CACHE_BYTES = 1_000_000_000


class OutputCache:
    """Once full it keeps its first entries, since eviction defeats a sequential scan."""

    def __init__(self, get_network: Callable[[Size], InferenceBackend]) -> None:
        self._get_uncached_network = get_network
        self._outputs: dict[tuple[Size, bytes], ModelOutputs] = {}
        self._byte_count = 0

    def get_network(self, size: Size) -> InferenceBackend:
        return BlockingBackend(lambda batch: self._infer_cached(size, batch))

    def _infer_cached(self, size: Size, batch: Array) -> ModelOutputs:
        key = (size, hashlib.sha256(batch.tobytes()).digest())
        outputs = self._outputs.get(key)
        if outputs is None:
            outputs = self._get_uncached_network(size).run(batch[0])
            if self._byte_count < MAX_CACHE_BYTES:
                self._byte_count += sum(output.nbytes for output in outputs.values())
                self._outputs[key] = outputs
        return {role: output[None].copy() for role, output in outputs.items()}
