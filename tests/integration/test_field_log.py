import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support.colour_model import get_colour_bundle, write_daemon_config
from support.processes import (
    parse_json_lines,
    run_edge,
    start_daemon,
    subscribe_to_feed,
    wait_until,
)
from support.synthetic_logs import create_machine_config, generate_drive_entries, write_log

from edge.config import read_config
from edge.errors import EdgeError
from edge.field import log as log_module
from edge.field.entries import IdleTick
from edge.field.log import FieldLog
from edge.field.operator_state import load_operator_state
from edge.field.recorded import open_log
from edge.field.replay import WhatIf, replay
from edge.simulation.example import create_example_config


def test_daemon_log_replays_exactly_and_answers_what_if(tmp_path, row, mosquitto):
    row.write_video(tmp_path / "row.avi", 1.5)
    config = write_daemon_config(
        tmp_path, tmp_path / "row.avi", mosquitto.url, top="log = { video = true }"
    )
    with subscribe_to_feed(mosquitto.port) as get_messages:
        assert run_edge("run", "--config", config).returncode == 0
        log = tmp_path / "logs/000001.sqlite"
        replayed = run_edge("replay", log, "--json")
        wait_until(lambda: len(get_messages("command")) == len(replayed.stdout.splitlines()))
        assert parse_json_lines(replayed.stdout) == get_messages("command")
        assert replayed.returncode == 0
    with open_log(log) as field_log:
        higher_rates = replay(field_log, WhatIf(rates={"base_l_ha": 350, "clean_l_ha": 350}))
        reprocessed = replay(field_log, WhatIf(bundle=get_colour_bundle()))
        photos = [photo for _, photo in field_log.iter_entries("Photo")]
        assert all(field_log.find_file(photo.file) for photo in photos)
    assert higher_rates.replayed_l > 1.1 * higher_rates.logged_l
    assert reprocessed.frames_missing == 0
    assert reprocessed.replayed_l == pytest.approx(reprocessed.logged_l, rel=0.1)
    assert "evidence" in {photo.reason for photo in photos}
    assert run_edge("map", log, "--out", tmp_path / "map").returncode == 0
    assert "data:image/jpeg" in (tmp_path / "map/report.html").read_text()
    shutil.rmtree(tmp_path / "logs/000001/video-1")
    assert (
        "needs the run's video" in run_edge("replay", log, "--bundle", get_colour_bundle()).stderr
    )


def test_replay_detects_change_in_control(tmp_path, monkeypatch):
    config = create_machine_config()
    log = write_log(
        tmp_path / "1.sqlite",
        config,
        generate_drive_entries(config, 25, camera_fault_span_m=(20, 24)),
    )
    with open_log(log) as field_log:
        assert replay(field_log, WhatIf()).differing == 0
        monkeypatch.setattr("edge.control.dosing.RATE_STEPS", 50)
        assert replay(field_log, WhatIf()).first_difference_s == pytest.approx(10 / 1.5, abs=0.5)


def test_killed_daemon_loses_under_one_second_of_log(tmp_path, long_video, mosquitto):
    with subscribe_to_feed(mosquitto.port) as get_messages:
        with start_daemon(write_daemon_config(tmp_path, long_video, mosquitto.url)):
            wait_until(lambda: len(get_messages("command")) > 45, 60)
        last_ms = get_messages("command")[-1]["sent_ms"]
    for path in (
        tmp_path / "logs/000001.sqlite",
        shutil.copy(tmp_path / "logs/000001.sqlite", tmp_path / "copy.sqlite"),
    ):
        with open_log(path) as field_log:
            assert last_ms - list(field_log.iter_entries("Command"))[-1][1].sent_ms < 1000
            assert replay(field_log, WhatIf()).differing == 0


def test_log_resumes_after_write_error(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "RETRY_INTERVAL_S", 0.05)
    (tmp_path / "logs").touch()
    with FieldLog(tmp_path / "logs", {}) as log:
        log.append_entry(1.0, IdleTick(1.0))
        assert "cannot be written" in wait_until(lambda: log.error)
        (tmp_path / "logs").unlink()
        wait_until(lambda: not log.error)
    with closing(sqlite3.connect(log.path)) as database:
        assert database.execute("SELECT at_s FROM entries").fetchall() == [(1.0,)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "not a field log"), (b"x" * 5000, "not a field log"), (None, "newer")],
)
def test_open_log_rejects_foreign_file(tmp_path, content, cause):
    path = write_log(tmp_path / "1.sqlite", create_machine_config(), [], version=9)
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(EdgeError, match=cause), open_log(path):
        pass


def test_version_1_mode_loads_and_missing_job_starts_off(tmp_path):
    config = create_example_config(log_dir=tmp_path)
    for saved, mode in (
        ({"version": 1, "mode": "uniform"}, "uniform"),
        ({"mode": "auto", "job": "x"}, "off"),
    ):
        (tmp_path / "example.mode.json").write_text(json.dumps(saved))
        assert load_operator_state(config).mode == mode


def test_config_rejects_infeasible_job(tmp_path):
    job = '[[jobs]]\nname = "a"\nrates = { base_l_ha = 100, max_l_ha = 300 }\n'
    job += "product = { dose_per_ha = 2, max_dose_per_ha = 3 }"
    with pytest.raises(EdgeError, match=r"job 'a': 300 L/ha gives 6"):
        read_config(write_daemon_config(tmp_path, "a.mp4", rates=job))
