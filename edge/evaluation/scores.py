"""Read a CSV of visual scores: each leaf's severity in percent, or its GB/T grade."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from edge.datasets import indexing
from edge.datasets.lookup import ImageFinder
from edge.errors import EdgeError
from edge.files.tables import FILE_COLUMN_NAMES, Table, is_missing, read_table
from edge.perception.segmentation.scale import GBT

# Accepted names of each column, in order of preference.
SEVERITY_COLUMN_NAMES = ("severity_pct", "severity", "disease_severity_pct", "disease_severity")
LEAF_NUMBER = tuple(
    f"{unit}{suffix}"
    for unit in ("leaf", "disc", "disk", "leaf_disc", "leaf_disk")
    for suffix in ("", "_number", "_no", "_nr")
)


@dataclass(frozen=True)
class RaterScore:
    path: Path
    leaf: int
    step: int  # on the GB/T scale
    severity_pct: float | None
    range_pct: tuple[float, float] | None
    split: str | None
    leaf_count: int | None = None  # on the image, if it has several rows


def has_scores(source: Path) -> bool:
    if not indexing.is_table(source):
        return False
    table = read_table(source, FILE_COLUMN_NAMES)
    return bool(table.find_column(*SEVERITY_COLUMN_NAMES, "grade")) and not table.find_column(
        *indexing.LABEL_COLUMN_NAMES
    )


def read_scores(path: Path, split: str | None = None) -> list[RaterScore]:
    """Return the rows of `split` that have a score."""
    table = read_table(path, FILE_COLUMN_NAMES)
    finder = ImageFinder(path.parent)
    severity_column = table.find_column(*SEVERITY_COLUMN_NAMES)
    column = severity_column or table.find_column("grade") or ""
    rows_by_image = defaultdict(list)
    for row in table.rows:
        rows_by_image[finder.find_image(row["file"])].append(row)
    scores = []
    for image_path, rows in rows_by_image.items():
        rows_by_leaf = group_rows_by_leaf(table, rows)
        for leaf, leaf_row in rows_by_leaf.items():
            if is_missing(leaf_row[column]):
                continue
            value = parse_percent(table, leaf_row, column)
            if not severity_column and value not in GBT.grades:
                raise EdgeError(
                    f"{table.locate_row(leaf_row)}: {value:g} is not a GB/T grade {GBT.grades}"
                )
            score = RaterScore(
                path=image_path,
                leaf=leaf,
                step=GBT.compute_step(value) if severity_column else GBT.grades.index(int(value)),
                severity_pct=value if severity_column else None,
                range_pct=get_score_range(table, leaf_row),
                split=indexing.detect_split(table, leaf_row),
                leaf_count=max(rows_by_leaf) if len(rows_by_leaf) > 1 else None,
            )
            scores.append(score)
    if not scores:
        raise EdgeError(f"{path}: no row has a {column}")
    return indexing.select_split_rows(path, scores, split)


def group_rows_by_leaf(
    table: Table, rows: Sequence[Mapping[str, str]]
) -> dict[int, Mapping[str, str]]:
    """Return one image's `rows` by leaf number: that of their `leaf` cell, or else their order."""
    column = table.find_column(*LEAF_NUMBER)
    if not (column and any(row[column] for row in rows)):
        return dict(enumerate(rows, 1))
    if len(rows) == 1:  # its cell may be an identifier, such as "L07"
        return {max(int(rows[0][column]), 1) if rows[0][column].isdecimal() else 1: rows[0]}
    rows_by_leaf: dict[int, Mapping[str, str]] = {}
    for row in rows:
        number = table.parse_number(row, column)
        if number < 1 or not number.is_integer():
            raise EdgeError(
                f"{table.locate_row(row)}: {column} is {row[column]}; "
                "expected 1, 2, 3 and so on, in reading order"
            )
        if rows_by_leaf.setdefault(int(number), row) != row:
            raise EdgeError(
                f"{table.locate_row(row)}: {row['file']} has two rows that differ "
                f"for {column} {number:g}"
            )
    return rows_by_leaf


def get_score_range(table: Table, row: Mapping[str, str]) -> tuple[float, float] | None:
    low_column = table.find_column("low_pct")
    high_column = table.find_column("high_pct")
    if not (low_column and high_column):
        return None
    if is_missing(row.get(low_column, "")) or is_missing(row.get(high_column, "")):
        return None
    return parse_percent(table, row, low_column), parse_percent(table, row, high_column)


def parse_percent(table: Table, row: Mapping[str, str], column: str) -> float:
    if not 0 <= (value := table.parse_number(row, column)) <= 100:
        raise EdgeError(f"{table.locate_row(row)}: {column} is {value:g}; expected 0 to 100")
    return value
