"""A fake of pycuda and of TensorRT's runtime. NVIDIA's real builder builds the engines.

A stream runs its operations only when they are awaited, so a missing wait gives wrong data.
"""

import ctypes
import types

import numpy as np
import onnx

from edge.inference.onnx_runtime import open_onnx

GRAPHS = {}  # by the plan built from them
STREAMS = {}


def view_memory(address, shape, dtype):
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * byte_count).from_address(address), dtype).reshape(shape)


class Error(Exception):
    pass


class Context:
    depth = 0

    def push(self):
        Context.depth += 1

    @staticmethod
    def pop():
        Context.depth -= 1


class Device:
    def __init__(self, number):
        assert number == 0

    def name(self):
        return "Orin (nvgpu)"

    def compute_capability(self):
        return 8, 7

    def retain_primary_context(self):
        return Context()


class Stream:
    def __init__(self, flags=0):
        self.handle = len(STREAMS) + 1
        self._operations = []
        self._completed_count = 0
        STREAMS[self.handle] = self

    def wait_for_event(self, evt):
        self._enqueue(lambda position=evt._position: position[0]._run_until(position[1]))

    def _enqueue(self, operation):
        assert Context.depth, "no current context"
        self._operations.append(operation)

    def _run_until(self, count):
        while self._completed_count < count:
            self._completed_count += 1
            self._operations[self._completed_count - 1]()


class Event:
    def record(self, stream=None):
        self._position = stream, len(stream._operations)

    def synchronize(self):
        self._position[0]._run_until(self._position[1])


class DeviceAllocation:
    count = 0

    def __init__(self, size):
        self._memory = np.zeros(size, np.uint8)
        DeviceAllocation.count += 1

    def __int__(self):
        return self._memory.ctypes.data


def init(flags=0):
    assert flags == 0


def mem_alloc(bytes):
    return DeviceAllocation(bytes)


def pagelocked_empty(shape, dtype):
    return np.zeros(shape, dtype)


def memcpy_htod_async(dest, src, stream=None):
    assert src.nbytes <= dest._memory.nbytes
    stream._enqueue(lambda: np.copyto(view_memory(int(dest), src.shape, src.dtype), src))


def memcpy_dtoh_async(dest, src, stream=None):
    assert dest.nbytes <= src._memory.nbytes
    stream._enqueue(lambda: np.copyto(dest, view_memory(int(src), dest.shape, dest.dtype)))


class IExecutionContext:
    def __init__(self, graph):
        self._graph = graph
        self._addresses = {}

    def set_input_shape(self, name, shape):
        self._network = open_onnx(self._graph, shape[1:3], fuse_int8=False)
        grids = self._network.run(np.zeros(shape[1:], np.uint8))
        self._shapes = {name: shape} | {
            role: (shape[0], *grid.shape) for role, grid in grids.items()
        }
        return True

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        def run(shapes=self._shapes):
            for index, image in enumerate(
                view_memory(self._addresses["image"], shapes["image"], np.uint8)
            ):
                for role, grid in self._network.run(image).items():
                    view_memory(self._addresses[role], shapes[role], np.float32)[index] = grid

        STREAMS[stream_handle]._enqueue(run)
        return True


class ICudaEngine:
    def __init__(self, graph):
        self._graph = graph
        parsed = onnx.load_from_string(graph).graph
        self._tensors = {info.name: info for info in (*parsed.input, *parsed.output)}

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_shape(self, name):
        return [
            dimension.dim_value or -1
            for dimension in self._tensors[name].type.tensor_type.shape.dim
        ]

    def create_execution_context(self):
        return IExecutionContext(self._graph)


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        graph = GRAPHS.get(serialized_engine)
        return graph and ICudaEngine(graph)


def replace_runtime(trt):
    return types.SimpleNamespace(**vars(trt) | {"Runtime": Runtime})
