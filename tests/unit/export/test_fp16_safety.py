"""ONNX Runtime's CPU kernels compute FP16 graphs in FP32, so the parity gate sees no overflow."""

import numpy as np
import onnx
import pytest

from edge.bundle.reader import STARTERS, open_bundle
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import choose_variant
from edge_export.graph import trace_tensors

HEADROOM = 4
STARTER_PATHS = sorted(path.parent for path in STARTERS.glob("*/manifest.json"))


def read_typed_graph(bundle, precision):
    """Return the variant's ONNX model, and the element type of each tensor."""
    graph = bundle.read_graph(choose_variant(bundle, "tensorrt", precision))
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph))
    return model, {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}


@pytest.mark.parametrize("path", STARTER_PATHS, ids=lambda path: path.name)
def test_starter_cannot_overflow_in_fp16(path, row):
    bundle = open_bundle(path)
    model, element_types = read_typed_graph(bundle, "fp16")
    sensitive_nodes = [
        node for node in model.graph.node if node.op_type in ("LayerNormalization", "Softmax")
    ]
    assert bool(sensitive_nodes) == path.name.endswith("-large")
    assert {element_types[node.input[0]] for node in sensitive_nodes} <= {onnx.TensorProto.FLOAT}

    model, element_types = read_typed_graph(bundle, "fp32")
    names = [
        node.output[0]
        for node in model.graph.node
        if node.op_type in ("Conv", "MatMul", "Add")
        and element_types.get(node.output[0]) == onnx.TensorProto.FLOAT
    ]
    [tensors] = trace_tensors(
        model, names, [resize_antialiased(row.render_view(3.2)[0], (160, 160))]
    )
    peak = max(np.abs(tensor).max() for tensor in tensors.values())
    assert 1 < peak < np.finfo(np.float16).max / HEADROOM
