import numpy as np
import pytest

from edge.control.controller import Controller
from edge.control.events import SpeedReading, VisualMotion
from edge.position.track import Fix, FixFilter
from edge.simulation.example import create_example_config

STEP_S = 0.2


def drive_phases(*phases):
    """Return each phase's commands. A phase is (duration_s, GNSS fix or None, motion or None)."""
    controller = Controller(create_example_config(speed={"source": "gpsd"}), "run")
    fix_filter = FixFilter()
    now_s = 0.0
    commands_by_phase = []
    for duration_s, fix, motion in phases:
        commands_by_phase.append([])
        for _ in range(round(duration_s / STEP_S)):
            now_s += STEP_S
            if fix and (filtered := fix_filter.filter_fix(now_s, fix() if callable(fix) else fix)):
                controller.handle_event(SpeedReading(now_s, filtered.kmh, filtered.heading_deg))
            if motion:
                controller.handle_event(VisualMotion(now_s, "left", motion))
            commands_by_phase[-1].append(controller.tick(now_s).command)
    return commands_by_phase


def count_open_s(commands):
    return round(STEP_S * sum(command.sections[0].on for command in commands), 1)


def create_parked_noise():
    rng = np.random.default_rng(0)
    return lambda: Fix(rng.uniform(0.3, 1.4), rng.uniform(0, 360))


def test_static_image_overrides_parked_speed_noise():
    _, parked = drive_phases(
        *[(duration_s, create_parked_noise(), "still") for duration_s in (1, 10)]
    )
    assert {command.sections[0].reason for command in parked} == {"standstill"}


@pytest.mark.parametrize("motion", ["unclear", None])
def test_slow_speed_is_accepted_without_visual_standstill(motion):
    [commands] = drive_phases((5, Fix(0.9), motion))
    assert count_open_s(commands) == 5


def test_boot_without_fix_shuts_while_still_and_opens_on_motion():
    _, standing, driving = drive_phases(
        (1, None, "still"), (9, None, "still"), (2, None, "forward")
    )
    assert count_open_s(standing) == 0
    assert count_open_s(driving) == 2


def test_stop_after_losing_fix_shuts():
    *_, lost, _, standing = drive_phases(
        (3, Fix(4), "forward"), (3, None, "forward"), (1, None, "still"), (5, None, "still")
    )
    assert count_open_s(lost) == 3
    assert count_open_s(standing) == 0


def test_standstill_without_fix_ends_when_camera_stops():
    *_, no_camera = drive_phases((3, None, "still"), (1, None, None), (2, None, None))
    assert {command.sections[0].reason for command in no_camera} == {"speed_lost"}


def test_fix_lost_while_parked_resumes_at_working_speed():
    *_, driving = drive_phases(
        (7, Fix(4), "forward"), (8, Fix(0.7), "still"), (3, None, "still"), (1, None, "forward")
    )
    assert driving[-1].kmh == 4


def test_first_move_in_reverse_does_not_shut_forward_driving():
    *_, forward = drive_phases(
        (3, Fix(3, 270), "backward"), (1, Fix(0), "still"), (8, Fix(4, 90), "forward")
    )
    assert count_open_s(forward) == 8


@pytest.mark.parametrize("motion", ["forward", None])
def test_one_noisy_course_at_rest_does_not_invert_gear(motion):
    *_, forward = drive_phases(
        (1, Fix(0), None), (0.2, Fix(0.7, 270), None), (1, Fix(0), None), (8, Fix(4, 90), motion)
    )
    assert count_open_s(forward) == 8


@pytest.mark.parametrize("reverse_fix", [Fix(3, 270), Fix(3)])
def test_reversing_shuts_with_or_without_course(reverse_fix):
    *_, reversing, forward = drive_phases(
        (3, Fix(4, 90), "forward"),
        (1, Fix(0), "still"),
        (4, reverse_fix, "backward"),
        (2, Fix(3, 90), "forward"),
    )
    assert count_open_s(reversing) <= STEP_S
    assert count_open_s(forward) == 2


def test_backward_motion_at_steady_speed_never_shuts():
    _, contradicted = drive_phases((4, Fix(4, 90), "forward"), (4, Fix(4, 90), "backward"))
    assert count_open_s(contradicted) == 4
