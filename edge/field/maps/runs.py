"""Finds the field logs of a fleet, and reads each run once."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from edge.errors import EdgeError
from edge.field.maps.passes import Pass
from edge.field.maps.segments import find_passes
from edge.field.maps.timeline import read_timeline
from edge.field.recorded import open_log

EMPTY_LOG_BYTES = 4096  # one page: the power was cut before the run began
MIN_PARALLEL_BYTES = 50_000_000  # of logs; less is read before a worker has started
MAX_WORKERS = 3  # each takes about 200 MB for a ten-hour log


@dataclass(frozen=True)
class _Run:
    path: Path
    device: str
    run_id: str
    end_s: float
    is_damaged: bool
    passes: list[Pass]


def read_passes(inputs: Sequence[Path], stretch_m: float) -> tuple[list[Pass], list[str]]:
    """Read the logs in `inputs`. Return their passes, and a warning for each damaged log."""
    runs: dict[tuple[str, str], _Run] = {}
    errors = []
    for result in _read_runs(find_log_files(inputs), stretch_m):
        if isinstance(result, str):
            errors.append(result)
        else:  # a copy would count its liquid twice, and may have been taken mid-run
            key = result.device, result.run_id
            runs[key] = max(runs.get(key, result), result, key=_rank_completeness)
    if not runs:
        raise EdgeError("; ".join(errors))
    warnings = [f"{error}; it is left out" for error in errors]
    warnings += [
        f"{run.path}: truncated or damaged; only its first {run.end_s:.0f} s are included"
        for run in runs.values()
        if run.is_damaged
    ]
    return list(_label_machines(list(runs.values()))), warnings


def find_log_files(inputs: Sequence[Path]) -> list[Path]:
    """Return each log once. A directory is searched recursively, except for hidden entries."""
    log_paths = []
    for path in inputs:
        if path.is_file():
            log_paths.append(path)
            continue
        if not path.is_dir():
            raise EdgeError(f"{path}: no such field log")
        candidates = [
            candidate
            for candidate in sorted(path.rglob("*.sqlite"))
            if not any(part.startswith(".") for part in candidate.relative_to(path).parts)
            and candidate.is_file()
            and candidate.stat().st_size > EMPTY_LOG_BYTES
        ]
        if not candidates:
            raise EdgeError(f"{path}: no field logs in this directory or below it")
        log_paths += candidates
    return list({path.resolve(): path for path in log_paths}.values())


def _read_runs(paths: Sequence[Path], stretch_m: float) -> Iterator[_Run | str]:
    read_run = partial(_read_run, stretch_m=stretch_m)
    worker_count = min(MAX_WORKERS, os.cpu_count() or 1, len(paths))
    if worker_count == 1 or sum(path.stat().st_size for path in paths) < MIN_PARALLEL_BYTES:
        yield from map(read_run, paths)
        return
    with ProcessPoolExecutor(worker_count, get_context("spawn")) as pool:
        yield from pool.map(read_run, paths)


def _read_run(path: Path, stretch_m: float) -> _Run | str:
    """Return the run in `path`, or the reason why it cannot be opened."""
    try:
        with open_log(path) as log:
            timeline = read_timeline(log)
            return _Run(
                path=path,
                device=log.config.device,
                run_id=log.metadata["run"],
                end_s=timeline.end_s,
                is_damaged=timeline.is_damaged,
                passes=find_passes(log, timeline, stretch_m),
            )
    except EdgeError as error:
        return str(error)


def _rank_completeness(run: _Run) -> tuple[float, bool, int]:
    return run.end_s, not run.is_damaged, sum(len(pass_.photos) for pass_ in run.passes)


def _label_machines(runs: Sequence[_Run]) -> Iterator[Pass]:
    """Yield all passes. Machines that share a device name and run numbers get their directory."""
    paths_by_device = defaultdict(list)
    for run in runs:
        paths_by_device[run.device].append(run.path.resolve())
    for run in runs:
        paths = paths_by_device[run.device]
        machine = run.device
        if len({path.stem for path in paths}) < len(paths):
            root = Path(os.path.commonpath([path.parent for path in paths]))
            machine += f" ({run.path.resolve().parent.relative_to(root).as_posix()})"
        for pass_ in run.passes:
            yield replace(pass_, machine=machine)
