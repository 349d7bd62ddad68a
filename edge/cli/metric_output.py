"""Print an evaluation's metrics, for the whole set and for each group."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from edge.cli.output import escape_unprintable, print_table
from edge.errors import EdgeError
from edge.evaluation.metadata import NOT_LISTED, MetadataTable
from edge.evaluation.report import Report
from edge.evaluation.scores import get_score_range
from edge.files.tables import Row

DECIMALS = 3


@dataclass(frozen=True)
class GroupReport:
    name: str
    report: Report
    groups: list[str] | None = None  # of each image, for resampling


def split_report(report: Report, metadata_path: Path | None, by: str | None) -> list[GroupReport]:
    """Split `report` by the columns `by` of the CSV at `metadata_path`, after the part `all`.

    The columns `group`, `low_pct` and `high_pct` are used where the table has them.
    """
    if metadata_path is None:
        if by:
            raise EdgeError("--by needs --meta, the CSV that has those columns")
        return [GroupReport("all", report)]
    metadata = MetadataTable(metadata_path)
    rows = [
        metadata.find_row(result.path or "", getattr(result, "leaf", 1))
        for result in report.findings
    ]
    if "found_pct" in report.outcomes and "truth" in report.outcomes:
        ranges = [get_score_range(metadata.table, row) for row in rows]
        report = report.attach_ranges(ranges) if any(ranges) else report
    group_column = metadata.table.find_column("group") or ""
    groups = [row.get(group_column) or str(index) for index, row in enumerate(rows)]
    columns = metadata.resolve_group_columns(by or "")
    names = [", ".join(row.get(column, NOT_LISTED) for column in columns) for row in rows]
    parts = [GroupReport("all", report, groups)]
    for name in sorted(set(names)) if columns else []:
        indices = [index for index, row_name in enumerate(names) if row_name == name]
        parts.append(
            GroupReport(name, report.select_rows(indices), [groups[index] for index in indices])
        )
    return parts


def serialize_parts(context: Row, parts: Sequence[GroupReport], as_csv: bool) -> Iterator[Row]:
    """Yield one row for each part: `context`, the metrics and their intervals."""
    metric_names = list(parts[0].report.figures)
    for part in parts:
        report = part.report
        values = {name: round(value, DECIMALS) for name, value in report.figures.items()}
        intervals = {
            name: [round(end, DECIMALS) for end in interval]
            for name, interval in report.intervals(part.groups).items()
        }
        row = {**context, "photos": len(report.findings)}
        row |= {name: values.get(name) for name in metric_names} | {"part": part.name}
        if as_csv:
            for name in metric_names:
                row[f"{name}_low"], row[f"{name}_high"] = intervals.get(name, [None, None])
        else:
            row["intervals"] = intervals
            if report.classes:
                row |= {"classes": report.classes, "confusion": report.confusion().tolist()}
        yield row | {"training_photos": report.training_image_count}


def print_metric_table(parts: Sequence[GroupReport]) -> None:
    """Print one column for each part, and one row for each metric."""
    rows = {"photos": {part.name: str(len(part.report.findings)) for part in parts}}
    for part in parts:
        intervals = part.report.intervals(part.groups)
        for name, value in part.report.figures.items():
            rows.setdefault(name, {})[part.name] = format_estimate(value, intervals[name])
    print_table({"figure": name, **cells} for name, cells in rows.items())


def format_estimate(value: float, interval: tuple[float, float]) -> str:
    value, low, high = (round(number, DECIMALS) for number in (value, *interval))
    return f"{value:.3g} ({low:.3g} to {high:.3g})"


def print_confusion_matrix(report: Report) -> None:
    use_numbers = "odds" in report.outcomes  # class names are too long to head a column
    headers = [str(index + 1) if use_numbers else name for index, name in enumerate(report.classes)]
    matrix = report.confusion().tolist()
    print_table(
        {"true / found": f"{header} {name}" if use_numbers else name}
        | dict(zip([*headers, "none"], counts, strict=True))
        for header, name, counts in zip(headers, report.classes, matrix, strict=True)
    )


def warn_of_training_images(bundle_name: str, report: Report) -> None:
    if count := report.training_image_count:
        message = (
            f"edge: {bundle_name} was trained on {count} of these {len(report.findings)} photos, "
            "so it will do worse on new ones than these figures say"
        )
        print(escape_unprintable(message), file=sys.stderr)
