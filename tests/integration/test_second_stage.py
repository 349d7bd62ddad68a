"""The real daemon, with stages that see disease everywhere or nowhere."""

import os
import signal

import cv2
import numpy as np
import PIL.Image
import psutil
import pytest
from support.colour_bundles import build_graph, write_graph_bundle, write_segmenter
from support.colour_model import write_daemon_config
from support.processes import (
    check_schemas,
    compute_longest_gap_ms,
    get_last_reason,
    start_daemon,
    subscribe_to_feed,
    wait_until,
)
from support.tiny_bundles import copy_bundle

from edge.bundle.reader import open_bundle
from edge.field.photo_masks import MASK_HEADER, MASK_NAMES
from edge.field.recorded import open_log
from edge.field.replay import WhatIf, replay


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stages")
    return [write_segmenter(directory / str(bias), lesion_bias=bias) for bias in (99, -99)]


def get_second_stage_health(get_messages):
    return (get_messages("health") or [{}])[-1].get("second_stage", {})


def find_idle_worker(process):
    children = psutil.Process(process.pid).children()
    [worker] = [child for child in children if os.sched_getscheduler(child.pid) == os.SCHED_IDLE]
    return worker


def test_verdicts_clear_disease_until_the_worker_freezes(tmp_path, mosquitto, long_video, stages):
    copy_bundle(stages[0], tmp_path / "bundle", second_stage=stages[1])
    config = write_daemon_config(tmp_path, long_video, mosquitto.url, top='bundle = "bundle"')
    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config) as process:
        wait_until(lambda: get_last_reason(get_messages) == "clean", 40)
        wait_until(lambda: get_second_stage_health(get_messages).get("crops"))
        worker = find_idle_worker(process)
        assert {os.sched_getscheduler(thread.id) for thread in worker.threads()} == {os.SCHED_IDLE}
        worker.send_signal(signal.SIGSTOP)
        command_count = len(get_messages("command"))
        wait_until(lambda: len(get_messages("command")) > command_count + 30)
        wait_until(lambda: get_last_reason(get_messages) == "disease")
        worker.kill()
        wait_until(lambda: process.has_output("The second stage failed: its process died"))
    assert compute_longest_gap_ms(get_messages) < 300
    assert process.has_output("The second stage runs -99 in fp32")
    check_schemas(get_messages, ["health"])
    with open_log(tmp_path / "logs/000001.sqlite") as log:
        assert log.metadata["second_stage"] == "-99"
        assert len(list(log.iter_entries("Verdict"))) > 2
        assert replay(log, WhatIf()).differing == 0


def test_disease_that_only_the_second_stage_finds_stores_a_photo(
    tmp_path, mosquitto, long_video, stages
):
    # Foliage everywhere, with a lesion probability of 0.02, which is only a suspicion.
    graph = build_graph({"mask": (np.zeros((3, 3)), [9, 9, -4], "Sigmoid")}, 4)
    faint = write_graph_bundle(tmp_path / "faint", open_bundle(stages[0]).manifest, graph, {})
    copy_bundle(faint, tmp_path / "bundle", second_stage=stages[0])
    config = write_daemon_config(tmp_path, long_video, mosquitto.url, top='bundle = "bundle"')
    with start_daemon(config) as process:
        wait_until(lambda: any(tmp_path.glob("logs/*/evidence/*.jpg")), 40)
        process.terminate()
        process.wait(10)
    with open_log(tmp_path / "logs/000001.sqlite") as log:
        photo = next(entry for _, entry in log.iter_entries("Photo") if entry.reason == "evidence")
        assert photo.at_s in [verdict.captured_s for _, verdict in log.iter_entries("Verdict")]
    assert photo.label == "downy_mildew"
    with PIL.Image.open(tmp_path / "logs" / photo.file) as image:
        encoded = np.frombuffer(image.info["comment"].removeprefix(MASK_HEADER), np.uint8)
    assert cv2.imdecode(encoded, cv2.IMREAD_COLOR)[..., MASK_NAMES.index("treated")].any()


def test_first_stage_decides_alone_if_the_second_cannot_load(
    tmp_path, mosquitto, long_video, stages
):
    broken = copy_bundle(stages[1], tmp_path / "broken", files={"fp32.onnx": b"not a graph"})
    copy_bundle(stages[0], tmp_path / "bundle", second_stage=broken)
    config = write_daemon_config(tmp_path, long_video, mosquitto.url, top='bundle = "bundle"')
    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config) as process:
        wait_until(lambda: get_second_stage_health(get_messages).get("state") == "failed", 40)
        wait_until(lambda: get_last_reason(get_messages) == "disease")
    assert process.has_output("The first stage decides alone")
