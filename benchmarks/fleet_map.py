"""Time `edge map` on ten machines with ten hours each. The logs need about 8 GB of disk."""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from inputs import write_field_log
from reporting import report_table
from timing import EDGE, measure_process

MACHINE_COUNT = 10
HOURS = 10


def write_fleet_logs(directory: Path) -> list[Path]:
    """Write one log, and copy it for each other machine with a run ID of its own."""
    paths = [directory / f"{index}/000001.sqlite" for index in range(MACHINE_COUNT)]
    for path in paths:
        path.parent.mkdir()
    write_field_log(paths[0], HOURS)
    for path in paths[1:]:
        shutil.copy(paths[0], path)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE run SET value = ? WHERE key = 'run'", [path.parent.name])
    return paths


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        paths = write_fleet_logs(Path(directory))
        usage = measure_process([*EDGE, "map", directory, "--out", Path(directory, "map")])
        row = {
            "machines": MACHINE_COUNT,
            "hours each": HOURS,
            "logs, GB": sum(path.stat().st_size for path in paths) / 1e9,
            "s": usage.wall_s,
            "CPU s": usage.cpu_s,
            "MB": usage.peak_mb,
        }
        report_table([row])


if __name__ == "__main__":
    main()
