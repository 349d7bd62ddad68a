from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.row_pass import (
    BAD,
    CLEAN,
    GAP,
    MEASURED,
    MILD,
    RATES,
    UNCERTAIN,
    VIRUS,
    RowPass,
    create_row,
)

from edge.control.controller import Controller
from edge.control.events import (
    AppliedReport,
    CameraFault,
    FrameEvidence,
    ModeChanged,
    SpeedReading,
    VisualMotion,
)
from edge.perception.camera_reports import FROZEN
from edge.simulation.example import create_example_config


def create_sections(**first):
    return [{"name": "top", "camera": "left", "share": 0.25} | first]


@pytest.mark.parametrize("latency_s", [0, 0.2])
@pytest.mark.parametrize("lag_s", [0, 0.3])
def test_gap_shuts_within_margins_for_any_latency_and_lag(latency_s, lag_s):
    drive = RowPass(
        create_row(5, 8, GAP), latency_s=latency_s, sections=create_sections(lag_s=lag_s)
    )
    assert drive.find_span_m("no_canopy") == pytest.approx([5.2, 7.8], abs=0.002)
    assert drive.get_dose(6) == ("no_canopy", 0)
    assert drive.get_dose(4) == ("clean", 200)
    assert drive.alerts == []


def test_disease_rate_rises_with_severity_and_has_margin():
    mild = RowPass(create_row(5, 6, MILD))
    severe = RowPass(create_row(5, 6, BAD))
    assert severe.find_span_m("disease") == pytest.approx([4.7, 6.3], abs=0.002)
    assert mild.get_dose(5.5) == ("disease", 320)
    assert severe.get_dose(5.5) == ("disease", 400)


def test_uncertain_foliage_and_unseen_start_get_base_rate():
    drive = RowPass(create_row(5, 6, UNCERTAIN))
    assert [drive.get_dose(0.5), drive.get_dose(5.5)] == [("unsure", 300)] * 2


def test_untreated_disease_gets_base_rate_and_one_alert():
    drive = RowPass(create_row(5, 6, VIRUS), sections=create_sections(), product={"name": "Copper"})
    assert drive.get_dose(5.5) == ("unsure", 300)
    assert [alert.message for alert in drive.alerts] == [
        "top sees mosaic_virus, which Copper does not treat"
    ]


@pytest.mark.parametrize("evidence", [BAD, VIRUS, GAP])
def test_single_outlier_frame_changes_no_rate(evidence):
    outlier = FrameEvidence(3.01, "left", 3.0, np.full((2, 20, 4), evidence, np.float32))
    drive = RowPass(lambda _: CLEAN, events=[outlier, CameraFault(3.02, "left", "dark")])
    assert drive.get_dose(6.5) == ("clean", 200)
    assert drive.alerts == []


def test_single_foliage_observation_keeps_gap_open():
    outlier = FrameEvidence(3.01, "left", 3.0, np.full((2, 20, 4), CLEAN, np.float32))
    assert RowPass(create_row(5, 8, GAP), events=[outlier]).get_dose(6.5)[1] > 0


def test_unseen_cells_get_base_rate_and_alert():
    drive = RowPass(create_row(5, 9, GAP), no_frames_s=(2.5, 5))
    assert drive.get_dose(7.5) == ("camera_fault", 300)
    assert drive.alert_kinds == ["camera_fault"]


def test_nan_evidence_is_camera_fault():
    drive = RowPass(lambda _: (np.nan,) * 4, duration_s=4)
    assert drive.get_dose(4) == ("camera_fault", 300)
    assert "NaN" in drive.alerts[0].message


def test_gap_over_max_gap_is_refused_until_foliage_returns():
    drive = RowPass(create_row(4, 14, GAP), duration_s=12)
    assert [drive.get_dose(at_m)[0] for at_m in (5, 7, 13.5, 16)] == [
        "no_canopy",
        "unsure",
        "unsure",
        "clean",
    ]
    assert drive.alert_kinds == ["no_foliage"]


