"""The HTTP interface of the class page. Each change rewrites only its label cells in the CSV."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path

from aiohttp import web
from pydantic import Field

from edge.datasets.indexing import LABEL_COLUMN_NAMES
from edge.datasets.lookup import ImageFinder
from edge.errors import EdgeError
from edge.files.locking import lock_directory
from edge.files.table_editing import replace_cells
from edge.files.tables import FILE_COLUMN_NAMES, Table, normalize_name, read_table
from edge.files.toml import StrictModel
from edge.imaging.reader import ImageReadError
from edge.web.images import create_image_response
from edge.web.server import ConflictError, PageServer, read_body

SELECTED_VALUES = ("1", "yes", "true")


class LabelRequest(StrictModel):
    name: str
    previous_label: str
    label: str = Field(max_length=1000)


class ClassLabellingServer(PageServer):
    """Show the rows that `edge select` selected, or all rows if none is selected.

    The classes are `class_names`, then the table's own. Spellings of one name are one class.
    """

    def __init__(self, table_path: Path, class_names: Sequence[str], port: int) -> None:
        self._table_path = table_path
        self._finder = ImageFinder(table_path.parent)
        self._unreadable_names: set[str] = set()
        table = self._read_table()
        if not _get_shown_labels(table):
            raise EdgeError(f"{table_path}: lists no image")
        # New cells are spelt as the table's existing cells are.
        table_names = _index_by_spelling(row["label"] for row in table.rows)
        self._class_names = _index_by_spelling(class_names) | table_names
        routes = [
            web.get("/images", self._get_images),
            web.get("/image", self._get_image),
            web.post("/label", self._save_label),
        ]
        super().__init__("classes", routes, "127.0.0.1", port)

    async def _get_images(self, _: web.Request) -> web.Response:
        images = []
        for name, label in _get_shown_labels(self._read_table()).items():
            unlabelled_status = "unreadable" if name in self._unreadable_names else "new"
            status = "done" if label else unlabelled_status
            images.append({"name": name, "label": self._resolve_class(label), "status": status})
        return web.json_response({"images": images, "classes": list(self._class_names.values())})

    async def _get_image(self, request: web.Request) -> web.Response:
        name = request.query.get("name", "")
        self._find_rows(self._read_table(), name)
        try:
            return await asyncio.to_thread(create_image_response, self._finder.find_image(name))
        except ImageReadError:
            self._unreadable_names.add(name)
            raise

    async def _save_label(self, request: web.Request) -> web.Response:
        body = await read_body(request, LabelRequest)
        with lock_directory(self._table_path.resolve().parent):
            table = self._read_table()
            row_indices = self._find_rows(table, body.name)
            stored_label = table.rows[row_indices[0]]["label"]
            if normalize_name(stored_label) != normalize_name(body.previous_label):
                raise ConflictError(
                    f"the label of {body.name} was changed to {stored_label!r} in another tab or "
                    "program; choose again to replace it"
                )
            changed_indices = [
                index
                for index in row_indices
                if normalize_name(table.rows[index]["label"]) != normalize_name(body.label)
            ]
            if changed_indices:
                replace_cells(table, changed_indices, "label", self._resolve_class(body.label))
        return await self._get_images(request)

    def _read_table(self) -> Table:
        return read_table(self._table_path, FILE_COLUMN_NAMES, LABEL_COLUMN_NAMES)

    def _find_rows(self, table: Table, name: str) -> list[int]:
        row_indices = [index for index, row in enumerate(table.rows) if row["file"] == name]
        if not name or not row_indices:
            raise EdgeError(f"{self._table_path} has no row for {name!r}; reload the page")
        return row_indices

    def _resolve_class(self, label: str) -> str:
        """Return the known spelling of `label`, and register it if it is new."""
        label = label.strip()
        return self._class_names.setdefault(normalize_name(label), label) if label else ""


def _get_shown_labels(table: Table) -> dict[str, str]:
    """Map the file name of each row to show to the label in its first row."""
    labels: dict[str, str] = {}
    for row in table.rows:
        if row["file"]:
            labels.setdefault(row["file"], row["label"])
    column = table.find_column("selected") or ""
    selected = {row["file"] for row in table.rows if row.get(column, "").lower() in SELECTED_VALUES}
    return {name: label for name, label in labels.items() if name in selected or not selected}


def _index_by_spelling(names: Iterable[str]) -> dict[str, str]:
    indexed: dict[str, str] = {}
    for name in filter(None, names):
        indexed.setdefault(normalize_name(name), name)
    return indexed
