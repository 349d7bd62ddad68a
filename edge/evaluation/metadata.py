"""Join a trial's own columns, such as treatment and plot, to the results of its photos."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edge.datasets.lookup import get_name, is_foreign_path, list_names, list_path_suffixes
from edge.errors import EdgeError
from edge.evaluation.scores import LEAF_NUMBER, group_rows_by_leaf
from edge.files.tables import FILE_COLUMN_NAMES, Row, read_table

NOT_LISTED = "(not listed)"
TextRow = Mapping[str, str]


class MetadataTable:
    """The table of `--meta`. A row matches the end of a photo's path, suffix or not."""

    def __init__(self, path: Path) -> None:
        self.table = read_table(path, FILE_COLUMN_NAMES)
        self.columns = [column for column in self.table.columns if column != "file"]
        self.unlisted: list[str] = []  # photos and leaves with no row
        self.mismatches: list[str] = []  # sheets whose rows cannot be matched to their leaves
        self._page_column = self.table.find_column("page")
        self._leaf_column = self.table.find_column(*LEAF_NUMBER)
        self._rows_by_name: dict[str, list[TextRow]] = defaultdict(list)
        self._paths_by_name: dict[str, set[Path]] = defaultdict(set)
        spellings: dict[tuple[str, str], str] = {}
        for row in self.table.rows:
            for column in self.columns:  # "Copper 1" and "copper  1" are one treatment
                key = " ".join(row[column].casefold().split())
                row[column] = spellings.setdefault((column, key), row[column])
            self._rows_by_name[get_name(row["file"])].append(row)
        # A path from another computer matches by its end, as far as that is unique.
        self._names_by_tail: dict[str, set[str]] = defaultdict(set)
        for name in filter(is_foreign_path, self._rows_by_name):
            for tail in list_path_suffixes(name):
                self._names_by_tail[tail].add(name)

    def find_row(self, path: str, leaf: int = 1) -> TextRow:
        """Return the row of one leaf of the photo at `path`, or {} if there is none."""
        rows = self._find_rows(Path(path))
        row = rows[0] if len(rows) == 1 else group_rows_by_leaf(self.table, rows).get(leaf)
        if row is None:
            self.unlisted.append(path if leaf == 1 else f"{path} (leaf {leaf})")
        return row or {}

    def join_rows(self, results: Sequence[Row]) -> list[dict[str, Any]]:
        """Return the result rows of one image, each with the table's columns."""
        return [
            {**result, **{self.get_key(name, result): row.get(name) for name in self.columns}}
            for result, row in zip(results, self._match_rows(results), strict=True)
        ]

    def get_key(self, column: str, result: Row) -> str:
        """Return the key of the table's `column` in a joined row."""
        return f"meta_{column}" if column in result else column

    def list_unused_files(self) -> list[str]:
        unused_names = [name for name in self._rows_by_name if name not in self._paths_by_name]
        return [self._rows_by_name[name][0]["file"] for name in unused_names]

    def resolve_group_columns(self, names: str) -> list[str]:
        """Return the table's spelling of each of the comma-separated column `names`."""
        columns = {name: self.table.find_column(name) for name in names.split(",") if name.strip()}
        if absent := [name for name, column in columns.items() if not column]:
            raise EdgeError(
                f"{self.table.path}: has no column {', '.join(absent)}; "
                f"it has {', '.join(self.columns)}"
            )
        return [column for column in columns.values() if column]

    def _match_rows(self, results: Sequence[Mapping[str, Any]]) -> list[TextRow]:
        path = results[0]["path"]
        page = results[0].get("page")
        location = path if page is None else f"{path} (page {page})"
        rows = self._find_rows(Path(path))
        if page and self._page_column:
            rows = [row for row in rows if row[self._page_column] in ("", str(page))]
        if not rows:
            self.unlisted.append(location)
            return [{}] * len(results)
        shared = {
            key: value for key, value in rows[0].items() if all(row[key] == value for row in rows)
        }
        has_numbers = bool(self._leaf_column and rows[0][self._leaf_column])
        if len(shared) == len(rows[0]) and (len(results) == 1 or not has_numbers):
            return [shared] * len(results)
        if results[0]["status"] == "error" and len(results) == 1:
            return [shared]
        if page and not self._page_column:
            self.mismatches.append(f"{location}: its rows differ, and there is no page column")
            return [shared] * len(results)
        rows_by_leaf = group_rows_by_leaf(self.table, rows)
        leaves = [result.get("leaf", 1) for result in results]
        # One missed or extra leaf shifts every later number, so no number can be trusted.
        if len(rows_by_leaf) > 1 and max(rows_by_leaf) != max(leaves):
            self.mismatches.append(
                f"{location}: {max(leaves)} leaves were found, and {self.table.path} lists "
                f"{max(rows_by_leaf)}"
            )
            return [shared] * len(results)
        self.unlisted += [
            f"{location} (leaf {leaf})" for leaf in leaves if leaf not in rows_by_leaf
        ]
        return [rows_by_leaf.get(leaf, {}) for leaf in leaves]

    def _find_rows(self, path: Path) -> list[TextRow]:
        candidates = list_names(path)
        names = next(({name} for name in candidates if name in self._rows_by_name), None)
        names = names or next(filter(None, map(self._names_by_tail.get, candidates)), None)
        if not names:
            return []
        if len(names) > 1:
            raise EdgeError(f"{self.table.path}: {path} could be {' or '.join(sorted(names))}")
        [name] = names
        paths = self._paths_by_name[name]
        paths.add(path)
        if len({other.parent for other in paths}) > 1:
            raise EdgeError(
                f"{self.table.path}: {name} could be {' or '.join(sorted(map(str, paths)))}; "
                "put the directory in its name"
            )
        return self._rows_by_name[name]
