import re

import cv2
import numpy as np
import pytest
from support.processes import parse_json_lines, run_edge

from edge.simulation import scenarios
from edge.simulation.drive import DriveConditions, simulate_drive
from edge.simulation.example import create_example_config
from edge.simulation.scoring import score_drive
from edge.simulation.world import PerceptionErrorRates, create_random_row


def score_scenario(conditions, config=None, length_m=150):
    config = config or scenarios.create_example_machine()
    row = create_random_row(np.random.default_rng(0), length_m)
    return score_drive(simulate_drive(config, row, conditions, np.random.default_rng(1)))


def test_valve_edges_match_plan_better_than_timer():
    score = score_scenario(DriveConditions())
    assert score["edge_p99_cm"] < 2 < 10 < score["fixed_delay_p99_cm"]
    assert score["ideal_saved_pct"] - 5 < score["saved_pct"] <= score["ideal_saved_pct"]


@pytest.mark.parametrize(
    "fault", ["camera_lost", "speed_lost", "daemon_killed", "broker_frozen", "camera_knocked"]
)
@pytest.mark.parametrize("error", [-1, 1])
def test_no_foliage_is_dry_under_errors_and_one_fault(fault, error):
    conditions = DriveConditions(speed_error=0.05 * error, view_error=0.4 * error, fault=fault)
    assert score_scenario(conditions)["dry_foliage_m"] == 0


def test_score_detects_dry_and_underdosed_foliage():
    score = score_scenario(
        DriveConditions(error_rates=PerceptionErrorRates(missed_foliage=0.9, missed_disease=0.9))
    )
    assert score["dry_foliage_m"] > 1
    assert score["underdosed_disease_pct"] > 10


def test_regulator_never_underdoses_disease():
    config = create_example_config({"ahead_of_nozzles_m": 4}, machine={"kind": "regulator"})
    score = score_scenario(DriveConditions(kmh=(5.4, 5.4)), config)
    assert (score["underdosed_disease_pct"], score["dry_foliage_m"]) == (0, 0)
    assert score["saved_pct"] > 10


def test_simulate_scores_and_draws_every_scenario(tmp_path):
    completed = run_edge("simulate", "--length-m", 30, "--json", "--out", tmp_path / "rows.png")
    assert len(parse_json_lines(completed.stdout)) == 9
    assert cv2.imread(str(tmp_path / "rows.png")).std() > 20


def test_demo_prints_summary_and_writes_figure(tmp_path):
    completed = run_edge("demo", "--kmh", 7, cwd=tmp_path)
    assert completed.returncode == 0, completed.stderr
    assert all(
        reason in completed.stdout for reason in ("no_canopy", "disease", "other drawn rows")
    )
    assert 15 < int(re.search(r"(\d+)% saved", completed.stdout)[1]) < 60
    assert [path.name for path in tmp_path.iterdir()] == ["edge-demo.png"]


def test_demo_runs_on_image_directory(tmp_path, row):
    for index in range(6):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), cv2.transpose(row.render_view(0.3 * index)[0]))
    completed = run_edge(
        "demo", "--source", tmp_path, "--scene-moves", "up", "--out", tmp_path / ".png.png"
    )
    assert "6 frames seen" in completed.stdout
    assert "drawn" not in completed.stdout
