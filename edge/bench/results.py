"""What `edge bench` reports, saves and compares."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from edge.errors import EdgeError, format_validation_error
from edge.files.atomic import write_atomically
from edge.files.toml import StrictModel

MAX_SAVED_BYTES = 10_000_000
COMPARED_KEYS = (
    "p50_ms",
    "p99_ms",
    "fps",
    "startup_s",
    "peak_memory_mb",
    "daemon_p50_ms",
    "daemon_p99_ms",
)


class TimingWindow(StrictModel):
    """A tenth of a trial."""

    until_s: float
    p50_ms: float
    temperature_c: float | None = None
    watts: float | None = None


class BenchResult(StrictModel):
    task: str
    runtime: str
    precision: str
    p50_ms: float  # the next three fields measure frame to command
    p95_ms: float
    p99_ms: float
    model_p50_ms: float
    model_p95_ms: float
    model_p99_ms: float
    daemon_p50_ms: float | None = None  # these two: a decoded frame to an MQTT subscriber
    daemon_p99_ms: float | None = None
    daemon_frames: int | None = None
    daemon_cpu_ms_per_m: float | None = None
    second_stage_p50_ms: float | None = None  # in the daemon, from a batch's request to its verdict
    stages_ms: dict[str, float]  # medians
    fps: float
    frames: int
    slowdown_pct: float  # of the last third of the trial against the first
    startup_s: float  # from opening the bundle to the first command
    peak_memory_mb: float
    size_mb: float
    accuracy: dict[str, float] | None = None
    power_mode: str | None = None
    watts: float | None = None
    temperature_c: float | None = None
    cameras: int
    top_speed_kmh: float
    change_pct: dict[str, float] | None = None  # against a saved result
    timeline: list[TimingWindow]
    version: Literal[1] = 1

    def flatten_fields(self) -> dict[str, object]:
        """Return the fields with nested dicts flattened, for a table or CSV."""
        row: dict[str, object] = {}
        for key, value in self.model_dump(exclude={"timeline"}, exclude_none=True).items():
            if isinstance(value, dict):
                row |= {f"{key}.{subkey}": item for subkey, item in value.items()}
            else:
                row[key] = value
        return row


def compare_with_baseline(result: BenchResult, baselines: Sequence[BenchResult]) -> BenchResult:
    """Return `result` with `change_pct` set, if `baselines` has the same variant."""
    variant = (result.task, result.runtime, result.precision)
    for baseline in baselines:
        if (baseline.task, baseline.runtime, baseline.precision) == variant:
            changes = {
                name: round(100 * (getattr(result, name) / getattr(baseline, name) - 1), 1)
                for name in COMPARED_KEYS
                if getattr(baseline, name) and getattr(result, name) is not None
            }
            return result.model_copy(update={"change_pct": changes})
    return result


def write_results(path: Path, results: Sequence[BenchResult]) -> None:
    lines = [result.model_dump_json(exclude_none=True) + "\n" for result in results]
    write_atomically(path, "".join(lines))


def read_results(path: Path) -> list[BenchResult]:
    if path.stat().st_size > MAX_SAVED_BYTES:
        raise EdgeError(f"{path}: larger than {MAX_SAVED_BYTES // 10**6} MB")
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        results = [BenchResult.model_validate_json(line) for line in lines if line.strip()]
    except ValidationError as error:
        raise EdgeError(
            f"{path}: not saved by `edge bench`: {format_validation_error(error)}"
        ) from error
    if not results:
        raise EdgeError(f"{path}: the file is empty")
    return results
