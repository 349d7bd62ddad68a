"""The daemon on a real RTSP stream and broker, with a random fault every half minute.

It runs with the second stage, a viewer on the cab page, and GNSS fixes in a field with holes.
Needs mosquitto, ffmpeg and mediamtx on PATH, and psutil. All of it runs on loopback.
"""

from __future__ import annotations

import argparse
import gc
import json
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from itertools import pairwise
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
from pynmeagps import GET, NMEAMessage

from edge.cli.output import print_table
from edge.config import Mqtt
from edge.control.commands import Command
from edge.control.events import ClassEvidence
from edge.daemon.broker_process import find_free_port
from edge.feed.client import MqttClient
from edge.feed.messages import Health, Observation, build_topic
from edge.field.recorded import open_log
from edge.position.plane import TangentPlane
from edge.simulation.demo import ROW
from edge.synthetic.rows import SyntheticRow

FAULT_S = 4.0
FAULT_INTERVAL_S = 22.0
FAULTS = (
    "stream killed",
    "server frozen",
    "broker killed",
    "broker frozen",
    "child killed",
    "fixes lost",
)
SPEED_M_S = 1.5
KNOTS_PER_M_S = 3.6 / 1.852
CAMERA_AHEAD_M = 2.0
HOLE_SPACING_M = 60
HOLE_LENGTH_M = 6
PLANE = TangentPlane(46.5, 6.6)
# Of the median cover. A view whose middle is a gap's margin from its edge has 0.3.
MIN_FOLIAGE_RATIO = 0.6
MAX_VIEW_DISTANCE_M = 0.5  # half of `view_length_m`
LISTED_GAP_COUNT = 5
CONFIG = """
version = 1
device = "soak"
crop = "grape"
bundle = "{bundle}"
log_dir = "logs"
mqtt.url = "mqtt://127.0.0.1:{broker}"
web.port = {web}
speed = {{source = "nmea", address = "tcp://127.0.0.1:{gnss}"}}
field.boundary = "field.geojson"
rates = {{base_l_ha = 300, max_l_ha = 400}}
sections = [{{name = "all", camera = "left", width_m = 1.25, offset_m = -1.0}}]
[[cameras]]
name = "left"
source = "rtsp://127.0.0.1:{rtsp}/row"
view_length_m = 1.0
ahead_of_nozzles_m = {ahead_m}
scene_moves = "left"
"""


def serialize_boundary(length_m: float) -> str:
    """Return a strip that runs north from the start, with holes across the machine's path."""

    def create_ring(half_width_m: float, south_m: float, north_m: float) -> list[list[float]]:
        east_m = half_width_m * np.array([-1, 1, 1, -1, -1])
        lat, lon = PLANE.to_degrees(east_m, np.array([south_m, south_m, north_m, north_m, south_m]))
        return [list(point) for point in zip(lon.tolist(), lat.tolist(), strict=True)]

    starts_m = range(HOLE_SPACING_M, int(length_m), HOLE_SPACING_M)
    holes = [create_ring(5, start_m, start_m + HOLE_LENGTH_M) for start_m in starts_m]
    outline = create_ring(50, -50, length_m + HOLE_SPACING_M)
    return json.dumps({"type": "Polygon", "coordinates": [outline, *holes]})


