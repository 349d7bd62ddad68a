import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.errors import EdgeError
from edge.perception.segmentation.scale import EPPO, GBT, SCALES, load_scale


def test_eppo_scale_has_seven_classes_from_one():
    severities_pct = [0, 3, 7, 20, 40, 60, 90]
    assert [EPPO.grade(severity_pct) for severity_pct in severities_pct] == [1, 2, 3, 4, 5, 6, 7]
    assert EPPO.compute_disease_index(1) == 0
    assert EPPO.compute_disease_index(7) == 100


def test_upper_edges_and_the_noise_floor_are_inclusive():
    grades = GBT.compute_grades(np.array([1, 1.1, 5, 5.1, 100, np.nan]), healthy_pct=1)
    assert np.array_equal(grades, [0, 1, 1, 3, 9, np.nan], equal_nan=True)


@given(st.sampled_from(list(SCALES.values())), st.floats(0, 100))
def test_severity_lies_in_the_band_of_its_grade(scale, severity_pct):
    low_pct, high_pct = scale.get_band_pct(scale.compute_step(severity_pct))
    assert low_pct <= severity_pct <= high_pct


def test_custom_scale_is_recovered_from_its_description(tmp_path):
    (tmp_path / "ours.toml").write_text("grades = [0, 1, 2, 4]\nedges_pct = [2.5, 40]")
    scale = load_scale(tmp_path / "ours.toml")
    assert [scale.grade(severity_pct) for severity_pct in (0, 2.5, 3, 41)] == [0, 1, 2, 4]
    assert load_scale(scale.describe()) == scale


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("grades = [0, 1, 2]\nedges_pct = [10, 20]", "has 2 values, expected 1"),
        ("grades = [0, 2, 1]\nedges_pct = [10]", "grades is"),
        ("grades = [0, 1, 2, 3]\nedges_pct = [20, 10]", "expected ascending"),
        ("grades = [0, 1]", "edges_pct is missing"),
    ],
)
def test_invalid_scale_names_the_cause(tmp_path, text, cause):
    (tmp_path / "scale.toml").write_text(text)
    with pytest.raises(EdgeError, match=cause):
        load_scale(tmp_path / "scale.toml")
