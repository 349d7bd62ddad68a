"""The rows of an unfinished `--out` run, so that the same command can resume it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edge.datasets.label_files import find_label_path
from edge.files.tables import Row
from edge.imaging.sources import ImageSource


class ResumeJournal:
    """A hidden file beside the CSV. An entry is valid while its inputs and `settings` hold."""

    def __init__(self, output_path: Path, settings: Sequence[object]) -> None:
        self._path = output_path.with_name(f".{output_path.name}.journal")
        self._settings = str(settings)
        self._rows_by_key: dict[str, list[Row]] = {}
        output_path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+", encoding="utf-8", buffering=1)
        self._file.seek(0)
        for line in self._file:
            with suppress(ValueError):  # the line that a kill truncated
                self._rows_by_key.update(json.loads(line))
        self._file.write("\n")

    def find_rows(self, source: ImageSource) -> list[Row] | None:
        return self._rows_by_key.get(self._compute_key(source)) if self._rows_by_key else None

    def add_rows(self, source: ImageSource, rows: Sequence[Row]) -> None:
        self._file.write(json.dumps({self._compute_key(source): rows}) + "\n")

    def close(self) -> None:
        self._file.close()

    def delete(self) -> None:
        self._path.unlink()

    def _compute_key(self, source: ImageSource) -> str:
        assert source.path is not None
        label_path = find_label_path(source.path) if source.is_photo_file else None
        stats = [path.stat() for path in (source.path, label_path) if path and path.exists()]
        versions = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        position = (source.page, source.camera, source.frame)
        return str([self._settings, str(source.path), position, versions])
