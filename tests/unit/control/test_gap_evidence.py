from dataclasses import replace

import numpy as np
import pytest
from support.row_pass import CLEAN, GAP, RowPass, create_row

from edge.control.events import VisualMotion


def scale_top_band(get_scale):
    """Return an `alter_frame` that multiplies the top band's evidence by `get_scale(at_s)`."""

    def alter_frame(frame):
        scales = np.float32([get_scale(frame.captured_s), 1])[:, None, None]
        return replace(frame, evidence=frame.evidence * scales)

    return alter_frame


def test_section_that_never_saw_foliage_stays_open_while_other_shuts_in_gap():
    drive = RowPass(create_row(5, 8, GAP), alter_frame=scale_top_band(lambda _: 0))
    assert {command.sections[0].rate_l_ha for command in drive.commands} == {300}
    assert drive.find_span_m("no_canopy", 1) == pytest.approx([5.2, 7.8], abs=0.002)
    assert [alert.message for alert in drive.alerts] == [
        "camera left (top) has not seen foliage yet; beside a row, check the camera's aim and lens"
    ]


@pytest.mark.parametrize("fade_s", [0.01, 0.5, 2, 6])
def test_foliage_that_fades_in_place_is_no_gap(fade_s):
    fade = scale_top_band(lambda at_s: np.clip(1 - (at_s - 2) / fade_s, 0, 1))
    drive = RowPass(lambda _: CLEAN, duration_s=12, alter_frame=fade)
    assert not drive.is_ever_shut()
    assert drive.alert_kinds == ["no_foliage"]


def test_gaps_shut_again_once_foliage_returns():
    outage = scale_top_band(lambda at_s: not 1 < at_s < 3)
    drive = RowPass(create_row(9, 12, GAP), alter_frame=outage)
    assert drive.find_span_m("no_canopy") == pytest.approx([9.2, 11.8], abs=0.002)


def test_scene_cut_inside_gap_ends_it():
    def simulate_camera_knock(frame):
        is_knocked = frame.captured_s > 3.5
        is_scene_cut = 3.5 < frame.captured_s < 3.55
        return replace(frame, evidence=frame.evidence * (not is_knocked), is_scene_cut=is_scene_cut)

    drive = RowPass(create_row(5, 8, GAP), alter_frame=simulate_camera_knock)
    assert drive.find_span_m("no_canopy")[1] < 7


def test_gap_just_under_max_gap_shuts_throughout():
    drive = RowPass(create_row(4, 8.9, GAP))
    assert drive.find_span_m("no_canopy") == pytest.approx([4.2, 8.7], abs=0.002)
    assert drive.alerts == []


def test_speck_inside_gap_does_not_refuse_the_rest():
    speck = create_row(6, 6.1, (0.05, 0, 0, 0), GAP)
    drive = RowPass(lambda at_m: speck(at_m) if 4 <= at_m < 8.5 else CLEAN)
    assert drive.get_dose(7.5) == ("no_canopy", 0)


def test_unrecognised_foliage_is_no_gap():
    drive = RowPass(create_row(5, 8, (0, 0.4, 0, 0)))
    assert not drive.is_ever_shut()
    assert drive.alert_kinds == ["poor_view"]


@pytest.mark.parametrize("view_fault", ["static", "washed_out", "discoloured", "blurred"])
def test_edge_seen_with_view_fault_starts_no_gap(view_fault):
    drive = RowPass(
        create_row(5, 8, GAP),
        alter_frame=lambda frame: replace(frame, view_faults=(view_fault, None)),
    )
    assert not drive.is_ever_shut(0)
    assert drive.is_ever_shut(1)
    assert drive.alert_kinds == ["poor_view"]


def test_reversed_scene_moves_keeps_valves_open_and_names_the_fix():
    drive = RowPass(
        create_row(3, 6, GAP),
        events=[VisualMotion(0.2 * index, "left", "backward") for index in range(50)],
        alter_frame=lambda frame: replace(frame, evidence=frame.evidence[:, ::-1]),
        speed={"source": "mqtt"},
    )
    assert not drive.is_ever_shut()
    assert drive.get_dose(12) == ("unsure", 300)
    assert drive.alerts[0].message.endswith('set scene_moves = "right"')


def test_late_frames_are_placed_by_capture_time_and_alert():
    drive = RowPass(create_row(8, 11, GAP), latency_s=0.9)
    assert drive.find_span_m("no_canopy") == pytest.approx([8.2, 10.8], abs=0.11)
    assert drive.alert_kinds == ["camera_late"]


def test_frames_older_than_odometer_history_are_not_placed():
    drive = RowPass(create_row(8, 11, GAP), latency_s=6, camera={"ahead_of_nozzles_m": 12})
    assert {command.sections[0].rate_l_ha for command in drive.commands} == {300}
