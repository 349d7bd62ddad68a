"""Draw a trial's analysis, and the summary of `--by`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from edge.errors import EdgeError
from edge.evaluation.trial_analysis import TreatmentComparison, TrialAnalysis
from edge.files.atomic import replace_atomically

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
PRINT_DPI = 300
PANEL_WIDTH_IN = 3.5  # a journal's column


def check_figure_path(path: Path) -> None:
    if path.suffix.lower() not in FIGURE_SUFFIXES or not path.parent.is_dir():
        raise EdgeError(f"{path}: expected a .png, .svg or .pdf file in a directory that exists")


def save_figure(figure: Figure, path: Path) -> None:
    dpi = min(PRINT_DPI, 12_000 / figure.get_figheight())
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=dpi)


def draw_trial(analysis: TrialAnalysis) -> Figure:
    """Draw the last severity and, with several assessments, the AUDPC and the progress curves."""
    panel_count = 3 if analysis.audpc else 1
    size_in = (1 + PANEL_WIDTH_IN * panel_count, max(1 + 0.35 * len(analysis.treatments), 3))
    figure = Figure(size_in, layout="constrained")
    panels = figure.subplots(1, panel_count, squeeze=False)[0]
    severity = analysis.severity[analysis.final_assessment]
    _draw_comparison(panels[0], analysis.treatments, severity, "Severity (%)")
    if analysis.audpc:
        _draw_comparison(panels[1], analysis.treatments, analysis.audpc, "AUDPC (%-days)")
        panels[1].tick_params(labelleft=False)
        _draw_progress(panels[2], analysis)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def draw_residuals(analysis: TrialAnalysis) -> Figure:
    """Draw residuals against fitted values and normal quantiles, for each variable analysed."""
    comparisons = {f"Severity {key.label}": value for key, value in analysis.severity.items()}
    if analysis.audpc:
        comparisons["AUDPC"] = analysis.audpc
    anovas = {title: value.anova for title, value in comparisons.items() if value.anova}
    figure = Figure((2 * PANEL_WIDTH_IN, 2.6 * len(anovas)), layout="constrained")
    rows = figure.subplots(len(anovas), 2, squeeze=False)
    for (fitted_axes, quantile_axes), (title, anova) in zip(rows, anovas.items(), strict=True):
        fitted_axes.axhline(0, color="0.6", linewidth=0.8)
        fitted_axes.plot(anova.fitted, anova.residuals, "k.")
        fitted_axes.set(title=title, xlabel="Fitted value", ylabel="Residual")
        (quantiles, ordered), (slope, intercept, _) = stats.probplot(anova.residuals)
        quantile_axes.plot(quantiles, slope * quantiles + intercept, color="0.6", linewidth=0.8)
        quantile_axes.plot(quantiles, ordered, "k.")
        quantile_axes.set(title=f"Shapiro-Wilk p = {anova.shapiro_p:.2g}", xlabel="Normal quantile")
    return figure


def draw_summary(rows: Sequence[Mapping[str, Any]], group_keys: Sequence[str]) -> Figure:
    """Draw a bar for each group of `--by`, in a panel for each figure that `rows` have."""
    titles = {
        "incidence_pct": "Incidence (%)",
        "mean_severity_pct": "Mean severity ± standard error (%)",
        "disease_index": "Disease index",
    }
    error_keys = {"incidence_pct": "incidence_se", "mean_severity_pct": "severity_se"}
    keys = [key for key in titles if key in rows[0]]
    names = [_escape_mathtext(", ".join(str(row[key]) for key in group_keys)) for row in rows]
    size_in = (1 + PANEL_WIDTH_IN * len(keys), min(1.5 + 0.3 * len(rows), 200))
    figure = Figure(size_in, layout="constrained")
    panels = figure.subplots(1, len(keys), sharey=True, squeeze=False)[0]
    for axes, key in zip(panels, keys, strict=True):
        errors = [row.get(error_keys.get(key, "")) or 0 for row in rows]
        axes.barh(range(len(rows)), [row[key] or 0 for row in rows], xerr=errors)
        axes.set(xlabel=titles[key], ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), names)
    return figure


def _draw_comparison(
    axes: Axes, treatments: Sequence[str], comparison: TreatmentComparison, label: str
) -> None:
    """Draw each mean as a bar with its standard error, its plots and its Tukey letters."""
    for position, treatment in enumerate(treatments):
        if estimate := comparison.estimates.get(treatment):
            error = estimate.standard_error or 0
            axes.barh(position, estimate.mean, 0.7, xerr=error, color="0.8", capsize=3)
            offsets = np.linspace(-0.25, 0.25, len(estimate.values) + 2)[1:-1]
            axes.plot(estimate.values, position + offsets, "o", color="0.25", markersize=2.5)
            anchor = (max(estimate.mean + error, *estimate.values), position)
            letters = estimate.tukey_group or ""
            axes.annotate(letters, anchor, (5, 0), textcoords="offset points", va="center")
    axes.margins(x=0.15)
    axes.set(xlabel=label, ylim=(len(treatments) - 0.5, -0.5), xlim=(0, None))
    axes.set_yticks(range(len(treatments)), [_escape_mathtext(name) for name in treatments])


def _draw_progress(axes: Axes, analysis: TrialAnalysis) -> None:
    first_day = min(analysis.severity).day
    handles = []
    for treatment, marker in zip(analysis.treatments, cycle("os^vD<>Ph")):
        estimates = {
            assessment.day - first_day: comparison.estimates[treatment]
            for assessment, comparison in analysis.severity.items()
            if treatment in comparison.estimates
        }
        means = [estimate.mean for estimate in estimates.values()]
        errors = [estimate.standard_error or 0 for estimate in estimates.values()]
        handles.append(axes.errorbar(list(estimates), means, errors, marker=marker, markersize=4))
    axes.legend(
        handles, map(_escape_mathtext, analysis.treatments), frameon=False, fontsize="small"
    )
    axes.set(xlabel="Days after the first assessment", ylabel="Severity (%)", ylim=(0, None))


def _escape_mathtext(text: str) -> str:
    """Keep Matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")
