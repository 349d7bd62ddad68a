"""What earlier releases stored must open unchanged."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from edge.config import read_config
from edge.control import events
from edge.errors import EdgeError
from edge.field import entries
from edge.field.control_changes import GAP_EVIDENCE
from edge.field.maps.writing import write_maps
from edge.field.operator_state import OperatorState, load_operator_state
from edge.field.recorded import open_log
from edge.field.replay import WhatIf, replay
from edge.web.tank import TankLevelTracker

FIXTURES = Path(__file__).parents[2] / "fixtures"
RELEASES = ["0.1.0", "0.2.0", "0.3.0"]


def get_log_path(release):
    return FIXTURES / release / "drive/logs/000001.sqlite"


@pytest.mark.parametrize("release", RELEASES)
def test_released_log_replays_exactly(release):
    with open_log(get_log_path(release)) as log:
        comparison = replay(log, WhatIf())
        reasons = {command.sections[0].reason for _, command in log.iter_entries("Command")}
    assert comparison.differing == 0
    assert comparison.logged > 100
    assert {"no_canopy", "disease", "uniform"} <= reasons


def test_released_log_that_differs_names_the_change_of_control():
    with open_log(FIXTURES / "0.2.0/drive/starts_in_gap.sqlite") as log:
        comparison = replay(log, WhatIf())
    assert comparison.explanations == [GAP_EVIDENCE]
    assert comparison.replayed_l > comparison.logged_l


@pytest.mark.parametrize("release", RELEASES)
def test_released_log_maps(release, tmp_path):
    write_maps([get_log_path(release)], tmp_path / "map")
    assert "Copper" in (tmp_path / "map/report.html").read_text()


def test_released_rows_keep_their_keys_when_written_again():
    with open_log(get_log_path("0.2.0")) as log:
        for row in log.select_columns("at_s, kind, fields, evidence", *entries.KINDS):
            at_s, kind, text, evidence = entries.to_row(row[0], entries.from_row(*row))
            assert at_s == row[0]
            assert kind == row[1]
            assert evidence == row[3]
            assert json.loads(row[2]).items() <= json.loads(text).items()


@pytest.mark.parametrize(
    ("entry", "kind", "fields"),
    [
        (events.JobChanged(1, "north"), "JobChoice", {"job": "north"}),
        (events.PulseRequest(1, "top"), "Pulse", {"section": "top"}),
        (events.CameraFault(1, "a", "dark"), "CameraFault", {"camera": "a", "cause": "dark"}),
        (entries.BundleSwap(1, "ab"), "BundleSwap", {"sha256": "ab"}),
        (entries.OperatorFlag(1), "Flag", {}),
        (
            entries.FrameEntry(1, "a", 0.5, "v.mjpeg", 7, 9),
            "Frame",
            {"camera": "a", "captured_s": 0.5, "file": "v.mjpeg", "start": 7, "length": 9},
        ),
    ],
)
def test_entry_has_pinned_stored_form(entry, kind, fields):
    assert entries.to_row(1, entry) == (1, kind, json.dumps(fields), None)
    assert entries.from_row(1, kind, json.dumps(fields), None) == entry


def test_frame_evidence_round_trips_its_view_checks():
    frame = events.FrameEvidence(1, "a", 0.5, np.ones((1, 2, 4)), (None,), ("static",), True)
    restored = entries.from_row(*entries.to_row(1, frame))
    assert (restored.view_faults, restored.is_scene_cut) == (("static",), True)


def test_every_entry_type_has_a_kind():
    stored_types = {layout.entry_type for layout in entries.KINDS.values()}
    assert stored_types == set(get_args(entries.Entry))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("SET kind = 'Glimpse'", "unknown kind of log entry 'Glimpse'"),
        ("SET fields = '{\"lens\": 1}'", "damaged Sighting entry"),
    ],
)
def test_unknown_or_damaged_entry_is_an_error(tmp_path, change, message):
    path = shutil.copy(get_log_path("0.2.0"), tmp_path / "1.sqlite")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"UPDATE entries {change} WHERE kind = 'Sighting'")
    with pytest.raises(EdgeError, match=message), open_log(path) as log:
        replay(log, WhatIf())


@pytest.mark.parametrize(
    ("release", "job"), [("0.1.0", None), ("0.2.0", "North block"), ("0.3.0", "North block")]
)
def test_released_config_and_mode_file_load(release, job, tmp_path):
    shutil.copytree(FIXTURES / release / "drive", tmp_path / "drive")
    config = read_config(tmp_path / "drive/sprayer.toml")
    assert (config.rates.base_l_ha, config.disease_pct) == (300, 2)
    assert load_operator_state(config) == OperatorState("uniform", job)


def test_released_tank_file_keeps_its_level():
    config = read_config(FIXTURES / "0.3.0/drive/sprayer.toml")
    assert TankLevelTracker(config, "later").get_level_l(used_l=50) == 700
