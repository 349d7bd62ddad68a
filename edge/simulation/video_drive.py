"""Run perception and control on recorded frames, on a simulated clock at a fixed speed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from edge.arrays import Array, Image
from edge.config import Config
from edge.control.commands import Alert, Command
from edge.control.controller import Controller
from edge.control.events import CameraFault, ClassEvidence, Event, VisualMotion
from edge.control.product import apply_product
from edge.field.entries import create_frame_evidence
from edge.inference.model import Model
from edge.perception.motion import MotionEstimator
from edge.perception.pipeline import EvidenceExtractor, FramePreprocessor
from edge.simulation.world import STEP_M, find_latest_indices

MIN_TICK_S = 1e-4


@dataclass(frozen=True)
class VideoDrive:
    """Arrays are sections × steps of STEP_M, from the rear edge of the first frame."""

    rates_l_ha: Array
    cover: Array  # mean over the frames that showed the step
    alerts: list[Alert]

    def measure_shut_m(self, mask: Array | bool = True) -> list[float]:
        """Return, for each section, the total length of the steps in `mask` with a rate of 0."""
        step_counts = ((self.rates_l_ha == 0) & mask).sum(axis=1)
        return [round(float(count) * STEP_M, 2) for count in step_counts]


def simulate_frame_drive(
    model: Model, config: Config, frames: Iterable[tuple[float, Image]]
) -> VideoDrive:
    """Drive along `frames` (capture time and image) of the only camera of `config`."""
    [camera] = config.cameras
    speed_m_s = config.speed.kmh / 3.6
    events = list(_extract_events(model, config, frames))
    step_count = round((events[-1].at_s * speed_m_s + camera.view_length_m) / STEP_M)
    lead_m = camera.ahead_of_nozzles_m - camera.view_length_m / 2
    passed_s = ((np.arange(step_count) + 0.5) * STEP_M + lead_m) / speed_m_s
    commands, alerts = _run_control(config, events, float(passed_s[-1]))
    sent_s = [command.sent_ms / 1000 for command in commands]
    rates_l_ha = []
    for index, section in enumerate(config.sections):
        command_indices = find_latest_indices(sent_s, passed_s - section.lag_s)
        commanded_l_ha = np.array([command.sections[index].rate_l_ha for command in commands])
        rates_l_ha.append(commanded_l_ha[command_indices])
    evidence = [event for event in events if isinstance(event, ClassEvidence)]
    cover = average_evidence(config, evidence, step_count)[..., 0]
    return VideoDrive(np.array(rates_l_ha), cover, alerts)


def average_evidence(config: Config, frames: Iterable[ClassEvidence], step_count: int) -> Array:
    """Return the mean evidence of one camera's `frames` as sections × steps × channels."""
    view_step_count = round(config.cameras[0].view_length_m / STEP_M)
    sums = np.zeros((len(config.sections), step_count + view_step_count, 4))
    observation_counts = np.zeros((sums.shape[1], 1))
    for frame in (apply_product(event, config.product) for event in frames):
        start = max(round(frame.captured_s * config.speed.kmh / 3.6 / STEP_M), 0)
        slice_indices = np.arange(view_step_count) * frame.evidence.shape[1] // view_step_count
        sums[:, start : start + view_step_count] += frame.evidence[:, slice_indices]
        observation_counts[start : start + view_step_count] += 1
    return np.asarray(sums / observation_counts.clip(min=1))[:, :step_count]


def _extract_events(
    model: Model, config: Config, frames: Iterable[tuple[float, Image]]
) -> Iterator[Event]:
    [camera] = config.cameras
    preprocessor = FramePreprocessor(model.manifest.inputs, camera)
    extractor = EvidenceExtractor(model, config, camera)
    motion_estimator = MotionEstimator(camera)
    for at_s, image_bgr in frames:
        resized_bgr, fault = preprocessor.preprocess_frame(image_bgr)
        motion_estimator.record_noise(at_s, preprocessor.changed_fraction)
        if fault:
            yield CameraFault(at_s, camera.name, fault)
            continue
        evidence = extractor.process_frame(at_s, resized_bgr)
        yield create_frame_evidence(at_s, camera.name, at_s, evidence)
        if motion := motion_estimator.estimate_motion(at_s, resized_bgr):
            yield VisualMotion(at_s, camera.name, motion)


def _run_control(
    config: Config, events: list[Event], end_s: float
) -> tuple[list[Command], list[Alert]]:
    """Return all commands until `end_s`, and the alerts until the last event."""
    controller = Controller(config, "video")
    commands: list[Command] = []
    alerts: list[Alert] = []
    pending = events[::-1]
    now_s = 0.0
    while now_s < end_s:
        while pending and pending[-1].at_s <= now_s:
            controller.handle_event(pending.pop())
        state = controller.tick(now_s)
        if state.command:
            commands.append(state.command)
        if now_s <= events[-1].at_s:
            alerts += state.alerts
        now_s = min(state.next_s + MIN_TICK_S, pending[-1].at_s if pending else end_s)
    return commands, alerts