def test_speed_timeout_gives_base_rate_and_resets_row_map():
    drive = RowPass(create_row(8, 11, GAP), speed=MEASURED, no_speed_s=(3, 5.5))
    point = drive.get_command(5).sections[0]
    assert (point.reason, point.flow_l_min) == ("speed_lost", round(300 * 5.4 * 0.625 / 600, 3))
    assert drive.get_dose(9.2) == ("unsure", 300)
    assert drive.alert_kinds == ["speed_lost"]


@pytest.mark.parametrize("event", [SpeedReading(3.01, -2), SpeedReading(3.01, 5.4, 40)])
def test_reversing_or_turning_resets_row_map(event):
    drive = RowPass(
        create_row(5, 8, GAP), speed=MEASURED, events=[SpeedReading(2.9, 5.4, 355), event]
    )
    assert drive.get_dose(5.8) == ("unsure", 300)


@pytest.mark.parametrize(
    ("mode", "kmh", "silent_s", "reason", "rate", "fallback"),
    [
        ("off", 0, 2, "off", 0, "closed"),
        ("uniform", 0, 0, "standstill", 0, "closed"),
        ("auto", -3, 0, "standstill", 0, "closed"),
        ("auto", 0, 2, "standstill", 0, "closed"),
        ("uniform", 5, 2, "speed_lost", 300, "uniform"),
        ("uniform", 5, 0, "uniform", 300, "uniform"),
        ("auto", 900, 0, "speed_lost", 300, "uniform"),
    ],
)
def test_reasons_apply_in_priority_order(mode, kmh, silent_s, reason, rate, fallback):
    controller = Controller(create_example_config(speed=MEASURED), "run")
    controller.handle_event(ModeChanged(0, mode))
    controller.handle_event(SpeedReading(0, kmh))
    command = controller.tick(silent_s).command
    assert (command.sections[0].reason, command.sections[0].rate_l_ha) == (reason, rate)
    assert command.fallback == fallback


@pytest.mark.parametrize(
    ("kmh", "motion", "reasons", "flow_kmh"),
    [
        (0, "forward", ["standstill", "speed_lost"], 6),
        (0, "backward", ["standstill", "standstill"], 0),
        (0, "unclear", ["standstill", "standstill"], 0),
        (5, "still", ["unsure", "speed_lost"], 5),
    ],
)
def test_speed_contradicted_by_visual_motion_is_lost(kmh, motion, reasons, flow_kmh):
    controller = Controller(create_example_config(speed=MEASURED), "run")
    commands = []
    controller.handle_event(SpeedReading(0, 6))
    for at_s in np.arange(0.2, 1.7, 0.2).tolist():
        controller.handle_event(SpeedReading(at_s, kmh))
        controller.handle_event(VisualMotion(at_s, "left", motion))
        commands.append(controller.tick(at_s).command)
    assert [commands[index].sections[0].reason for index in (3, -1)] == reasons
    assert commands[-1].kmh == flow_kmh


def test_frozen_image_at_standstill_raises_no_alert():
    controller = Controller(create_example_config(speed=MEASURED), "run")
    for at_s in np.arange(0, 8, 0.1).tolist():
        controller.handle_event(SpeedReading(at_s, 0))
        controller.handle_event(CameraFault(at_s, "left", FROZEN))
        assert controller.tick(at_s).alerts == ()


def test_each_section_follows_its_own_camera():
    camera = {"source": "a.avi", "view_length_m": 1, "scene_moves": "left"}
    drive = RowPass(
        create_row(5, 8, GAP),
        cameras=[
            camera | {"name": "left", "ahead_of_nozzles_m": 2},
            camera | {"name": "down", "ahead_of_nozzles_m": 1.2, "scene_moves": "down"},
        ],
        sections=[
            *create_sections(),
            {"name": "boom", "camera": "down", "width_m": 3},
            {"name": "end", "width_m": 1},
        ],
    )
    assert drive.find_span_m("no_canopy", 1) == pytest.approx(
        drive.find_span_m("no_canopy", 0), abs=0.002
    )
    assert drive.get_dose(6, 2) == ("uniform", 300)
    assert drive.get_command(2.5).sections[1].flow_l_min == 200 * 5.4 * 3 / 600


