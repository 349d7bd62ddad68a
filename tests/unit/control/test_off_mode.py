"""OFF must close the receiver from every state."""

import errno
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from edge.control.controller import Controller
from edge.control.events import (
    CameraFault,
    FrameEvidence,
    JobChanged,
    ModeChanged,
    PulseRequest,
    SpeedReading,
    VisualMotion,
)
from edge.errors import EdgeError
from edge.feed.publisher import build_online_status
from edge.feed.receiver import ReceiverStateMachine
from edge.field.operator_state import OperatorState, OperatorStateStore, load_operator_state
from edge.simulation.example import create_example_config

TICK_S = 0.051
JOBS = [{"name": "north", "rates": {"base_l_ha": 250}}, {"name": "survey"}]
ACTIONS = st.one_of(
    st.tuples(st.just("mode"), st.sampled_from(["auto", "uniform", "off"])),
    st.tuples(st.just("job"), st.sampled_from(["north", "survey", None])),
    st.tuples(st.just("speed"), st.sampled_from([-3, 0, 5, 900])),
    st.tuples(st.just("motion"), st.sampled_from(["forward", "backward", "still"])),
    st.tuples(st.just("frame"), st.sampled_from([0, 0.5, np.nan])),
    st.tuples(st.just("camera_fault"), st.just("dark")),
    st.tuples(st.just("pulse"), st.just("top")),
    st.tuples(st.just("restart"), st.sampled_from(["stopped", "killed"])),
    st.tuples(st.just("disk_full"), st.booleans()),
    st.tuples(st.just("broker_down"), st.just(8)),
)
EVENT_FACTORIES = {
    "mode": ModeChanged,
    "job": JobChanged,
    "speed": SpeedReading,
    "pulse": PulseRequest,
    "motion": lambda at_s, motion: VisualMotion(at_s, "left", motion),
    "camera_fault": lambda at_s, cause: CameraFault(at_s, "left", cause),
    "frame": lambda at_s, cover: FrameEvidence(at_s, "left", at_s, np.full((2, 20, 4), cover)),
}


def fill_disk():
    """Make every write of data fail, as on a full copy-on-write file system."""
    error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return mock.patch("edge.field.operator_state.write_atomically", side_effect=error), (
        mock.patch("os.write", side_effect=error)
    )


class Machine:
    """The real controller, saved state and receiver, on a simulated clock."""

    def __init__(self, config):
        self.config = config
        self.receiver = ReceiverStateMachine()
        self.now_s = 0.0
        self.is_disk_full = False
        self.start_daemon()

    def start_daemon(self):
        self.origin_s = self.now_s
        self.store = OperatorStateStore(self.config)
        self.run = f"run-{self.now_s:.3f}"
        self.controller = Controller(
            self.config, self.run, self.store.state.mode, self.store.state.job
        )

    def apply_action(self, kind, value):
        if kind == "restart":
            if value == "stopped":
                self.deliver_command(
                    self.controller.build_shutdown_command(self.now_s - self.origin_s)
                )
            self.start_daemon()
        elif kind == "disk_full":
            self.is_disk_full = value
        elif kind == "broker_down":
            self.run_ticks(value, is_connected=False)
        else:
            self.controller.handle_event(EVENT_FACTORIES[kind](self.now_s - self.origin_s, value))
            self.save_state()

    def save_state(self):
        state = OperatorState(self.controller.mode, self.controller.job)
        if not self.is_disk_full:
            self.store.update_state(state)
            return
        no_new_file, no_data = fill_disk()
        with no_new_file, no_data:
            self.store.update_state(state)

    def run_ticks(self, count, is_connected=True):
        for _ in range(count):
            self.now_s += TICK_S
            command = self.controller.tick(self.now_s - self.origin_s).command
            self.deliver_command(command if is_connected else None)

    def deliver_command(self, command):
        if command:
            self.receiver.status = build_online_status(self.controller.config, self.run)
            self.receiver.receive_command(command, 1000 * self.now_s)

    def is_spraying(self, after_s=0.0):
        return any(
            point.on for point in self.receiver.get_state(1000 * (self.now_s + after_s)).sections
        )


@given(st.lists(ACTIONS, max_size=14), st.sampled_from([None, {"base_l_ha": 300}]))
@example([("job", "north"), ("job", None), ("mode", "off")], None)
@example([("job", "north"), ("restart", "killed"), ("job", "survey"), ("mode", "off")], None)
@example([("disk_full", True), ("mode", "off"), ("restart", "killed")], {"base_l_ha": 300})
def test_off_closes_receiver_from_every_state(actions, rates):
    with tempfile.TemporaryDirectory() as directory:
        machine = Machine(
            create_example_config(
                rates=rates, jobs=JOBS, speed={"source": "mqtt"}, log_dir=Path(directory)
            )
        )
        chosen_mode = "auto"
        for kind, value in [*actions, ("mode", "off"), ("restart", "killed")]:
            machine.apply_action(kind, value)
            machine.run_ticks(4)
            chosen_mode = value if kind == "mode" else chosen_mode
            if chosen_mode == "off":
                assert not machine.is_spraying()
                assert not machine.is_spraying(after_s=60)


def test_job_without_rates_closes_receiver_in_auto(tmp_path):
    machine = Machine(create_example_config(rates=None, jobs=JOBS, log_dir=tmp_path))
    is_spraying = []
    for job in ("north", None):
        machine.apply_action("job", job)
        machine.run_ticks(4)
        is_spraying.append(machine.is_spraying(after_s=60))
    assert is_spraying == [True, False]


def test_state_is_saved_in_place_when_no_file_can_be_created(tmp_path):
    config = create_example_config(jobs=JOBS, log_dir=tmp_path)
    store = OperatorStateStore(config, job="survey")
    with fill_disk()[0]:
        store.update_state(OperatorState("off", "north"))
    assert load_operator_state(config) == OperatorState("off", "north")
    assert store.error is None


def test_failed_save_is_retried(tmp_path):
    config = create_example_config(log_dir=tmp_path / "logs")
    config.log_dir.touch()
    store = OperatorStateStore(config)
    store.update_state(OperatorState("off"))
    assert "cannot be saved" in store.error
    config.log_dir.unlink()
    store.retry_save()
    assert load_operator_state(config).mode == "off"
    assert store.error is None


def test_read_only_state_file_starts_off(tmp_path):
    config = create_example_config(log_dir=tmp_path)
    OperatorStateStore(config).update_state(OperatorState("uniform"))
    with mock.patch("os.access", return_value=False):  # root ignores permission bits
        assert "read-only" in load_operator_state(config).off_cause


def test_unknown_start_job_is_rejected(tmp_path):
    with pytest.raises(EdgeError, match="no job 'south'; its jobs: 'north', 'survey'"):
        OperatorStateStore(create_example_config(jobs=JOBS, log_dir=tmp_path), job="south")
