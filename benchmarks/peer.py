"""edge against Ultralytics, in one run: python benchmarks/peer.py [frames] [daemon] [photos].

benchmarks/run.sh installs its environment, and docs/figures.md gives the method. Built from YAML,
the peers have random weights and find nothing, which favours them.
"""

from __future__ import annotations

import argparse
import logging
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir
from itertools import cycle
from pathlib import Path
from typing import Any

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import cv2
import numpy as np
from inputs import write_images
from reporting import report_table
from timing import EDGE, measure_process

import edge
from edge.arrays import Array, Image
from edge.bench.daemon_trial import DaemonTiming, measure_daemon
from edge.bench.frames import FRAME_SIZE, load_bench_frames
from edge.bench.isolation import open_private_feed
from edge.bench.pipelines import STAGES, FramePipeline
from edge.bundle.starters import STARTER_NAMES
from edge.daemon.worker_process import SPAWN
from edge.imaging.reader import find_images
from edge.simulation.example import create_example_config

CROPS = ("grape", "tomato")
RUNTIMES = ("onnx", "onnx-int8", "openvino", "openvino-int8")
PEER_INPUT_SIZE = (384, 640)
BLOCK_FRAME_COUNT = 20  # consecutive frames for one contender
PAUSE_S = 0.15  # between blocks, so that one contender's spinning threads do not slow the next
CPU_WINDOW_S = 6.0
PERCENTILES = (50, 99)
# DINOv2-small has 22 million parameters; yolo26l-cls has 14, and yolo26x-cls 30.
PEER_CLASSIFIERS = {
    "tomato-nano": ("yolo26n-cls",),
    "tomato-large": ("yolo26l-cls", "yolo26x-cls"),
}
Row = dict[str, object]


def load_peer(name: str, runtime: str, frames: Sequence[Image]) -> Callable[[Image], object]:
    """Return the peer's `predict`. Exports are cached in the environment: INT8 takes a minute."""
    from ultralytics import YOLO

    directory = Path(sys.prefix, "peers", f"{name}-{runtime}")
    if not (directory / "path").exists():
        (directory / "images").mkdir(parents=True, exist_ok=True)
        with chdir(directory):
            for index, frame in enumerate(frames[:4]):
                cv2.imwrite(f"images/{index}.jpg", frame)
            Path("data.yaml").write_text(f"path: {directory}\ntrain: images\nval: images\nnc: 80\n")
            export_format, _, precision = runtime.partition("-")
            options = {"quantize": 8, "data": "data.yaml"} if precision else {}
            model = YOLO(f"{name}.yaml")
            exported = model.export(format=export_format, imgsz=PEER_INPUT_SIZE, **options)
            Path("path").write_text(str(Path(exported).resolve()))
    model = YOLO((directory / "path").read_text(), task="detect")
    return lambda frame: model.predict(frame, imgsz=PEER_INPUT_SIZE, verbose=False)


def time_frames(
    frames: Sequence[Image], peer_names: Sequence[str], round_count: int
) -> tuple[dict[str, Array], dict[str, float]]:
    """Return each contender's times in ms, and edge's median share outside the network."""
    times_ms = defaultdict(list)
    outside_pct = defaultdict(list)
    with ExitStack() as stack:
        pipelines = {}
        for crop in CROPS:
            config, feed = stack.enter_context(open_private_feed(create_example_config(crop=crop)))
            model = edge.load(f"{crop}-nano", runtime="onnxruntime", precision="int8")
            pipelines[f"`{crop}-nano`"] = FramePipeline(model, config, feed)
        peers = {
            f"{name}, {runtime}": load_peer(name, runtime, frames)
            for name in peer_names
            for runtime in RUNTIMES
        }
        contenders = {name: pipeline.process_frame for name, pipeline in pipelines.items()} | peers
        cv2.setNumThreads(1)  # as in the daemon, and as importing Ultralytics leaves it
        for start in range(0, (round_count + 1) * BLOCK_FRAME_COUNT, BLOCK_FRAME_COUNT):
            for name, process_frame in contenders.items():
                time.sleep(PAUSE_S)
                for index in range(start, start + BLOCK_FRAME_COUNT):
                    start_s = time.perf_counter()
                    stages_s: Any = process_frame(frames[index % len(frames)])
                    elapsed_s = time.perf_counter() - start_s
                    if name in pipelines:
                        pipelines[name].finish_frame()
                    if start:  # the first round warms up
                        times_ms[name].append(1000 * elapsed_s)
                    if start and name in pipelines:
                        model_s = stages_s[STAGES.index("model")]
                        outside_pct[name].append(100 * (1 - model_s / elapsed_s))
    return (
        {name: np.array(times) for name, times in times_ms.items()},
        {name: float(np.median(shares)) for name, shares in outside_pct.items()},
    )


def compare_latency(times_ms: Array, peer_ms: Array) -> Row:
    p50_ms, p99_ms = np.percentile(times_ms, PERCENTILES).tolist()
    return {
        "p50, ms": p50_ms,
        "p99, ms": p99_ms,
        "speed-up, p50": float(peer_ms[0] / p50_ms),
        "speed-up, p99": float(peer_ms[1] / p99_ms),
    }


