"""Measure the time and memory of a process, or the time of a call."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

EDGE = [str(Path(sys.executable).with_name("edge"))]
SAMPLE_INTERVAL_S = 0.25
# A child inherits its parent's peak memory, so a small process starts the command.
LAUNCHER = """
import os, subprocess, sys, time
start_s = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)
sys.exit(bool(status))
"""


class ResourceUsage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: int  # resident, summed over the process and its workers


def measure_process(command: Sequence[object], **options: Any) -> ResourceUsage:
    """Run `command` with the `options` of Popen. Raise RuntimeError if it fails."""
    arguments = [sys.executable, "-c", LAUNCHER, *map(str, command)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    peak_bytes = 0
    with psutil.Popen(arguments, text=True, **pipes, **options) as launcher:
        while True:
            try:
                stdout, stderr = launcher.communicate(timeout=SAMPLE_INTERVAL_S)
                break
            except subprocess.TimeoutExpired:
                with suppress(psutil.NoSuchProcess):
                    processes = launcher.children(recursive=True)
                    peak_bytes = max(
                        peak_bytes, sum(process.memory_info().rss for process in processes)
                    )
    if launcher.returncode:
        raise RuntimeError(f"{command} failed: {stderr}")
    wall_s, cpu_s, process_peak_bytes = map(float, stdout.split())
    return ResourceUsage(wall_s, cpu_s, round(max(peak_bytes, process_peak_bytes) / 1e6))


def time_call(function: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    function()
    return time.perf_counter() - started_s
