import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import wait_until
from torch import nn

from edge_training.batching import BatchingBackend


class BlockingIdentity(nn.Linear):
    """Returns its images, once `is_released` is set."""

    def __init__(self):
        super().__init__(1, 1)
        self.batch_sizes = []
        self.is_released = threading.Event()

    def forward(self, images):
        self.batch_sizes.append(len(images))
        assert self.is_released.wait(20)
        return {"mask": images}


def test_waiting_threads_share_one_forward_pass_and_get_their_own_outputs():
    module = BlockingIdentity()
    backend = BatchingBackend(module)
    levels = [[1], [2, 3], [4], [5, 6, 7]]
    requests = [[np.full((2, 2, 3), level, np.uint8) for level in row] for row in levels]
    with ThreadPoolExecutor(len(requests)) as pool:
        futures = [pool.submit(backend.infer, requests[0])]
        wait_until(lambda: module.batch_sizes)
        futures += [pool.submit(backend.infer, images) for images in requests[1:]]
        wait_until(lambda: backend._requests.qsize() == 3)
        module.is_released.set()
    assert module.batch_sizes == [1, 6]
    assert [[outputs["mask"].mean() for outputs in future.result()] for future in futures] == levels


def test_error_of_the_module_reaches_the_caller():
    with pytest.raises(RuntimeError):
        BatchingBackend(nn.Linear(5, 1)).run(np.zeros((2, 2, 3), np.uint8))
