"""The daemon's side of the second stage. Nothing here ever waits for its worker."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from multiprocessing.connection import Connection

from edge.config import Config
from edge.control.odometer import Odometer
from edge.daemon.frame_buffer import FrameMetadata, FrameRingBuffer
from edge.daemon.second_stage_worker import (
    FrameRefined,
    RefineFrame,
    SecondStageMessage,
    SecondStageReady,
    serve_second_stage,
)
from edge.daemon.shared_bundle import SharedBundle
from edge.daemon.supervisor import Supervisor
from edge.daemon.worker_process import WorkerFailure
from edge.feed.messages import SecondStageHealth, SecondStageState
from edge.perception.refinement import Refinement

WORKER_TIMEOUT_S = 30.0  # generous, since the worker runs only while a core is idle
RESTART_DELAY_S = 5.0
LOADING_NICENESS = 10
DURATION_SMOOTHING = 0.3
DURATION_DECAY = 0.95  # for each frame without a batch, so that one slow batch is not the last
log = logging.getLogger(__name__)


class SecondStageClient:
    """Offers the worker one frame at a time: the newest of the camera that has waited longest.

    Without a second stage, it does nothing.
    """

    def __init__(
        self,
        config: Config,
        bundle: SharedBundle,
        buffers: Mapping[str, FrameRingBuffer],
        odometer: Odometer,
    ) -> None:
        self._config = config
        self._bundle = bundle
        self._buffers = buffers
        self._odometer = odometer
        self._cameras = {
            camera.name: camera for camera in config.cameras if config.get_camera_sections(camera)
        }
        self._supervisor: Supervisor[RefineFrame, SecondStageMessage] | None = None
        self._state: SecondStageState = "loading"
        self._precision: str | None = None
        self._waiting: dict[str, tuple[FrameMetadata, float]] = {}  # with its captured_s
        self._sent_s: float | None = None  # of the request in flight, like `_captured_s`
        self._captured_s = 0.0
        self._expected_duration_s = 0.0
        self._last_duration_s: float | None = None
        self._crop_count = 0

    @property
    def pipes(self) -> list[Connection]:
        return self._supervisor.pipes if self._supervisor else []

    def offer_frame(self, frame: FrameMetadata, captured_s: float) -> None:
        """Queue a frame that the first stage has finished. The first one starts the worker."""
        if self._supervisor is None and self._bundle.second_stage_name is not None:
            self._supervisor = Supervisor(
                serve_second_stage,
                self._config,
                self._bundle,
                self._buffers,
                restart_delay_s=RESTART_DELAY_S,
                niceness=LOADING_NICENESS,
            )
        if frame.camera in self._cameras and self._state == "running":
            self._waiting[frame.camera] = frame, captured_s

    def poll_results(self, now_s: float) -> list[tuple[FrameMetadata, Refinement]]:
        """Return the finished frames that have a refinement."""
        if self._supervisor is None:
            return []
        results = []
        timeout_s = math.inf if self._sent_s is None else WORKER_TIMEOUT_S
        for message in self._supervisor.poll_messages(timeout_s):
            match message:
                case WorkerFailure():
                    self._handle_failure(message)
                case SecondStageReady():
                    self._handle_ready(message)
                case FrameRefined():
                    self._record_duration(now_s, message)
                    if message.refinement:
                        results.append((message.frame, message.refinement))
                        # The frame may hold more suspects, unless a newer one replaces it.
                        entry = message.frame, self._captured_s
                        self._waiting.setdefault(message.frame.camera, entry)
        return results

    def dispatch_frame(self, now_s: float) -> None:
        """Send the next frame if the worker is idle."""
        if self._supervisor is None or self._sent_s is not None or not self._waiting:
            return
        frame, captured_s = self._waiting.pop(next(iter(self._waiting)))
        camera = self._cameras[frame.camera]
        odometer = self._odometer
        middle_m = odometer.get_distance_m(captured_s) + camera.ahead_of_nozzles_m
        lead_s = self._expected_duration_s + self._config.get_max_lag_s(
            self._config.get_camera_sections(camera)
        )
        earliest_m = odometer.get_distance_m(now_s) + odometer.speed_m_s * lead_s
        earliest_m += self._config.control.disease_margin_m
        self._sent_s = now_s
        self._captured_s = captured_s
        self._supervisor.reset_timeout()
        self._supervisor.send(RefineFrame(frame, middle_m - camera.view_length_m / 2, earliest_m))

    def build_health(self) -> SecondStageHealth | None:
        if self._bundle.second_stage_name is None:
            return None
        duration_s = self._last_duration_s
        return SecondStageHealth(
            bundle=self._bundle.second_stage_name,
            state=self._state,
            precision=self._precision,
            crops=self._crop_count,
            batch_ms=None if duration_s is None else round(1000 * duration_s, 1),
        )

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.close()

    def _handle_ready(self, message: SecondStageReady) -> None:
        self._state = "running"
        self._precision = message.precision
        name = self._bundle.second_stage_name
        log.info("The second stage runs %s in %s.", name, message.precision)

    def _handle_failure(self, failure: WorkerFailure) -> None:
        if self._state != "failed":
            action = "The first stage decides alone" if failure.refused else "Restarting it"
            log.warning("The second stage failed: %s. %s.", failure.cause, action)
        if failure.refused:
            self.close()
        self._state = "failed"
        self._sent_s = None
        self._waiting.clear()

    def _record_duration(self, now_s: float, result: FrameRefined) -> None:
        assert self._sent_s is not None
        duration_s = now_s - self._sent_s
        self._sent_s = None
        if result.refinement is None:
            self._expected_duration_s *= DURATION_DECAY
            return
        self._crop_count += result.refinement.crop_count
        self._last_duration_s = duration_s
        self._expected_duration_s += DURATION_SMOOTHING * (duration_s - self._expected_duration_s)
