"""The restart state machine that every worker of the daemon runs under."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from edge.daemon.worker_process import WorkerFailure, WorkerProcess

Request = TypeVar("Request")
Message = TypeVar("Message")


class Supervisor(Generic[Request, Message]):
    """Runs `work(pipe, *arguments)` in a worker, and restarts it after a failure or a timeout.

    Args:
        restart_delay_s: From a failure to the restart. Infinity never restarts.
        holds_device: Stop the worker with SIGTERM first, so that it can release its device.
        niceness: Lowers the worker's priority.
    """

    def __init__(
        self,
        work: Callable[..., None],
        *arguments: Any,
        restart_delay_s: float,
        holds_device: bool = False,
        niceness: int = 0,
    ) -> None:
        self._niceness = niceness
        self._work = work
        self._arguments = arguments
        self._restart_delay_s = restart_delay_s
        self._holds_device = holds_device
        self._restart_s = math.inf
        self._worker: WorkerProcess | None = None
        self._start_worker()

    @property
    def is_running(self) -> bool:
        return self._worker is not None

    @property
    def pipes(self) -> list[Connection]:
        """The connections to wait on for new messages."""
        return [self._worker.pipe] if self._worker else []

    def send(self, request: Request) -> None:
        """Send `request`, or drop it if no worker is running."""
        if self._worker:
            self._worker.send(request)

    def reset_timeout(self) -> None:
        self._active_s = time.monotonic()

    def wait_for_message(self, timeout_s: float | None = None) -> bool:
        """Block until `poll_messages` has something to return. Return False on timeout."""
        return self._worker is not None and self._worker.pipe.poll(timeout_s)

    def poll_messages(self, timeout_s: float = math.inf) -> list[Message | WorkerFailure]:
        """Return the pending messages without blocking, and restart the worker when that is due.

        A WorkerFailure is the last message, and means that the worker has been stopped. A worker
        that has sent nothing for `timeout_s` has failed.
        """
        now_s = time.monotonic()
        if self._worker is None:
            if now_s >= self._restart_s:
                self._start_worker()
            return []
        messages = self._worker.drain_messages()
        if messages:
            self._active_s = now_s
        elif now_s - self._active_s > timeout_s:
            messages = [WorkerFailure(f"no response for {timeout_s:g} s")]
        if messages and isinstance(messages[-1], WorkerFailure):
            self.close()
            self._restart_s = now_s + self._restart_delay_s
        return messages

    def close(self) -> None:
        """Stop the worker without restarting it."""
        if self._worker and self._holds_device:
            self._worker.terminate()
        elif self._worker:
            self._worker.kill()
        self._worker = None
        self._restart_s = math.inf

    def _start_worker(self) -> None:
        self._worker = WorkerProcess(self._work, *self._arguments, niceness=self._niceness)
        self.reset_timeout()
