import numpy as np
import pytest
from scipy import stats
from support.trial_tables import GRAFT_YIELDS, PLOT_MEANS_PCT, write_csv, write_leaf_scores

import edge
from edge.errors import EdgeError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scores.csv"


def write_grafts(path, block_column="block"):
    rows = [
        (name, block, value)
        for name, values in GRAFT_YIELDS.items()
        for block, value in enumerate(values)
    ]
    return write_csv(path, f"Treatment,{block_column},Severity (%)", rows)


def test_mean_error_and_efficacy_come_from_plot_means(path):
    write_leaf_scores(path)
    path.write_text(path.read_text() + "Copper ,1.0,102,10,\n" * 20)  # more leaves in one plot
    untreated, copper, _ = edge.analyse_trial(path, control="Untreated")
    assert (copper["treatment"], copper["plots"], copper["leaves"]) == ("copper", 4, 32)
    assert copper["mean_severity_pct"] == 12
    assert copper["severity_se"] == pytest.approx(stats.sem(PLOT_MEANS_PCT["copper"]), abs=1e-3)
    assert copper["efficacy_pct"] == pytest.approx(100 * (1 - 12 / 41), abs=1e-3)
    assert copper["efficacy_low_pct"] < copper["efficacy_pct"] < copper["efficacy_high_pct"]
    assert untreated["tukey_group"] == "a"
    assert copper["tukey_group"] == "c"


def test_incidence_and_disease_index_are_means_over_plots(path):
    rows = [("a", 1, 0), ("a", 1, 4), ("a", 2, 30), ("a", 2, 80), ("b", 1, 1), ("b", 2, 2)]
    first, _ = edge.analyse_trial(write_csv(path, "treatment,plot,severity", rows), control="a")
    assert first["incidence_pct"] == 75
    assert first["disease_index"] == pytest.approx(100 * (0 + 1 + 5 + 9) / 36, abs=1e-3)


def test_leaf_under_the_noise_floor_of_edge_grade_is_healthy(path):
    header = "path,status,severity_pct,grade,lesion_count,treatment,plot,edge_version,scale"
    leaves = [(0.6, 1, "a", 1), (4, 2, "a", 1), (8, 3, "a", 2), (3, 2, "b", 1), (2, 2, "b", 2)]
    rows = [("x.jpg", "ok", pct, grade, 0, *plot, "0.3.0", "eppo") for pct, grade, *plot in leaves]
    first, _ = edge.analyse_trial(write_csv(path, header, rows), control="a")
    assert (first["incidence_pct"], first["scale"]) == (75, "eppo")


def test_grades_alone_are_analysed_as_band_midpoints(path):
    rows = [("a", 1, 4), ("a", 2, 7), ("b", 1, 1), ("b", 2, 2)]
    write_csv(path, "treatment,plot,grade", rows)
    means_pct = [
        row["mean_severity_pct"] for row in edge.analyse_trial(path, control="a", scale="eppo")
    ]
    assert means_pct == [(17.5 + 87.5) / 2, (0 + 2.5) / 2]


@pytest.mark.parametrize(
    ("transform", "f_value"), [("none", 8.10708), ("arcsine", 7.26014), ("log", 8.14143)]
)
def test_transform_changes_the_test_as_in_r_and_not_the_means(path, transform, f_value):
    first = edge.analyse_trial(write_grafts(path), control="8500", transform=transform)[0]
    assert first["anova_f"] == pytest.approx(f_value, abs=1e-5)
    assert first["mean_severity_pct"] == 92.817


@pytest.mark.parametrize(
    ("column", "design", "residual_df"),
    [("block", None, 15), ("block", "crd", 20), ("rep", None, 20), ("rep", "rcbd", 15)],
)
def test_design_follows_the_columns_and_the_option(path, column, design, residual_df):
    first = edge.analyse_trial(write_grafts(path, column), control="8500", design=design)[0]
    assert first["anova"][-1]["df"] == residual_df


