"""Swaps in a new bundle once it has loaded and passed its probes beside the one that runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from edge.bundle.manifest import SECOND_STAGE
from edge.config import Config
from edge.daemon.bundle_compatibility import check_frame_size_preserved, check_treats_preserved
from edge.daemon.frame_buffer import FrameRingBuffer
from edge.daemon.inference import InferenceClient
from edge.daemon.shared_bundle import SharedBundle
from edge.errors import EdgeError

POLL_INTERVAL_S = 1.0
FileStamps = list[tuple[str, int, int, int]]
log = logging.getLogger(__name__)


class BundleWatcher:
    """Watches the config's `bundle`, and acts once its files have stopped changing."""

    def __init__(self, config: Config, buffers: Mapping[str, FrameRingBuffer]) -> None:
        self._config = config
        self._buffers = buffers
        self._handled_stamps = self._stamps = _get_file_stamps(config.bundle)
        self._checked_s = time.monotonic()
        self._executor = ThreadPoolExecutor(1)  # hashing a large bundle would delay commands
        self._bundle_future: Future[SharedBundle] | None = None
        self._candidate: InferenceClient | None = None

    def poll_successor(self, running: InferenceClient) -> InferenceClient | None:
        """Return the successor once it is ready. Raises EdgeError for a bundle that is refused."""
        try:
            if self._candidate:
                return self._poll_candidate(self._candidate)
            if self._bundle_future is None:
                self._check_files()
            elif self._bundle_future.done():
                bundle_future = self._bundle_future
                self._bundle_future = None
                self._start_candidate(bundle_future.result(), running)
        except EdgeError:
            self.close()
            raise
        return None

    def close(self) -> None:
        if self._candidate:
            self._candidate.close()
        self._candidate = None

    def _check_files(self) -> None:
        if time.monotonic() - self._checked_s >= POLL_INTERVAL_S:
            self._checked_s = time.monotonic()
            previous_stamps = self._stamps
            self._stamps = _get_file_stamps(self._config.bundle)
            if self._stamps == previous_stamps != self._handled_stamps:
                self._handled_stamps = self._stamps
                self._bundle_future = self._executor.submit(SharedBundle, self._config)

    def _start_candidate(self, bundle: SharedBundle, running: InferenceClient) -> None:
        if bundle.sha256 == running.bundle.sha256:
            return
        check_treats_preserved(running.bundle.manifest, bundle.manifest, self._config)
        check_frame_size_preserved(running.bundle.manifest, bundle.manifest)
        log.info("Checking the new bundle %s.", bundle.sha256[:12])
        self._candidate = InferenceClient(self._config, bundle, self._buffers)
        for size in running.sizes or [bundle.inputs.frame]:
            self._candidate.load_network(size)

    def _poll_candidate(self, candidate: InferenceClient) -> InferenceClient | None:
        candidate.poll_results()
        if candidate.failure:
            raise EdgeError(candidate.failure)
        if candidate.is_loading:
            return None
        self._candidate = None
        return candidate


def _get_file_stamps(bundle: Path | None) -> FileStamps:
    if bundle is None:
        return []
    with suppress(OSError):  # in the middle of being replaced
        paths = [bundle]
        if bundle.is_dir():
            paths = sorted([*bundle.iterdir(), *bundle.glob(f"{SECOND_STAGE}/*")])
        statuses = [(path.name, path.stat()) for path in paths]
        return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in statuses]
    return []
