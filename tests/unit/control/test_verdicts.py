"""How the second stage's verdicts change the commands."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.class_evidence import create_verdict
from support.row_pass import BAD, CLEAN, GAP, MILD, RATES, UNCERTAIN, RowPass, create_row

from edge.control.events import SpeedReading

CAPTURED_S = 2.0  # the view is then 4.5 to 5.5 m
SPOT_RATES = {"base_l_ha": 300, "max_l_ha": 400, "spot_spraying": True}


def drive_with_verdict(first_stage, at_s=2.4, rates=RATES, **verdict):
    events = [create_verdict(at_s, CAPTURED_S, **verdict)]
    return RowPass(create_row(4.5, 5.5, first_stage), duration_s=4, events=events, rates=rates)


@pytest.mark.parametrize(
    ("first_stage", "verdict", "expected"),
    [
        (BAD, {}, ("clean", 200)),
        (UNCERTAIN, {}, ("clean", 200)),
        (CLEAN, {"area": 0.3, "blight": 1}, ("disease", 400)),
        (UNCERTAIN, {"area": 0.02, "blight": 0.5, "mold": 0.5}, ("disease", 320)),
        (BAD, {"area": 0.02, "blight": 1}, ("disease", 320)),
        (BAD, {"area": 0.3, "virus": 1}, ("unsure", 300)),
        (BAD, {"examined": 0.8}, ("disease", 360)),
        (BAD, {"uncertain": 1}, ("disease", 400)),
        (BAD, {"area": 0.5, "blight": 0.5, "virus": 0.5}, ("disease", 400)),
        (BAD, {"examined": np.nan}, ("disease", 400)),
    ],
)
def test_verdict_replaces_the_evidence_that_it_covers(first_stage, verdict, expected):
    assert drive_with_verdict(first_stage, **verdict).get_dose(5) == expected


def test_verdict_of_untreated_disease_alerts_with_its_name():
    drive = drive_with_verdict(CLEAN, area=0.3, virus=1)
    assert "top sees virus" in drive.alerts[0].message


def test_cleared_disease_gets_base_rate_with_spot_spraying():
    drive = drive_with_verdict(BAD, rates=SPOT_RATES)
    assert [drive.get_dose(at_m)[1] for at_m in (4.1, 4.25, 5, 5.75)] == [0, 300, 300, 300]


def test_late_verdict_changes_no_command():
    row = create_row(4.5, 5.5, BAD)
    late, missing = (
        RowPass(row, duration_s=5, events=events)
        for events in ([create_verdict(4.2, CAPTURED_S)], [])
    )
    positions_m = np.arange(0.15, 7, 0.1)
    assert list(map(late.get_dose, positions_m)) == list(map(missing.get_dose, positions_m))


def test_verdict_from_before_a_turn_is_ignored():
    turn = [SpeedReading(2.01, 5.4, 0), SpeedReading(2.03, 5.4, 90)]
    events = [*turn, create_verdict(2.4, CAPTURED_S)]
    drive = RowPass(lambda _: BAD, duration_s=4, events=events, speed={"source": "mqtt"})
    assert drive.get_dose(5.1) == ("disease", 400)


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([CLEAN, GAP, GAP, MILD, BAD, UNCERTAIN]), min_size=5, max_size=5),
    st.lists(st.tuples(st.floats(0, 1.5), st.sampled_from([0, 0.01, 0.3])), min_size=1, max_size=4),
    st.sampled_from([RATES, SPOT_RATES]),
)
def test_verdict_never_shuts_a_section(parts, verdicts, rates):
    def get_row_evidence(at_m):
        return CLEAN if at_m < 2.5 else parts[int((at_m - 2.5) / 0.6) % len(parts)]

    events = [create_verdict(at_s + 0.2, at_s, area, blight=1) for at_s, area in verdicts]
    refined, unrefined = (
        RowPass(get_row_evidence, duration_s=3.5, events=run_events, rates=rates)
        for run_events in (events, [])
    )
    dry_positions_m = [at_m for at_m in np.arange(0.15, 5, 0.1) if not refined.get_dose(at_m)[1]]
    assert not any(unrefined.get_dose(at_m)[1] for at_m in dry_positions_m)
