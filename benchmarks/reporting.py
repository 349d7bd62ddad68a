"""Print a benchmark's table as Markdown, and store it in the benchmarks page on request."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from edge.files.atomic import write_atomically

PAGE_VARIABLE = "BENCHMARK_PAGE"


def report_table(rows: Iterable[Mapping[str, object]]) -> None:
    """Print each row as it is measured.

    If BENCHMARK_PAGE names a Markdown file, replace the table in it that has the same header.
    """
    lines: list[str] = []
    try:
        for row in rows:
            header = [] if lines else [_format_line(list(row)), "|---" * len(row) + "|"]
            new_lines = [*header, _format_line(list(row.values()))]
            print(*new_lines, sep="\n", flush=True)
            lines += new_lines
    finally:  # a measurement that fails does not discard those before it
        print()
        if lines and (page_name := os.environ.get(PAGE_VARIABLE)):
            _replace_table(Path(page_name), lines)


def _replace_table(page: Path, lines: Sequence[str]) -> None:
    pattern = re.compile(rf"^{re.escape(lines[0])}\n(\|.*\n)*", re.MULTILINE)
    text, count = pattern.subn(lambda _: "\n".join(lines) + "\n", page.read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{page} has {count} tables with the header {lines[0]}; expected 1")
    write_atomically(page, text)


def _format_line(values: Sequence[object]) -> str:
    return f"| {' | '.join(map(_format_cell, values))} |"


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
    return "" if value is None else str(value)
