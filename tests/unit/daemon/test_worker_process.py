import os
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from edge.daemon.worker_process import WorkerProcess

LARGE_ARGUMENT = bytes(1_000_000)  # more than a pipe's buffer


class BlockingArgument:
    """Unpickles to the text of a FIFO, so a child reads no later argument until that is written."""

    def __init__(self, fifo_path):
        self._fifo_path = fifo_path

    def __reduce__(self):
        return Path.read_text, (self._fifo_path,)


@pytest.fixture
def fifo_path(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


def test_constructor_returns_before_the_child_reads_large_arguments(fifo_path):
    worker = WorkerProcess(Connection.send, [BlockingArgument(fifo_path), LARGE_ARGUMENT])
    try:
        assert worker.drain_messages() == []
        fifo_path.write_text("ready")
        assert worker.wait_for_reply() == ["ready", LARGE_ARGUMENT]
    finally:
        worker.kill()


@pytest.mark.parametrize("stop_worker", [WorkerProcess.kill, WorkerProcess.terminate])
def test_worker_that_is_stopped_while_it_starts_gets_the_signal(fifo_path, stop_worker):
    worker = WorkerProcess(Connection.send, [BlockingArgument(fifo_path), LARGE_ARGUMENT])
    stop_worker(worker)
    fifo_path.write_text("ready")
    worker._start_future.result(30)
    worker._process.join(30)
    assert worker._process.exitcode < 0
