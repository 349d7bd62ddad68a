"""Read a trial's scores, from `edge grade` or from a person, and reduce them to plot means."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from edge.errors import EdgeError
from edge.evaluation.scores import SEVERITY_COLUMN_NAMES, parse_percent
from edge.files.dates import parse_dates
from edge.files.tables import Table, is_missing, read_table
from edge.perception.segmentation.scale import GBT, SeverityScale, load_scale

# Accepted names of each column, in order of preference.
TREATMENT = ("treatment", "trt", "treatment_name")
BLOCK = ("block", "blk", "block_number", "block_no")
REPLICATE = ("replicate", "rep", "replication")
PLOT = ("plot", "plot_id", "plot_number", "plot_no")
DATE = ("date", "assessment_date", "day", "days")
TextRow = Mapping[str, str]
_DAY_NUMBER = re.compile(r"-?\d{1,5}([.,]\d+)?")


@dataclass(frozen=True)
class Plot:
    treatment: str
    block: str
    replicate: str
    name: str


@dataclass(frozen=True, order=True)
class Assessment:
    day: float
    label: str  # an ISO date or a day number; empty in a table without dates


@dataclass(frozen=True)
class PlotMean:
    plot: Plot
    assessment: Assessment
    leaf_count: int
    severity_pct: float
    # None where every plot has one score, which is then the plot's and not a leaf's.
    incidence_pct: float | None
    disease_index: float | None


@dataclass(frozen=True)
class TrialData:
    path: Path
    plot_means: list[PlotMean]
    scale: SeverityScale
    bundle: str | None  # as `edge grade` recorded it
    bundle_sha256: str | None
    warnings: list[str]


def normalize_level(text: str) -> str:
    """Return the form in which a column's values are compared: "Copper  1" is "copper 1"."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return str(int(match[1])) if (match := re.fullmatch(r"(\d{1,9})([.,]0+)?", text)) else text


def read_trial(
    path: Path, scale: SeverityScale | None = None, date_format: str | None = None
) -> TrialData:
    """Read the CSV at `path`, whose rows are leaves or whole plots.

    `scale` is that of a `grade` column and of the disease index. By default it is the one that
    `edge grade` recorded.
    """
    table = read_table(path, TREATMENT)
    if not table.find_column(*PLOT, *BLOCK, *REPLICATE):
        raise EdgeError(
            f"{path}: no column named 'plot' or 'block'; the plot is the experimental unit, "
            "so each row must name its plot"
        )
    severity_column = table.find_column(*SEVERITY_COLUMN_NAMES, "mean_severity_pct")
    score_column = severity_column or table.find_column("grade")
    if score_column is None:
        columns = ", ".join(table.columns)
        raise EdgeError(f"{path}: no column named 'severity_pct' or 'grade'; it has {columns}")
    if not (severity_column or scale):
        raise EdgeError(f"{path}: has grades but no severity_pct; name their scale with --scale")
    warnings: list[str] = []
    rows = _select_scored_rows(table, score_column, warnings)
    recorded_scales = _load_recorded_scales(table)
    scale = scale or next(iter(recorded_scales.values()), GBT)
    if severity_column:
        scores = _parse_severities(table, rows, severity_column, scale, recorded_scales)
    else:
        scores = [_parse_grade(table, row, score_column, scale) for row in rows]
    plots = _parse_plots(table, rows)
    assessments = _parse_assessments(table, rows, date_format)
    scores_by_plot = defaultdict(list)
    for plot, assessment, score in zip(plots, assessments, scores, strict=True):
        scores_by_plot[plot, assessment].append(score)
    has_leaves = len(scores_by_plot) < len(rows)
    plot_means = [
        _average_scores(plot, assessment, plot_scores, scale if has_leaves else None)
        for (plot, assessment), plot_scores in scores_by_plot.items()
    ]
    bundle_hashes = _list_recorded_values(table, "bundle_sha256")
    if len(bundle_hashes) > 1:
        warnings.append(f"the rows were graded by {len(bundle_hashes)} different bundles")
    bundle = " ".join(_list_recorded_values(table, "bundle")) or None
    return TrialData(path, plot_means, scale, bundle, " ".join(bundle_hashes) or None, warnings)


def _select_scored_rows(table: Table, score_column: str, warnings: list[str]) -> list[TextRow]:
    rows: list[TextRow] = [row for row in table.rows if not is_missing(row[score_column])]
    if not rows:
        raise EdgeError(f"{table.path}: no row has a {score_column}")
    if skipped_count := len(table.rows) - len(rows):
        warnings.append(f"left out {skipped_count} rows with no {score_column}")
    # `edge grade` leaves the treatment empty for a photo that its --meta does not list.
    if table.find_column("status") and table.find_column("path"):
        assigned_rows = [row for row in rows if row["treatment"]]
        if assigned_rows and (unassigned_count := len(rows) - len(assigned_rows)):
            warnings.append(f"left out {unassigned_count} rows with no treatment")
            return assigned_rows
    return rows


