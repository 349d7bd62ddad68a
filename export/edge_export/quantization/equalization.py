"""Cross-layer equalization (Nagel et al. 2019) of the channels that share one INT8 range.

A channel with small values is scaled up in the convolutions that write it, and down in those that
read it. The graph computes the same outputs, and no activation's maximum grows.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from edge.arrays import Array, Image
from edge_export.graph import ACTIVATIONS, GraphEditor, get_constant, trace_tensors

STRENGTH = 0.8  # below 1, so that a channel keeps headroom for values that no photo produced
MAX_GAIN = 16.0


def equalize_channels(model: onnx.ModelProto, images: Sequence[Image]) -> onnx.ModelProto:
    editor = GraphEditor(model)
    parameters = find_convolutions(editor.graph)
    groups = _find_scaling_groups(editor.graph, parameters)
    peaks = _measure_channel_peaks(model, list(set().union(*groups)), images)
    fused_values = {node.inputs[0] for node in editor.graph if node.op_type in ACTIVATIONS}
    for group in groups:
        headrooms = [
            peaks[value].max() / peaks[value].clip(min=1e-6)
            for value in group
            if value not in fused_values
        ]
        gain = (np.min(headrooms, axis=0) ** STRENGTH).clip(1, MAX_GAIN).astype(np.float32)
        for node, (weight, bias) in parameters.items():
            if node.outputs[0] in group:
                weight = (weight.T * gain).T
                bias = bias * gain
            if node.inputs[0] in group:
                gain_by_group = gain.reshape(-1, weight.shape[1])
                gain_by_output = np.repeat(gain_by_group, len(weight) // len(gain_by_group), axis=0)
                weight = (weight.T / gain_by_output.T).T
            parameters[node] = (weight, bias)
    for node, (weight, bias) in parameters.items():
        set_convolution_parameters(editor, node, weight, bias)
    return editor.to_proto()


def find_convolutions(graph: ir.Graph) -> dict[ir.Node, tuple[Array, Array]]:
    """Return the weight and bias of each convolution that has constant ones."""
    parameters = {}
    for node in graph:
        if node.op_type == "Conv" and (weight := get_constant(node.inputs[1])) is not None:
            has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
            bias = get_constant(node.inputs[2]) if has_bias else np.zeros(len(weight), weight.dtype)
            if bias is not None:
                parameters[node] = (weight, bias)
    return parameters


def set_convolution_parameters(
    editor: GraphEditor, node: ir.Node, weight: Array, bias: Array
) -> None:
    node.resize_inputs(3)
    node.replace_input_with(1, editor.add_constant(weight, f"{node.name}.weight"))
    node.replace_input_with(2, editor.add_constant(bias, f"{node.name}.bias"))


def _measure_channel_peaks(
    model: onnx.ModelProto, values: Sequence[ir.Value], images: Sequence[Image]
) -> dict[ir.Value, Array]:
    peaks: dict[ir.Value, Array] = {}
    if not values:
        return peaks
    for tensors in trace_tensors(model, [str(value.name) for value in values], images):
        for value, tensor in zip(values, tensors.values(), strict=True):
            peak = np.abs(tensor).max(axis=(0, *range(2, tensor.ndim)))
            peaks[value] = np.maximum(peaks.get(value, peak), peak)
    return peaks


def _find_scaling_groups(graph: ir.Graph, convolutions: Collection[ir.Node]) -> list[set[ir.Value]]:
    """Return groups of tensors that scale together, and that only convolutions write or read."""
    groups: list[set[ir.Value]] = []
    fixed_values: set[ir.Value | None] = {*graph.inputs, *graph.outputs}
    fixed_values.update(graph.initializers.values())
    for node in graph:
        if node in convolutions:
            groups.append({node.outputs[0]})
        elif node.op_type in ("Add", "Resize", *ACTIVATIONS):
            operands = node.inputs[: 2 if node.op_type == "Add" else 1]
            joined = {node.outputs[0], *filter(None, operands)}
            overlapping = [group for group in groups if group & joined]
            groups = [group for group in groups if not group & joined]
            groups.append(joined.union(*overlapping))
        else:
            fixed_values.update([*node.inputs, *node.outputs])
    return [group for group in groups if group.isdisjoint(fixed_values)]
