"""The reference receiver and the MicroPython example, tested on the same cases."""

import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from support.processes import require_program

from edge.control.commands import Command
from edge.feed.receiver import ReceiverStateMachine

ESP32 = Path(__file__).parents[2] / "examples" / "esp32"
SCRIPT = """
import json, sys
from receiver import Receiver
receiver = Receiver(400)
for now_ms, payload in json.loads(sys.stdin.read()):
    if payload:
        receiver.handle_command(payload, now_ms)
    print(receiver.get_state(now_ms), receiver.command and receiver.command["seq"])
"""


def build_command_json(seq, run="a", rate=300, fallback="uniform"):
    point = {"name": "top", "on": True, "rate_l_ha": rate, "flow_l_min": 1.5, "reason": "clean"}
    fields = {"run": run, "seq": seq, "sent_ms": 50 * seq, "valid_ms": 300, "fallback": fallback}
    return json.dumps(fields | {"sections": [point]})


def build_steady_arrivals(start_ms, count, run="a", **fields):
    return [(start_ms + 50 * seq, build_command_json(seq, run, **fields)) for seq in range(count)]


def run_reference_receiver(arrivals):
    state_machine = ReceiverStateMachine(max_l_ha=400)
    states = []
    for now_ms, payload in arrivals:
        try:
            state_machine.receive_command(Command.model_validate_json(payload or ""), now_ms)
        except ValidationError:
            state_machine.rejection_counts["malformed"] += 1
        last_command = state_machine.validator.command
        states.append(
            f"{state_machine.get_state(now_ms).state} {last_command and last_command.seq}"
        )
    return states


def run_micropython_receiver(arrivals):
    completed = subprocess.run(
        [require_program("micropython"), "-c", SCRIPT],
        input=json.dumps(arrivals),
        cwd=ESP32,
        capture_output=True,
        text=True,
        check=True,
    )
    return completed.stdout.splitlines()


# The last command has seq 4. It is sent at 200 ms and received at 1200 ms.
START = build_steady_arrivals(1000, 5)
CASES = {
    "waits for three": (START[:2], "waiting None"),
    "follows the third": (START[:3], "following 2"),
    "holds until valid_ms": ([*START, (1499, None)], "following 4"),
    "falls back": ([*START, (1501, None)], "uniform 4"),
    "closes": ([*build_steady_arrivals(1000, 5, fallback="closed"), (1501, None)], "closed 4"),
    "late": ([*START, (1560, build_command_json(5))], "uniform 4"),
    "repeated": ([*START, (1490, build_command_json(4)), (1501, None)], "uniform 4"),
    "reordered": (
        [*START, (1300, build_command_json(6)), (1301, build_command_json(5))],
        "following 6",
    ),
    "too high": ([*START, (1250, build_command_json(5, rate=401))], "following 4"),
    "negative": ([*START, (1250, build_command_json(5, rate=-1))], "following 4"),
    "malformed": ([*START, (1210, "{"), (1220, "[]"), (1230, '{"run": 1}')], "following 4"),
    "stale burst": (
        [*START, *((4200, build_command_json(seq)) for seq in range(5, 50))],
        "uniform 4",
    ),
    "burst at the start": ([(5000, build_command_json(seq)) for seq in range(50)], "waiting None"),
    "restart": ([*START, *build_steady_arrivals(3000, 4, "b")], "following 3"),
    "old run": (
        [*START, *build_steady_arrivals(3000, 4, "b"), *build_steady_arrivals(4000, 9)[5:]],
        "uniform 3",
    ),
    "slow clock": (
        [(1000 + int(seq * 50.005), build_command_json(seq)) for seq in range(0, 90_000, 100)],
        "following 89900",
    ),
}


@pytest.mark.parametrize("receiver", [run_reference_receiver, run_micropython_receiver])
@pytest.mark.parametrize("case", CASES)
def test_receiver_follows_only_valid_commands(receiver, case):
    arrivals, last_state = CASES[case]
    assert receiver(arrivals)[-1] == last_state


def test_esp32_main_program_is_valid_micropython():
    source = "compile(open('main.py').read(), 'main.py', 'exec'); print('ok')"
    assert (
        subprocess.check_output([require_program("micropython"), "-c", source], cwd=ESP32)
        == b"ok\n"
    )


@given(st.lists(st.integers(0, 900), min_size=10, max_size=80))
def test_no_command_is_followed_past_its_validity_for_any_delays(delays_ms):
    arrivals = sorted(
        (1000 + 50 * seq + delay_ms, build_command_json(seq))
        for seq, delay_ms in enumerate(delays_ms, 5)
    )
    arrivals = START + arrivals
    followed = []
    for (now_ms, _), state in zip(arrivals, run_reference_receiver(arrivals), strict=True):
        if state.startswith("following"):
            followed.append(int(state.split()[1]))
            assert now_ms <= 1000 + 50 * followed[-1] + 301
    assert followed == sorted(followed)
