"""Decoded samples on disk, so that memory does not grow with the number of images."""

from __future__ import annotations

import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
from platformdirs import user_cache_path

from edge_training.data.samples import LazySample, Sample

MAX_CACHE_BYTES = 16 * 10**9


class SampleCache:
    """An unlinked temporary file, which forked workers share and a killed run cannot leak."""

    def __init__(self) -> None:
        directory = user_cache_path("edge", ensure_exists=True)  # /tmp may be held in memory
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._capacity_bytes = min(MAX_CACHE_BYTES, shutil.disk_usage(directory).free // 4)
        self._size_bytes = 0
        self._lock = threading.Lock()

    def add_sample(self, decode_sample: LazySample) -> LazySample:
        """Decode a sample once and return its loader, or `decode_sample` if the cache is full."""
        sample = decode_sample()
        arrays = (sample.image_bgr, sample.target, sample.weight)
        content = b"".join(array.tobytes() for array in arrays)
        page_count = math.ceil(len(content) / mmap.ALLOCATIONGRANULARITY)
        with self._lock:
            offset = self._size_bytes
            if offset + len(content) > self._capacity_bytes:
                return decode_sample
            self._size_bytes += page_count * mmap.ALLOCATIONGRANULARITY
        if os.pwrite(self._file.fileno(), content, offset) < len(content):
            return decode_sample
        empty = np.empty(0, np.uint8)
        metadata = replace(sample, image_bgr=empty, target=empty, weight=empty)
        return partial(self._map_sample, offset, [array.shape for array in arrays], metadata)

    def _map_sample(self, offset: int, shapes: list[tuple[int, ...]], metadata: Sample) -> Sample:
        ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # one call instead of a fault for each page
        mapping = mmap.mmap(self._file.fileno(), ends[-1], flags, mmap.PROT_READ, offset=offset)
        parts = np.split(np.frombuffer(mapping, np.uint8), ends[:-1])
        image_bgr, target, weight = map(np.reshape, parts, shapes)
        return replace(metadata, image_bgr=image_bgr, target=target, weight=weight)