def test_rate_options_apply_to_gaps_spots_and_thin_canopy():
    row = create_row(5, 8, GAP)
    assert RowPass(row, rates=RATES | {"gap_shutoff": False}).get_dose(6) == ("no_canopy", 300)
    spots = RowPass(create_row(5, 6, BAD), rates={"base_l_ha": 300, "spot_spraying": True})
    assert spots.get_dose(3) == ("clean", 0)
    assert spots.get_dose(5.5) == ("disease", 300)
    thin = RowPass(create_row(5, 8, (0.28, 0, 0, 0)), rates=RATES | {"full_cover": 0.5})
    assert thin.get_dose(3) == ("clean", 200)
    assert thin.get_dose(6.5) == ("clean", 120)


def test_gap_shorter_than_dwell_keeps_valve_open():
    assert all(command.sections[0].on for command in RowPass(create_row(5, 5.6, GAP)).commands)


def test_disease_holds_down_to_half_threshold():
    faint = (0.5, 0, 0.007, 0)
    after_disease = RowPass(
        lambda at_m: BAD if 4 <= at_m < 5 else faint if 5 <= at_m < 8 else CLEAN
    )
    assert after_disease.get_dose(7)[0] == "disease"
    assert RowPass(create_row(5, 8, faint)).get_dose(7)[0] == "unsure"


def test_shut_command_expires_before_foliage_returns():
    shut = [
        command for command in RowPass(create_row(5, 8, GAP)).commands if not command.sections[0].on
    ]
    assert shut[0].valid_ms == 300
    assert max(1.5 * ((command.sent_ms + command.valid_ms) / 1000 + 0.05) for command in shut) < 7.9


def test_regulator_rises_one_lag_early_with_total_flow():
    machine = {"kind": "regulator", "regulator_lag_s": 1.0}
    row = lambda at_m: BAD if 6 <= at_m < 7 else GAP if 10 <= at_m < 13 else CLEAN  # noqa: E731
    drive = RowPass(row, camera={"ahead_of_nozzles_m": 3}, machine=machine)
    early, due, gap = (drive.get_command(at_s) for at_s in (5.7 / 1.5 - 1.2, 5.7 / 1.5 - 1, 7.5))
    assert early.regulator.rate_l_ha == 200
    assert due.regulator.rate_l_ha == 400
    assert due.regulator.flow_l_min == pytest.approx(400 * 5.4 * 1.25 / 600)
    assert gap.regulator.flow_l_min == 0
    # The valves keep their own lag. A camera further ahead needs a wider margin.
    assert drive.find_span_m("no_canopy") == pytest.approx([10.3, 12.7], abs=0.002)


@pytest.mark.parametrize(
    ("nozzle_l_min", "duty", "advice"),
    [(2.25, 0.5, None), (1.0, 1.0, "below 3.2 km/h"), (20, 0.2, "above 12.8 km/h")],
)
def test_duty_follows_flow_and_alerts_at_limits(nozzle_l_min, duty, advice):
    drive = RowPass(
        lambda _: CLEAN, duration_s=3, sections=create_sections(nozzle_l_min=nozzle_l_min)
    )
    assert drive.get_command(2.5).sections[0].duty == duty
    assert advice in drive.alerts[0].message if advice else not drive.alerts


