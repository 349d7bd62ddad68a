"""Build TensorRT engines on the device. One code path serves TensorRT 10 and 11."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Any

from edge.arrays import Size
from edge.bundle.manifest import INPUT_NAME
from edge.errors import EdgeError
from edge.inference.engine_cache import read_cache_file, write_cache_file

PROGRESS_INTERVAL_S = 10.0
log = logging.getLogger(__name__)


def create_logger(trt: Any) -> Any:
    """Return a TensorRT logger that logs errors, and keeps the latest in `last_error`."""

    class ErrorLogger(trt.ILogger):
        last_error: str | None = None

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = message
                log.error("TensorRT: %s", message)

    return ErrorLogger()


def build_plan(
    trt: Any, logger: Any, graph: bytes, size: Size, max_batch: int, timing_cache_path: Path
) -> bytes:
    """Return the serialized engine of the ONNX `graph`, for up to `max_batch` images of `size`.

    The network is strongly typed, so each layer runs in the precision that the graph gives it.
    `logger` comes from `create_logger`.
    """
    logger.last_error = None
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EdgeError(f"TensorRT cannot parse the graph: {errors}")
    config = builder.create_builder_config()
    # The config does not own the monitor or the timing cache, so both need a reference here.
    monitor = _create_progress_monitor(trt)
    config.progress_monitor = monitor
    timing_cache = config.create_timing_cache(read_cache_file(timing_cache_path))
    if not config.set_timing_cache(timing_cache, ignore_mismatch=False):
        timing_cache = config.create_timing_cache(b"")
        config.set_timing_cache(timing_cache, ignore_mismatch=False)
    input_shape = tuple(network.get_input(0).shape)
    if -1 in input_shape:
        max_shape = (max_batch if input_shape[0] == -1 else 1, *size, 3)
        profile = builder.create_optimization_profile()
        profile.set_shape(INPUT_NAME, (1, *size, 3), max_shape, max_shape)
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    write_cache_file(timing_cache_path, bytes(timing_cache.serialize()))
    if plan is None:
        raise EdgeError(f"TensorRT cannot build the engine: {logger.last_error}")
    return bytes(plan)


def _create_progress_monitor(trt: Any) -> Any:
    class ProgressMonitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._step_counts: dict[str, int] = {}
            self._started_s = time.monotonic()
            self._reported_s = self._started_s

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._step_counts[phase_name] = num_steps

        def phase_finish(self, phase_name: str) -> None:
            self._step_counts.pop(phase_name, None)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if time.monotonic() - self._reported_s >= PROGRESS_INTERVAL_S:
                self._reported_s = time.monotonic()
                elapsed_s = self._reported_s - self._started_s
                step_count = self._step_counts.get(phase_name)
                log.info("%.0f s: %s, step %d of %s.", elapsed_s, phase_name, step + 1, step_count)
            return True  # False would cancel the build

    return ProgressMonitor()
