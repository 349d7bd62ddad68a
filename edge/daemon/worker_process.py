"""A child process that can be killed at any moment, and that never outlives the daemon."""

from __future__ import annotations

import multiprocessing
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from edge.errors import EdgeError, configure_logging

SPAWN = multiprocessing.get_context("spawn")  # a fork would copy threads and CUDA state
LINGER_S = 0.3  # lets the embedded broker deliver a killed daemon's last will
START_TIMEOUT_S = 0.05  # a longer start continues in the background
TERMINATE_TIMEOUT_S = 2.0  # between SIGTERM and SIGKILL


@dataclass(frozen=True)
class WorkerFailure:
    """A worker's last message. `refused` marks bad input, which a restart cannot fix."""

    cause: str
    refused: bool = False


class WorkerProcess:
    """Runs `work(pipe, *arguments)`, with its priority lowered by `niceness` from its start."""

    def __init__(self, work: Callable[..., None], *arguments: Any, niceness: int = 0) -> None:
        self.pipe, child_pipe = SPAWN.Pipe()
        self._process = SPAWN.Process(
            target=_run_worker, args=(work, child_pipe, *arguments), daemon=True
        )
        # Arguments over a pipe's 64 KB block `start` until the child has imported its modules.
        executor = futures.ThreadPoolExecutor(1)
        self._start_future = executor.submit(self._start_process, child_pipe, niceness)
        executor.shutdown(wait=False)
        with suppress(futures.TimeoutError):
            self._start_future.result(START_TIMEOUT_S)
        self._poller = select.poll()  # Connection.poll builds a selector at every call
        self._poller.register(self.pipe, select.POLLIN)

    def send(self, message: object) -> None:
        with suppress(OSError):  # `drain_messages` reports the death
            self.pipe.send(message)

    def drain_messages(self) -> list[Any]:
        """Return the pending messages. A WorkerFailure is always the last."""
        messages: list[Any] = []
        try:
            while self._poller.poll(0):
                messages.append(self.pipe.recv())
                if isinstance(messages[-1], WorkerFailure):
                    break
        except (EOFError, OSError):
            messages.append(WorkerFailure("its process died"))
        return messages

    def wait_for_reply(self) -> Any:
        """Wait for the worker's first message. Raises EdgeError if it failed instead."""
        self.pipe.poll(None)
        if isinstance(message := self.drain_messages()[0], WorkerFailure):
            raise EdgeError(message.cause)
        return message

    def kill(self) -> None:
        """Send SIGKILL without waiting: a process stuck in a driver may take long to exit."""
        self._start_future.add_done_callback(lambda _: self._process.kill())
        self.pipe.close()

    def terminate(self) -> None:
        """Send SIGTERM now and SIGKILL after TERMINATE_TIMEOUT_S, without waiting."""
        self._start_future.add_done_callback(lambda _: self._process.terminate())
        self.pipe.close()
        timer = threading.Timer(TERMINATE_TIMEOUT_S, self.kill)
        timer.daemon = True
        timer.start()

    def _start_process(self, child_pipe: Connection, niceness: int) -> None:
        with child_pipe:
            self._process.start()
        if niceness:
            priority = os.getpriority(os.PRIO_PROCESS, 0) + niceness
            os.setpriority(os.PRIO_PROCESS, self._process.pid or 0, priority)


def install_sigterm_handler() -> None:
    """Make SIGTERM raise SystemExit in this worker, so that its `finally` blocks run."""

    def exit_once(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit()

    signal.signal(signal.SIGTERM, exit_once)


def _run_worker(work: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    os.setpgrp()  # Ctrl-C must reach only the daemon, which first sends its last command
    configure_logging()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        work(pipe, *arguments)
    except Exception as error:
        is_refused = isinstance(error, EdgeError)
        with suppress(OSError):
            pipe.send(WorkerFailure(str(error) or type(error).__name__, is_refused))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    time.sleep(LINGER_S)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(TERMINATE_TIMEOUT_S)
    os._exit(0)
