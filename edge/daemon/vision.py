"""Connect the cameras to inference, and convert their messages to control events."""

from __future__ import annotations

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from edge.config import Config
from edge.control.commands import AlertKind
from edge.control.events import (
    RECORDING_ENDED,
    CameraFault,
    Event,
    SecondStageVerdict,
    VisualMotion,
)
from edge.control.odometer import Odometer
from edge.daemon.bundle_watcher import BundleWatcher
from edge.daemon.capture import CameraCapture
from edge.daemon.capture_worker import CaptureError, MotionReport, StartPlayback
from edge.daemon.frame_buffer import FrameMetadata
from edge.daemon.inference import InferenceClient
from edge.daemon.inference_worker import FrameResult
from edge.daemon.second_stage import SecondStageClient
from edge.daemon.shared_bundle import SharedBundle
from edge.errors import EdgeError
from edge.field.entries import create_frame_evidence
from edge.perception.cell_readers import list_symptom_names
from edge.perception.refinement import DiseaseFinding

log = logging.getLogger(__name__)


@dataclass
class VisionUpdate:
    events: list[Event] = field(default_factory=list)
    results: list[FrameResult] = field(default_factory=list)  # unusable frames too
    findings: list[tuple[FrameMetadata, DiseaseFinding]] = field(default_factory=list)
    alerts: dict[AlertKind, str] = field(default_factory=dict)
    new_bundle_sha256: str | None = None

    def __bool__(self) -> bool:
        return bool(self.events or self.results or self.alerts or self.new_bundle_sha256)


