"""Changes single cells of a CSV file, and leaves every other byte as it is."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from itertools import accumulate

from edge.files.atomic import write_atomically
from edge.files.tables import Table, escape_formula


def replace_cells(table: Table, row_indices: Iterable[int], column: str, value: str) -> None:
    """Set `column` to `value` in these rows of `table`, which must have just been read."""
    text = table.path.read_bytes().decode(table.encoding)
    line_offsets = [0, *accumulate(map(len, io.StringIO(text, newline="")))]
    for row_index in sorted(row_indices, reverse=True):
        row_offset = line_offsets[table.row_lines[row_index]]
        text = _replace_cell(text, row_offset, table.column_indices[column], table.delimiter, value)
    write_atomically(table.path, text.encode(table.encoding))


def _replace_cell(text: str, offset: int, column_index: int, delimiter: str, value: str) -> str:
    """Replace one cell of the record at `offset`. Its padding and its quotes are kept."""
    unquoted = rf"[^{re.escape(delimiter)}\r\n]*"
    quoted = r'"[^"]*(?:""[^"]*)*"?'
    cell_pattern = re.compile(
        rf" *(?P<content>(?P<quoted>{quoted})?{unquoted})(?P<delimiter>{re.escape(delimiter)})?"
    )
    for cell_index, cell in enumerate(cell_pattern.finditer(text, offset)):
        if cell_index == column_index:
            break
        if not cell["delimiter"]:  # the record ends before the column
            added_text = delimiter * (column_index - cell_index) + _format_cell(value, delimiter)
            return text[: cell.end()] + (added_text if value else "") + text[cell.end() :]
    start = cell.start("content")
    end = start + len(cell["content"].rstrip(" "))
    return text[:start] + _format_cell(value, delimiter, bool(cell["quoted"])) + text[end:]


def _format_cell(value: str, delimiter: str, always_quote: bool = False) -> str:
    escaped = str(escape_formula(value))
    if always_quote or any(character in escaped for character in f'{delimiter}"\r\n'):
        return '"' + escaped.replace('"', '""') + '"'
    return escaped
