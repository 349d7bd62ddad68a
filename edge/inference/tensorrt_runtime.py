"""TensorRT through pycuda. Frames are uploaded as bytes, and the graph normalizes them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from edge.arrays import Image, Size
from edge.bundle.manifest import INPUT_NAME
from edge.errors import EdgeError, create_missing_extra_error
from edge.inference.backend import InferenceBackend, ModelOutputs
from edge.inference.engine_cache import get_engine_path, get_timing_cache_path, load_or_build_engine
from edge.inference.engines import build_plan, create_logger


class GpuContext:
    """The two libraries, and the CUDA context that they share."""

    def __init__(self, trt: Any, cuda: Any) -> None:
        self.trt = trt
        self.cuda = cuda
        try:
            cuda.init()
            device = cuda.Device(0)
            self._context = device.retain_primary_context()
        except cuda.Error as error:
            raise EdgeError(
                f"TensorRT finds no usable GPU ({error}); for the CPU, choose onnxruntime"
            ) from error
        self.name = "{}-sm{}{}".format(device.name(), *device.compute_capability())
        self.logger = create_logger(trt)
        with self.activate_context():
            self.runtime = trt.Runtime(self.logger)

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the CUDA context current on the calling thread."""
        self._context.push()
        try:
            yield
        finally:
            self.cuda.Context.pop()


@cache
def find_gpu() -> GpuContext:
    try:
        import pycuda.driver
        import tensorrt
    except ImportError as error:
        raise create_missing_extra_error(f"TensorRT ({error})", "tensorrt") from error
    return GpuContext(tensorrt, pycuda.driver)


def open_tensorrt(graph: bytes, size: Size, max_batch: int) -> InferenceBackend:
    """Load or build the engine of the ONNX `graph`. Raise EdgeError if it cannot run here."""
    gpu = find_gpu()
    version = gpu.trt.__version__
    timing_cache_path = get_timing_cache_path(gpu.name, version)
    with gpu.activate_context():
        engine = load_or_build_engine(
            get_engine_path(graph, gpu.name, version, size, max_batch),
            lambda: build_plan(gpu.trt, gpu.logger, graph, size, max_batch, timing_cache_path),
            gpu.runtime.deserialize_cuda_engine,
        )
        has_dynamic_batch = engine.get_tensor_shape(INPUT_NAME)[0] == -1
        try:
            return TensorRtBackend(gpu, engine, size, max_batch if has_dynamic_batch else 1)
        except gpu.cuda.Error as error:
            raise EdgeError(f"cannot allocate the engine's buffers: {error}") from error


class _BatchBuffers:
    """The execution context, pinned memory and device memory of one batch in flight."""

    def __init__(self, gpu: GpuContext, engine: Any, size: Size, max_batch: int) -> None:
        self.context = engine.create_execution_context()
        if self.context is None:
            raise EdgeError(f"TensorRT cannot create an execution context: {gpu.logger.last_error}")
        self.context.set_input_shape(INPUT_NAME, (max_batch, *size, 3))
        self.image_count = max_batch
        self.host = {}
        self.device = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = tuple(self.context.get_tensor_shape(name))
            dtype = np.uint8 if name == INPUT_NAME else np.float32
            self.host[name] = gpu.cuda.pagelocked_empty(shape, dtype)
            self.device[name] = gpu.cuda.mem_alloc(self.host[name].nbytes)
            self.context.set_tensor_address(name, int(self.device[name]))
        self.output_names = [name for name in self.host if name != INPUT_NAME]
        self.uploaded = gpu.cuda.Event()
        self.computed = gpu.cuda.Event()
        self.downloaded = gpu.cuda.Event()


class TensorRtBackend(InferenceBackend):
    """Upload, compute and download run on separate streams, so consecutive batches overlap."""

    depth = 2

    def __init__(self, gpu: GpuContext, engine: Any, size: Size, max_batch: int) -> None:
        self.max_batch = max_batch
        self._gpu = gpu
        self._engine = engine  # must outlive its execution contexts
        self._upload_stream = gpu.cuda.Stream()
        self._compute_stream = gpu.cuda.Stream()
        self._download_stream = gpu.cuda.Stream()
        self._free = deque(_BatchBuffers(gpu, engine, size, max_batch) for _ in range(self.depth))
        self._pending: deque[_BatchBuffers] = deque()
        self._infer_lock = threading.Lock()

    def submit(self, images: Sequence[Image]) -> None:
        cuda = self._gpu.cuda
        buffers = self._free[0]
        image_count = len(images)
        pixels = buffers.host[INPUT_NAME][:image_count]
        np.stack(images, out=pixels)
        with self._gpu.activate_context():
            if image_count != buffers.image_count:
                buffers.context.set_input_shape(INPUT_NAME, pixels.shape)
                buffers.image_count = image_count
            cuda.memcpy_htod_async(buffers.device[INPUT_NAME], pixels, self._upload_stream)
            buffers.uploaded.record(self._upload_stream)
            self._compute_stream.wait_for_event(buffers.uploaded)
            if not buffers.context.execute_async_v3(self._compute_stream.handle):
                raise EdgeError(f"TensorRT cannot run the engine: {self._gpu.logger.last_error}")
            buffers.computed.record(self._compute_stream)
            self._download_stream.wait_for_event(buffers.computed)
            for name in buffers.output_names:
                destination = buffers.host[name][:image_count]
                cuda.memcpy_dtoh_async(destination, buffers.device[name], self._download_stream)
            buffers.downloaded.record(self._download_stream)
        self._pending.append(self._free.popleft())

    def collect(self) -> list[ModelOutputs]:
        buffers = self._pending.popleft()
        with self._gpu.activate_context():
            buffers.downloaded.synchronize()
        self._free.append(buffers)
        return [
            {name: buffers.host[name][index].copy() for name in buffers.output_names}
            for index in range(buffers.image_count)
        ]

    def infer(self, images: Sequence[Image]) -> list[ModelOutputs]:
        """Thread-safe. Keeps `depth` batches in flight."""
        outputs = []
        with self._infer_lock:
            try:
                for start in range(0, len(images), self.max_batch):
                    if not self._free:
                        outputs += self.collect()
                    self.submit(images[start : start + self.max_batch])
            finally:  # after an error too, or the next call would receive these outputs
                while self._pending:
                    outputs += self.collect()
        return outputs
