"""The daemon's side of one camera's process."""

from __future__ import annotations

import logging
import math

from edge.arrays import Size
from edge.bundle.manifest import InputSpec
from edge.camera.live import OPEN_TIMEOUT_S, READ_TIMEOUT_S
from edge.config import Camera, Config, is_live
from edge.control.events import RECORDING_ENDED
from edge.daemon.capture_worker import (
    CaptureError,
    CaptureMessage,
    RecordingOpened,
    StartPlayback,
    capture_live,
    play_recording,
)
from edge.daemon.frame_buffer import FrameMetadata, FrameRingBuffer
from edge.daemon.frame_schedule import FrameSchedule
from edge.daemon.supervisor import Supervisor
from edge.daemon.worker_process import WorkerFailure
from edge.errors import EdgeError

WORKER_TIMEOUT_S = OPEN_TIMEOUT_S + READ_TIMEOUT_S + 2  # only a stuck driver is silent this long
STARTUP_TIMEOUT_S = 30.0  # until a new worker's first message; a busy machine imports slowly
log = logging.getLogger(__name__)


class CameraCapture:
    """A live camera is retried for ever. A recording ends at its first failure."""

    def __init__(self, config: Config, camera: Camera, inputs: InputSpec) -> None:
        self.camera = camera
        self.buffer = FrameRingBuffer(inputs, camera)
        self.schedule = FrameSchedule(config, camera)
        self.is_live = is_live(camera.source)
        self.has_ended = False
        self.error: str | None = None  # what ended a recording early
        self.last_captured_s = 0.0
        self.supervisor: Supervisor[StartPlayback, CaptureMessage] = Supervisor(
            capture_live if self.is_live else play_recording,
            camera,
            inputs,
            self.buffer,
            self.schedule,
            restart_delay_s=0.0 if self.is_live else math.inf,
            holds_device=self.is_live,
        )
        self._timeout_s = STARTUP_TIMEOUT_S
        self._last_logged_cause: str | None = None

    def wait_for_input_size(self) -> Size:
        """Wait until a recording has decoded a frame, and return the network's size for it."""
        self.supervisor.wait_for_message()
        message = self.supervisor.poll_messages()[0]
        if isinstance(message, WorkerFailure):
            raise EdgeError(message.cause)
        assert isinstance(message, RecordingOpened)
        return message.input_size

    def poll_messages(self) -> list[CaptureMessage]:
        messages: list[CaptureMessage] = []
        for message in self.supervisor.poll_messages(self._timeout_s if self.is_live else math.inf):
            is_failure = isinstance(message, WorkerFailure)
            self._timeout_s = STARTUP_TIMEOUT_S if is_failure else WORKER_TIMEOUT_S
            match message:
                case CaptureError(cause) if cause == RECORDING_ENDED:
                    self.close()
                case WorkerFailure(cause) if not self.is_live:
                    self.error = cause
                    self.close()
                case CaptureError(cause) | WorkerFailure(cause):
                    self._log_fault(cause)
                    messages.append(CaptureError(cause))
                case FrameMetadata():
                    self._record_frame(message)
                    messages.append(message)
                case _:
                    messages.append(message)
        return messages

    def close(self) -> None:
        self.supervisor.close()
        self.has_ended = True

    def _record_frame(self, metadata: FrameMetadata) -> None:
        self.last_captured_s = metadata.captured_s
        if self._last_logged_cause:
            log.info("Camera %s gives frames again.", self.camera.name)
        self._last_logged_cause = None

    def _log_fault(self, cause: str) -> None:
        if cause != self._last_logged_cause:
            action = "Trying again" if self.is_live else "Going on"
            log.warning("Camera %s: %s. %s.", self.camera.name, cause, action)
            self._last_logged_cause = cause if self.is_live else None
