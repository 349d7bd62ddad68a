"""Faults that each need a daemon of their own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import cv2
import numpy as np
import onnx
from onnx import helper, numpy_helper
from paho.mqtt.client import CallbackAPIVersion, Client
from support.colour_model import get_colour_bundle, write_daemon_config
from support.position_cases import format_rmc_sentence
from support.processes import (
    EDGE,
    compute_longest_gap_ms,
    get_last_reason,
    parse_json_lines,
    require_program,
    run_edge,
    start_daemon,
    start_process,
    subscribe_to_feed,
    wait_until,
    write_config,
)

from edge.bundle.reader import open_bundle
from edge.bundle.writer import write_bundle

ROOT = Path(__file__).parents[2]


def test_speed_recovers_after_serial_garbage(tmp_path, mosquitto, long_video):
    master_fd, slave_fd = os.openpty()
    speed = f'source = "nmea"\naddress = "{os.ttyname(slave_fd)}"'
    config = write_daemon_config(tmp_path, long_video, mosquitto.url, speed=speed)

    def send_until(line, condition):
        wait_until(lambda: os.write(master_fd, line()) and not time.sleep(0.1) and condition())

    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config):
        wait_until(lambda: get_messages("command"))
        send_until(lambda: format_rmc_sentence(6), lambda: get_last_reason(get_messages) == "clean")
        assert get_messages("observation/left")[-1]["lat"] == 46.5
        assert get_messages("observation/left")[-1]["lon"] == -6.5
        send_until(
            lambda: np.random.default_rng(0).bytes(300),
            lambda: get_last_reason(get_messages) == "speed_lost",
        )
        send_until(lambda: format_rmc_sentence(6), lambda: get_last_reason(get_messages) == "clean")
    os.close(master_fd)
    os.close(slave_fd)


def test_zero_speed_with_moving_image_is_speed_lost(tmp_path, mosquitto, row):
    row.write_video(tmp_path / "row.avi", speed_m_s=0.5)
    config = write_daemon_config(tmp_path, "row.avi", mosquitto.url, speed='source = "mqtt"')
    client = Client(CallbackAPIVersion.VERSION2)
    client.connect("127.0.0.1", mosquitto.port)

    def publish_speed_until(kmh, expected):
        message = "edge/v1/rig/in/speed", json.dumps({"kmh": kmh})
        wait_until(
            lambda: (
                client.publish(*message)
                and not time.sleep(0.1)
                and get_last_reason(get_messages) == expected
            )
        )

    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config):
        publish_speed_until(1.8, "unsure")
        publish_speed_until(0, "standstill")
        publish_speed_until(0, "speed_lost")
        wait_until(lambda: "picture contradicts" in str(get_messages("alert")))


def test_static_image_confirms_standstill_while_frames_are_skipped(tmp_path, mosquitto, row):
    (tmp_path / "frames").mkdir()
    for index, noise in enumerate(np.random.default_rng(0).normal(0, 4, (7, 384, 640, 1))):
        image_bgr = (row.render_view(0)[0] + noise).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), image_bgr)
    for index in range(900):
        (tmp_path / f"frames/{index:03}.jpg").hardlink_to(tmp_path / f"{index % 7}.jpg")
    config = write_daemon_config(tmp_path, "frames", mosquitto.url, speed='source = "mqtt"')
    config.write_text(config.read_text().replace("scene_moves", "folder_fps = 30\nscene_moves"))
    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config):
        wait_until(lambda: get_last_reason(get_messages) == "standstill")
        wait_until(
            lambda: any(health["cameras"][0]["skipped"] for health in get_messages("health"))
        )
    assert "camera_fault" not in str(get_messages("alert"))


def test_daemon_swaps_in_only_valid_bundle(tmp_path, mosquitto, long_video):
    original = open_bundle(get_colour_bundle())
    shutil.copytree(get_colour_bundle(), tmp_path / "bundle")
    config = write_daemon_config(tmp_path, long_video, mosquitto.url, top='bundle = "bundle"')

    def install_bundle(files, **changes):
        shutil.rmtree(tmp_path / "bundle")
        write_bundle(tmp_path / "bundle", original.manifest.model_copy(update=changes), files)
        return open_bundle(tmp_path / "bundle").sha256

    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config):
        wait_until(lambda: get_last_reason(get_messages) == "clean")
        install_bundle({**original.files, "fp32.onnx": b"not a graph"})
        wait_until(lambda: "old one runs on" in str(get_messages("alert")))
        assert get_messages("health")[-1]["bundle_sha256"] == original.sha256
        new_sha256 = install_bundle(original.files, name="newer")
        wait_until(lambda: get_messages("health")[-1]["bundle_sha256"] == new_sha256)
        observation_count = len(get_messages("observation/left"))
        wait_until(lambda: len(get_messages("observation/left")) > observation_count + 3)
    assert "camera_fault" not in str(get_messages("command"))
    assert compute_longest_gap_ms(get_messages) < 300


def test_nan_output_restarts_inference_at_base_rate(tmp_path, mosquitto, row):
    """The model computes sqrt(mean green − 0.33): finite on the probes, NaN on dark frames."""
    nodes = [
        helper.make_node("GlobalAveragePool", ["x"], ["mean"]),
        helper.make_node("Conv", ["mean", "w", "b"], ["excess"]),
        helper.make_node("Sqrt", ["excess"], ["y"]),
    ]
    weights = {"w": np.float32([[0, 1, 0]] * 2)[..., None, None], "b": np.float32([-0.33] * 2)}
    value_infos = [
        [helper.make_tensor_value_info(name, 1, shape)]
        for name, shape in (("x", [1, 3, 96, 160]), ("y", [1, 2, 1, 1]))
    ]
    graph = helper.make_graph(
        nodes, "dusk", *value_infos, list(map(numpy_helper.from_array, weights.values(), weights))
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.save(model, tmp_path / "dusk.onnx")
    options = ["--mean", 0, 0, 0, "--std", 1, 1, 1, "--channels", "foliage,lesion"]
    assert (
        run_edge(
            "export", tmp_path / "dusk.onnx", "--out", tmp_path / "bundle", *options
        ).returncode
        == 0
    )
    (tmp_path / "frames").mkdir()
    for index in range(60):
        cv2.imwrite(
            str(tmp_path / f"frames/{index}.jpg"),
            row.render_view(index / 100)[0] // (3 if 3 < index < 15 else 1),
        )
    config = write_daemon_config(tmp_path, "frames", mosquitto.url, top='bundle = "bundle"')
    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config) as process:
        wait_until(
            lambda: (
                get_last_reason(get_messages) == "camera_fault"
                and process.has_output("NaN. Restarting it")
            )
        )
        assert get_messages("command")[-1]["sections"][0]["rate_l_ha"] == 300
        wait_until(lambda: get_messages("observation/left")[-1]["frame"] > 15)
    assert compute_longest_gap_ms(get_messages) < 300


def test_overloaded_inference_drops_frames_without_backlog(tmp_path, mosquitto, row):
    row.write_video(tmp_path / "row.avi", speed_m_s=0.7, fps=40)
    config = write_config(tmp_path, "row.avi", mosquitto.url)
    text = config.read_text()
    camera = text[text.index("[[cameras]]") : text.index("[[sections]]")]
    extra_cameras = [camera.replace('name = "left"', f'name = "{name}"') for name in "bcd"]
    inference = 'precision = "fp32"\nthreads = 1\nevery_frame = true\nsecond_stage = false\n'
    config.write_text("".join([text, *extra_cameras, "[inference]\n", inference]))
    with subscribe_to_feed(mosquitto.port) as get_messages:
        assert run_edge("run", "--config", config).returncode == 0
    cameras = get_messages("health")[-1]["cameras"]
    assert [(counts["frames"] > 0, counts["frames"] + counts["dropped"]) for counts in cameras] == [
        (True, 201)
    ] * 4
    latencies_ms = [observation["latency_ms"] for observation in get_messages("observation/left")]
    assert np.median(latencies_ms[-5:]) < 400  # a backlog would reach seconds


CLOCK_JUMP_SCRIPT = """
import signal, time_machine
clock = time_machine.travel(86400).start()
signal.signal(signal.SIGUSR1, lambda *_: clock.move_to(1_900_000_000))
from edge.cli import main
main()
"""


def test_wall_clock_jump_changes_no_command(tmp_path, mosquitto, long_video):
    config = write_daemon_config(tmp_path, long_video, mosquitto.url)
    command = [sys.executable, "-c", CLOCK_JUMP_SCRIPT, "run", "--config", config]
    with subscribe_to_feed(mosquitto.port) as get_messages, start_process(command) as process:
        wait_until(lambda: get_last_reason(get_messages) == "clean")
        assert "utc" not in get_messages("observation/left")[-1]
        process.send_signal(signal.SIGUSR1)
        wait_until(lambda: get_messages("observation/left")[-1].get("utc", "").startswith("2030"))
        command_count = len(get_messages("command"))
        wait_until(lambda: len(get_messages("command")) > command_count + 10)
    assert get_last_reason(get_messages) == "clean"
    assert compute_longest_gap_ms(get_messages) < 300


def test_daemon_notifies_systemd_in_order(tmp_path, mosquitto, long_video):
    config = write_daemon_config(tmp_path, long_video, mosquitto.url)
    states = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0edge-test-{os.getpid()}")
        threading.Thread(
            target=lambda: states.extend(iter(lambda: systemd.recv(99), b"STOPPING=1")), daemon=True
        ).start()
        environment = os.environ | {"NOTIFY_SOCKET": f"@edge-test-{os.getpid()}"}
        with (
            subscribe_to_feed(mosquitto.port) as get_messages,
            start_process([*EDGE, "run", "--config", config], env=environment) as process,
        ):
            wait_until(lambda: len(states) >= 3)
            process.terminate()
            assert process.wait(10) == 0
            wait_until(lambda: get_messages("status")[-1]["state"] == "offline")
    assert states[:3] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    assert get_last_reason(get_messages) == "uniform"


def test_systemd_unit_is_valid_and_hardened(tmp_path):
    unit = (ROOT / "systemd/edge.service").read_text().replace("/opt/edge/bin/edge", "/bin/true")
    (tmp_path / "edge.service").write_text(unit)
    for check in (
        ["verify", "--recursive-errors=no"],
        ["security", "--offline=true", "--threshold=30"],
    ):
        completed = subprocess.run(
            [require_program("systemd-analyze"), *check, tmp_path / "edge.service"],
            capture_output=True,
        )
        assert (completed.returncode, completed.stderr) == (0, b"")


def test_doctor_prints_scale_blur_and_jug_test(tmp_path, mosquitto, long_video):
    completed = run_edge(
        "doctor", "--config", write_daemon_config(tmp_path, long_video, mosquitto.url), "--json"
    )
    details_by_check = {line["check"]: line["found"] for line in parse_json_lines(completed.stdout)}
    assert completed.returncode == 0
    assert details_by_check["camera left scale"].startswith("1.56 mm per pixel")
    assert details_by_check["camera left blur"].startswith("300.0 mm")
    assert details_by_check["jug test top"] == "1.69 L/min for 300 L/ha at 5.4 km/h"


def test_doctor_names_each_fault_with_its_fix(tmp_path, mosquitto):
    mosquitto.stop()
    (tmp_path / "logs").touch()
    speed = f'source = "nmea"\naddress = "{tmp_path}/absent"'
    config = write_config(
        tmp_path, "/dev/v4l/by-id/absent", mosquitto.url, speed=speed, top='bundle = "absent"'
    )
    completed = run_edge("doctor", "--config", config, "--json")
    failed = [
        line["check"]
        for line in parse_json_lines(completed.stdout)
        if line["status"] == "failed" and line["fix"]
    ]
    assert completed.returncode == 1
    assert failed == ["bundle", "runtime", "camera left", "broker", "position", "disk"]
