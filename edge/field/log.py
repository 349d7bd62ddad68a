"""The field log: one SQLite file for each run, with every event, command and alert."""

from __future__ import annotations

import sqlite3
import threading
from collections import deque
from contextlib import closing
from pathlib import Path

from edge.field.entries import Entry, Row, to_row

FORMAT_VERSION = 3  # 2 added ticks, jobs and photos; 3, evidence by class and verdicts
FLUSH_INTERVAL_S = 0.5
RETRY_INTERVAL_S = 5.0
MAX_QUEUED_ENTRIES = 20_000  # entries held while the disk stalls

# Each flush is checkpointed into the main file at once, so a copy of that file alone is complete.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA wal_autocheckpoint = 1;
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE IF NOT EXISTS run (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS entries (at_s REAL, kind TEXT, fields TEXT, evidence BLOB);
"""


class FieldLog:
    """Writes on its own thread: a slow or full disk never delays a command."""

    def __init__(self, directory: Path, metadata: dict[str, str]) -> None:
        self.path: Path | None = None  # once the file exists
        self.error: str | None = None  # while writing fails
        self._directory = directory
        self._metadata = metadata
        self._queued_entries: deque[tuple[float, Entry]] = deque(maxlen=MAX_QUEUED_ENTRIES)
        self._unwritten_rows: list[Row] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run_writer, daemon=True)

    def __enter__(self) -> FieldLog:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(5.0)

    def append_entry(self, at_s: float, entry: Entry) -> None:
        self._queued_entries.append((at_s, entry))

    def _run_writer(self) -> None:
        while True:
            is_last_attempt = self._stop.is_set()
            try:
                self._write_database()
                return
            except (OSError, sqlite3.Error) as error:
                self.error = f"the field log in {self._directory} cannot be written: {error}"
            if is_last_attempt:
                return
            self._stop.wait(RETRY_INTERVAL_S)

    def _write_database(self) -> None:
        self.path = self.path or self._create_file()
        with closing(sqlite3.connect(self.path)) as database:
            database.executescript(_SCHEMA)
            with database:
                database.executemany("REPLACE INTO run VALUES (?, ?)", self._metadata.items())
            while not self._stop.wait(FLUSH_INTERVAL_S):
                self._flush_entries(database)
            self._flush_entries(database)

    def _flush_entries(self, database: sqlite3.Connection) -> None:
        row_count = min(len(self._queued_entries), MAX_QUEUED_ENTRIES - len(self._unwritten_rows))
        self._unwritten_rows += [to_row(*self._queued_entries.popleft()) for _ in range(row_count)]
        with database:
            database.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", self._unwritten_rows)
        self._unwritten_rows = []
        self.error = None

    def _create_file(self) -> Path:
        """Create the next numbered file, since the clock may be unset.

        The number of a deleted log is not reused while its image directory exists.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        number = max(
            (int(path.stem) for path in self._directory.iterdir() if path.stem.isdecimal()),
            default=0,
        )
        while True:
            number += 1
            path = self._directory / f"{number:06d}.sqlite"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:  # another daemon shares the directory
                continue
            return path
