"""Analysis of variance of plot values, with Tukey's test and checks of the residuals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from string import ascii_letters

import numpy as np
from scipy import stats

from edge.arrays import Array
from edge.errors import EdgeError


class DesignError(EdgeError):
    """Plots from which the treatments' differences, or their error, cannot be estimated."""


@dataclass(frozen=True)
class AnovaTerm:
    source: str
    degrees_of_freedom: int
    sum_of_squares: float
    f_value: float | None = None
    p_value: float | None = None

    @property
    def mean_square(self) -> float:
        return self.sum_of_squares / self.degrees_of_freedom


@dataclass(frozen=True)
class Anova:
    terms: list[AnovaTerm]  # block, if there is one, then treatment and residual
    adjusted_means: dict[str, float]  # by treatment, over equally weighted blocks
    tukey_groups: dict[str, str]  # treatments that share a letter do not differ significantly
    fitted: Array
    residuals: Array
    shapiro_p: float  # that the residuals are normal
    levene_p: float | None  # that their spread is equal; needs three plots a treatment

    @property
    def treatment_term(self) -> AnovaTerm:
        return self.terms[-2]


def fit_anova(
    values: Sequence[float],
    treatments: Sequence[str],
    blocks: Sequence[str] | None = None,
    alpha: float = 0.05,
) -> Anova:
    """Fit `values` to treatment and block effects by least squares, one value a plot.

    Each term is adjusted for the other, so missing plots and incomplete blocks are analysed
    exactly. `alpha` is the family-wise error rate of the Tukey-Kramer test.
    """
    response = np.asarray(values, float)
    names = list(dict.fromkeys(treatments))
    if len(names) < 2:
        raise DesignError("there is only one treatment, so nothing can be compared")
    treatment_columns = _encode_indicators(treatments)
    block_indicators = _encode_indicators([""] * len(response) if blocks is None else blocks)
    # Effect coding: the block effects sum to zero, so the treatments' coefficients are their means.
    block_columns = block_indicators[:, 1:] - block_indicators[:, :1]
    design = np.hstack([treatment_columns, block_columns])
    if np.linalg.matrix_rank(design) < design.shape[1]:
        raise DesignError(
            "some treatments share no block with the others, so treatment and block effects "
            "cannot be separated; check the block column, or use --design crd"
        )
    residual_df = len(response) - design.shape[1]
    if residual_df < 1:
        raise DesignError(
            f"{len(response)} plots of {len(names)} treatments leave no degrees of freedom for "
            "the error; each treatment needs at least two plots, and leaves are not replicates"
        )
    coefficients, residuals = _solve_least_squares(design, response)
    error = AnovaTerm("residual", residual_df, float(residuals @ residuals))
    if error.sum_of_squares <= 1e-20 * float(response @ response):
        raise DesignError("replicate plots do not vary, so the error cannot be estimated")

    def test_term(source: str, degrees_of_freedom: int, other_columns: Array) -> AnovaTerm:
        reduced_residuals = _solve_least_squares(other_columns, response)[1]
        sum_of_squares = max(float(reduced_residuals @ reduced_residuals) - error.sum_of_squares, 0)
        f_value = sum_of_squares / degrees_of_freedom / error.mean_square
        p_value = float(stats.f.sf(f_value, degrees_of_freedom, residual_df))
        return AnovaTerm(source, degrees_of_freedom, sum_of_squares, f_value, p_value)

    terms = [test_term("treatment", len(names) - 1, block_indicators), error]
    if block_columns.size:
        terms.insert(0, test_term("block", block_columns.shape[1], treatment_columns))
    means = coefficients[: len(names)]
    covariance = error.mean_square * np.linalg.inv(design.T @ design)[: len(names), : len(names)]
    differs = _compare_pairs(means, covariance, residual_df, alpha)
    return Anova(
        terms=terms,
        adjusted_means=dict(zip(names, means.tolist(), strict=True)),
        tukey_groups=dict(zip(names, assign_letters(means, differs), strict=True)),
        fitted=response - residuals,
        residuals=residuals,
        shapiro_p=float(stats.shapiro(residuals).pvalue),
        levene_p=_test_equal_spread([residuals[column > 0] for column in treatment_columns.T]),
    )


def assign_letters(means: Array, differs: Array) -> list[str]:
    """Return each mean's letters, from "a" for the highest.

    Two means share a letter exactly when the boolean matrix `differs` is False for the pair.
    """
    order = np.argsort(-means, kind="stable").tolist()
    groups = {frozenset(range(len(order)))}  # of ranks
    for pair in combinations(range(len(order)), 2):
        if differs[order[pair[0]], order[pair[1]]]:
            kept = {group for group in groups if not group.issuperset(pair)}
            halves = {group - {rank} for group in groups - kept for rank in pair}
            candidates = kept | halves
            groups = kept | {
                half for half in halves if not any(half < candidate for candidate in candidates)
            }
    letters = [""] * len(order)
    for index, group in enumerate(sorted(groups, key=sorted)):
        cycle, position = divmod(index, len(ascii_letters))
        for rank in group:
            letters[order[rank]] += f"{ascii_letters[position]}{cycle or ''}"
    return letters


def _compare_pairs(means: Array, covariance: Array, residual_df: int, alpha: float) -> Array:
    variances = np.diag(covariance)
    difference_variance = (np.add.outer(variances, variances) - 2 * covariance).clip(min=0)
    threshold = _compute_critical_range(alpha, len(means), residual_df)
    differences = np.abs(np.subtract.outer(means, means))
    return np.asarray(differences > threshold * np.sqrt(difference_variance / 2))


@lru_cache
def _compute_critical_range(alpha: float, mean_count: int, residual_df: int) -> float:
    return float(stats.studentized_range.isf(alpha, mean_count, residual_df))


def _test_equal_spread(residual_groups: list[Array]) -> float | None:
    """Return the p-value of Levene's test about the median, which needs three values a group."""
    groups = [group for group in residual_groups if len(group) >= 3]
    if len(groups) < 2:
        return None
    with np.errstate(divide="ignore", invalid="ignore"):
        p_value = float(stats.levene(*groups, center="median").pvalue)
    return p_value if np.isfinite(p_value) else None


def _encode_indicators(labels: Sequence[str]) -> Array:
    indices = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    return np.eye(len(indices))[[indices[label] for label in labels]]


def _solve_least_squares(design: Array, response: Array) -> tuple[Array, Array]:
    coefficients = np.linalg.lstsq(design, response, rcond=None)[0]
    return coefficients, response - design @ coefficients
