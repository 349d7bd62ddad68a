"""Time the real daemon, from a decoded frame to its result at an MQTT subscriber.

A tick publishes a command only if it differs from the last. It always publishes the frame's
observation, directly after any command, so the observation's arrival bounds the command's.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.bench.frames import write_bench_video
from edge.bench.isolation import CONNECT_TIMEOUT_S, isolate_config
from edge.config import Config
from edge.control.commands import Command
from edge.daemon.loop import Daemon
from edge.daemon.worker_process import SPAWN, WorkerProcess
from edge.errors import EdgeError
from edge.feed.client import MqttClient
from edge.feed.messages import Health, Observation, build_topic
from edge.inference.model import find_bundle

MAX_WARM_UP_S = 3.0  # until the first health message
MAX_SECOND_STAGE_WARM_UP_S = 12.0  # until its first verdict; it loads in the background


@dataclass(frozen=True)
class DaemonTiming:
    latencies_ms: Array  # one for each usable frame that reached control
    second_stage_ms: Array  # from a batch's request to its verdict, sampled once a second
    cpu_ms_per_m: float  # of all the daemon's processes, decoding included


def measure_daemon(
    config: Config, source: Path | None, video_directory: Path, seconds: float
) -> DaemonTiming:
    """Run the daemon for `seconds` after a warm-up.

    Args:
        source: The recording that each camera plays. By default, the drawn row.
        video_directory: Caches the videos of the drawn row.
    """
    config = isolate_config(config)
    has_second_stage = find_bundle(config.bundle, config.crop).manifest.second_stage is not None
    warm_up_s = MAX_SECOND_STAGE_WARM_UP_S if has_second_stage else MAX_WARM_UP_S
    cameras = []
    for camera in config.cameras:
        video = source or write_bench_video(
            video_directory, camera, config.speed.kmh, warm_up_s + seconds
        )
        cameras.append(camera.model_copy(update={"source": str(video), "delay_s": 0.0}))
    with tempfile.TemporaryDirectory() as log_directory:
        config = config.model_copy(update={"cameras": cameras, "log_dir": Path(log_directory)})
        return _run_daemon(config, warm_up_s, seconds)


def _run_daemon(config: Config, max_warm_up_s: float, seconds: float) -> DaemonTiming:
    daemon = Daemon(config)
    is_warm = SPAWN.Event()

    def measure_window(subscriber_pid: int) -> tuple[float, float]:
        """Return the window's start on the monotonic clock, and the CPU time within it."""
        try:
            is_warm.wait(max_warm_up_s)
            start_s = time.monotonic()
            pids = {os.getpid(), *(child.pid for child in multiprocessing.active_children())}
            pids.remove(subscriber_pid)
            start_cpu_s = sum(map(_read_cpu_s, pids))
            time.sleep(seconds)
            return start_s, sum(map(_read_cpu_s, pids)) - start_cpu_s
        finally:
            daemon.stop()

    with daemon.open_services(), ThreadPoolExecutor(1) as executor:
        subscriber = WorkerProcess(_record_arrivals, config, is_warm)
        try:
            window = executor.submit(measure_window, subscriber.wait_for_reply())
            daemon.run_loop()
            start_s, cpu_s = window.result()
            subscriber.send(None)
            arrivals, second_stage_ms = subscriber.wait_for_reply()
        finally:
            subscriber.kill()
    captured_s, arrival_s = np.reshape(arrivals, (-1, 2)).T
    latencies_ms = 1000 * (arrival_s - daemon.origin_s - captured_s)
    distance_m = seconds * config.speed.kmh / 3.6
    return DaemonTiming(
        latencies_ms[arrival_s >= start_s], np.array(second_stage_ms), 1000 * cpu_s / distance_m
    )


def _read_cpu_s(pid: int | None) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def _record_arrivals(pipe: Connection, config: Config, is_warm: Event) -> None:
    """Subscribe, and send this process's ID. On request, send the times that it has recorded."""
    arrivals = []
    batch_ms_by_crop_count = {}  # health repeats the last batch until there is another

    def record_observation(observation: Observation) -> None:
        if not observation.fault:
            arrivals.append((observation.captured_ms / 1000, time.monotonic()))

    def record_health(health: Health) -> None:
        stage = health.second_stage
        if stage and stage.batch_ms is not None:
            batch_ms_by_crop_count[stage.crops] = stage.batch_ms
        is_stage_pending = stage and stage.state != "failed" and stage.batch_ms is None
        if health.latency_p50_ms is not None and not is_stage_pending:
            is_warm.set()

    device = config.device
    with closing(MqttClient(config.mqtt, "bench")) as client:
        client.subscribe_to_topic(build_topic(device, "command"), Command, lambda _: None)
        client.subscribe_to_topic(
            build_topic(device, "observation/+"), Observation, record_observation
        )
        client.subscribe_to_topic(build_topic(device, "health"), Health, record_health)
        client.open()
        if not client.connected.wait(CONNECT_TIMEOUT_S):
            raise EdgeError("the embedded broker does not answer")
        pipe.send(os.getpid())
        pipe.recv()
        pipe.send((arrivals, list(batch_ms_by_crop_count.values())))
        pipe.poll(None)  # the parent stops this process
