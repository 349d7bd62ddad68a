"""Logs with evidence by class and verdicts: their stored form, replay and maps."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from support.class_evidence import CLASSES, create_class_evidence, create_verdict
from support.processes import write_config
from support.synthetic_logs import write_log

from edge.control.controller import Controller
from edge.control.events import JobChanged
from edge.errors import EdgeError
from edge.field.entries import IdleTick, from_row, to_row
from edge.field.maps.evidence import measure_canopy
from edge.field.maps.timeline import TimeSeries
from edge.field.recorded import open_log
from edge.field.replay import WhatIf, replay
from edge.simulation.example import create_example_config

JOBS = [{"name": "virus", "product": {"treats": ["virus"]}}]


def write_blight_log(path, *events):
    """Drive 9 m past foliage that has 20% blight from 4 m on, with `events` as well."""
    config = create_example_config(jobs=JOBS)
    controller = Controller(config, "made-up")
    entries = []
    for at_s in (np.arange(120) / 20).tolist():
        slices_m = 1.5 * at_s + 1.5 + (np.arange(20) + 0.5) / 20
        frame = create_class_evidence(at_s, at_s, 0.1 * (slices_m >= 4), blight=1)
        for event in [frame, *(event for event in events if event.at_s == at_s)]:
            controller.handle_event(event)
            entries.append((at_s, event))
        entries.append((at_s, controller.tick(at_s).command or IdleTick(at_s)))
    write_log(path, config, entries, version=3)
    with closing(sqlite3.connect(path)) as database, database:
        metadata = {"class_names": CLASSES.names, "default_treats": CLASSES.default_treats}
        rows = [(key, json.dumps(value)) for key, value in metadata.items()]
        database.executemany("INSERT INTO run VALUES (?, ?)", rows)
    return path


def measure_severities_pct(path):
    """Return the first section's total and treatable severity, for each metre from 2.5 m."""
    distance_m = TimeSeries(np.array([0.0, 10]), np.array([0.0, 15]))
    with open_log(path) as log:
        canopy = measure_canopy(log, distance_m, np.arange(2.5, 9))
    return canopy.severity_pct[0], canopy.treatable_pct[0]


def test_class_evidence_has_pinned_stored_form():
    areas = np.zeros((2, 20))
    areas[1, 2] = 0.25
    event = create_class_evidence(1, 0.5, areas, mold=0.2, virus=0.8)
    _, kind, text, blob = to_row(1, event)
    classes = {"names": ["blight", "mold", "virus"], "default_treats": [0, 1], "count": 4}
    assert kind == "ClassEvidence"
    assert json.loads(text) == (
        {
            "camera": "left",
            "captured_s": 0.5,
            "view_faults": [],
            "scene_cut": False,
            "evidence": [2, 20, 2],
            "classes": classes | {"confidence": 0.6},
        }
    )
    assert blob.hex() == "00380000" * 40 + "1600" + "0034" + "0033cc"


@pytest.mark.parametrize("event", [create_class_evidence(1, 0), create_verdict(1, 0, 0.2, mold=1)])
def test_row_round_trips(event):
    row = to_row(1, event)
    assert to_row(1, from_row(*row)) == row


@pytest.mark.parametrize("suffix", [b"", b"\0", b"\xff" * 7])
def test_damaged_symptoms_are_an_error(suffix):
    at_s, kind, text, blob = to_row(1, create_class_evidence(1, 0, 0.1, mold=1))
    with pytest.raises(EdgeError, match="damaged ClassEvidence"):
        from_row(at_s, kind, text, blob[:160] + suffix)


def test_verdict_replays_exactly(tmp_path):
    with open_log(write_blight_log(tmp_path / "1.sqlite", create_verdict(3, 8 / 3))) as log:
        comparison = replay(log, WhatIf())
    with open_log(write_blight_log(tmp_path / "2.sqlite")) as log:
        assert replay(log, WhatIf()).replayed_l > comparison.replayed_l
    assert comparison.differing == 0


def test_another_product_needs_no_video(tmp_path):
    config_path = write_config(tmp_path, "a.mp4", top='product = { treats = ["virus"] }')
    commands = []
    with open_log(write_blight_log(tmp_path / "1.sqlite")) as log:
        comparison = replay(log, WhatIf(config_path), commands.append)
    assert comparison.replayed_l < comparison.logged_l
    assert (commands[-1].sections[0].reason, commands[-1].sections[0].rate_l_ha) == ("unsure", 300)


def test_product_with_unknown_disease_is_refused(tmp_path):
    config_path = write_config(tmp_path, "a.mp4", top='product = { treats = ["blite"] }')
    with (
        pytest.raises(EdgeError, match=r"names blite, but .* knew blight, mold, virus"),
        open_log(write_blight_log(tmp_path / "1.sqlite")) as log,
    ):
        replay(log, WhatIf(config_path))


def test_map_applies_the_product_of_each_job(tmp_path):
    path = write_blight_log(tmp_path / "1.sqlite", JobChanged(3, "virus"))
    total_pct, treatable_pct = measure_severities_pct(path)
    assert total_pct == pytest.approx([0, 10, 20, 20, 20, 20], abs=0.7)
    assert treatable_pct[[2, -1]] == pytest.approx([20, 0], abs=0.1)


def test_map_takes_verdicts_in_place_of_the_first_stage(tmp_path):
    confirmed = create_verdict(1, 2 / 3, 0.05, mold=1)
    cleared = create_verdict(3, 8 / 3, replaced=0.1)
    uncertain = create_verdict(4, 10 / 3, replaced=0.1, uncertain=1)
    path = write_blight_log(tmp_path / "1.sqlite", confirmed, cleared, uncertain)
    assert measure_severities_pct(path)[1] == pytest.approx([10, 10, 20, 0, 20, 20], abs=0.7)
