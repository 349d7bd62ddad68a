import json

import cv2
from support.processes import run_edge
from support.synthetic_leaves import draw_vine_leaf
from support.tiny_bundles import SEGMENTER


def test_evaluate_reports_parts_intervals_and_figures(tmp_path):
    for index, spot_count in ((0, 0), (2, 6), (3, 12)):
        cv2.imwrite(str(tmp_path / f"IMG_{index}.JPG"), draw_vine_leaf(spot_count, index))
    scores = "file,severity,face,low_pct,high_pct\n"
    scores += "IMG_0,0,upper,,\nIMG_2,90,lower,1,95\nIMG_3,15,lower,,\n"
    (tmp_path / "scores.csv").write_text(scores)
    options = ("--by", "face", "--plots", "plots", "--json", "--bundle", SEGMENTER)
    result = run_edge("evaluate", "scores.csv", *options, cwd=tmp_path)
    whole, lower, upper = map(json.loads, result.stdout.splitlines())
    assert [part["photos"] for part in (whole, lower, upper)] == [3, 2, 1]
    assert whole["grade_in_range_pct"] > whole["exact_grade_pct"]
    assert whole["intervals"]["severity_error_pts"][1] > whole["severity_error_pts"]
    assert sum(map(sum, whole["confusion"])) == 3
    assert {path.stem for path in (tmp_path / "plots").iterdir()} == {
        "agreement",
        "confusion",
        "mistakes",
    }
