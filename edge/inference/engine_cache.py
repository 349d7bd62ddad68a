"""The on-disk cache of TensorRT engines and tactic timings. Each file starts with its SHA-256."""

from __future__ import annotations

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from edge.arrays import Size
from edge.errors import EdgeError
from edge.files.atomic import write_atomically

DIGEST_BYTES = hashlib.sha256().digest_size
MAX_BUILD_CRASHES = 2
BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
log = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "edge", "engines")


def get_engine_path(graph: bytes, gpu_name: str, version: str, size: Size, max_batch: int) -> Path:
    """Return a path whose name holds everything on which the engine's validity depends."""
    graph_hash = hashlib.sha256(graph).hexdigest()[:16]
    height, width = size
    return _get_path(
        f"{graph_hash}-{gpu_name}-trt{version}-{height}x{width}-batch{max_batch}.engine"
    )


def get_timing_cache_path(gpu_name: str, version: str) -> Path:
    return _get_path(f"{gpu_name}-trt{version}.timing")


def read_cache_file(path: Path) -> bytes:
    """Return the payload of the file at `path`, or b"" if it is absent, unreadable or corrupt."""
    try:
        content = path.read_bytes()
    except OSError:
        return b""
    payload = content[DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == content[:DIGEST_BYTES] else b""


def write_cache_file(path: Path, payload: bytes) -> None:
    try:
        write_atomically(path, hashlib.sha256(payload).digest() + payload)
    except OSError as error:
        log.warning("Cannot write %s, so the next start repeats this work: %s", path, error)


def load_or_build_engine(
    path: Path, build_plan: Callable[[], bytes], deserialize: Callable[[bytes], Any]
) -> Any:
    """Return the engine cached at `path`. Build it if it is absent, corrupt or rejected."""
    plan = read_cache_file(path)
    if plan and (engine := deserialize(plan)) is not None:
        return engine
    log.info("Building the TensorRT engine %s. On a Jetson this takes minutes, once.", path.name)
    with _count_build_crashes(path.with_suffix(".building")):
        plan = build_plan()
        engine = deserialize(plan)
    if engine is None:
        raise EdgeError("TensorRT cannot deserialize the engine that it has just built")
    write_cache_file(path, plan)
    return engine


@contextmanager
def _count_build_crashes(marker_path: Path) -> Iterator[None]:
    """Raise EdgeError for a build during which the process has died MAX_BUILD_CRASHES times.

    A segmentation fault or the out-of-memory killer leaves the marker file behind. Only crashes
    under the same parent process count, so a power cut or a daemon restart resets the count.
    """
    parent_id = f"{BOOT_ID_PATH.read_text().strip()}:{os.getppid()}".encode()
    crash_count = read_cache_file(marker_path).split().count(parent_id)
    if crash_count >= MAX_BUILD_CRASHES:
        raise EdgeError(
            f"the process died in {crash_count} attempts to build the engine, perhaps out of "
            f"memory; delete {marker_path} to try again"
        )
    write_cache_file(marker_path, b"\n".join([parent_id] * (crash_count + 1)))
    try:
        yield
    finally:
        with suppress(OSError):
            marker_path.unlink()


def _get_path(name: str) -> Path:
    return get_cache_directory() / re.sub(r"[^\w.-]+", "_", name)
