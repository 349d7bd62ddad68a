"""Find the activations whose quantization changes the outputs most."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from edge.arrays import Array, Image
from edge.inference.onnx_runtime import open_onnx
from edge.perception.jobs import map_in_parallel
from edge_export.graph import ACTIVATIONS, GraphEditor
from edge_export.quantization.ranges import Range


def measure_quantization_error(
    model: onnx.ModelProto, ranges: Mapping[str, Range], images: Sequence[Image]
) -> dict[str, float]:
    """Quantize each tensor alone, and return its fraction of the total error, largest first."""
    nodes = model.graph.node
    fused_names = {node.input[0] for node in nodes if node.op_type in ACTIVATIONS}
    names = [
        node.output[0]
        for node in nodes
        if node.op_type in ("Conv", "Add", *ACTIVATIONS)
        if node.output[0] in ranges and node.output[0] not in fused_names
    ]
    exact_outputs = _infer_outputs(model, images)

    def measure_error(name: str) -> float:
        outputs = _infer_outputs(_quantize_tensor(model, name, *ranges[name]), images)
        return sum(
            float(np.square(output - exact).sum() / (np.square(exact).sum() + 1e-9))
            for output, exact in zip(outputs, exact_outputs, strict=True)
        )

    errors = dict(zip(names, map_in_parallel(measure_error, names), strict=True))
    total_error = sum(errors.values()) or 1.0
    return {
        name: errors[name] / total_error
        for name in sorted(names, key=errors.__getitem__, reverse=True)
    }


def find_adjacent_layers(model: onnx.ModelProto, tensor_names: Sequence[str]) -> list[str]:
    """Return the nodes that must stay in float to keep `tensor_names` unquantized."""
    nodes = model.graph.node
    names = set(tensor_names)
    names |= {
        node.input[0] for node in nodes if node.op_type in ACTIVATIONS and node.output[0] in names
    }
    return [node.name for node in nodes if names.intersection([*node.input, *node.output])]


def _infer_outputs(model: onnx.ModelProto, images: Sequence[Image]) -> list[Array]:
    network = open_onnx(model.SerializeToString(), images[0].shape[:2], threads=1, fuse_int8=False)
    outputs = network.infer(images)
    return [np.stack([image_outputs[role] for image_outputs in outputs]) for role in outputs[0]]


def _quantize_tensor(
    model: onnx.ModelProto, name: str, minimum: float, maximum: float
) -> onnx.ModelProto:
    editor = GraphEditor(model)
    exact = next(value for node in editor.graph for value in node.outputs if value.name == name)
    step = (maximum - minimum) / 255
    parameters = (np.array(step, np.float32), np.array(round(-minimum / step), np.uint8))
    quantize_node = editor.add_node("QuantizeLinear", None, *parameters)
    rounded = editor.apply_operator("DequantizeLinear", quantize_node.outputs[0], *parameters)
    editor.replace_value(exact, rounded)
    quantize_node.replace_input_with(0, exact)
    return editor.to_proto()
