"""Runs the embedded broker in a worker process, so that it never delays control."""

from __future__ import annotations

import logging
import secrets
import socket
import time
from multiprocessing.connection import Connection

from edge.config import Mqtt
from edge.daemon.supervisor import Supervisor
from edge.daemon.worker_process import WorkerFailure
from edge.errors import EdgeError
from edge.feed.client import DAEMON_USER, Login

RESTART_DELAY_S = 1.0
FLUSH_DELAY_S = 0.1  # lets the broker forward the last messages before it is killed
log = logging.getLogger(__name__)


class EmbeddedBroker:
    """Does nothing if `mqtt.url` names an external broker."""

    def __init__(self, mqtt: Mqtt) -> None:
        self.login: Login | None = None
        self._supervisor: Supervisor[None, str] | None = None
        if not mqtt.url:
            password = secrets.token_hex(16)
            self.login = (DAEMON_USER, password)
            self._supervisor = Supervisor(
                _run_worker, mqtt.embedded_port, password, restart_delay_s=RESTART_DELAY_S
            )

    def wait_until_ready(self) -> None:
        """Block until the broker listens. Raise EdgeError if it cannot."""
        if self._supervisor:
            self._supervisor.wait_for_message()
            if failure := self._poll_failure():
                raise EdgeError(failure.cause)

    def restart_if_failed(self) -> None:
        """Call this periodically. It does not block."""
        if failure := self._poll_failure():
            log.warning("The embedded broker: %s. Restarting it.", failure.cause)

    def close(self) -> None:
        if self._supervisor:
            time.sleep(FLUSH_DELAY_S)
            self._supervisor.close()

    def _poll_failure(self) -> WorkerFailure | None:
        messages = self._supervisor.poll_messages() if self._supervisor else []
        return next((message for message in messages if isinstance(message, WorkerFailure)), None)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _run_worker(pipe: Connection, port: int, password: str) -> None:
    from edge.feed.broker import run_broker

    run_broker(port, password, lambda: pipe.send("ready"))