class VisionPipeline:
    def __init__(
        self,
        config: Config,
        bundle: SharedBundle,
        watched_path: Path | None,
        odometer: Odometer,
        stack: ExitStack,
    ) -> None:
        """Start the workers, which stop when `stack` closes."""
        self.captures = [
            stack.enter_context(closing(CameraCapture(config, camera, bundle.inputs)))
            for camera in config.cameras
        ]
        self.buffers = {capture.camera.name: capture.buffer for capture in self.captures}
        self.inference = InferenceClient(config, bundle, self.buffers)
        stack.callback(lambda: self.inference.close())  # whichever one runs by then
        self._odometer = odometer
        self.second_stage = SecondStageClient(config, bundle, self.buffers, odometer)
        stack.callback(lambda: self.second_stage.close())
        self.select_config(config)
        watcher = BundleWatcher(config.model_copy(update={"bundle": watched_path}), self.buffers)
        self._bundle_watcher = stack.enter_context(closing(watcher))
        self._ended_cameras: set[str] = set()
        self._fallback_reason: str | None = None
        self._origin_s = 0.0
        for capture in self.captures:
            size = bundle.inputs.frame if capture.is_live else capture.wait_for_input_size()
            self.inference.load_network(size)

    @property
    def all_recorded(self) -> bool:
        return not any(capture.is_live for capture in self.captures)

    @property
    def all_ended(self) -> bool:
        return len(self._ended_cameras) == len(self.captures)

    @property
    def pipes(self) -> list[Connection]:
        capture_pipes = [pipe for capture in self.captures for pipe in capture.supervisor.pipes]
        return capture_pipes + self.inference.supervisor.pipes + self.second_stage.pipes

    @property
    def skipped_counts(self) -> dict[str, int]:
        return {capture.camera.name: capture.schedule.skipped_count for capture in self.captures}

    def select_config(self, config: Config) -> None:
        """Colour the overlays for the product of `config`. No worker needs to know it."""
        self._config = config
        manifest = self.inference.bundle.manifest
        treats = config.get_treats(manifest)
        for buffer in self.buffers.values():
            buffer.set_treated_classes([name in treats for name in list_symptom_names(manifest)])

    def schedule_work(self, update: VisionUpdate, kmh: float | None) -> None:
        """Set the cameras' frame rates, and feed the second stage. Call it after the command."""
        for capture in self.captures:
            capture.schedule.update_speed(kmh)
        for result in update.results:
            if result.evidence and not update.new_bundle_sha256:
                captured_s = result.frame.captured_s - self._origin_s
                self.second_stage.offer_frame(result.frame, captured_s)
        self.second_stage.dispatch_frame(self._get_time_s())

    def start(self, origin_s: float) -> None:
        """Start the recordings. `origin_s` is the run's time zero on the monotonic clock."""
        self._origin_s = origin_s
        for capture in self.captures:
            if not capture.is_live:
                capture.supervisor.send(StartPlayback(origin_s))

    def poll_update(self) -> VisionUpdate:
        update = VisionUpdate()
        for capture in self.captures:
            self._poll_capture(capture, update)
        self._poll_inference(update)
        self._poll_second_stage(update)
        for capture in self.captures:
            name = capture.camera.name
            is_drained = capture.has_ended and not self.inference.queue.has_frames(name)
            if is_drained and name not in self._ended_cameras:
                self._ended_cameras.add(name)
                update.events.append(CameraFault(self._get_time_s(), name, RECORDING_ENDED))
        self._poll_bundle_watcher(update)
        return update

    def _poll_capture(self, capture: CameraCapture, update: VisionUpdate) -> None:
        name = capture.camera.name
        for message in capture.poll_messages():
            match message:
                case FrameMetadata():
                    self._forward_frame(message, update)
                case MotionReport():
                    update.events.append(VisualMotion(self._get_time_s(), name, message.motion))
                case CaptureError():
                    update.events.append(CameraFault(self._get_time_s(), name, message.cause))

    def _forward_frame(self, frame: FrameMetadata, update: VisionUpdate) -> None:
        if frame.fault:
            update.results.append(FrameResult(frame, None))
        else:
            self.inference.enqueue_frame(frame)
        if cause := frame.fault or self.inference.failure:
            update.events.append(CameraFault(self._get_time_s(), frame.camera, cause))

    def _poll_inference(self, update: VisionUpdate) -> None:
        for result in self.inference.poll_results():
            assert result.evidence is not None
            frame = result.frame
            captured_s = frame.captured_s - self._origin_s
            update.events.append(
                create_frame_evidence(self._get_time_s(), frame.camera, captured_s, result.evidence)
            )
            update.results.append(result)
        network = self.inference.network
        if network and network.fallback_reason not in (None, self._fallback_reason):
            self._fallback_reason = network.fallback_reason
            update.alerts["variant_fallback"] = (
                f"running {network.precision}, because {network.fallback_reason}; set "
                f'inference.precision = "{network.precision}" to skip the failed build'
            )

    def _poll_second_stage(self, update: VisionUpdate) -> None:
        now_s = self._get_time_s()
        for frame, refinement in self.second_stage.poll_results(now_s):
            captured_s = frame.captured_s - self._origin_s
            update.events.append(
                SecondStageVerdict(
                    now_s, frame.camera, captured_s, refinement.canopy, refinement.symptoms
                )
            )
            if refinement.finding:
                update.findings.append((frame, refinement.finding))

    def _poll_bundle_watcher(self, update: VisionUpdate) -> None:
        try:
            successor = self._bundle_watcher.poll_successor(self.inference)
        except EdgeError as error:
            message = f"the new bundle is refused, and the old one runs on: {error}"
            update.alerts["bundle_refused"] = message
            return
        if successor:
            successor.take_over(self.inference)
            self.inference = successor
            self.second_stage.close()
            self.second_stage = SecondStageClient(
                self._config, successor.bundle, self.buffers, self._odometer
            )
            self.select_config(self._config)
            update.new_bundle_sha256 = successor.bundle.sha256
            log.info("The bundle %s runs now.", successor.bundle.sha256[:12])

    def _get_time_s(self) -> float:
        return time.monotonic() - self._origin_s
