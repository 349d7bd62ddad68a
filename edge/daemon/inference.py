"""The daemon's side of the inference process."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping

from edge.arrays import Size
from edge.config import Config
from edge.daemon.frame_buffer import FrameMetadata, FrameRingBuffer
from edge.daemon.frame_queue import FrameQueue
from edge.daemon.inference_worker import (
    BatchDone,
    FrameResult,
    InferBatch,
    InferenceMessage,
    InferenceRequest,
    LoadNetwork,
    NetworkReady,
    serve_inference,
)
from edge.daemon.shared_bundle import SharedBundle
from edge.daemon.supervisor import Supervisor
from edge.daemon.worker_process import WorkerFailure
from edge.errors import EdgeError

WORKER_TIMEOUT_S = 3.0
RESTART_DELAY_S = 1.0
log = logging.getLogger(__name__)


class InferenceClient:
    """Sends queued frames to the worker, and loads its networks again after a restart."""

    def __init__(
        self, config: Config, bundle: SharedBundle, buffers: Mapping[str, FrameRingBuffer]
    ) -> None:
        self.bundle = bundle
        self.queue = FrameQueue()
        self.network: NetworkReady | None = None  # the last that was loaded
        self.failure: str | None = None  # until a batch succeeds again
        self.supervisor: Supervisor[InferenceRequest, InferenceMessage] = Supervisor(
            serve_inference, config, bundle, buffers, restart_delay_s=RESTART_DELAY_S
        )
        self._networks: dict[Size, NetworkReady | None] = {}  # None while loading

    @property
    def is_loading(self) -> bool:
        return None in self._networks.values()

    @property
    def sizes(self) -> list[Size]:
        return list(self._networks)

    def take_over(self, predecessor: InferenceClient) -> None:
        """Stop `predecessor`, and process the frames that it had not finished."""
        self.queue = predecessor.queue
        self.queue.requeue_in_flight()
        predecessor.close()

    def load_network(self, size: Size) -> None:
        if size not in self._networks and self.supervisor.is_running:
            self._networks[size] = None
            self.supervisor.send(LoadNetwork(size))

    def wait_until_ready(self) -> None:
        while self.is_loading and self.supervisor.wait_for_message():
            self.poll_results()
        if self.failure:
            raise EdgeError(f"inference failed: {self.failure}")

    def enqueue_frame(self, frame: FrameMetadata) -> None:
        self.load_network(frame.size)
        self.queue.enqueue_frame(frame)

    def poll_results(self) -> list[FrameResult]:
        """Return the finished frames, and send the next ones."""
        # Building an engine takes minutes, so loading has no timeout.
        is_busy = self.queue.in_flight and not self.is_loading
        results = []
        for message in self.supervisor.poll_messages(WORKER_TIMEOUT_S if is_busy else math.inf):
            match message:
                case WorkerFailure():
                    self._handle_failure(message)
                case NetworkReady():
                    self._handle_ready(message)
                case BatchDone():
                    results += self._handle_batch(message)
        self._dispatch_batches()
        return results

    def close(self) -> None:
        self.supervisor.close()

    def _dispatch_batches(self) -> None:
        queue = self.queue
        while queue.waiting:
            size = queue.waiting[0].size
            self.load_network(size)
            network = self._networks.get(size)
            if network is None or self.is_loading or len(queue.in_flight) >= network.depth:
                return
            if not queue.in_flight:
                self.supervisor.reset_timeout()
            self.supervisor.send(InferBatch(queue.take_batch(network.max_batch)))

    def _handle_ready(self, network: NetworkReady) -> None:
        if self.network is None:
            log.info("Running %s on %s.", network.precision, network.runtime)
        self._networks[network.size] = self.network = network

    def _handle_batch(self, batch: BatchDone) -> list[FrameResult]:
        self.queue.in_flight.popleft()
        self.failure = None
        self.queue.dropped.update(
            result.frame.camera for result in batch.results if result.evidence is None
        )
        return [result for result in batch.results if result.evidence is not None]

    def _handle_failure(self, failure: WorkerFailure) -> None:
        if failure.refused and self.network is None:
            self.close()
            raise EdgeError(failure.cause)
        if failure.cause != self.failure:
            log.warning("Inference failed: %s. Restarting it.", failure.cause)
        self.failure = failure.cause
        self._networks.clear()
        self.queue.drop_all()
