"""Time single components: python benchmarks/components.py [NAME ...], for each measure_NAME."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from urllib.request import urlopen

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from inputs import PHONE_IMAGE_SIZE, write_images, write_video
from reporting import report_table
from timing import EDGE, time_call

import edge

Metrics = Iterator[tuple[str, object]]
BOUNDARY_VERTEX_COUNT = 10_000
VIEWER_ROUND_COUNT = 10
VIEWER_ROUND_S = 3


def measure_boundary(_: Path) -> Metrics:
    """Tick two controllers in turn, from the middle of a field until they have left it."""
    import shapely

    from edge.control.controller import Controller
    from edge.control.events import SpeedReading
    from edge.position.field_map import FieldMap
    from edge.position.plane import TangentPlane
    from edge.simulation.example import create_example_config

    plane = TangentPlane(46.5, 6.6)
    boundary = shapely.Point(0, 0).buffer(100, BOUNDARY_VERTEX_COUNT // 4)
    config = create_example_config(speed={"source": "gpsd"})
    controllers = [
        Controller(config, "bench", field_maps=field_maps)
        for field_maps in (None, {None: FieldMap(plane, boundary, None, None)})
    ]
    times_s = []
    for now_s in np.arange(0, 55, 0.05).tolist():
        reading = SpeedReading(now_s, 7.2, 90.0, *plane.to_degrees(2 * now_s, 0.0), True)
        for controller in controllers:
            controller.handle_event(reading)
        times_s.append([time_call(partial(controller.tick, now_s)) for controller in controllers])
    added_ms = 1000 * np.diff(times_s).ravel()
    for name, value_ms in zip(("p50", "p99"), np.percentile(added_ms, (50, 99)), strict=True):
        yield (
            f"a boundary of {BOUNDARY_VERTEX_COUNT:,} vertices adds to a tick, {name}, ms",
            value_ms,
        )


def measure_paper_grading(temporary_directory: Path) -> Metrics:
    from baselines import grade_with_scikit

    path = write_images(temporary_directory / "phone", 1, PHONE_IMAGE_SIZE) / "0.jpg"
    model = edge.load("grape-nano")

    def grade() -> object:
        return list(edge.grade(path, bundle=model, method="paper"))

    yield "the paper's grading of a phone photo, s", min(time_call(grade) for _ in range(3))
    baseline_s = time_call(partial(grade_with_scikit, model, path))
    yield "the same with scikit-learn and scikit-image, s", baseline_s


def measure_ici(_: Path) -> Metrics:
    from baselines import rank_with_lasso_path

    from edge_calibration.research.episodes import EpisodeProtocol

    rng = np.random.default_rng(0)
    protocol = EpisodeProtocol("ici", unlabelled=50)
    classes = {
        str(index): rng.normal(size=64) * 0.7 + rng.normal(size=(80, 64)) for index in range(10)
    }
    predict = partial(protocol.predict, protocol.draw_episode(classes, rng))
    edge_s = min(time_call(predict) for _ in range(2))
    yield "an ICI episode with 50 unlabelled photos a class, s", edge_s
    baseline_s = time_call(partial(predict, rank_with_lasso_path))
    yield "the same with scikit-learn's `lasso_path`, s", baseline_s


def measure_four_cameras(temporary_directory: Path) -> Metrics:
    from support.processes import write_config

    config = write_config(
        temporary_directory, write_video(temporary_directory / "15.mp4", 10, 15), web="port = 0"
    )
    text = config.read_text()
    camera = text[text.index("[[cameras]]") : text.index('[[sections]]\nname = "bottom"')]
    extra_cameras = (
        camera.replace('"left"\ns', f'"c{index}"\ns')
        .replace('a = "left"', f'a = "c{index}"')
        .replace("top", f"s{index}")
        for index in range(3)
    )
    config.write_text((text + "".join(extra_cameras)).replace("0.25", "0.2"))
    result = subprocess.run(
        [*EDGE, "run", "--config", config], capture_output=True, text=True, check=True
    )
    counts = np.array(re.findall(r"(\d+) frames, (\d+) dropped", result.stdout), int)
    processed_count, dropped_count = counts.sum(axis=0).tolist()
    name = f"{len(counts)} cameras, 720p H.264 at 15 frames a second: frames dropped"
    yield name, f"{dropped_count} of {processed_count + dropped_count}"


def measure_cab_viewers(temporary_directory: Path) -> Metrics:
    """Alternate between no viewer and five, which poll as the page does."""
    from support.processes import (
        Mosquitto,
        start_daemon,
        subscribe_to_feed,
        wait_until,
        write_config,
    )

    is_polling = False
    latencies = {False: [], True: []}
    video_s = VIEWER_ROUND_COUNT * VIEWER_ROUND_S + 8

    def poll_cab_page(viewer_index: int) -> None:
        os.nice(19)  # a real viewer has a processor of its own
        time.sleep(0.04 * viewer_index)
        while process.poll() is None:
            for path in ("state", "views/0", "track") if is_polling else ():
                with suppress(OSError):
                    urlopen(url + path).read()
            time.sleep(0.2)

    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(temporary_directory))
        get_messages = stack.enter_context(subscribe_to_feed(broker.port))
        viewer_pool = stack.enter_context(ThreadPoolExecutor(5))
        config = write_config(
            temporary_directory,
            write_video(temporary_directory / "30.mp4", video_s, 30),
            broker.url,
            web="port = 0",
            top="inference = { every_frame = true }",
        )
        process = stack.enter_context(start_daemon(config))
        wait_until(
            lambda: process.has_output("Cab page") and process.has_output("The second stage runs")
        )
        url = re.search(r"http://\S+", "".join(process.lines))[0]
        viewer_pool.map(poll_cab_page, range(5))
        spans = []
        for round_index in range(VIEWER_ROUND_COUNT):
            is_polling = bool(round_index % 2)
            spans.append((is_polling, time.time()))
            time.sleep(VIEWER_ROUND_S)
    for observation in get_messages("observation/left"):
        at_s = datetime.fromisoformat(observation["utc"]).timestamp()
        for was_polling, from_s in spans:
            if from_s + 0.2 < at_s < from_s + VIEWER_ROUND_S:
                latencies[was_polling].append(observation["latency_ms"])
    for was_polling, latencies_ms in latencies.items():
        name = f"the daemon on every frame, with {5 * was_polling} viewers of the cab page, p99, ms"
        yield name, np.percentile(latencies_ms, 99)


def measure_training(temporary_directory: Path) -> Metrics:
    import torch

    from edge_training import loop
    from edge_training.default_recipes import create_default_recipe
    from edge_training.models.factory import create_model

    for class_name in ("healthy", "spotted"):
        write_images(
            temporary_directory / "set" / class_name, 60, lesion_count=8 * (class_name != "healthy")
        )
    recipe = create_default_recipe(temporary_directory / "set")
    recipe = recipe.copy_with_overrides(steps=20, sides=[224], checks=1)
    step_times_s = []
    loop.train(
        recipe,
        temporary_directory / "set",
        temporary_directory / "run",
        lambda _: step_times_s.append(time.perf_counter()),
        save_figures=False,
    )
    network = create_model(recipe, 2, True).to(memory_format=torch.channels_last).train()
    images = torch.randint(255, (recipe.batch, 224, 224, 3), dtype=torch.uint8)
    bare_s = np.median(
        [time_call(lambda: network(images)["features"].sum().backward()) for _ in range(6)]
    )
    step_s = np.diff(step_times_s[5:]).mean()
    yield "training at 224 px, photos a second", recipe.batch / step_s
    yield "the same, in % of the bare forward and backward passes", 100 * bare_s / step_s


BENCHMARKS = [
    measure_boundary,
    measure_four_cameras,
    measure_cab_viewers,
    measure_paper_grading,
    measure_ici,
    measure_training,
]


def main() -> None:
    names = [f"measure_{name}" for name in sys.argv[1:]]
    selected = [benchmark for benchmark in BENCHMARKS if benchmark.__name__ in names or not names]
    with tempfile.TemporaryDirectory() as directory:
        metrics = (metric for benchmark in selected for metric in benchmark(Path(directory)))
        report_table({"component": name, "value": value} for name, value in metrics)


if __name__ == "__main__":
    main()
