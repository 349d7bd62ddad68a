"""Read CSV files as spreadsheets save them, and write text that a spreadsheet keeps as text."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from edge.errors import EdgeError
from edge.files.atomic import write_atomically

MAX_TABLE_BYTES = 100_000_000
MAX_TITLE_ROWS = 20
DELIMITERS = ",;\t|"
# Accepted names of the column that holds an image's file name, in order of preference.
FILE_COLUMN_NAMES = (
    "file",
    "filename",
    "file_name",
    "image",
    "photo",
    "path",
    "image_name",
    "image_file",
    "image_filename",
    "image_path",
    "file_path",
    "photo_name",
    "picture",
    "img",
    "image_id",
)
MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "-", ".", "\N{EN DASH}"})
Row = Mapping[str, object]
_FORMULA = re.compile(r"'*\s*[=+@-]")


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]  # required ones by their first accepted name, the others as in the file
    rows: list[dict[str, str]]
    encoding: str  # the codec that reproduces the file's bytes
    delimiter: str
    column_indices: dict[str, int]  # the cell index of each of `columns`
    row_lines: list[int]  # the 0-based line on which each of `rows` starts

    def find_column(self, *names: str) -> str | None:
        """Return the table's spelling of the first of `names` that it has."""
        columns = {_normalize_header(column): column for column in self.columns}
        return next(filter(None, (columns.get(_normalize_header(name)) for name in names)), None)

    def parse_number(self, row: Mapping[str, str], column: str) -> float:
        """Parse a cell whose value is under 1,000, so that a comma can only be a decimal mark."""
        text = unicodedata.normalize("NFKC", row[column]).replace("\N{MINUS SIGN}", "-")
        try:
            value = float(text.replace(",", ".").removesuffix("%"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or "_" in text:
            raise EdgeError(f"{self.locate_row(row)}: {column} is {row[column]!r}, not a number")
        return value

    def locate_row(self, row: Mapping[str, str]) -> str:
        """Return the path and line number of one of `rows`, to start an error message."""
        line = self._lines_by_row_id.get(id(row))
        return str(self.path) if line is None else f"{self.path}: line {line + 1}"

    @cached_property
    def _lines_by_row_id(self) -> dict[int, int]:
        return dict(zip(map(id, self.rows), self.row_lines, strict=True))


def read_table(path: Path, *required: str | Sequence[str]) -> Table:
    """Read the CSV file at `path`. Its header is the first line with all `required` columns.

    A required column is a name, or a sequence of the names that it may have.
    """
    required_names = [[names] if isinstance(names, str) else names for names in required]
    text = _read_text(path)
    encoding = "utf-8-sig" if text.startswith("\ufeff") else "utf-8"
    lines = io.StringIO(text.removeprefix("\ufeff"), newline="").readlines()
    try:
        header_index, delimiter, header = _find_header(path, lines, required_names)
        rows, row_lines = _parse_rows(path, lines, header_index + 1, delimiter, header)
    except csv.Error as error:
        raise EdgeError(f"{path}: not valid CSV ({error})") from error
    indices = {name: index for index, name in enumerate(header) if name}
    return Table(path, list(indices), rows, encoding, delimiter, indices, row_lines)


def write_table(path: Path, rows: Iterable[Row], columns: Sequence[str] | None = None) -> None:
    """Write `rows` atomically. By default `columns` is every key of any row."""
    rows = list(rows)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    writer.writerow(map(escape_formula, columns))
    writer.writerows([escape_formula(row.get(column)) for column in columns] for row in rows)
    write_atomically(path, text.getvalue())


def escape_formula(value: object) -> object:
    """Prefix text that a spreadsheet would run as a formula with an apostrophe."""
    if isinstance(value, str) and _FORMULA.match(value) and not re.fullmatch(r"-[\d.,]+", value):
        return f"'{value}"
    return value


def normalize_name(name: str) -> str:
    """Return the normal form in which the names of classes, labels and groups are compared."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING_VALUES


def _normalize_header(name: str) -> str:
    """Make "Image Name", "imageName" and "image.name" equal, as "(%)" and "_pct" are."""
    return re.sub(r"[_.:()\[\]\u200b\ufeff]", "", normalize_name(name)).replace("%", "pct")


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise EdgeError(f"{path}: larger than {MAX_TABLE_BYTES // 10**6} MB")
        return path.read_bytes().decode("utf-8")
    except OSError as error:
        raise EdgeError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise EdgeError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from error


def _find_header(
    path: Path, lines: list[str], required_names: list[Sequence[str]]
) -> tuple[int, str, list[str]]:
    """Return the header's line index, the delimiter, and the name of each cell."""
    absent_names = required_names
    closest_header: list[str] = []
    for line_index, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [_unescape_cell(cell) for cell in cells]
            keys = [_normalize_header(name) for name in header]
            indices = [_find_index(keys, names) for names in required_names]
            absent = [
                names for names, index in zip(required_names, indices, strict=True) if index is None
            ]
            if not absent:
                _check_unique(path, header)
                renamed = {
                    index: names[0] for names, index in zip(required_names, indices, strict=True)
                }
                header = [renamed.get(index, name) for index, name in enumerate(header)]
                return line_index, delimiter, header
            if (len(absent), -len(header)) < (len(absent_names), -len(closest_header)):
                absent_names = absent
                closest_header = header
    expected = " and ".join(repr(names[0]) for names in absent_names)
    actual = ", ".join(filter(None, closest_header))[:300] or "none"
    raise EdgeError(f"{path}: no column named {expected}; its columns are: {actual}")


def _find_index(keys: list[str], names: Sequence[str]) -> int | None:
    return next((keys.index(key) for key in map(_normalize_header, names) if key in keys), None)


def _check_unique(path: Path, header: list[str]) -> None:
    keys = set()
    for key in filter(None, map(normalize_name, header)):
        if key in keys:
            raise EdgeError(f"{path}: two columns are named {key!r}")
        keys.add(key)


def _parse_rows(
    path: Path, lines: list[str], first_line: int, delimiter: str, header: list[str]
) -> tuple[list[dict[str, str]], list[int]]:
    """Return the rows that hold data, and the index in `lines` at which each starts."""
    header_line = lines[first_line - 1].strip()
    reader = csv.reader(lines[first_line:], delimiter=delimiter, skipinitialspace=True)
    rows = []
    row_lines = []
    next_line = first_line
    for record in reader:
        line_index = next_line
        next_line = first_line + reader.line_num
        cells = [_unescape_cell(cell) for cell in record]
        if any(cells[len(header) :]):
            raise EdgeError(
                f"{path}: line {line_index + 1} has {len(cells)} cells, and the header has "
                f"{len(header)}; quote any value that holds {delimiter!r}"
            )
        # Files that were concatenated repeat their header.
        if any(cells) and lines[line_index].strip().removeprefix("\ufeff") != header_line:
            cells += [""] * (len(header) - len(cells))
            rows.append({name: cell for name, cell in zip(header, cells, strict=False) if name})
            row_lines.append(line_index)
    return rows, row_lines


def _unescape_cell(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
