"""`edge trial`."""

from __future__ import annotations

import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edge.cli import options
from edge.cli.output import escape_unprintable, print_rows, print_table
from edge.errors import EdgeError

if TYPE_CHECKING:
    from edge.evaluation.trial_analysis import TrialAnalysis


def run_command(
    scores_path: Annotated[
        Path,
        typer.Argument(
            metavar="CSV", help="Columns treatment, block, plot, severity_pct; optionally date."
        ),
    ],
    control: Annotated[str, typer.Option("--control", help="The untreated treatment's name.")],
    design: Annotated[
        Literal["rcbd", "crd"] | None,
        typer.Option(
            "--design",
            help="Randomized blocks, or completely randomized. By default rcbd if "
            "there is a block column.",
        ),
    ] = None,
    transform: Annotated[
        Literal["none", "arcsine", "log"],
        typer.Option("--transform", help="Applied to plot values for the ANOVA and Tukey's test."),
    ] = "none",
    alpha: Annotated[float, typer.Option("--alpha", help="The significance level.")] = 0.05,
    scale: Annotated[
        str | None,
        typer.Option("--scale", help="Of grades: gbt, eppo, horsfall-barratt or a TOML file."),
    ] = None,
    date_format: Annotated[
        str | None, typer.Option("--date-format", help="For ambiguous dates, such as %d/%m/%Y.")
    ] = None,
    table_path: Annotated[
        Path | None, typer.Option("--table", help="Write the table as .md, .tex or .csv.")
    ] = None,
    figure_path: Annotated[
        Path | None, typer.Option("--figure", help="Draw the means as .png, .svg or .pdf.")
    ] = None,
    residuals_path: Annotated[
        Path | None, typer.Option("--residuals", help="Draw the residuals as .png, .svg or .pdf.")
    ] = None,
    plot_means_path: Annotated[
        Path | None, typer.Option("--plot-means", help="Write each plot's means to this CSV.")
    ] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Analyse a field trial: plot means, efficacy, ANOVA, Tukey letters and AUDPC."""
    from edge.evaluation import trial_tables
    from edge.evaluation.trial_analysis import TrialOptions, analyse_trial
    from edge.evaluation.trial_data import read_trial
    from edge.files.tables import write_table
    from edge.perception.segmentation.scale import load_scale

    if scores_path.resolve() in [path.resolve() for path in (table_path, plot_means_path) if path]:
        raise EdgeError(f"{scores_path}: is the input, so it cannot be an output too")
    data = read_trial(scores_path, load_scale(scale) if scale else None, date_format)
    analysis = analyse_trial(data, TrialOptions(control, design, transform, alpha))
    if figure_path or residuals_path:
        _save_figures(analysis, figure_path, residuals_path)
    if table_path:
        trial_tables.write_paper_table(analysis, table_path)
    if plot_means_path:
        write_table(plot_means_path, trial_tables.serialize_plot_means(analysis))
    if as_json or as_csv:
        print_rows(trial_tables.serialize_treatments(analysis, nested=as_json), as_json, as_csv)
    else:
        _print_report(analysis)
    for warning in analysis.warnings:
        print(escape_unprintable(f"edge: {warning}"), file=sys.stderr)


def _save_figures(
    analysis: TrialAnalysis, figure_path: Path | None, residuals_path: Path | None
) -> None:
    from edge.evaluation import trial_figures

    draw_function_by_path = {
        figure_path: trial_figures.draw_trial,
        residuals_path: trial_figures.draw_residuals,
    }
    for path, draw in draw_function_by_path.items():
        if path:
            trial_figures.check_figure_path(path)
            trial_figures.save_figure(draw(analysis), path)


def _print_report(analysis: TrialAnalysis) -> None:
    from edge.evaluation import trial_tables

    print_table(trial_tables.format_paper_rows(analysis))
    print(f"\n{textwrap.fill(escape_unprintable(trial_tables.format_caption(analysis)), 100)}")
    comparisons = {
        "Severity": analysis.severity[analysis.final_assessment],
        "AUDPC": analysis.audpc,
    }
    for title, comparison in comparisons.items():
        if comparison and (anova := comparison.anova):
            print(f"\n{title}")
            terms = trial_tables.serialize_anova(anova)
            print_table(term | {"p": term["p"] and f"{term['p']:.3g}"} for term in terms)
            spread = "" if anova.levene_p is None else f", Levene p = {anova.levene_p:.2g}"
            print(f"Residuals: Shapiro-Wilk p = {anova.shapiro_p:.2g}{spread}")
