"""The simulator across a field."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tomlkit
from support.field_drives import create_field_config, create_ring, write_geojson
from support.processes import parse_json_lines, run_edge

from edge.field.geodata.loading import load_field_maps
from edge.simulation import scenarios
from edge.simulation.drive import simulate_drive
from edge.simulation.example import create_example_config
from edge.simulation.route import HEADLAND_M, plan_route
from edge.simulation.scenarios import build_conditions
from edge.simulation.scoring import score_drive
from edge.simulation.world import create_random_row

SECTIONS = [
    {"name": "fast", "camera": "left", "band": [0, 0.5], "share": 0.25, "lag_s": 0.02},
    {"name": "slow", "camera": "left", "band": [0.5, 1], "share": 0.25, "lag_s": 0.4},
]


@pytest.fixture
def boundary_path(tmp_path):
    rings = [create_ring(0, 0, 40, 20), create_ring(15, 12, 25, 18)]
    return write_geojson(tmp_path / "boundary.geojson", rings)


def simulate_field(field, scenario="field_line", **changes):
    config = create_field_config(field, sections=SECTIONS)
    route = plan_route(load_field_maps(config)[None], 500)
    conditions = replace(build_conditions(config, has_field=True)[scenario], **changes)
    row = create_random_row(np.random.default_rng(0), route.length_m)
    return simulate_drive(config, row, conditions, np.random.default_rng(1), route)


def test_every_line_holds_within_30_cm_at_7_5_kmh(boundary_path):
    drive = simulate_field({"boundary": boundary_path})
    score = score_drive(drive)
    assert drive.conditions.kmh == (7.5, 7.5)
    assert 0 < score["line_max_cm"] < 30
    assert (score["sprayed_outside_m"], score["dry_foliage_m"]) == (0, 0)
    for rates_l_ha in drive.rates_l_ha:  # the route passes through the hole
        switches_m = np.flatnonzero(np.diff(rates_l_ha > 0)) / 100 - HEADLAND_M
        assert switches_m == pytest.approx([0, 15, 25, 40], abs=0.3)


def test_score_detects_a_line_that_late_fixes_miss(boundary_path):
    score = score_drive(simulate_field({"boundary": boundary_path}, fix_latency_s=0.5))
    assert score["line_max_cm"] == pytest.approx(104, abs=12)  # 0.5 s at 7.5 km/h
    assert score["sprayed_outside_m"] > 1


def test_exclusion_without_a_boundary_is_crossed(tmp_path):
    path = write_geojson(tmp_path / "pond.geojson", [create_ring(0, 0, 10, 8)])
    drive = simulate_field({"exclusions": path})
    assert (drive.rates_l_ha[0] == 0).sum() / 100 == pytest.approx(10, abs=0.3)
    assert score_drive(drive)["line_max_cm"] < 30


def test_prescribed_rate_is_not_an_underdose(tmp_path):
    zones = [[create_ring(west_m, 0, west_m + 15, 20)] for west_m in (0, 15, 30)]
    rates = [{"rate": 150}, {"rate": 0}, {"rate": 250}]
    path = write_geojson(tmp_path / "rates.geojson", *zones, properties=rates)
    drive = simulate_field({"prescription": path})
    score = score_drive(drive)
    assert set(np.unique(drive.rates_l_ha)) == {0, 150, 250, 300}
    assert (score["underdosed_disease_pct"], score["dry_foliage_m"]) == (0, 0)
    assert score["line_max_cm"] < 30


def test_field_without_geometry_has_no_route():
    field_map = load_field_maps(create_field_config({"overlap_control": True}))[None]
    assert plan_route(field_map, 500) is None


def test_simulate_uses_the_field_of_a_job(tmp_path, boundary_path):
    jobs = [{"name": "North", "field": {"boundary": boundary_path}}]
    config = create_example_config(speed={"source": "gpsd"}, jobs=jobs)
    config_path = tmp_path / "edge.toml"
    config_path.write_text(tomlkit.dumps(json.loads(config.model_dump_json(exclude_unset=True))))
    options = ["--config", config_path, "--length-m", 30, "--json"]
    rows = parse_json_lines(run_edge("simulate", *options, "--job", "North").stdout)
    assert next(row for row in rows if row["scenario"] == "field_line")["line_max_cm"] < 30
    assert "its jobs: 'North'" in run_edge("simulate", *options, "--job", "South").stderr


def test_worker_processes_give_the_same_scores(monkeypatch):
    config = scenarios.create_example_machine()
    conditions = build_conditions(config, has_field=True)
    two_scenarios = {name: conditions[name] for name in ("exact", "field_line")}
    monkeypatch.setattr(scenarios, "build_conditions", lambda *_, **__: two_scenarios)
    scores = []
    for min_parallel_m in (0, 100):
        monkeypatch.setattr(scenarios, "MIN_PARALLEL_M", min_parallel_m)
        drives = scenarios.simulate_scenarios(config, 20, 0, scenarios.create_example_field())
        scores.append({name: score_drive(drive) for name, drive in drives.items()})
    assert scores[0] == scores[1]
