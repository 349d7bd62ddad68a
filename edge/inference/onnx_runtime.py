"""ONNX Runtime on the CPU."""

from __future__ import annotations

import onnxruntime

from edge.arrays import Size
from edge.bundle.manifest import INPUT_NAME
from edge.bundle.reader import BundleError
from edge.inference.backend import (
    MAX_THREADS,
    BlockingBackend,
    InferenceBackend,
    count_usable_cores,
)


def open_onnx(
    graph: bytes, size: Size, threads: int | None = None, fuse_int8: bool = True
) -> InferenceBackend:
    """Open the ONNX `graph` for images of `size`.

    Without `fuse_int8`, Q/DQ nodes are computed in float: that imitates another device's INT8, and
    expands a compact bundle's weights once, at load.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or min(count_usable_cores(), MAX_THREADS)
    options.log_severity_level = 4  # errors are raised as exceptions
    # Threads spin between layers, but not between frames, where that would starve the decoder.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(not fuse_int8)))
    for name, length in zip(("batch", "rows", "columns"), (1, *size), strict=True):
        options.add_free_dimension_override_by_name(name, length)
    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no base class
        raise BundleError(f"ONNX Runtime cannot load the graph: {error}") from error
    roles = [output.name for output in session.get_outputs()]
    return BlockingBackend(
        lambda images: dict(zip(roles, session.run(roles, {INPUT_NAME: images}), strict=True))
    )
