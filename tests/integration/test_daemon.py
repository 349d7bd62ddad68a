"""The daemon's real processes, with mosquitto and the real clock."""

import json
import signal
import sqlite3
import time
from contextlib import closing

import numpy as np
import psutil
import pytest
from support.colour_model import write_daemon_config
from support.processes import (
    EDGE,
    Mosquitto,
    check_schemas,
    get_last_reason,
    publish_message,
    run_edge,
    start_daemon,
    start_process,
    subscribe_to_feed,
    wait_until,
)

from edge.config import Mqtt
from edge.feed.receiver import Sprayer
from edge.synthetic.rows import RowLayout, SyntheticRow

PREFIX = "edge/v1/rig/"


def test_daemon_shuts_gap_and_raises_rate_at_nozzle_position(tmp_path, mosquitto):
    SyntheticRow(RowLayout(9.0, gaps=((2.0, 5.0),), mildew=((6.5, 8.0),))).write_video(
        tmp_path / "row.avi", 1.5
    )
    applied = []
    outputs = [lambda state: applied.append((time.monotonic(), state))]
    with (
        subscribe_to_feed(mosquitto.port) as get_messages,
        Sprayer("rig", Mqtt(url=mosquitto.url), outputs, report=True) as receiver,
    ):
        completed = run_edge(
            "run", "--config", write_daemon_config(tmp_path, "row.avi", mosquitto.url)
        )
        wait_until(lambda: get_messages("status")[-1]["state"] == "offline")
        origin_s = (
            receiver.state_machine.validator.expires_ms
            - 300
            - get_messages("command")[-1]["sent_ms"]
        ) / 1000
    assert completed.returncode == 0, completed.stderr
    check_schemas(get_messages, ["command", "observation/left", "status", "health", "in/applied"])
    assert get_messages("alert") == []

    def compute_landing_m(reason):
        """The nozzles start 1.5 m before the row, and spray 50 ms after they are told."""
        times_s = [
            at_s for at_s, state in applied if state.sections and state.sections[0].reason == reason
        ]
        ends_s = [times_s[0], next(at_s for at_s, _ in applied if at_s > times_s[-1])]
        return [1.5 * (at_s - origin_s + 0.05) - 1.5 for at_s in ends_s]

    assert compute_landing_m("no_canopy") == pytest.approx([2.25, 4.8], abs=0.16)
    assert compute_landing_m("disease") == pytest.approx([6.2, 8.3], abs=0.2)
    commands = get_messages("command")
    assert [command["seq"] for command in commands] == list(range(len(commands)))
    assert np.percentile(np.diff([command["sent_ms"] for command in commands]), 95) <= 100
    assert commands[-1]["sent_ms"] == pytest.approx(1000 * (9 + 1.5) / 1.5, abs=300)
    with closing(sqlite3.connect(tmp_path / "logs" / "000001.sqlite")) as log:
        logged = log.execute("SELECT fields FROM entries WHERE kind = 'Command'").fetchall()
        assert [json.loads(fields) for (fields,) in logged] == commands
        assert log.execute("PRAGMA user_version").fetchone() == (3,)


def test_daemon_without_rates_sends_no_command(tmp_path, mosquitto, long_video):
    config = write_daemon_config(tmp_path, long_video, mosquitto.url, rates="")
    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config) as process:
        wait_until(lambda: len(get_messages("observation/left")) > 3)
    assert get_messages("command") == []
    assert process.has_output("Observing only")


def test_daemon_retries_missing_camera_and_broker(tmp_path):
    broker = Mosquitto(tmp_path)
    config = write_daemon_config(
        tmp_path, "/dev/v4l/by-id/absent", broker.url, top="bench_test = true"
    )
    with start_daemon(config) as process:
        wait_until(
            lambda: (
                process.has_output("cannot open /dev/v4l/by-id/absent")
                and process.has_output("not reachable")
            )
        )
        with broker, subscribe_to_feed(broker.port) as get_messages:
            wait_until(lambda: get_last_reason(get_messages) == "camera_fault")
            assert get_messages("command")[-1]["sections"][0]["rate_l_ha"] == 300


def test_off_mode_survives_sigkill(tmp_path, mosquitto, long_video):
    config = write_daemon_config(tmp_path, long_video, mosquitto.url)
    with subscribe_to_feed(mosquitto.port) as get_messages:
        with start_daemon(config) as process:
            wait_until(lambda: get_messages("command"))
            publish_message(mosquitto.port, PREFIX + "in/control", {"mode": "off"})
            wait_until(lambda: get_last_reason(get_messages) == "off")
            children = psutil.Process(process.pid).children()
        wait_until(lambda: get_messages("status")[-1] == {"state": "offline"})
        wait_until(
            lambda: not any(child.is_running() and child.status() != "zombie" for child in children)
        )
        command_count = len(get_messages("command"))
        with start_daemon(config) as process:
            wait_until(lambda: len(get_messages("command")) > command_count)
            process.terminate()
            assert process.wait(10) == 0
        wait_until(lambda: len(get_messages("status")) == 4)
    assert {
        (command["fallback"], command["sections"][0]["reason"])
        for command in get_messages("command")[command_count:]
    } == {("closed", "off")}
    assert [status["state"] for status in get_messages("status")] == ["online", "offline"] * 2


def test_mqtt_speed_sets_flow_and_timeout_alerts(tmp_path, mosquitto, long_video):
    config = write_daemon_config(tmp_path, long_video, mosquitto.url, speed='source = "mqtt"')
    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config):
        wait_until(lambda: get_messages("command"))
        for kmh, expected in ((0, "standstill"), (6, "unsure")):
            publish_message(mosquitto.port, PREFIX + "in/speed", {"kmh": kmh})
            wait_until(lambda expected=expected: get_last_reason(get_messages) == expected)
        wait_until(lambda: get_last_reason(get_messages) == "speed_lost" and get_messages("alert"))
    assert get_messages("command")[-1]["sections"][0]["flow_l_min"] == 300 * 6 * 0.625 / 600
    check_schemas(get_messages, ["alert", "in/speed"])


def test_receiver_falls_back_on_frozen_daemon_or_broker(tmp_path, mosquitto, long_video):
    config = write_daemon_config(tmp_path, long_video, mosquitto.url)
    with (
        start_daemon(config) as process,
        Sprayer("rig", Mqtt(url=mosquitto.url)) as receiver,
        start_process([*EDGE, "sprayer", "--config", config]) as sprayer_process,
    ):
        wait_until(
            lambda: (
                sprayer_process.has_output("following") and receiver.spraying.state == "following"
            )
        )
        with mosquitto.suspend_process():
            wait_until(lambda: receiver.spraying.alarm)
            time.sleep(1.5)
        wait_until(lambda: receiver.spraying.state == "following")
        assert receiver.state_machine.rejection_counts["late"] > 10
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: receiver.spraying.state == "uniform")
        assert [(point.on, point.rate_l_ha) for point in receiver.spraying.sections] == [
            (True, 300)
        ] * 2
        wait_until(lambda: "ALARM" in sprayer_process.lines[-1])
        process.kill()
        with start_daemon(config):
            wait_until(lambda: receiver.spraying.state == "following")


def test_commands_continue_with_unwritable_log(tmp_path, mosquitto, long_video):
    (tmp_path / "logs").write_text("a file where the directory should be")
    with (
        subscribe_to_feed(mosquitto.port) as get_messages,
        start_daemon(write_daemon_config(tmp_path, long_video, mosquitto.url)),
    ):
        wait_until(lambda: get_last_reason(get_messages) == "clean")
    assert [alert["kind"] for alert in get_messages("alert")] == ["storage"]
