import pytest
from scipy import stats

from edge.errors import EdgeError
from edge.evaluation.metadata import MetadataTable
from edge.evaluation.scores import read_scores
from edge.evaluation.summaries import Grouping, summarize_diagnoses, summarize_grades

SHEET_ROWS = "s.png,1,a,east\ns.png,2,b,east\ns.png,3,c,east\n"


def load_meta(tmp_path, text):
    (tmp_path / "meta.csv").write_text(text)
    return MetadataTable(tmp_path / "meta.csv")


def join_column(meta, column, leaf_count=1, path="s.png", **keys):
    results = [
        {"path": path, "status": "ok", "leaf": index + 1, **keys} for index in range(leaf_count)
    ]
    return [row[column] for row in meta.join_rows(results)]


@pytest.mark.parametrize("column", ["leaf", "Disc", "leaf number", "well"])
def test_sheet_rows_are_joined_by_number_or_order(tmp_path, column):
    meta = load_meta(tmp_path, f"image_name,{column},treatment,site\n{SHEET_ROWS}")
    assert join_column(meta, "treatment", 3) == ["a", "b", "c"]


@pytest.mark.parametrize("leaf_count", [1, 2, 4])
def test_sheet_with_another_leaf_count_gets_only_shared_columns(tmp_path, leaf_count):
    meta = load_meta(tmp_path, f"file,leaf,treatment,site\n{SHEET_ROWS}")
    assert join_column(meta, "treatment", leaf_count) == [None] * leaf_count
    assert join_column(meta, "site", leaf_count) == ["east"] * leaf_count
    assert f"{leaf_count} leaves were found" in meta.mismatches[0]


@pytest.mark.parametrize(("leaf", "expected"), [("", ["a", "a"]), ("2", [None, "a"])])
def test_only_row_applies_to_the_leaves_that_it_names(tmp_path, leaf, expected):
    meta = load_meta(tmp_path, f"file,leaf,treatment\ns.png,{leaf},a\n")
    assert join_column(meta, "treatment", 2) == expected


def test_tiff_pages_are_joined_by_page(tmp_path):
    meta = load_meta(tmp_path, "file,page,treatment\ns.png,1,a\ns.png,2,b\n")
    assert join_column(meta, "treatment", page=2) == ["b"]


def test_path_from_another_computer_matches_by_its_end(tmp_path):
    meta = load_meta(tmp_path, "file,plot\nD:\\x\\mon\\a.jpg,1\nD:\\x\\tue\\a.jpg,2\n")
    assert join_column(meta, "plot", path="photos/tue/a.jpg") == ["2"]


def test_name_that_fits_two_photos_is_refused(tmp_path):
    meta = load_meta(tmp_path, "file,plot\na.jpg,1\n")
    assert meta.find_row("monday/a.jpg")["plot"] == "1"
    with pytest.raises(EdgeError, match="could be monday"):
        meta.find_row("tuesday/a.jpg")


def test_scores_of_several_discs_are_numbered_including_unscored(tmp_path):
    (tmp_path / "scores.csv").write_text("image_name,severity\nd.jpg,5\nd.jpg,NA\nd.jpg,40\n")
    scores = read_scores(tmp_path / "scores.csv")
    assert [(score.leaf, score.severity_pct, score.leaf_count) for score in scores] == [
        (1, 5, 3),
        (3, 40, 3),
    ]


def create_leaf_rows(severities_by_plot):
    return [
        {"treatment": "a", "plot": plot, "status": "ok", "severity_pct": severity_pct}
        for plot, severities_pct in severities_by_plot.items()
        for severity_pct in severities_pct
    ]


def test_summary_by_treatment_uses_plots_as_units():
    rows = create_leaf_rows({"1": [0, 20, 10, 10], "2": [30, 10], "3": [24]})
    [summary] = summarize_grades(rows, Grouping(["treatment"], ["treatment", "plot"]), 1)
    assert (summary["plots"], summary["mean_severity_pct"]) == (3, 18)
    assert summary["severity_se"] == round(stats.sem([10, 20, 24]), 2)


@pytest.mark.parametrize(("keys", "expected"), [(["treatment"], None), (["treatment", "plot"], 10)])
def test_one_plot_has_an_error_only_in_a_summary_by_plot(keys, expected):
    rows = create_leaf_rows({"1": [10, 30]})
    [summary] = summarize_grades(rows, Grouping(keys, ["treatment", "plot"]), 1)
    assert summary["severity_se"] == expected


def test_summary_averages_percentages_and_counts_unsure_leaves():
    leaves = [("ok", 0.5), ("ok", 4), ("unsure", 80), ("no_leaf", None)]
    rows = [{"site": "a", "status": status, "severity_pct": pct} for status, pct in leaves]
    [summary] = summarize_grades(rows, Grouping(["site"]), healthy_pct=1)
    expected = {"leaves": 3, "unsure": 1, "not_graded": 1, "incidence_pct": 66.67}
    expected |= {"mean_severity_pct": 28.17, "disease_index": round(100 * (0 + 1 + 9) / 27, 2)}
    assert {key: summary[key] for key in expected} == expected


def test_diagnosis_summary_averages_incidence_over_plots():
    labels = [("1", "healthy"), ("1", "blight"), ("2", "blight"), ("2", None)]
    rows = [{"site": "a", "plot": plot, "status": "ok", "label": label} for plot, label in labels]
    grouping = Grouping(["site"], ["plot"])
    [summary] = summarize_diagnoses(rows, grouping, ["healthy", "blight", "mould"], ["healthy"])
    assert (summary["photos"], summary["not_diagnosed"]) == (3, 1)
    assert (summary["incidence_pct"], summary["incidence_se"]) == (75, 25)
    assert summary["classes_pct"] == {"healthy": 25, "blight": 75}
