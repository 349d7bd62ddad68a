"""Reads a field log of any version, and never writes to it."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pydantic import ValidationError

from edge.arrays import Image
from edge.bundle.migrations import FORMAT_2_TOMATO_TREATS
from edge.config import Config
from edge.errors import EdgeError, format_validation_error
from edge.field.entries import KINDS, Entry, FrameEntry, from_row
from edge.field.log import FORMAT_VERSION

VERSION_2_DEFAULT_TREATS = {
    "grape": ("downy_mildew",),
    "tomato": FORMAT_2_TOMATO_TREATS,
}


class FieldLogReader:
    """An open field log. `config` is the run's, with its bundle's rate thresholds filled in."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path = path
        self._database = database
        [self.version] = database.execute("PRAGMA user_version").fetchone()
        if self.version > FORMAT_VERSION:
            raise EdgeError(
                f"{path}: format version {self.version} is newer than this edge; upgrade"
            )
        self.metadata: dict[str, str] = dict(database.execute("SELECT key, value FROM run"))
        fields = json.loads(self.metadata["config"])
        for camera in fields["cameras"]:
            camera["source"] = "0"  # not logged, since a URL may contain a password
        config = Config.model_validate(fields | {"bench_test": True})
        self.default_rate_thresholds: Mapping[str, float] = (
            json.loads(self.metadata.get("default_rate_thresholds", "null"))
            or config.get_starter_thresholds()
        )
        self.config = config.apply_rate_thresholds(self.default_rate_thresholds)
        self.job = self.metadata.get("job") or None
        self._unknown_kinds: list[str] = []
        database.create_function("record_unknown_kind", 1, self._unknown_kinds.append)

    def get_default_treats(self) -> list[str]:
        """Return what a product without `treats` treated in this run."""
        if "default_treats" in self.metadata:
            return list(json.loads(self.metadata["default_treats"]))
        return list(VERSION_2_DEFAULT_TREATS.get(self.config.crop, ()))

    def get_class_names(self) -> list[str]:
        """Return the names that a product's `treats` could list in this run."""
        return list(json.loads(self.metadata.get("class_names", "[]")))

    def iter_entries(self, *kinds: str) -> Iterator[tuple[float, Entry]]:
        """Yield the time and entry of each row of `kinds` (by default all), in logged order."""
        for row in self.select_columns("at_s, kind, fields, evidence", *(kinds or KINDS)):
            try:
                entry = from_row(*row)
            except EdgeError as error:
                raise EdgeError(f"{self.path}: {error}") from error
            yield row[0], entry

    def select_columns(self, columns: str, *kinds: str) -> Iterator[Any]:
        """Yield the SQL `columns` of each row of `kinds`, in logged order.

        Raises EdgeError at the end if the log has a row of an unknown kind.
        """
        placeholders = ", ".join("?" * len(kinds))
        known_placeholders = ", ".join("?" * len(KINDS))
        query = f"""
            SELECT {columns} FROM entries
            WHERE CASE WHEN kind IN ({placeholders}) THEN 1
                WHEN kind IN ({known_placeholders}) THEN 0 ELSE record_unknown_kind(kind) END
            ORDER BY rowid"""
        return chain(self._database.execute(query, (*kinds, *KINDS)), self._check_kinds())

    def _check_kinds(self) -> Iterator[Any]:
        if self._unknown_kinds:
            raise EdgeError(f"{self.path}: unknown kind of log entry {self._unknown_kinds[0]!r}")
        yield from ()

    def read_frame(self, frame: FrameEntry) -> Image | None:
        """Decode one frame of the recorded video, or return None if it is no longer there."""
        if not (path := self.find_file(frame.file)):
            return None
        offset = min(frame.start, path.stat().st_size)
        content = np.fromfile(path, np.uint8, frame.length, offset=offset)
        return cv2.imdecode(content, cv2.IMREAD_COLOR) if len(content) == frame.length else None

    def get_end_s(self) -> float:
        query = "SELECT max(at_s) FROM (SELECT at_s FROM entries ORDER BY rowid DESC LIMIT 100)"
        return self._database.execute(query).fetchone()[0] or 0.0

    def find_file(self, name: str) -> Path | None:
        """Return the path of a photo or video that the log names, if it still exists."""
        path = (self.path.parent / name).resolve()
        is_inside = path.is_relative_to(self.path.parent.resolve())
        return path if is_inside and path.suffix in (".jpg", ".mjpeg") and path.is_file() else None


@contextmanager
def open_log(path: Path) -> Iterator[FieldLogReader]:
    if not path.is_file():
        raise EdgeError(f"{path}: no such field log")
    # With no journal beside it, nothing is pending, and it opens on a read-only card too.
    journal = path.with_name(f"{path.name}-wal")
    uri = f"{path.resolve().as_uri()}?{'mode=ro' if journal.exists() else 'immutable=1'}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as database:
            # SQLite then opens a truncated file, and fails only at a missing page.
            database.execute("PRAGMA writable_schema = ON")
            yield FieldLogReader(path, database)
    except ValidationError as error:
        raise EdgeError(f"{path}: damaged: {format_validation_error(error)}") from error
    except (sqlite3.Error, json.JSONDecodeError, KeyError) as error:
        raise EdgeError(f"{path}: not a field log, or damaged ({error})") from error