@pytest.mark.parametrize(
    "dates",
    [
        ("2025-06-01", "2025-06-08", "2025-06-22"),
        ("01/06/2025", "08/06/2025", "22/06/2025"),
        ("6/1/25", "6/8/25", "6/22/25"),
        ("1.6.2025", "8-Jun-25", "2025-06-22 00:00:00"),
        ("7", "14", "28"),
    ],
)
def test_audpc_uses_the_days_between_assessments(path, dates):
    write_leaf_scores(path, {dates[2]: 1, dates[0]: 0, dates[1]: 0.5})
    _, copper, _ = edge.analyse_trial(path, control="untreated")
    days = 7 * 0.25 + 14 * 0.75
    assert copper["audpc"] == pytest.approx(12 * days)
    assert copper["audpc_se"] == pytest.approx(days * copper["severity_se"], abs=0.01)
    assert [date["mean_severity_pct"] for date in copper["dates"]] == [0, 6, 12]
    assert (copper["mean_severity_pct"], copper["audpc_tukey_group"]) == (12, "c")


def test_ambiguous_dates_need_a_format(path):
    write_leaf_scores(path, {"01/06/2025": 0.5, "08/06/2025": 1})
    with pytest.raises(EdgeError, match="could be 2025-06-01 or 2025-01-06"):
        edge.analyse_trial(path, control="untreated")
    rows = edge.analyse_trial(path, control="untreated", date_format="%d/%m/%Y")
    assert rows[1]["audpc"] == pytest.approx(12 * 0.75 * 7)


def test_plot_that_lacks_an_assessment_is_left_out_of_the_audpc(path):
    lines = write_leaf_scores(path, {"0": 0.5, "10": 1}).read_text().splitlines()
    is_kept = [not (line.startswith("copper,2") and line.endswith(",0")) for line in lines]
    path.write_text("\n".join(np.array(lines)[is_kept]))
    with pytest.warns(UserWarning, match="left out 1 plots"):
        _, copper, _ = edge.analyse_trial(path, control="untreated")
    assert copper["audpc"] == pytest.approx(7.5 * (10 + 9 + 14) / 3)


def test_skewed_residuals_give_a_warning(path):
    rows = [(name, plot, plot % 2 + 60 * (plot == 5)) for name in "abc" for plot in range(6)]
    with pytest.warns(UserWarning, match="not normal.*--transform"):
        edge.analyse_trial(write_csv(path, "treatment,plot,severity", rows), control="a")


@pytest.mark.parametrize(
    ("header", "rows", "cause"),
    [
        ("treatment,plot,severity", "a,1,5 a,1,9 b,2,3 b,2,4", "leaves are not replicates"),
        ("treatment,plot,severity", "a,1,5 a,2,9", "only one treatment"),
        ("treatment,block,severity", "a,1,5 a,2,9 b,3,3 b,4,4", "share no block"),
        ("treatment,plot,severity", "a,1,0 a,2,0 b,1,0 b,2,0", "do not vary"),
        ("treatment,severity", "a,5 a,9 b,3 b,4", "no column named 'plot' or 'block'"),
        ("treatment,plot,yield", "a,1,5", "no column named 'severity_pct'"),
        ("treatment,plot,grade", "a,1,5", "name their scale"),
        ("treatment,plot,severity", "x,1,5 y,2,9", "'a' is not one of its treatments: x, y"),
        ("treatment,plot,severity", "a,1,5 ,2,9", "line 3: treatment is empty"),
        ("treatment,plot,severity", "a,1,5 b,2,120", "line 3: severity is 120"),
        ("treatment,plot,severity", "a,1,5 b,2,<1", "'<1', not a number"),
        (
            "treatment,plot,severity",
            "a,1,5 a,2,9 a,3,7 b,4,3 b,5,4 b,6,2 b,3,1",
            "plot 3 has the treatments a and b",
        ),
    ],
)
def test_unusable_trial_names_the_cause(path, header, rows, cause):
    path.write_text("\n".join([header, *rows.split()]))
    with pytest.raises(EdgeError, match=cause):
        edge.analyse_trial(path, control="a")
