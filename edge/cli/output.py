"""Print tables for people, and JSON and CSV for programs."""

from __future__ import annotations

import csv
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from edge.errors import EdgeError
from edge.files.tables import Row, escape_formula

PROGRESS_LOG_INTERVAL_S = 30.0


def print_rows(rows: Iterable[Row], as_json: bool = False, as_csv: bool = False) -> None:
    """Print `rows`. JSON and CSV are printed row by row, and JSON omits a `message` of None."""
    if as_json and as_csv:
        raise EdgeError("choose one of --json and --csv")
    if as_json:
        for row in rows:
            fields = {key: value for key, value in row.items() if value or key != "message"}
            print(json.dumps(fields), flush=True)
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        for index, row in enumerate(rows):
            if not index:
                writer.writerow(map(_format_csv_cell, row))
            writer.writerow(map(_format_csv_cell, row.values()))
    else:
        print_table(rows)


def print_table(rows: Iterable[Row]) -> None:
    """Print `rows` in aligned columns, without those that are None in every row."""
    from rich.cells import cell_len

    rows = list(rows)
    filled_keys = {key for row in rows for key, value in row.items() if value is not None}
    keys = list(dict.fromkeys(key for row in rows for key in row if key in filled_keys))
    lines = [[_format_table_cell(row.get(key)) for key in keys] for row in rows]
    if lines:
        lines.insert(0, list(map(escape_unprintable, keys)))
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (
            text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True)
        )
        print("  ".join(padded).rstrip())


def flatten_value(value: object) -> object:
    """Return a mapping as "key=value" pairs and a list of mappings as JSON, to fit one cell."""
    if isinstance(value, dict):
        return " ".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return json.dumps(value) if value else None
    return value


def escape_unprintable(text: str) -> str:
    """Escape a terminal's control codes, and bytes that are not text, as in a file's name."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


@contextmanager
def show_progress(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield `update_progress(completed, detail)`, which draws a progress bar or logs a line."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[detail]}", markup=False))
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(title, total=total, detail="")
        last_logged_s = time.monotonic()

        def update_progress(completed: int, detail: str) -> None:
            nonlocal last_logged_s
            bar.update(task, completed=completed, detail=detail)
            if bar.disable and time.monotonic() - last_logged_s > PROGRESS_LOG_INTERVAL_S:
                last_logged_s = time.monotonic()
                remaining_s = bar.tasks[0].time_remaining
                remaining = "" if remaining_s is None else f", {remaining_s / 60:.0f} min left"
                print(f"{title} {completed}/{total}{remaining} {detail}", file=sys.stderr)

        yield update_progress


def _format_table_cell(value: object) -> str:
    value = flatten_value(value)
    if value is None:
        return "-"
    return f"{round(value, 3):g}" if isinstance(value, float) else escape_unprintable(str(value))


def _format_csv_cell(value: object) -> object:
    value = flatten_value(value)
    return escape_formula(escape_unprintable(value)) if isinstance(value, str) else value
