"""The interface to an inference runtime. A new runtime is one file that implements it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from edge.arrays import Array, Grid, Image

ModelOutputs = dict[str, Grid]  # by role; float32, height × width × channels
MAX_THREADS = 4  # these networks are too small to gain from more


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0))


class InferenceBackend(ABC):
    """A graph, ready for images of one size."""

    max_batch = 1
    depth = 1  # batches that may be submitted before the first is collected

    @abstractmethod
    def submit(self, images: Sequence[Image]) -> None:
        """Start on a batch. The images may be overwritten once this returns."""

    @abstractmethod
    def collect(self) -> list[ModelOutputs]:
        """Wait for the oldest submitted batch, and return each image's outputs."""

    def infer(self, images: Sequence[Image]) -> list[ModelOutputs]:
        """Run any number of `images` and wait for their outputs. No batch may be pending."""
        outputs = []
        for start in range(0, len(images), self.max_batch):
            self.submit(images[start : start + self.max_batch])
            outputs += self.collect()
        return outputs

    def run(self, image_bgr: Image) -> ModelOutputs:
        return self.infer([image_bgr])[0]


class BlockingBackend(InferenceBackend):
    """A network that is one function call on the CPU, from an NHWC batch to named batches."""

    def __init__(self, forward: Callable[[Array], Mapping[str, Array]]) -> None:
        self._forward = forward
        self._completed_batches: deque[list[ModelOutputs]] = deque()

    def submit(self, images: Sequence[Image]) -> None:
        self._completed_batches.append(self.infer(images))

    def infer(self, images: Sequence[Image]) -> list[ModelOutputs]:
        """Thread-safe. Runs one image at a time, since a CPU gains nothing from a batch."""
        batches = (self._forward(image_bgr[None]) for image_bgr in images)
        return [{role: grids[0] for role, grids in batch.items()} for batch in batches]

    def collect(self) -> list[ModelOutputs]:
        return self._completed_batches.popleft()
