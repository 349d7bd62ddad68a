"""Real processes for the tests to start: the command line, a broker and a subscriber."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import pairwise

import jsonschema
import pytest

from edge.daemon.broker_process import find_free_port
from edge.feed.messages import build_json_schemas

EDGE = [sys.executable, "-m", "edge"]


def require_program(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def run_edge(*arguments, **options):
    result = subprocess.run(
        [*EDGE, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s; last value: {value!r}"
        time.sleep(0.005)
    return value


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


@contextmanager
def start_process(command, **options):
    """Yield a process whose output is collected in `.lines`."""
    process = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )
    process.lines = []
    process.has_output = lambda text: any(text in line for line in process.lines)
    reader = threading.Thread(target=lambda: process.lines.extend(process.stdout), daemon=True)
    reader.start()
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        reader.join(5)
    assert not process.has_output("Traceback"), "".join(process.lines)


class Mosquitto:
    def __init__(self, directory, settings=None):
        self.port = find_free_port()
        self._file = directory / "mosquitto.conf"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        settings = settings or "allow_anonymous true\nset_tcp_nodelay true\n"
        self._file.write_text(
            f"user {getpass.getuser()}\nlistener {self.port} 127.0.0.1\n{settings}"
        )

    def start(self):
        command = [require_program("mosquitto"), "-c", self._file]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))
        return self

    def stop(self, *_):
        self.process.kill()
        self.process.wait()

    __enter__ = start
    __exit__ = stop

    @contextmanager
    def suspend_process(self):
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)


def publish_message(port, topic, payload, *options):
    text = payload if isinstance(payload, str) else json.dumps(payload)
    command = [
        require_program("mosquitto_pub"),
        "-h",
        "127.0.0.1",
        "-p",
        str(port),
        "-t",
        topic,
        "-m",
        text,
    ]
    return subprocess.run([*command, *map(str, options)], capture_output=True, timeout=10)


@contextmanager
def subscribe_to_feed(port, *options):
    """Yield a function that lists the payloads received on a topic suffix."""
    command = [
        "stdbuf",
        "-oL",
        require_program("mosquitto_sub"),
        "-h",
        "127.0.0.1",
        "-p",
        port,
        "-d",
    ]
    with start_process([*command, "-t", "edge/#", "-q", "1", "-F", "%t %p", *options]) as process:
        wait_until(lambda: process.has_output("SUBACK"))

        def get_messages(topic_suffix):
            pairs = [line.split(" ", 1) for line in process.lines if line.startswith("edge/")]
            return [
                json.loads(text) for topic, text in pairs if topic.split("/", 3)[3] == topic_suffix
            ]

        yield get_messages


CONFIG = """\
version = 1
device = "rig"
crop = "{crop}"
row_spacing_m = 2.5
{top}
[web]
{web}
[mqtt]
{mqtt}
[speed]
{speed}
{rates}
[[cameras]]
name = "left"
source = "{source}"
view_length_m = 1.0
ahead_of_nozzles_m = 2.0
scene_moves = "{moves}"

[[sections]]
name = "top"
camera = "left"
band = [0.0, 0.5]
share = 0.25
lag_s = 0.05

[[sections]]
name = "bottom"
camera = "left"
band = [0.5, 1.0]
share = 0.25
"""


def write_config(directory, source, url=None, **overrides):
    defaults = {
        "crop": "grape",
        "top": "",
        "web": "enabled = false",
        "mqtt": f'url = "{url}"' if url else f"embedded_port = {find_free_port()}",
        "speed": 'source = "fixed"\nkmh = 5.4',
        "rates": "[rates]\nbase_l_ha = 300\nmax_l_ha = 400\nclean_l_ha = 200",
        "moves": "left",
    }
    path = directory / "sprayer.toml"
    path.write_text(CONFIG.format(source=source, **defaults | overrides))
    return path


def start_daemon(config):
    return start_process([*EDGE, "run", "--config", config])


def get_last_reason(get_messages):
    commands = get_messages("command")
    return commands and commands[-1]["sections"][0]["reason"]


def compute_longest_gap_ms(get_messages):
    return max(
        command["sent_ms"] - previous["sent_ms"]
        for previous, command in pairwise(get_messages("command"))
    )


def check_schemas(get_messages, topic_suffixes):
    """Assert that each topic has messages, and that they all match its JSON Schema."""
    schemas = build_json_schemas()
    for suffix in topic_suffixes:
        validator = jsonschema.Draft202012Validator(schemas[suffix.removesuffix("/left")])
        assert get_messages(suffix)
        for payload in get_messages(suffix):
            validator.validate(payload)