def _list_recorded_values(table: Table, column: str) -> list[str]:
    """Return the distinct values of a provenance column that `edge grade` wrote."""
    if not {"edge_version", column} <= set(table.columns):
        return []
    return list(dict.fromkeys(row[column] for row in table.rows if row[column]))


def _load_recorded_scales(table: Table) -> dict[str, SeverityScale]:
    return {text: load_scale(text) for text in _list_recorded_values(table, "scale")}


def _parse_severities(
    table: Table,
    rows: Sequence[TextRow],
    column: str,
    scale: SeverityScale,
    recorded_scales: Mapping[str, SeverityScale],
) -> list[tuple[float, int]]:
    """Return each row's severity and grade. A leaf that `edge grade` called healthy stays so."""
    has_edge_grades = {"status", "grade", "lesion_count"} <= set(table.columns)
    scores = []
    for row in rows:
        severity_pct = parse_percent(table, row, column)
        healthy_grade = recorded_scales.get(row.get("scale", ""), GBT).grades[0]
        is_noise = has_edge_grades and normalize_level(row["grade"]) == str(healthy_grade)
        scores.append((severity_pct, scale.grades[0] if is_noise else scale.grade(severity_pct)))
    return scores


def _parse_grade(
    table: Table, row: TextRow, column: str, scale: SeverityScale
) -> tuple[float, int]:
    """Return the midpoint of the grade's band as its severity, and the grade."""
    grade = table.parse_number(row, column)
    if grade not in scale.grades:
        raise EdgeError(
            f"{table.locate_row(row)}: {column} is {grade:g}; the {scale.name} scale has "
            f"{', '.join(map(str, scale.grades))}"
        )
    return fmean(scale.get_band_pct(scale.grades.index(int(grade)))), int(grade)


def _parse_levels(table: Table, rows: Sequence[TextRow], names: Sequence[str]) -> list[str]:
    """Return each row's value of a design column, spelled as at its first use."""
    column = table.find_column(*names)
    if column is None or (column != "treatment" and not any(row[column] for row in rows)):
        return [""] * len(rows)
    spellings: dict[str, str] = {}
    for row in rows:
        if not row[column]:
            raise EdgeError(f"{table.locate_row(row)}: {column} is empty; fill it in on every row")
    return [spellings.setdefault(normalize_level(row[column]), row[column]) for row in rows]


def _parse_plots(table: Table, rows: Sequence[TextRow]) -> list[Plot]:
    levels = [_parse_levels(table, rows, names) for names in (TREATMENT, BLOCK, REPLICATE, PLOT)]
    plots = [Plot(*row_levels) for row_levels in zip(*levels, strict=True)]
    # Plots may be numbered within each treatment. If they are not, a shared number is a mistake.
    treatments_by_position = defaultdict(list)
    for plot in dict.fromkeys(plots):
        treatments_by_position[plot.block, plot.replicate, plot.name].append(plot.treatment)
    if len(treatments_by_position) > 0.8 * len(set(plots)):
        for (_, _, name), treatments in treatments_by_position.items():
            if name and len(treatments) > 1:
                raise EdgeError(
                    f"{table.path}: plot {name} has the treatments {' and '.join(treatments)}; "
                    "expected one"
                )
    return plots


def _parse_assessments(
    table: Table, rows: Sequence[TextRow], date_format: str | None
) -> list[Assessment]:
    texts = _parse_levels(table, rows, DATE)
    if not any(texts):
        return [Assessment(0, "")] * len(rows)
    if not date_format and all(map(_DAY_NUMBER.fullmatch, set(texts))):
        days = [float(text.replace(",", ".")) for text in texts]
        return [Assessment(day, f"{day:g}") for day in days]
    try:
        dates = parse_dates(texts, date_format)
    except EdgeError as error:
        raise EdgeError(f"{table.path}: {error}") from error
    return [Assessment(dates[text].toordinal(), dates[text].isoformat()) for text in texts]


def _average_scores(
    plot: Plot,
    assessment: Assessment,
    scores: Sequence[tuple[float, int]],
    scale: SeverityScale | None,
) -> PlotMean:
    """`scale` is None if the scores are of whole plots."""
    grades = [grade for _, grade in scores]
    return PlotMean(
        plot=plot,
        assessment=assessment,
        leaf_count=len(scores),
        severity_pct=fmean(severity_pct for severity_pct, _ in scores),
        incidence_pct=100 * fmean(grade > scale.grades[0] for grade in grades) if scale else None,
        disease_index=scale.compute_disease_index(fmean(grades)) if scale else None,
    )
