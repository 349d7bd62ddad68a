"""The starters on real videos, through mosquitto. Both drives run at once, in real time."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support.processes import (
    EDGE,
    Mosquitto,
    check_schemas,
    compute_longest_gap_ms,
    start_daemon,
    start_process,
    subscribe_to_feed,
    wait_until,
    write_config,
)

from edge.camera.recordings import read_recorded_frames
from edge.config import read_config
from edge.inference.model import find_bundle, load_model
from edge.simulation.video_drive import simulate_frame_drive
from edge.simulation.world import STEP_M
from edge.synthetic.corruptions import CORRUPTIONS, corrupt_image

FPS = 5
SPEED_M_S = 1.5
LEAD_M = 1.5  # from the nozzles to the rear edge of the view
LAG_S = 0.05
FRAMES_PER_CORRUPTION = 15
STRENGTHS = {"tilt": 0.5, "mud": 0.5, "mist": 0.4}  # the others are at 1
MIN_FOLIAGE_COVER = 0.1  # less may be the rows behind a gap
MAX_DRY_M = 0.5
TOMATO_DURATION_S = 30.2
TOMATO_FRAME_COUNT = 906


def write_corrupted_video(path, frames):
    """Leave the first stretch clean, and give each later one the next corruption."""
    names = list(CORRUPTIONS)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), FPS, (640, 480))
    for index, (_, image) in enumerate(frames):
        if stretch_index := min(index // FRAMES_PER_CORRUPTION, len(names)):
            name = names[stretch_index - 1]
            image = corrupt_image(name, image, STRENGTHS.get(name, 1))
        writer.write(image)
    writer.release()


@contextmanager
def start_drive(directory, source, **config_parts):
    """Start a broker, a subscriber, `edge sprayer` and then the daemon."""
    with Mosquitto(directory) as broker, subscribe_to_feed(broker.port) as get_messages:
        config_path = write_config(directory, source, broker.url, **config_parts)
        with start_process([*EDGE, "sprayer", "--config", config_path, "--json"]) as sprayer:
            wait_until(lambda: sprayer.has_output("waiting"), 60)
            with start_daemon(config_path) as daemon:
                yield SimpleNamespace(
                    config_path=config_path,
                    get_messages=get_messages,
                    sprayer=sprayer,
                    daemon=daemon,
                )


def wait_for_end(drive):
    assert drive.daemon.wait(300) == 0, drive.daemon.lines
    wait_until(lambda: drive.get_messages("status")[-1]["state"] == "offline")


@pytest.fixture(scope="module")
def vineyard_frames(shared_data):
    return list(read_recorded_frames(shared_data / "videos/vineyard_drive.mp4", FPS))


@pytest.fixture(scope="module")
def corrupted_drive(tmp_path_factory, vineyard_frames):
    """Only the first stage shuts sections, so it runs alone."""
    directory = tmp_path_factory.mktemp("vineyard")
    write_corrupted_video(directory / "drive.avi", vineyard_frames)
    top = 'inference = { precision = "int8", second_stage = false }'
    with start_drive(directory, "drive.avi", top=top) as drive:
        yield drive


@pytest.mark.usefixtures("corrupted_drive")
def test_daemon_sends_valid_commands_for_real_video(shared_data, tmp_path):
    source = shared_data / "videos/tomato_row.mp4"
    with start_drive(tmp_path, source, crop="tomato", moves="right") as drive:
        wait_for_end(drive)
    get_messages = drive.get_messages
    check_schemas(get_messages, ["command", "observation/left"])
    commands = get_messages("command")
    [camera] = get_messages("health")[-1]["cameras"]
    assert commands[-1]["sent_ms"] > 1000 * TOMATO_DURATION_S
    assert compute_longest_gap_ms(get_messages) < 300
    assert camera["frames"] + camera["dropped"] + camera["skipped"] == TOMATO_FRAME_COUNT
    assert camera["skipped"] == pytest.approx(0.75 * TOMATO_FRAME_COUNT, abs=3)
    assert np.mean([command["sections"][0]["on"] for command in commands]) > 0.8


def test_corrupted_real_drive_leaves_no_foliage_dry(corrupted_drive, vineyard_frames):
    model = load_model(find_bundle(None, "grape"), threads=1)
    config = read_config(corrupted_drive.config_path)
    cover = simulate_frame_drive(model, config, vineyard_frames).cover
    wait_for_end(corrupted_drive)
    get_messages = corrupted_drive.get_messages
    commands = get_messages("command")
    assert get_messages("health")[-1]["precision"] == "int8"
    assert {"no_foliage", "camera_fault"} <= {alert["kind"] for alert in get_messages("alert")}

    states = [json.loads(line) for line in corrupted_drive.sprayer.lines if line.startswith("{")]
    followed = [state["sections"] for state in states if state["state"] == "following"]
    commanded = [command["sections"] for command in commands]
    assert len(followed) > 5
    assert all(sections in commanded for sections in followed)

    sent_s = (np.arange(cover.shape[1]) * STEP_M + LEAD_M) / SPEED_M_S - LAG_S
    latest = np.searchsorted([command["sent_ms"] / 1000 for command in commands], sent_s) - 1
    is_shut = np.array([[not point["on"] for point in sections] for sections in commanded])[latest]
    assert (is_shut.T & (cover >= MIN_FOLIAGE_COVER)).sum() * STEP_M <= MAX_DRY_M
