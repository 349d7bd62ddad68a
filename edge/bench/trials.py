"""Time each variant in its own process, which isolates its start-up time and memory."""

from __future__ import annotations

import logging
import resource
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edge.arrays import Array, Image
from edge.bench import jetson
from edge.bench.daemon_trial import measure_daemon
from edge.bench.frames import load_bench_frames
from edge.bench.isolation import open_private_feed
from edge.bench.pipelines import STAGES, FramePipeline, PhotoPipeline
from edge.bench.results import BenchResult, TimingWindow
from edge.bundle.manifest import STARTER_CROP_BY_TASK, Precision, Runtime
from edge.config import DETECTION_TIME_S, Config, read_config
from edge.daemon.telemetry import read_temperature_c
from edge.daemon.worker_process import SPAWN
from edge.errors import configure_logging
from edge.evaluation.measure import find_split_directory, infer_crop, measure_model
from edge.inference.model import (
    Model,
    choose_variant,
    find_bundle,
    get_default_runtime,
    list_precisions,
    load_model,
)
from edge.simulation.example import apply_example_product, create_example_config

CAMERA_FPS = 15
MAX_CAMERAS = 4
FRAMES_PER_CELL = 3  # two to confirm the evidence, and one that may be dropped
WARM_UP_FRAMES = 10
WINDOW_COUNT = 10
DAEMON_SECONDS_RANGE = (1.0, 30.0)  # its video is drawn in advance


@dataclass(frozen=True)
class BenchTrial:
    config: Config  # names the bundle or the crop
    runtime: Runtime
    precision: Precision
    source: Path | None
    data: Path | None
    seconds: float


def plan_trials(
    bundle: Path | None,
    crop: str | None,
    runtime: Runtime | None,
    precision: Precision | None,
    config: Path | None,
    source: Path | None,
    data: Path | None,
    seconds: float,
) -> list[BenchTrial]:
    machine_config = read_config(config) if config else create_example_config()
    data_directory = find_split_directory(data, None) if data else None
    bundle = bundle or machine_config.bundle
    runtime = runtime or machine_config.inference.runtime or get_default_runtime()
    crop = (
        crop
        or (machine_config.crop if config else None)
        or (infer_crop(data_directory) if data_directory else None)
    )
    trials = []
    for name in [crop or "grape"] if crop or bundle else ["grape", "tomato"]:
        trial_bundle = find_bundle(bundle, name)
        trial_config = machine_config.model_copy(
            update={"bundle": bundle, "crop": trial_bundle.manifest.crop}
        )
        if config is None:
            trial_config = apply_example_product(trial_config)
        trial_precisions = [choose_variant(trial_bundle, runtime, precision).precision]
        if precision is None:  # on a CPU, FP16 is only a slower FP32
            trial_precisions += [
                candidate
                for candidate in list_precisions(trial_bundle, runtime)
                if candidate != "fp16" or runtime == "tensorrt"
            ]
        trials += [
            BenchTrial(trial_config, runtime, candidate, source, data_directory, seconds)
            for candidate in dict.fromkeys(trial_precisions)
        ]
    return trials


def run_trials(trials: Sequence[BenchTrial], with_daemon: bool = True) -> Iterator[BenchResult]:
    with tempfile.TemporaryDirectory() as video_directory:
        for trial in trials:
            with ProcessPoolExecutor(1, SPAWN, configure_logging) as process:
                result = process.submit(run_trial, trial).result()
                if with_daemon and result.stages_ms["control"]:
                    fields = process.submit(run_daemon_trial, trial, Path(video_directory)).result()
                    result = result.model_copy(update=fields)
            yield result


def run_daemon_trial(trial: BenchTrial, video_directory: Path) -> dict[str, float]:
    """Return the fields of BenchResult that are measured on a running daemon."""
    logging.disable(logging.INFO)
    variant = {"runtime": trial.runtime, "precision": trial.precision}
    inference = trial.config.inference.model_copy(update=variant)
    config = trial.config.model_copy(update={"inference": inference})
    seconds = float(np.clip(trial.seconds, *DAEMON_SECONDS_RANGE))
    timing = measure_daemon(config, trial.source, video_directory, seconds)
    fields = {}
    if timing.latencies_ms.size:  # a recording may be unusable, or end within the warm-up
        fields = _compute_percentiles("daemon_", timing.latencies_ms, (50, 99))
        fields["daemon_frames"] = timing.latencies_ms.size
        fields["daemon_cpu_ms_per_m"] = round(timing.cpu_ms_per_m, 1)
    if timing.second_stage_ms.size:
        fields |= _compute_percentiles("second_stage_", timing.second_stage_ms, (50,))
    return fields