class Testbed:
    def __init__(self, directory: Path, bundle: str, minutes: float) -> None:
        broker, rtsp, web = (find_free_port() for _ in range(3))
        self._gnss_server = socket.create_server(("127.0.0.1", 0))
        self._cab_url = f"http://127.0.0.1:{web}"
        ports = {"broker": broker, "rtsp": rtsp, "web": web}
        ports["gnss"] = self._gnss_server.getsockname()[1]
        SyntheticRow(ROW).write_video(directory / "row.avi", SPEED_M_S, fps=30)
        encode = "ffmpeg -v error -i row.avi -s 1280x720 -g 15 -bf 0 -pix_fmt yuv420p"
        encode += " -preset veryfast row.mp4"
        subprocess.run(encode.split(), cwd=directory, check=True)
        disabled_protocols = "".join(
            f"{name}: false\n" for name in ("rtmp", "hls", "webrtc", "srt")
        )
        files = {
            "sprayer.toml": CONFIG.format(bundle=bundle, ahead_m=CAMERA_AHEAD_M, **ports),
            "field.geojson": serialize_boundary(60 * (minutes + 3) * SPEED_M_S),
            "mosquitto.conf": f"listener {broker} 127.0.0.1\n"
            "allow_anonymous true\nset_tcp_nodelay true\n",
            "mediamtx.yml": f"rtspAddress: 127.0.0.1:{rtsp}\nrtspTransports: [tcp]\n"
            f"{disabled_protocols}paths:\n  all_others:\n",
        }
        for name, text in files.items():
            (directory / name).write_text(text)
        stream = (
            "ffmpeg -nostdin -re -stream_loop -1 -i row.mp4 -c copy -rtsp_transport tcp -f rtsp"
        )
        self._programs = {
            "broker": ["mosquitto", "-c", "mosquitto.conf"],
            "server": ["mediamtx", "mediamtx.yml"],
            "stream": [*stream.split(), f"rtsp://127.0.0.1:{rtsp}/row"],
            "daemon": [sys.executable, "-m", "edge", "run"],
        }
        self._directory = directory
        self.log_path = directory / "logs/000001.sqlite"
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self.commands: list[tuple[float, Command]] = []
        self.faults: list[tuple[float, str]] = [(time.monotonic(), "start")]
        self.frame_s = 0.0
        self.health: Health | None = None
        self.cab_response_count = 0
        self.sends_fixes = True
        self.client = MqttClient(Mqtt(url=f"mqtt://127.0.0.1:{broker}"), "soak")
        self.client.subscribe_to_topic(
            build_topic("soak", "command"),
            Command,
            lambda command: self.commands.append((time.monotonic(), command)),
        )
        self.client.subscribe_to_topic(
            build_topic("soak", "observation/left"), Observation, self._record_observation
        )
        self.client.subscribe_to_topic(build_topic("soak", "health"), Health, self._record_health)

    def start_program(self, name: str) -> None:
        self.running[name] = subprocess.Popen(
            self._programs[name],
            cwd=self._directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def serve_fixes(self) -> None:
        """Drive north from the daemon's first connection on, with ten fixes a second."""
        start_s = None
        while True:
            with suppress(OSError), self._gnss_server.accept()[0] as connection:
                start_s = start_s or time.monotonic()
                while True:
                    if self.sends_fixes:
                        connection.sendall(serialize_fix(SPEED_M_S * (time.monotonic() - start_s)))
                    time.sleep(0.1)

    def poll_cab_page(self) -> None:
        """Request the state and the camera's view, as an open page does."""
        while True:
            for path in ("state", "views/0"):
                with suppress(OSError), urlopen(f"{self._cab_url}/{path}", timeout=5) as response:
                    self.cab_response_count += bool(response.read())
            time.sleep(0.25)

    def list_processes(self) -> list[psutil.Process]:
        daemon = psutil.Process(self.running["daemon"].pid)
        return [
            daemon,
            *(child for child in daemon.children() if child.status() != psutil.STATUS_ZOMBIE),
        ]

    def inject_fault(self, fault: str, rng: random.Random) -> None:
        """Return when the fault is over."""
        self.faults.append((time.monotonic(), fault))
        part, _, failure_mode = fault.partition(" ")
        if part == "child":
            rng.choice(
                [
                    process
                    for process in self.list_processes()
                    if "spawn_main" in str(process.cmdline())
                ]
            ).kill()
            return
        if part == "fixes":
            self.sends_fixes = False
        else:
            self.running[part].send_signal(
                signal.SIGKILL if failure_mode == "killed" else signal.SIGSTOP
            )
        time.sleep(FAULT_S)
        self.sends_fixes = True
        if failure_mode == "killed":
            self.running[part].wait()
            self.start_program(part)
        elif failure_mode == "frozen":
            self.running[part].send_signal(signal.SIGCONT)

    def describe_last_fault(self, at_s: float) -> str:
        began_s, fault = max(entry for entry in self.faults if entry[0] <= at_s)
        return f"{at_s - began_s:.1f} s after {fault!r}"

    def _record_observation(self, _: Observation) -> None:
        self.frame_s = time.monotonic()

    def _record_health(self, health: Health) -> None:
        self.health = health


def serialize_fix(north_m: float) -> bytes:
    lat, lon = map(float, PLANE.to_degrees(0.0, north_m))
    now = datetime.now(timezone.utc)
    fields = {"time": now.time(), "date": now.date(), "status": "A", "posMode": "R"}
    motion = {"lat": lat, "lon": lon, "spd": SPEED_M_S * KNOTS_PER_M_S, "cog": 0.0}
    return bytes(NMEAMessage("GN", "RMC", GET, hpnmeamode=True, **fields, **motion).serialize())


def print_distances(testbed: Testbed) -> None:
    """Print the metres of each reason, and those shut as a gap with no frame that shows one.

    The field log also has the frames and commands of a broker outage. Positions come from the
    true speed, and not from the daemon's odometer.
    """
    with open_log(testbed.log_path) as log:
        commands = [entry for _, entry in log.iter_entries("Command") if isinstance(entry, Command)]
        views = [
            (SPEED_M_S * entry.captured_s + CAMERA_AHEAD_M, entry.canopy[0, :, 0].mean())
            for _, entry in log.iter_entries("ClassEvidence")
            if isinstance(entry, ClassEvidence)
        ]
    centres_m, covers = np.array(sorted(views)).T
    min_cover = MIN_FOLIAGE_RATIO * np.median(covers)
    received_s, first_command = testbed.commands[0]
    start_s = received_s - first_command.sent_ms / 1000
    metres_by_reason: defaultdict[str, float] = defaultdict(float)
    dry_m = 0.0
    for command, following in pairwise(commands):
        length_m = SPEED_M_S * min(following.sent_ms - command.sent_ms, command.valid_ms) / 1000
        reason = command.sections[0].reason
        metres_by_reason[reason] += length_m
        if reason == "no_canopy":
            sent_s = command.sent_ms / 1000
            nozzles_m = SPEED_M_S * sent_s
            is_unobserved = np.abs(centres_m - nozzles_m).min() > MAX_VIEW_DISTANCE_M
            if is_unobserved or np.interp(nozzles_m, centres_m, covers) >= min_cover:
                dry_m += length_m
                print(f"Dry at {nozzles_m:.2f} m, {testbed.describe_last_fault(start_s + sent_s)}.")
    print_table(
        {"reason": name, "metres": round(metres, 1)} for name, metres in metres_by_reason.items()
    )
    print(f"Shut as a gap where the frames show foliage, or no frame exists: {dry_m:.1f} m.")


def print_longest_gaps(testbed: Testbed, outages: list[tuple[float, float]]) -> None:
    """Print the longest intervals between commands, other than across the broker's `outages`."""
    gaps = [
        (after_s - before_s, after.sent_ms - before.sent_ms, after_s)
        for (before_s, before), (after_s, after) in pairwise(testbed.commands)
        if not any(began_s <= after_s and before_s <= ended_s for began_s, ended_s in outages)
    ]
    print(f"The longest of {len(gaps)} gaps between commands:")
    print_table(
        {
            "received_ms": round(1000 * gap_s),
            "sent_ms": sent_gap_ms,
            "when": testbed.describe_last_fault(at_s),
        }
        for gap_s, sent_gap_ms, at_s in sorted(gaps, reverse=True)[:LISTED_GAP_COUNT]
    )


def measure_recovery_s(get_latest_time_s: Callable[[], float]) -> float:
    start_s = time.monotonic()
    # Within 0.15 s, a message may have been in flight before the fault ended.
    while get_latest_time_s() < start_s + 0.15 and time.monotonic() < start_s + 60:
        time.sleep(0.01)
    return time.monotonic() - start_s


def run_soak(testbed: Testbed, minutes: float) -> None:
    def get_last_command_time_s() -> float:
        return testbed.commands[-1][0] if testbed.commands else 0.0

    gc.disable()  # a collection over an hour's commands takes 0.4 s, and would count as a gap
    for name in ("broker", "server", "stream"):
        testbed.start_program(name)
        time.sleep(1)
    testbed.client.open()
    for target in (testbed.serve_fixes, testbed.poll_cab_page):
        threading.Thread(target=target, daemon=True).start()
    testbed.start_program("daemon")
    print(f"First command after {measure_recovery_s(get_last_command_time_s):.2f} s.")
    rng = random.Random(0)
    end_s = time.monotonic() + 60 * minutes
    memory_mb = []
    descriptor_counts = []
    outages = []
    recoveries = defaultdict(list)
    while time.monotonic() < end_s:
        time.sleep(FAULT_INTERVAL_S)
        processes = testbed.list_processes()
        memory_mb.append(sum(process.memory_full_info().pss for process in processes) / 1e6)
        descriptor_counts.append(sum(process.num_fds() for process in processes))
        fault = rng.choice(FAULTS)
        began_s = time.monotonic()
        testbed.inject_fault(fault, rng)
        is_broker_fault = fault.startswith("broker")
        recoveries[fault].append(
            measure_recovery_s(
                get_last_command_time_s if is_broker_fault else lambda: testbed.frame_s
            )
        )
        if is_broker_fault:
            outages.append((began_s, time.monotonic() + 0.1))
    health = testbed.health
    testbed.running["daemon"].terminate()  # which closes the field log
    testbed.running["daemon"].wait()
    print_table(
        {"fault": fault, "times": len(times_s), "longest_recovery_s": max(times_s)}
        for fault, times_s in recoveries.items()
    )
    print_longest_gaps(testbed, outages)
    print_distances(testbed)
    print(f"The cab page answered {testbed.cab_response_count} requests.")
    print(f"Second stage: {health and health.second_stage}.")
    fifths = np.array_split(np.column_stack([memory_mb, descriptor_counts]), 5)
    print_table(
        {
            "fifth": number,
            "pss_mb": float(samples[:, 0].mean()),
            "descriptors": int(samples[:, 1].max()),
        }
        for number, samples in enumerate(fifths, 1)
        if samples.size
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--bundle", default="grape-nano", help="a starter, or an absolute path")
    parser.add_argument("--keep-log", type=Path, help="copy the daemon's field log to this file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        testbed = Testbed(Path(directory), arguments.bundle, arguments.minutes)
        try:
            run_soak(testbed, arguments.minutes)
        finally:
            for process in testbed.running.values():
                process.kill()
        if arguments.keep_log:
            shutil.copy(testbed.log_path, arguments.keep_log)


if __name__ == "__main__":
    main()