@pytest.mark.parametrize(
    ("flow", "master", "run", "until_s", "alerted"),
    [
        (1.7, True, "run", 9, []),
        (0.0, False, "run", 9, []),
        (0.9, True, "run", 9, ["applied_differs"]),
        (1.7, True, "older", 9, ["applied_differs"]),
        (1.7, True, "run", 1, ["applied_silent"]),
    ],
)
def test_flow_mismatch_or_silence_alerts(flow, master, run, until_s, alerted):
    controller = Controller(create_example_config(), "run", "uniform")
    alerts = []
    for at_s in np.arange(0, 4, 0.1).tolist():
        tick = controller.tick(at_s)
        alerts += tick.alerts
        if at_s < until_s:
            controller.handle_event(
                AppliedReport(at_s, run, tick.command.seq, master, {"top": flow})
            )
    assert [alert.kind for alert in alerts] == alerted


def test_observer_sends_no_command_in_auto():
    assert RowPass(create_row(5, 8, GAP), duration_s=3, rates=None).commands == []


STEPS = st.lists(
    st.tuples(
        st.floats(0, 0.3),
        st.one_of(
            st.tuples(st.just("speed"), st.one_of(st.floats(-4, 14), st.floats())),
            st.tuples(st.just("mode"), st.sampled_from(["auto", "auto", "uniform", "off"])),
            st.tuples(st.just("fault"), st.just("dark")),
            st.tuples(st.floats(0, 1), st.sampled_from([CLEAN, GAP, MILD, BAD, VIRUS, UNCERTAIN])),
        ),
    ),
    min_size=30,
    max_size=120,
)


@given(STEPS, st.sampled_from(["pwm", "regulator"]), st.booleans())
def test_invariants_hold_for_any_event_order(steps, kind, has_gaps):
    config = create_example_config(speed=MEASURED, machine={"kind": kind, "regulator_lag_s": 0.3})
    controller = Controller(config, "run")
    now_s = 0.0
    commands = []
    gap_frame_count = 0
    for wait_s, (event_kind, value) in steps:
        now_s += wait_s
        if isinstance(event_kind, float):
            value = CLEAN if value == GAP and not has_gaps else value
            gap_frame_count += value == GAP
            evidence = np.full((2, 20, 4), value, np.float32)
            controller.handle_event(FrameEvidence(now_s, "left", now_s - event_kind, evidence))
        elif event_kind == "fault":
            controller.handle_event(CameraFault(now_s, "left", value))
        else:
            controller.handle_event(
                {"speed": SpeedReading, "mode": ModeChanged}[event_kind](now_s, value)
            )
        tick = controller.tick(now_s, force=True)
        assert now_s < tick.next_s <= now_s + 0.1
        commands.append(tick.command)
        for point in tick.command.sections:
            assert point.on == (point.reason not in ("off", "standstill", "no_canopy"))
            assert (point.reason == "off") == (controller.mode == "off")
            assert point.reason != "no_canopy" or gap_frame_count >= 2
            assert point.rate_l_ha <= 400
            assert point.rate_l_ha >= (200 if point.reason == "clean" else 300) * point.on
            expected = point.rate_l_ha * tick.command.kmh * 0.625 / 600
            assert point.flow_l_min == pytest.approx(expected, abs=0.005)
    assert [command.seq for command in commands] == list(range(len(steps)))


@given(
    st.lists(st.tuples(st.integers(1, 15), st.sampled_from([CLEAN, GAP, MILD, BAD])), min_size=8)
)
def test_foliage_is_sprayed_and_dwell_holds_on_any_row(parts):
    cells = [evidence for length, evidence in parts for _ in range(length)]
    row = lambda position_m: cells[int(position_m * 10) % len(cells)]  # noqa: E731
    drive = RowPass(row, duration_s=5, sections=create_sections())
    for at_m in np.arange(0.15, 7, 0.1):
        assert drive.get_dose(at_m)[1] >= {GAP: 0, CLEAN: 200}.get(row(at_m), 300)
    changes = [
        next(run)
        for _, run in groupby(drive.commands, lambda command: command.sections[0].rate_l_ha)
    ]
    for before, after in pairwise(changes):
        if after.sections[0].rate_l_ha < before.sections[0].rate_l_ha:
            assert after.sent_ms - before.sent_ms >= 199
