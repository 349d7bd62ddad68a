"""Measure a command's latency and a receiver's fallback time, through mosquitto on loopback."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from reporting import report_table

from edge.config import Config
from edge.control.controller import Controller
from edge.daemon.broker_process import find_free_port
from edge.daemon.worker_process import SPAWN
from edge.feed.publisher import FeedPublisher
from edge.feed.receiver import Sprayer, SprayerState
from edge.simulation.example import create_example_config

COMMAND_COUNT = 1000
INTERVAL_S = 0.01
STOP_COUNT = 5


def publish_commands(config: Config, run: str, pipe: Connection) -> None:
    """Publish commands, and send each one's `seq` and monotonic publish time through `pipe`."""
    controller = Controller(config, run)
    origin_s = time.monotonic()
    with FeedPublisher(config, run, time.monotonic) as feed:
        feed.name_checked.wait()
        while True:
            command = controller.tick(time.monotonic() - origin_s, force=True).command
            assert command is not None
            published_s = time.monotonic()
            feed.publish("command", command)
            time.sleep(INTERVAL_S)
            pipe.send((command.seq, published_s))


def run_trial(config: Config, count: int, stop_signal: signal.Signals) -> tuple[list[float], float]:
    """Return each command's latency to the outputs, and the time from the signal to fallback."""
    received_s: dict[int, float] = {}
    alarms_s: list[float] = []

    def record_state(state: SprayerState) -> None:
        if state.alarm:
            alarms_s.append(time.monotonic())
        elif command := receiver.state_machine.validator.command:
            received_s.setdefault(command.seq, time.monotonic())

    parent_pipe, child_pipe = SPAWN.Pipe()
    sender = SPAWN.Process(target=publish_commands, args=(config, str(time.time()), child_pipe))
    with Sprayer(config.device, config.mqtt, [record_state]) as receiver:
        sender.start()
        published_s = dict(parent_pipe.recv() for _ in range(count))
        time.sleep(np.random.default_rng().uniform(0, INTERVAL_S))
        assert sender.pid is not None
        os.kill(sender.pid, stop_signal)
        stopped_s = time.monotonic()
        time.sleep(0.6)
        sender.kill()
    delays_s = [received_s[seq] - at_s for seq, at_s in published_s.items() if seq in received_s]
    return delays_s, alarms_s[0] - stopped_s


def main() -> None:
    port = find_free_port()
    config = create_example_config(mqtt={"url": f"mqtt://127.0.0.1:{port}"})
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "mosquitto.conf")
        config_path.write_text(
            f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
        )
        broker = subprocess.Popen(["mosquitto", "-c", config_path], stderr=subprocess.DEVNULL)
        try:
            time.sleep(0.5)
            measured_s = {
                "published to outputs": run_trial(config, COMMAND_COUNT, signal.SIGKILL)[0]
            }
            for stop_signal in (signal.SIGKILL, signal.SIGSTOP):
                measured_s[f"{stop_signal.name} to fallback"] = [
                    run_trial(config, 30, stop_signal)[1] for _ in range(STOP_COUNT)
                ]
        finally:
            broker.kill()
    report_table(
        {
            "feed": name,
            "samples": len(times_s),
            "p50, ms": 1000 * float(np.median(times_s)),
            "maximum, ms": 1000 * max(times_s),
        }
        for name, times_s in measured_s.items()
    )


if __name__ == "__main__":
    main()