def time_daemon(
    crop: str, inference: Mapping[str, bool], seconds: float, directory: Path
) -> DaemonTiming:
    """Run the daemon in a new process, which has none of the peers' threads."""
    config = create_example_config(crop=crop, inference={"precision": "int8", **inference})
    with ProcessPoolExecutor(1, SPAWN, logging.disable, (logging.INFO,)) as process:
        return process.submit(measure_daemon, config, None, directory, seconds).result()


def compare_daemon(peer_ms: Array, seconds: float, directory: Path) -> Iterator[Row]:
    for crop in CROPS:
        timing = time_daemon(crop, {}, seconds, directory)
        stage_ms = timing.second_stage_ms
        yield {
            "daemon": f"`{crop}-nano`",
            **compare_latency(timing.latencies_ms, peer_ms),
            "frames": len(timing.latencies_ms),
            "second stage, ms": float(np.median(stage_ms)) if stage_ms.size else None,
        }


def compare_cpu_time(directory: Path) -> Iterator[Row]:
    for crop in CROPS:
        every_frame_ms, scheduled_ms = (
            time_daemon(crop, inference, CPU_WINDOW_S, directory).cpu_ms_per_m
            for inference in (
                {"second_stage": False, "every_frame": flag} for flag in (True, False)
            )
        )
        yield {
            "CPU time": f"`{crop}-nano`",
            "every frame, ms/m": every_frame_ms,
            "by distance, ms/m": scheduled_ms,
            "ratio": scheduled_ms / every_frame_ms,
        }


def compare_photos(photos: Path | None, large_count: int, directory: Path) -> Iterator[Row]:
    """Time `edge diagnose` against `yolo classify predict`, which draws and saves nothing."""
    from ultralytics import YOLO

    paths = list(find_images([photos or write_images(directory / "drawn", 100)]))
    yolo = [
        Path(sys.executable).with_name("yolo"),
        "classify",
        "predict",
        "imgsz=224",
        "save=False",
    ]
    for starter, count in (
        ("tomato-nano", 1),
        ("tomato-nano", 1000),
        ("tomato-large", large_count),
    ):
        if starter not in STARTER_NAMES:
            continue
        image_directory = directory / f"{starter}-{count}"
        image_directory.mkdir()
        for index, path in zip(range(count), cycle(paths)):
            shutil.copy(path, image_directory / f"{index}{path.suffix}")
        run_count = 2 if count == 1 else 1  # the first run of all fills the file cache
        command = [*EDGE, "diagnose", image_directory, "--bundle", starter, "--json"]
        edge_s = min(measure_process(command).wall_s for _ in range(run_count))
        for peer_name in PEER_CLASSIFIERS[starter]:
            weights_path = Path(sys.prefix, "peers", f"{peer_name}.pt")
            if not weights_path.exists():
                YOLO(f"{peer_name}.yaml").save(weights_path)
            command = [*yolo, f"model={weights_path}", f"source={image_directory}"]
            yolo_s = min(measure_process(command, cwd=directory).wall_s for _ in range(run_count))
            yield {
                "`edge diagnose`": f"`{starter}`",
                "peer": peer_name,
                "photos": count,
                "edge, s": edge_s,
                "peer, s": yolo_s,
                "speed-up": yolo_s / edge_s,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=("frames", "daemon", "photos"))
    parser.add_argument("--source", type=Path, help="a video for `frames`, not the drawn row")
    parser.add_argument("--photos", type=Path, help="photos for `photos`, not drawn leaves")
    parser.add_argument(
        "--rounds", type=int, default=10, help=f"each has {BLOCK_FRAME_COUNT} frames"
    )
    parser.add_argument("--seconds", type=float, default=15, help="for each daemon")
    parser.add_argument("--large-photos", type=int, default=100)
    parser.add_argument("--peers", nargs="+", default=["yolo26n"], help="such as yolo11n yolov8n")
    arguments = parser.parse_args()
    parts = set(arguments.parts or ("frames", "daemon", "photos"))
    with tempfile.TemporaryDirectory() as directory:
        if parts & {"frames", "daemon"}:  # the daemon is compared with the same peers
            frames = [
                cv2.resize(frame, FRAME_SIZE) for frame in load_bench_frames(arguments.source)
            ]
            times_ms, outside_pct = time_frames(frames, arguments.peers, arguments.rounds)
            peer_times_ms = [times for name, times in times_ms.items() if name not in outside_pct]
            peer_ms = np.percentile(peer_times_ms, PERCENTILES, axis=1).min(axis=1)
            report_table(
                {
                    "one process": name,
                    **compare_latency(times, peer_ms),
                    "outside the network, %": outside_pct.get(name),
                }
                for name, times in times_ms.items()
            )
        if "daemon" in parts:
            report_table(compare_daemon(peer_ms, arguments.seconds, Path(directory)))
            report_table(compare_cpu_time(Path(directory)))
        if "photos" in parts:
            report_table(compare_photos(arguments.photos, arguments.large_photos, Path(directory)))


if __name__ == "__main__":
    main()
