"""Faults from which one daemon recovers, so that all these tests share it."""

import signal
import time
from contextlib import ExitStack
from types import SimpleNamespace

import cv2
import psutil
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client
from support.colour_model import write_daemon_config
from support.processes import (
    Mosquitto,
    compute_longest_gap_ms,
    get_last_reason,
    publish_message,
    run_edge,
    start_daemon,
    subscribe_to_feed,
    wait_until,
)

PREFIX = "edge/v1/rig/"
FRAME_COUNT = 1500  # five minutes


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, row):
    """It plays a directory of links to two frames of clean vines."""
    directory = tmp_path_factory.mktemp("recovery")
    (directory / "frames").mkdir()
    for index in range(2):
        cv2.imwrite(str(directory / f"{index}.jpg"), row.render_view(0.01 * index)[0])
    for index in range(FRAME_COUNT):
        (directory / f"frames/{index:04}.jpg").hardlink_to(directory / f"{index % 2}.jpg")
    with Mosquitto(directory) as broker:
        config = write_daemon_config(directory, "frames", broker.url)
        with start_daemon(config) as process:
            yield SimpleNamespace(broker=broker, config=config, process=process)


@pytest.fixture
def get_messages(daemon):
    """The messages from now on, once the daemon sprays at the clean rate."""
    with subscribe_to_feed(daemon.broker.port, "-T", f"{PREFIX}in/#") as get_feed_messages:
        wait_until(lambda: get_last_reason(get_feed_messages) == "clean")
        yield get_feed_messages


def test_second_daemon_exits_on_duplicate_device_name(daemon, get_messages):
    second = run_edge("run", "--config", daemon.config)
    assert second.returncode == 1
    assert daemon.process.poll() is None
    assert "another daemon is running as device 'rig'" in second.stderr.splitlines()[-1]
    assert len({command["run"] for command in get_messages("command")}) == 1
    assert get_messages("status")[0]["state"] == "online"


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_commands_continue_during_inference_restart(daemon, get_messages, signal_number):
    [inference] = [
        child
        for child in psutil.Process(daemon.process.pid).children()
        if any("onnxruntime" in mapping.path for mapping in child.memory_maps())
    ]
    inference.send_signal(signal_number)
    wait_until(lambda: get_last_reason(get_messages) == "camera_fault")
    wait_until(lambda: get_last_reason(get_messages) == "clean")
    assert compute_longest_gap_ms(get_messages) < 300


def test_invalid_message_flood_delays_no_command(daemon, get_messages):
    client = Client(CallbackAPIVersion.VERSION2)
    client.connect("127.0.0.1", daemon.broker.port)
    with ExitStack() as stack:
        stack.callback(publish_message, daemon.broker.port, PREFIX + "in/control", {"mode": "auto"})
        client.loop_start()
        stack.callback(client.loop_stop)
        for index in range(600):
            client.publish(PREFIX + "in/applied", "[" * (200_000 if index % 100 == 0 else 500))
        client.publish(PREFIX + "in/control", '{"mode": "off"}')
        wait_until(lambda: get_last_reason(get_messages) == "off" and get_messages("health"))
        wait_until(lambda: get_messages("health")[-1]["ignored_messages"] == 600)
    assert compute_longest_gap_ms(get_messages) < 300


def test_restarted_broker_gets_no_stale_command(daemon):
    with subscribe_to_feed(daemon.broker.port) as get_messages:
        before = wait_until(lambda: get_messages("command"))[-1]
    daemon.broker.stop()
    time.sleep(1)
    with subscribe_to_feed(daemon.broker.start().port) as get_messages:
        wait_until(lambda: all(map(get_messages, ("observation/left", "status", "command"))))
    assert get_messages("command")[0]["sent_ms"] > before["sent_ms"] + 1000
