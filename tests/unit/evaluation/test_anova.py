"""Expected values are from published examples, as R's agricolae and emmeans reproduce them."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.trial_tables import GRAFT_YIELDS, SWEET_POTATO_YIELDS

from edge.evaluation import efficacy
from edge.evaluation.anova import assign_letters, fit_anova


def fit_table(values_by_treatment, has_blocks, omitted=None):
    plots = [
        (value, treatment, str(block))
        for treatment, values in values_by_treatment.items()
        for block, value in enumerate(values)
        if (treatment, block) != omitted
    ]
    values, treatments, blocks = zip(*plots, strict=True)
    return fit_anova(values, treatments, blocks if has_blocks else None)


def test_completely_randomized_design_matches_agricolae():
    anova = fit_table(SWEET_POTATO_YIELDS, has_blocks=False)
    treatment, residual = anova.terms
    assert treatment.degrees_of_freedom == 3
    assert residual.degrees_of_freedom == 8
    assert treatment.f_value == pytest.approx(17.345, abs=1e-3)
    assert treatment.p_value == pytest.approx(0.0007334, abs=1e-7)
    assert residual.mean_square == pytest.approx(22.489167)
    assert anova.tukey_groups == {"oo": "a", "ff": "ab", "cc": "bc", "fc": "c"}
    assert anova.shapiro_p == pytest.approx(0.76631, abs=1e-4)


def test_randomized_blocks_match_montgomery():
    anova = fit_table(GRAFT_YIELDS, has_blocks=True)
    assert [term.degrees_of_freedom for term in anova.terms] == [5, 3, 15]
    sums_of_squares = [term.sum_of_squares for term in anova.terms]
    assert sums_of_squares == pytest.approx([192.252, 178.171, 109.886], abs=1e-3)
    assert anova.treatment_term.p_value == pytest.approx(0.0019163, abs=1e-7)
    assert anova.tukey_groups == {"8500": "a", "8700": "a", "8900": "ab", "9100": "b"}


def test_missing_plot_matches_the_exact_analysis():
    anova = fit_table(GRAFT_YIELDS, has_blocks=True, omitted=("8700", 3))
    sums_of_squares = [term.sum_of_squares for term in anova.terms]
    assert sums_of_squares == pytest.approx([189.522, 163.398, 101.696], abs=1e-3)
    assert anova.adjusted_means["8700"] == pytest.approx(91.08, abs=0.005)
    assert anova.tukey_groups == {"8500": "a", "8700": "a", "8900": "ab", "9100": "b"}


@pytest.mark.parametrize("seed", range(3))
def test_tukey_letters_match_scipy_with_unequal_replication(seed):
    rng = np.random.default_rng(seed)
    samples = {str(index): rng.normal(1.2 * index, 1, 3 + index % 3) for index in range(5)}
    letters = list(fit_table(samples, has_blocks=False).tukey_groups.values())
    p_values = stats.tukey_hsd(*samples.values()).pvalue
    for first, second in combinations(range(5), 2):
        assert set(letters[first]).isdisjoint(letters[second]) == (p_values[first, second] < 0.05)


@given(st.lists(st.booleans(), min_size=21, max_size=21))
def test_letters_are_shared_exactly_by_pairs_that_do_not_differ(pair_flags):
    differs = np.zeros((7, 7), bool)
    differs[np.triu_indices(7, 1)] = pair_flags
    letters = assign_letters(np.array([3, 1, 4, 1, 5, 9, 2.0]), differs | differs.T)
    assert [
        set(first).isdisjoint(second) for first, second in combinations(letters, 2)
    ] == pair_flags
    assert letters[5].startswith("a")


def test_audpc_matches_agricolae():
    assert efficacy.compute_audpc([40, 80, 90], [14, 21, 28]) == 1015


@pytest.mark.parametrize("is_paired", [True, False])
def test_efficacy_interval_ends_where_the_t_test_rejects(is_paired):
    control = np.array([41.0, 35, 52, 47])
    treated = np.array([12.0, 8, 17, 11])
    for end_pct in efficacy.compute_efficacy_interval_pct(treated, control, is_paired):
        scaled_control = (1 - end_pct / 100) * control
        if is_paired:
            assert stats.ttest_rel(treated, scaled_control).pvalue == pytest.approx(0.05)
        else:  # its degrees of freedom are fixed at the estimate
            estimate = control * treated.mean() / control.mean()
            critical = stats.t.isf(0.025, stats.ttest_ind(treated, estimate, equal_var=False).df)
            statistic = stats.ttest_ind(treated, scaled_control, equal_var=False).statistic
            assert abs(statistic) == pytest.approx(critical)


@pytest.mark.parametrize("is_paired", [True, False])
def test_efficacy_interval_has_its_nominal_coverage(is_paired):
    rng = np.random.default_rng(0)
    hits = []
    for _ in range(600):
        block_effects = rng.normal(0, 3, 4) if is_paired else 0
        control = rng.normal(40, 5, 4) + block_effects
        treated = rng.normal(12, 2, 4) + block_effects
        low_pct, high_pct = efficacy.compute_efficacy_interval_pct(treated, control, is_paired)
        hits.append(low_pct <= 70 <= high_pct)
    assert np.mean(hits) == pytest.approx(0.95, abs=0.025)


def test_efficacy_interval_is_unbounded_if_the_control_may_be_zero():
    assert efficacy.compute_efficacy_interval_pct([1, 2, 1], [0, 9, 1], False) is None
