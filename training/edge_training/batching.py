"""An inference backend that validates a torch network in batches."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import numpy as np
from torch import nn

from edge.arrays import Image
from edge.inference.backend import BlockingBackend, ModelOutputs
from edge_export.from_torch import run_torch_module


class BatchingBackend(BlockingBackend):
    """Joins the images of all waiting threads into one forward pass. They must be of one size."""

    def __init__(self, module: nn.Module) -> None:
        self._run_module = partial(run_torch_module, module)
        super().__init__(self._run_module)
        self._requests: SimpleQueue[tuple[Sequence[Image], Future[list[ModelOutputs]]]]
        self._requests = SimpleQueue()
        self._module_lock = threading.Lock()

    def infer(self, images: Sequence[Image]) -> list[ModelOutputs]:
        future: Future[list[ModelOutputs]] = Future()
        self._requests.put((images, future))
        with self._module_lock:
            if not future.done():
                self._serve_requests()
        return future.result()

    def _serve_requests(self) -> None:
        requests = [self._requests.get() for _ in range(self._requests.qsize())]
        try:
            grids = self._run_module(np.concatenate([images for images, _ in requests]))
        except Exception as error:  # raised again in each requesting thread
            for _, future in requests:
                future.set_exception(error)
            return
        rows = zip(*grids.values(), strict=True)
        outputs = (dict(zip(grids, row, strict=True)) for row in rows)
        for images, future in requests:
            future.set_result([next(outputs) for _ in images])
