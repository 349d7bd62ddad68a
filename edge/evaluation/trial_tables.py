"""Serialize a trial's analysis: rows for JSON and CSV, and a table for a paper."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from edge.errors import EdgeError
from edge.evaluation.anova import Anova
from edge.evaluation.trial_analysis import (
    TreatmentComparison,
    TreatmentEstimate,
    TrialAnalysis,
    list_plot_means,
)
from edge.evaluation.trial_data import Assessment
from edge.files.atomic import write_atomically
from edge.files.tables import write_table
from edge.perception.provenance import serialize_provenance

TABLE_SUFFIXES = (".md", ".tex", ".csv")
_DESIGN_NAMES = {"rcbd": "randomized blocks", "crd": "a completely randomized design"}
_TRANSFORM_NAMES = {"arcsine": "arcsine square-root", "log": "log(x + 1)"}
_LATEX_SYMBOLS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
}


def serialize_treatments(analysis: TrialAnalysis, nested: bool = True) -> list[dict[str, Any]]:
    """Return a row for each treatment, at the last assessment.

    With `nested`, a row also lists every assessment and the analysis of variance.
    """
    final = analysis.final_assessment
    rows = []
    for treatment in analysis.treatments:
        row = {"treatment": treatment, **_serialize_assessment(analysis, treatment, final)}
        if analysis.audpc:
            estimate = analysis.audpc.estimates.get(treatment)
            fields = _serialize_estimate(estimate, "audpc", "audpc_se")
            row |= {
                key if "audpc" in key else f"audpc_{key}": value for key, value in fields.items()
            }
        row |= {"design": analysis.options.design, "transform": analysis.options.transform}
        row |= _serialize_tests(analysis.severity[final].anova)
        if nested:
            row["anova"] = serialize_anova(analysis.severity[final].anova)
        if nested and len(analysis.severity) > 1:
            row["audpc_anova"] = serialize_anova(analysis.audpc.anova if analysis.audpc else None)
            row["dates"] = [
                _serialize_assessment(analysis, treatment, assessment)
                for assessment in analysis.severity
            ]
        rows.append(row | _serialize_source(analysis))
    return rows


def serialize_plot_means(analysis: TrialAnalysis) -> list[dict[str, Any]]:
    return [
        {
            "treatment": plot_mean.plot.treatment,
            "block": plot_mean.plot.block,
            "replicate": plot_mean.plot.replicate,
            "plot": plot_mean.plot.name,
            "date": plot_mean.assessment.label,
            "leaves": plot_mean.leaf_count,
            "severity_pct": _round_decimals(plot_mean.severity_pct),
            "incidence_pct": _round_decimals(plot_mean.incidence_pct),
            "disease_index": _round_decimals(plot_mean.disease_index),
            **_serialize_source(analysis),
        }
        for plot_mean in analysis.data.plot_means
    ]


def serialize_anova(anova: Anova | None) -> list[dict[str, Any]]:
    return [
        {
            "source": term.source,
            "df": term.degrees_of_freedom,
            "sum_of_squares": _round_significant(term.sum_of_squares),
            "mean_square": _round_significant(term.mean_square),
            "f": _round_significant(term.f_value),
            "p": _round_significant(term.p_value),
        }
        for term in (anova.terms if anova else [])
    ]


def format_paper_rows(analysis: TrialAnalysis) -> list[dict[str, str]]:
    """Return the table for a paper as text, without the columns that have no values."""
    final = analysis.final_assessment
    efficacy_title = f"efficacy, % ({100 * (1 - analysis.options.alpha):g}% CI)"
    rows = []
    for treatment in analysis.treatments:
        fields = _serialize_assessment(analysis, treatment, final)
        severity = analysis.severity[final].estimates.get(treatment)
        audpc = analysis.audpc.estimates.get(treatment) if analysis.audpc else None
        is_control = treatment == analysis.options.control
        rows.append(
            {
                "Treatment": treatment,
                "Plots": str(fields["plots"]),
                "Incidence, %": _format_number(fields["incidence_pct"]),
                "Disease index": _format_number(fields["disease_index"]),
                "Severity, %": _format_mean(severity),
                efficacy_title.capitalize().replace(" ci)", " CI)"): (
                    "" if is_control else _format_efficacy(severity)
                ),
                "AUDPC, %-days": _format_mean(audpc),
                f"AUDPC {efficacy_title}": "" if is_control else _format_efficacy(audpc),
            }
        )
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    return [{title: row[title] for title in titles} for row in rows]


def format_caption(analysis: TrialAnalysis) -> str:
    options = analysis.options
    final = analysis.final_assessment
    sentences = [
        "Values are means ± standard errors of plot means.",
        f"Means that share a letter do not differ (Tukey's test, alpha = {options.alpha:g}).",
    ]
    if final.label:
        sentences.insert(0, f"Severity is that of the last assessment ({final.label}).")
    comparisons = {"severity": analysis.severity[final], "AUDPC": analysis.audpc}
    tests = [
        f"{name} {text}"
        for name, comparison in comparisons.items()
        if (text := _format_test(comparison))
    ]
    method = f"Analysis of variance for {_DESIGN_NAMES[options.design or 'crd']}"
    if options.transform != "none":
        method += f", on {_TRANSFORM_NAMES[options.transform]} values"
    sentences.append(f"{method}: {'; '.join(tests) or 'not possible'}.")
    sentences.append(f"Efficacy is Abbott's against {options.control}, with Fieller's interval.")
    return " ".join(sentences)


def write_paper_table(analysis: TrialAnalysis, path: Path) -> None:
    """Write Markdown, LaTeX or CSV, by the suffix of `path`."""
    rows = format_paper_rows(analysis)
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    match path.suffix.lower():
        case ".md":
            write_atomically(path, _format_markdown(lines, format_caption(analysis)))
        case ".tex":
            write_atomically(path, _format_latex(lines, format_caption(analysis)))
        case ".csv":
            write_table(path, [row | _serialize_source(analysis) for row in rows])
        case _:
            raise EdgeError(f"{path}: expected the suffix {', '.join(TABLE_SUFFIXES)}")


def _serialize_assessment(
    analysis: TrialAnalysis, treatment: str, assessment: Assessment
) -> dict[str, Any]:
    plot_means = list_plot_means(analysis, treatment, assessment)
    estimate = analysis.severity[assessment].estimates.get(treatment)
    return {
        **({"date": assessment.label} if assessment.label else {}),
        "plots": len(plot_means),
        "leaves": sum(plot_mean.leaf_count for plot_mean in plot_means),
        "incidence_pct": _compute_mean([plot_mean.incidence_pct for plot_mean in plot_means]),
        "disease_index": _compute_mean([plot_mean.disease_index for plot_mean in plot_means]),
        **_serialize_estimate(estimate, "mean_severity_pct", "severity_se"),
    }


def _serialize_estimate(
    estimate: TreatmentEstimate | None, mean_key: str, error_key: str
) -> dict[str, Any]:
    low_pct, high_pct = (estimate and estimate.efficacy_interval_pct) or (None, None)
    return {
        mean_key: _round_decimals(estimate.mean) if estimate else None,
        error_key: _round_decimals(estimate.standard_error) if estimate else None,
        "efficacy_pct": _round_decimals(estimate.efficacy_pct) if estimate else None,
        "efficacy_low_pct": _round_decimals(low_pct),
        "efficacy_high_pct": _round_decimals(high_pct),
        "tukey_group": estimate.tukey_group if estimate else None,
    }


def _serialize_tests(anova: Anova | None) -> dict[str, Any]:
    return {
        "anova_f": _round_significant(anova.treatment_term.f_value) if anova else None,
        "anova_p": _round_significant(anova.treatment_term.p_value) if anova else None,
        "shapiro_p": _round_significant(anova.shapiro_p) if anova else None,
        "levene_p": _round_significant(anova.levene_p) if anova else None,
    }


def _serialize_source(analysis: TrialAnalysis) -> dict[str, Any]:
    data = analysis.data
    return serialize_provenance(data.bundle, data.bundle_sha256, data.scale)


def _format_test(comparison: TreatmentComparison | None) -> str | None:
    if comparison is None or comparison.anova is None:
        return None
    term, error = comparison.anova.terms[-2:]
    p_value = term.p_value or 0.0
    p_text = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    degrees = f"{term.degrees_of_freedom}, {error.degrees_of_freedom}"
    return f"F({degrees}) = {term.f_value:.2f}, {p_text}"


def _format_mean(estimate: TreatmentEstimate | None) -> str:
    if estimate is None:
        return ""
    error = "" if estimate.standard_error is None else f" ± {estimate.standard_error:.1f}"
    return f"{estimate.mean:.1f}{error} {estimate.tukey_group or ''}".rstrip()


def _format_efficacy(estimate: TreatmentEstimate | None) -> str:
    if estimate is None:
        return ""
    interval_pct = estimate.efficacy_interval_pct
    interval = " ({:.1f} to {:.1f})".format(*interval_pct) if interval_pct else ""
    return _format_number(estimate.efficacy_pct) + interval


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def _format_markdown(lines: list[list[str]], caption: str) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))

    rows = ["| " + " | ".join(map(escape_text, line)) + " |" for line in lines]
    rule = "|:--" + "|--:" * (len(lines[0]) - 1) + "|"
    return "\n".join([rows[0], rule, *rows[1:], "", escape_text(caption), ""])


def _format_latex(lines: list[list[str]], caption: str) -> str:
    def escape_text(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX_SYMBOLS))

    rows = [" & ".join(map(escape_text, line)) + r" \\" for line in lines]
    alignment = "l" + "r" * (len(lines[0]) - 1)
    start = [r"\begin{table}", r"\centering", rf"\caption{{{escape_text(caption)}}}"]
    body = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", rows[0], r"\hline", *rows[1:]]
    return "\n".join([*start, *body, r"\hline", r"\end{tabular}", r"\end{table}", ""])


def _compute_mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return _round_decimals(fmean(known)) if known else None


def _round_decimals(value: float | None) -> float | None:
    return None if value is None else round(value, 3) + 0.0  # adding zero turns -0.0 into 0.0


def _round_significant(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
