import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.config import DETECTION_TIME_S
from edge.daemon.frame_schedule import MAX_INTERVAL_S, FrameSchedule
from edge.simulation.example import create_example_config

MEASURED = {"source": "mqtt", "max_kmh": 7.5}


def create_schedule(camera=None, **changes):
    config = create_example_config(camera, **changes)
    return FrameSchedule(config, config.cameras[0])


def select_times_s(schedule, fps, jitter_s=0.0):
    times_s = np.arange(120) / fps + np.random.default_rng(0).uniform(0, jitter_s, 120)
    return np.array([at_s for at_s in times_s.tolist() if schedule.select_frame(at_s)])


@pytest.mark.parametrize(
    ("kmh", "fps", "stride"),
    [(5.4, 30, 4), (5.4, 15, 2), (5.4, 10, 1), (7.5, 30, 3), (None, 30, 3), (0, 30, 6), (0, 4, 1)],
)
def test_stride_follows_speed_and_frame_rate(kmh, fps, stride):
    schedule = create_schedule(speed=MEASURED)
    schedule.update_speed(kmh)
    selected_s = select_times_s(schedule, fps, jitter_s=0.002)
    assert np.rint(np.diff(selected_s) * fps).tolist() == [stride] * (120 // stride - 1)
    assert schedule.skipped_count == 120 - len(selected_s)


def test_every_frame_option_skips_nothing():
    schedule = create_schedule(inference={"every_frame": True})
    schedule.update_speed(0)
    assert len(select_times_s(schedule, 60)) == 120


@pytest.mark.parametrize(
    ("every_frame", "fps", "expected_s"), [(False, 30, 0.025), (True, 30, 1 / 60), (True, 5, 0.025)]
)
def test_pause_is_longer_where_no_frame_waits(every_frame, fps, expected_s):
    schedule = create_schedule(inference={"every_frame": every_frame})
    select_times_s(schedule, fps)
    assert schedule.pause_s == pytest.approx(expected_s)


@given(st.floats(0, 7.5), st.integers(5, 60), st.floats(0.3, 5))
def test_skipping_keeps_observations_and_confirmation_time(kmh, fps, view_length_m):
    schedule = create_schedule({"view_length_m": view_length_m}, speed=MEASURED)
    schedule.update_speed(kmh)
    interval_s = np.diff(select_times_s(schedule, fps)).max()
    if schedule.skipped_count:
        assert interval_s <= 1.1 * MAX_INTERVAL_S
        assert interval_s * kmh / 3.6 <= view_length_m / 4.5
        assert 2 * interval_s * kmh < DETECTION_TIME_S * MEASURED["max_kmh"]


def test_first_frame_after_an_outage_or_a_clock_step_is_selected():
    schedule = create_schedule()
    select_times_s(schedule, 30)
    assert schedule.select_frame(60)
    assert schedule.select_frame(59)
