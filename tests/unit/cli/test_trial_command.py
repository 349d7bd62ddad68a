import csv

import pytest
from PIL import Image
from support.processes import parse_json_lines
from support.trial_tables import write_leaf_scores
from typer.testing import CliRunner

import edge
from edge.cli import build_app
from edge.errors import EdgeError


@pytest.fixture
def run_trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_leaf_scores(tmp_path / "scores.csv", {"2025-06-01": 0.4, "2025-06-15": 1})
    path.write_text(path.read_text().replace("copper", "=Cu_50% $x^$|"))

    def run(*options):
        arguments = ["trial", "scores.csv", "--control", "untreated", *options]
        return CliRunner().invoke(build_app("trial"), arguments, catch_exceptions=False).stdout

    return run


def test_json_has_one_line_for_each_treatment(run_trial):
    rows = parse_json_lines(run_trial("--json"))
    assert [row["mean_severity_pct"] for row in rows] == [41, 12, 31]
    assert [row["tukey_group"] for row in rows] == ["a", "c", "b"]


def test_report_shows_means_and_the_analysis_of_variance(run_trial):
    report = run_trial()
    assert "41.0 ± 2.1 a" in report
    assert "F(2, 6)" in " ".join(report.split())
    assert "Shapiro-Wilk" in report


def test_csv_records_provenance_and_escapes_formulas(run_trial):
    row = list(csv.DictReader(run_trial("--csv").splitlines()))[1]
    assert row["treatment"].startswith("'=Cu")
    assert (row["edge_version"], row["scale"]) == (edge.__version__, "gbt")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("t.md", r"| =Cu\_50% \$x^\$\| |"),
        ("t.tex", r"=Cu\_50\% \$x\textasciicircum{}\$\textbar{} &"),
    ],
)
def test_paper_table_keeps_names_as_text(run_trial, tmp_path, name, expected):
    run_trial("--table", name)
    assert expected in (tmp_path / name).read_text()


def test_figures_are_drawn_at_print_resolution(run_trial, tmp_path):
    run_trial("--figure", "figure.png", "--residuals", "residuals.svg")
    with Image.open(tmp_path / "figure.png") as figure:
        assert round(figure.info["dpi"][0]) == 300
    assert "Shapiro-Wilk" in (tmp_path / "residuals.svg").read_text()


def test_plot_means_give_the_same_analysis(run_trial, tmp_path):
    expected = parse_json_lines(run_trial("--json", "--plot-means", "plots.csv"))
    actual = edge.analyse_trial(tmp_path / "plots.csv", control="untreated")
    assert [row["audpc"] for row in actual] == [row["audpc"] for row in expected]


def test_input_is_never_overwritten(run_trial):
    with pytest.raises(EdgeError, match="is the input"):
        run_trial("--table", "scores.csv")
