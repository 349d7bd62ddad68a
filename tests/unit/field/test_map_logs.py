"""How `write_maps` treats dates, copies, damage and several machines."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from support.map_files import TaskData, read_stretches
from support.synthetic_logs import create_machine_config, generate_drive_entries, write_log

from edge.control.commands import Command
from edge.control.events import JobChanged, SpeedReading
from edge.errors import EdgeError
from edge.field.entries import IdleTick, WallClockEntry
from edge.field.maps import runs
from edge.field.maps.record import build_spray_record
from edge.field.maps.writing import write_maps

FIXTURES = Path(__file__).parents[2] / "fixtures"
UNIFORM = create_machine_config(rates={"base_l_ha": 300})
UNIFORM_L_PER_S = 1.5 * 300 * 1.25 / 10_000


@pytest.fixture(scope="module")
def uniform_entries():
    return list(generate_drive_entries(UNIFORM, 20))


def map_directory(directory, **options):
    return write_maps([directory], directory / "out", **options)[0]


def read_record(directory):
    return build_spray_record(runs.read_passes([directory], 2.0)[0], None, {})


def write_run(path, config, entries, run_id):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(write_log(path, config, entries))) as database, database:
        database.execute("UPDATE run SET value = ? WHERE key = 'run'", [run_id])


def test_reported_flow_counts_except_while_the_master_switch_is_off(tmp_path):
    write_log(
        tmp_path / "1.sqlite", UNIFORM, generate_drive_entries(UNIFORM, 20, master_off=(10, 20))
    )
    [record] = read_record(tmp_path)
    assert record["litres"] == pytest.approx(0.9 * UNIFORM_L_PER_S * 20 / 1.5, rel=0.03)
    assert record["area_ha"] == pytest.approx(20 * 1.25 / 10_000, rel=0.03)
    assert record["basis"].endswith("reported")


def test_log_without_fixes_or_clock_gives_report_and_csv(tmp_path):
    log = write_log(
        tmp_path / "1.sqlite", UNIFORM, generate_drive_entries(UNIFORM, 8, gnss=False), date=None
    )
    [record], paths = write_maps([log], tmp_path / "out")
    assert (record["date"], record["start_time"]) == ("date unknown", None)
    assert [path.name for path in paths] == ["report.html", "stretches.csv"]
    assert "the maps run along distance" in paths[0].read_text()


def test_existing_output_is_not_overwritten(tmp_path):
    (tmp_path / "stretches.csv").touch()
    with pytest.raises(EdgeError, match="exists already"):
        write_maps([], tmp_path)


def test_version_1_log_maps(tmp_path):
    entries = [
        row for row in generate_drive_entries(UNIFORM, 12) if not isinstance(row[1], IdleTick)
    ]
    write_log(tmp_path / "1.sqlite", UNIFORM, entries, date=None, version=1)
    map_directory(tmp_path)
    assert len(json.loads((tmp_path / "out/stretches.geojson").read_text())["features"]) == 2 * 9


def test_key_order_and_spacing_of_a_command_do_not_matter(tmp_path, uniform_entries):
    def reformat_entry(at_s, entry):
        if not isinstance(entry, Command):
            return at_s, entry
        fields = dict(reversed(json.loads(entry.to_json()).items()))
        return at_s, "Command", json.dumps(fields, indent=1), None

    write_log(tmp_path / "1.sqlite", UNIFORM, [reformat_entry(*row) for row in uniform_entries])
    assert read_record(tmp_path)[0]["litres"] == pytest.approx(20 * UNIFORM_L_PER_S, rel=0.02)


@pytest.mark.parametrize("copy_name", ["0-copy.sqlite", "2-copy.sqlite"])
def test_mid_run_copy_does_not_hide_the_full_log(tmp_path, uniform_entries, copy_name):
    write_log(tmp_path / "1.sqlite", UNIFORM, uniform_entries)
    write_log(tmp_path / copy_name, UNIFORM, [row for row in uniform_entries if row[0] < 5])
    [record] = read_record(tmp_path)
    assert record["litres"] == pytest.approx(20 * UNIFORM_L_PER_S, rel=0.02)


def test_run_over_midnight_is_booked_on_both_dates(tmp_path, uniform_entries):
    clock = WallClockEntry(0, "2026-06-01T23:59:55+02:00")
    write_log(tmp_path / "1.sqlite", UNIFORM, [(0, clock), *uniform_entries], date=None)
    first, second = read_record(tmp_path)
    assert first["date"] == "2026-06-01"
    assert second["start_time"] == "2026-06-02T00:00:00+02:00"
    expected_l = [5 * UNIFORM_L_PER_S, 15 * UNIFORM_L_PER_S]
    assert [first["litres"], second["litres"]] == pytest.approx(expected_l, abs=0.015)


def test_corrected_clock_dates_the_whole_run(tmp_path, uniform_entries):
    clocks = [
        WallClockEntry(0, "2026-05-20T17:00:00+02:00"),
        WallClockEntry(4, "2026-06-01T08:00:04+02:00"),
    ]
    entries = sorted(
        [*uniform_entries, *((clock.at_s, clock) for clock in clocks)], key=lambda row: row[0]
    )
    write_log(tmp_path / "1.sqlite", UNIFORM, entries, date=None)
    [record] = read_record(tmp_path)
    assert record["start_time"] == "2026-06-01T08:00:00+02:00"


def test_job_change_splits_the_litres_at_its_time(tmp_path):
    config = create_machine_config(
        rates={"base_l_ha": 300}, jobs=[{"name": "b", "rates": {"base_l_ha": 150}}]
    )
    write_log(
        tmp_path / "1.sqlite",
        config,
        generate_drive_entries(config, 12, events=[JobChanged(6.0, "b")]),
    )
    litres = {line["job"]: line["litres"] for line in read_record(tmp_path)}
    assert litres == pytest.approx({"": 6 * UNIFORM_L_PER_S, "b": 3 * UNIFORM_L_PER_S}, abs=0.01)


@pytest.mark.parametrize("end_s", [12.06, 12.3, 12.45])
@pytest.mark.parametrize("master_off", [None, (0, 0)], ids=["commanded", "reported"])
def test_last_stretch_has_the_rate_that_was_applied(tmp_path, end_s, master_off):
    section = {"name": "a", "camera": "left", "width_m": 2, "lag_s": 0.2}
    config = create_machine_config(rates={"base_l_ha": 300}, sections=[section])
    write_log(
        tmp_path / "1.sqlite", config, generate_drive_entries(config, end_s, master_off=master_off)
    )
    [pass_], _ = runs.read_passes([tmp_path], 2.0)
    rate_l_ha = pass_.stretches.rate_l_ha[0, -1]
    assert rate_l_ha == pytest.approx(270 if master_off else 300, abs=0.5)


def test_short_later_drive_replaces_only_the_cells_that_it_saw(tmp_path):
    config = create_machine_config()
    write_log(
        tmp_path / "1.sqlite", config, generate_drive_entries(config, 19, diseased_span_m=(4, 26))
    )
    later = generate_drive_entries(config, 10, diseased_span_m=(0, 0), camera_fault_span_m=(9, 100))
    write_log(tmp_path / "2.sqlite", config, later, "2026-06-02")
    map_directory(tmp_path)
    prescription = TaskData(tmp_path / "out")
    rates_l_ha = [prescription.get_rate_l_ha(-1.25, north_m) for north_m in (5, 13, 23)]
    assert rates_l_ha == pytest.approx([300, 390, 390], abs=10.1)  # seen, driven unseen, not driven


@pytest.mark.parametrize("kept_fraction", [0.3, 0.5, 0.77])
def test_truncated_log_is_mapped_up_to_the_damage(tmp_path, uniform_entries, kept_fraction):
    path = write_log(tmp_path / "1.sqlite", UNIFORM, uniform_entries, date=None)
    path.write_bytes(path.read_bytes()[: round(kept_fraction * path.stat().st_size)])
    [pass_], [warning] = runs.read_passes([path], 2.0)
    read_s = pass_.stretches.edges_m[-1] / 1.5
    # The schema takes the first pages of the file, as much as 1.5 s of entries.
    assert 20 * kept_fraction - 1.5 < read_s < 20 * kept_fraction
    assert pass_.application.used_l == pytest.approx(read_s * UNIFORM_L_PER_S, abs=0.005)
    assert "1.sqlite: truncated or damaged" in warning


def test_unreadable_log_is_named_and_the_others_are_mapped(tmp_path, uniform_entries, caplog):
    (tmp_path / "1.sqlite").write_bytes(b"x" * 5000)
    write_log(tmp_path / "2.sqlite", UNIFORM, uniform_entries)
    assert len(map_directory(tmp_path)) == 1
    assert "1.sqlite: not a field log" in caplog.text
    assert "1.sqlite: not a field log" in (tmp_path / "out/report.html").read_text()


def test_only_unreadable_logs_is_an_error(tmp_path):
    (tmp_path / "1.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(EdgeError, match="not a field log"):
        map_directory(tmp_path)


@pytest.mark.parametrize(
    ("devices", "expected"), [("ab", ["a", "b"]), ("aa", ["a (0/logs)", "a (1/logs)"])]
)
def test_machines_in_subdirectories_are_kept_apart(tmp_path, uniform_entries, devices, expected):
    for index, device in enumerate(devices):
        config = UNIFORM.model_copy(update={"device": device})
        write_run(tmp_path / f"{index}/logs/000001.sqlite", config, uniform_entries, str(index))
    assert [line["machine"] for line in map_directory(tmp_path)] == expected
    assert sorted({row["machine"] for row in read_stretches(tmp_path / "out")}) == expected


def test_distant_fields_get_a_grid_each_from_worker_processes(
    tmp_path, uniform_entries, monkeypatch
):
    monkeypatch.setattr(runs, "MIN_PARALLEL_BYTES", 0)
    moved = [
        (at_s, replace(entry, lat=entry.lat + 0.2) if isinstance(entry, SpeedReading) else entry)
        for at_s, entry in uniform_entries
    ]
    write_run(tmp_path / "1.sqlite", UNIFORM, uniform_entries, "near")
    write_run(tmp_path / "2.sqlite", UNIFORM, moved, "far")
    map_directory(tmp_path)
    sizes = [TaskData(tmp_path / "out", index).rates_l_ha.size for index in (0, 1)]
    assert max(sizes) < 100


def test_weather_for_a_date_that_was_not_driven_is_rejected(tmp_path, uniform_entries):
    write_log(tmp_path / "1.sqlite", UNIFORM, uniform_entries)
    with pytest.raises(EdgeError, match="the logs cover 2026-06-01"):
        map_directory(tmp_path, weather={"2026-06-02": "calm"})


@pytest.mark.parametrize(
    ("release", "litres", "severity_pct"), [("0.1.0", 0.24, "18.9"), ("0.2.0", 0.22, "20.9")]
)
def test_log_of_an_earlier_release_keeps_its_figures(tmp_path, release, litres, severity_pct):
    """The expected values are what `edge map` 0.2.0 gave for these logs."""
    [record], _ = write_maps([FIXTURES / release / "drive/logs"], tmp_path)
    assert (record["litres"], record["basis"]) == (litres, "reported")
    assert read_stretches(tmp_path)[3]["severity_pct"] == severity_pct
