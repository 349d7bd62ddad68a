"""The process of one camera: decodes frames, selects and prepares them, and estimates motion."""

from __future__ import annotations

import time
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path

import cv2

from edge.arrays import Image, Size
from edge.bundle.manifest import InputSpec
from edge.camera.live import CameraLostError, read_timed_frames
from edge.camera.recordings import read_recorded_frames
from edge.config import Camera
from edge.control.events import RECORDING_ENDED
from edge.daemon.frame_buffer import FrameMetadata, FrameRingBuffer
from edge.daemon.frame_schedule import FrameSchedule
from edge.daemon.worker_process import install_sigterm_handler
from edge.perception.camera_reports import Motion
from edge.perception.motion import INTERVAL_S, MotionEstimator
from edge.perception.pipeline import FramePreprocessor

RETRY_S = 0.5
MAX_MOTION_LATENESS_S = 0.5  # an older frame says nothing about the present motion


@dataclass(frozen=True)
class StartPlayback:
    start_s: float  # on the monotonic clock


@dataclass(frozen=True)
class RecordingOpened:
    input_size: Size


@dataclass(frozen=True)
class CaptureError:
    cause: str


@dataclass(frozen=True)
class MotionReport:
    motion: Motion


CaptureMessage = FrameMetadata | MotionReport | CaptureError | RecordingOpened


class _FrameSender:
    def __init__(
        self,
        pipe: Connection,
        camera: Camera,
        inputs: InputSpec,
        buffer: FrameRingBuffer,
        schedule: FrameSchedule,
    ) -> None:
        cv2.setNumThreads(1)  # a thread pool would compete with the network for the cores
        self._pipe = pipe
        self._camera = camera
        self._buffer = buffer
        self._preprocessor = FramePreprocessor(inputs, camera)
        self._motion_estimator = MotionEstimator(camera)
        self._schedule = schedule
        self._frame_count = 0
        self._sent_count = 0

    def select_frame(self, at_s: float) -> bool:
        """Count the camera's next frame, and return whether to pass it to `send_frame`."""
        self._frame_count += 1
        return self._schedule.select_frame(at_s)

    def send_frame(self, image_bgr: Image, due_s: float) -> None:
        """Send the last selected frame, which would have arrived at `due_s` over an idle link."""
        number = self._frame_count - 1
        fitted_bgr, fault = self._preprocessor.preprocess_frame(image_bgr)
        size = (fitted_bgr.shape[0], fitted_bgr.shape[1])
        captured_s = due_s - self._camera.delay_s
        metadata = FrameMetadata(
            self._camera.name, number, captured_s, size, fault, self._sent_count
        )
        self._sent_count += 1
        self._buffer.write(metadata, fitted_bgr)
        self._pipe.send(metadata)
        self._buffer.write_full_frame(metadata, image_bgr)
        # Motion and the next decode would take a core from the network. A late frame gets no pause.
        pause_s = self._schedule.pause_s
        time.sleep(min(max(due_s + pause_s - time.monotonic(), 0), pause_s))
        self._motion_estimator.record_noise(captured_s, self._preprocessor.changed_fraction)
        if fault or time.monotonic() - due_s > MAX_MOTION_LATENESS_S:
            return
        # Two scheduled intervals would shift the scene too far to match.
        interval_s = min(self._schedule.interval_s / 2 or INTERVAL_S, INTERVAL_S)
        if motion := self._motion_estimator.estimate_motion(captured_s, fitted_bgr, interval_s):
            self._pipe.send(MotionReport(motion))


def capture_live(
    pipe: Connection,
    camera: Camera,
    inputs: InputSpec,
    buffer: FrameRingBuffer,
    schedule: FrameSchedule,
) -> None:
    """Send the frames of a device or stream, and reopen it whenever it is lost."""
    install_sigterm_handler()  # a CSI camera that is not released can block its driver
    sender = _FrameSender(pipe, camera, inputs, buffer, schedule)
    while True:
        try:
            with closing(read_timed_frames(camera, sender.select_frame)) as frames:
                for due_s, image_bgr in frames:
                    sender.send_frame(image_bgr, due_s)
        except CameraLostError as error:
            pipe.send(CaptureError(str(error)))
            time.sleep(RETRY_S)


def play_recording(
    pipe: Connection,
    camera: Camera,
    inputs: InputSpec,
    buffer: FrameRingBuffer,
    schedule: FrameSchedule,
) -> None:
    """Send the frames of a video or directory at their own pace, once StartPlayback arrives."""
    sender = _FrameSender(pipe, camera, inputs, buffer, schedule)
    # Further decoding threads would run ahead, and take a core from the network.
    frames = read_recorded_frames(
        Path(camera.source), camera.folder_fps, sender.select_frame, thread_count=1
    )
    first_s, first = next(frames)
    input_size = (
        inputs.frame if isinstance(first, Exception) else inputs.get_frame_input_size(first.shape)
    )
    pipe.send(RecordingOpened(input_size))
    request: StartPlayback = pipe.recv()
    for offset_s, frame in chain([(first_s, first)], frames):
        due_s = request.start_s + offset_s
        time.sleep(max(due_s - time.monotonic(), 0))
        if isinstance(frame, Exception):
            pipe.send(CaptureError(str(frame)))
        else:
            sender.send_frame(frame, due_s)
    pipe.send(CaptureError(RECORDING_ENDED))
    pipe.poll(None)  # the daemon stops this process