def run_trial(trial: BenchTrial) -> BenchResult:
    cv2.setNumThreads(1)  # as in the daemon
    frames = load_bench_frames(trial.source)
    with open_private_feed(trial.config) as (config, feed):
        started_s = time.perf_counter()
        bundle = find_bundle(config.bundle, config.crop)
        model = load_model(bundle, trial.runtime, trial.precision, config.inference.threads)
        pipeline = (
            FramePipeline(model, config, feed) if _has_foliage_mask(model) else PhotoPipeline(model)
        )
        pipeline.process_frame(frames[0])
        startup_s = time.perf_counter() - started_s
        times_ms, timeline = _measure_stages(pipeline, frames, trial.seconds)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stages_ms = times_ms[:, :-1]
    total_ms = stages_ms.sum(axis=1)
    early_ms, _, late_ms = (np.median(part) for part in np.array_split(total_ms, 3))
    fps = 1000 / times_ms.sum(axis=1).mean()
    p99_s = np.percentile(total_ms, 99) / 1000
    metrics = measure_model(model, trial.data).figures if trial.data else None
    variant = choose_variant(bundle, trial.runtime, trial.precision)
    return BenchResult(
        task=STARTER_CROP_BY_TASK[model.manifest.task],
        runtime=model.runtime,
        precision=model.precision,
        **_compute_percentiles("", total_ms),
        **_compute_percentiles("model_", stages_ms[:, STAGES.index("model")]),
        stages_ms=dict(zip(STAGES, np.median(stages_ms, axis=0).round(3).tolist(), strict=True)),
        fps=round(fps, 1),
        frames=len(total_ms),
        slowdown_pct=round(100 * (late_ms / early_ms - 1), 1),
        startup_s=round(startup_s, 3),
        peak_memory_mb=round((peak_bytes - sum(frame.nbytes for frame in frames)) / 1e6),
        size_mb=round(len(bundle.read_graph(variant)) / 1e6, 2),
        accuracy=metrics and {name: round(value, 3) for name, value in metrics.items()},
        power_mode=jetson.read_power_mode(),
        watts=timeline[-1].watts,
        temperature_c=timeline[-1].temperature_c,
        cameras=min(int(fps / CAMERA_FPS), MAX_CAMERAS) if _has_foliage_mask(model) else 0,
        top_speed_kmh=compute_top_speed_kmh(trial.config, fps, p99_s)
        if _has_foliage_mask(model)
        else 0,
        timeline=timeline,
    )


def _has_foliage_mask(model: Model) -> bool:
    return model.manifest.get_channel_index("foliage") is not None


def compute_top_speed_kmh(config: Config, fps: float, p99_s: float) -> float:
    """Return the top speed at which each cell is in enough frames before the nozzles arrive."""
    camera_fps = min(fps / len(config.cameras), CAMERA_FPS)
    latency_s = max(DETECTION_TIME_S, p99_s + 2 / camera_fps)
    limits_kmh = [
        min(
            3.6 * camera.view_length_m * camera_fps / FRAMES_PER_CELL,
            config.compute_max_kmh(camera, latency_s),
        )
        for camera in config.cameras
    ]
    return int(10 * min(limits_kmh)) / 10


def _measure_stages(
    pipeline: FramePipeline | PhotoPipeline, frames: list[Image], seconds: float
) -> tuple[Array, list[TimingWindow]]:
    """Return the times of each frame's STAGES and then of its deferred checks, and a timeline."""
    frame_cycle = cycle(frames)

    def time_frame() -> list[float]:
        return [*pipeline.process_frame(next(frame_cycle)), pipeline.finish_frame()]

    for _ in range(WARM_UP_FRAMES):
        time_frame()
    windows = []
    timeline = []
    started_s = time.perf_counter()
    for until_s in np.linspace(0, seconds, WINDOW_COUNT + 1)[1:]:
        frame_times_s = [time_frame()]
        while time.perf_counter() - started_s < until_s:
            frame_times_s.append(time_frame())
        windows.append(1000 * np.array(frame_times_s))
        timeline.append(
            TimingWindow(
                until_s=round(until_s, 2),
                p50_ms=round(np.median(windows[-1][:, :-1].sum(axis=1)), 2),
                temperature_c=read_temperature_c(),
                watts=jetson.read_power_w(),
            )
        )
    return np.concatenate(windows), timeline


def _compute_percentiles(
    prefix: str, times_ms: Array, percentiles: Sequence[int] = (50, 95, 99)
) -> dict[str, Any]:
    return {
        f"{prefix}p{percentile}_ms": round(float(np.percentile(times_ms, percentile)), 2)
        for percentile in percentiles
    }
