"""Worker processes that prepare the batches of a range of steps."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator

import cv2
from torch.utils.data import DataLoader, Dataset

from edge.inference.backend import count_usable_cores
from edge_training.data.dataset import Batch, MixedDataset

MAX_WORKERS = 16


class _BatchesByStep(Dataset[Batch]):
    def __init__(self, dataset: MixedDataset, process_index: int) -> None:
        self._dataset = dataset
        self._process_index = process_index

    def __getitem__(self, index: int) -> Batch:
        return self._dataset.create_batch(index, self._process_index)


def load_batches(
    dataset: MixedDataset, steps: range, process_index: int, uses_gpu: bool
) -> Iterator[Batch]:
    """Yield the batch of each step. On a CPU one worker leaves the other cores to the network."""
    loader = DataLoader(
        _BatchesByStep(dataset, process_index),
        batch_size=None,
        sampler=steps,
        num_workers=min(count_usable_cores(), MAX_WORKERS) if uses_gpu else 1,
        pin_memory=uses_gpu,
        multiprocessing_context="fork",  # the workers inherit the sample cache's open file
    )
    if uses_gpu:
        gc.collect()  # a forked worker aborts if it frees an earlier run's pinned batch
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)  # OpenCV's thread pool does not survive a fork
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            return iter(loader)
    finally:
        cv2.setNumThreads(thread_count)
