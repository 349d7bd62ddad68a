"""Rewrites that speed up ONNX Runtime's INT8 graph without changing its outputs."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from edge.arrays import Array
from edge_export.graph import GraphEditor, get_constant

TO_NHWC = [0, 2, 3, 1]
TO_NCHW = [0, 3, 1, 2]


def tune_for_cpu(model: onnx.ModelProto, pixels_name: str) -> onnx.ModelProto:
    """Rewrite the quantized `model`, whose tensor `pixels_name` holds the normalized pixels."""
    editor = GraphEditor(model)
    for node in [node for node in editor.graph if node.op_type == "QuantizeLinear"]:
        source = node.inputs[0]
        if source is not None and source.name == pixels_name:
            # Quantizing the normalized pixels gives back the camera's bytes, so use those.
            transpose = editor.add_node("Transpose", editor.graph.inputs[0], perm=TO_NCHW)
            editor.replace_value(node.outputs[0], transpose.outputs[0])
            _widen_stem(editor, transpose)
        else:
            _replace_upsampling(editor, node)
    return editor.to_proto()


def _widen_stem(editor: GraphEditor, input_transpose: ir.Node) -> None:
    """Rewrite a first convolution of 3×3 with stride 2 to read four pixels as twelve channels.

    The fast kernel needs a multiple of four input channels. Each step then computes two columns.
    """
    stem = _get_only_consumer(_get_only_consumer(input_transpose, "DequantizeLinear"), "Conv")
    output_quantizer = _get_only_consumer(stem, "QuantizeLinear")
    if stem is None or output_quantizer is None:
        return
    dequantizers = [_get_producer(value, "DequantizeLinear") for value in stem.inputs[1:]]
    weight = get_constant(dequantizers[0].inputs[0]) if dequantizers[0] else None
    geometry = [list(stem.attributes.get_ints(key, ())) for key in ("strides", "pads")]
    if weight is None or weight.shape[1:] != (3, 3, 3) or geometry != [[2, 2], [1, 1, 1, 1]]:
        return

    for dequantizer in filter(None, dequantizers):
        for index, value in enumerate(dequantizer.inputs):
            array = np.asarray(get_constant(value))
            # All but the weight have one scale, zero point or bias for each output channel.
            widened = _widen_weight(array) if array.ndim == 4 else np.tile(array, 2)
            dequantizer.replace_input_with(index, editor.add_constant(widened))
    stem.attributes.clear()
    stem.attributes.add(ir.AttrInt64s("strides", [2, 1]))
    stem.attributes.add(ir.AttrInt64s("pads", [1, 1, 1, 0]))
    pixel_groups = editor.apply_operator(
        "Reshape", editor.graph.inputs[0], np.array([0, 0, -1, 12])
    )
    input_transpose.replace_input_with(0, pixel_groups)

    column_pairs = editor.add_node("Transpose", None, perm=TO_NHWC)
    columns = editor.apply_operator(
        "Reshape", column_pairs.outputs[0], np.array([0, 0, -1, len(weight)])
    )
    restored = editor.apply_operator("Transpose", columns, perm=TO_NCHW)
    editor.replace_value(output_quantizer.outputs[0], restored)
    column_pairs.replace_input_with(0, output_quantizer.outputs[0])


def _widen_weight(weight: Array) -> Array:
    """Convert outputs × 3 × 3 × 3 to twice the outputs × 12 × 3 × 2."""
    taps = np.zeros((2, len(weight), 3, 3, 8), weight.dtype)  # two groups of four pixels
    taps[0, ..., 3:6] = weight
    taps[1, ..., 5:8] = weight
    return taps.reshape(-1, 3, 3, 2, 4).transpose(0, 4, 1, 2, 3).reshape(-1, 12, 3, 2)


def _replace_upsampling(editor: GraphEditor, quantizer: ir.Node) -> None:
    """Replace a nearest-neighbour doubling by two copies, which beat the Resize kernel on bytes."""
    resize = _get_producer(quantizer.inputs[0], "Resize")
    dequantizer = _get_producer(resize.inputs[0], "DequantizeLinear") if resize else None
    if resize is None or dequantizer is None:
        return
    has_same_range = all(
        get_constant(before) == get_constant(after)
        for before, after in zip(dequantizer.inputs[1:], quantizer.inputs[1:], strict=True)
    )
    is_nearest = resize.attributes.get_string("mode", "nearest") == "nearest"
    is_doubling = np.array_equal(np.asarray(get_constant(resize.inputs[2])), [1, 1, 2, 2])
    if not (has_same_range and is_nearest and is_doubling):
        return
    cells = editor.apply_operator("Transpose", dequantizer.inputs[0], perm=TO_NHWC)
    doubled_rows = editor.apply_operator("Concat", cells, cells, axis=2)
    doubled = editor.apply_operator("Concat", doubled_rows, doubled_rows, axis=3)
    shape = editor.apply_operator(
        "Mul", editor.apply_operator("Shape", cells), np.array([1, 2, 2, 1])
    )
    upsampled = editor.apply_operator(
        "Transpose", editor.apply_operator("Reshape", doubled, shape), perm=TO_NCHW
    )
    editor.replace_value(quantizer.outputs[0], upsampled)


def _get_producer(value: ir.Value | None, operator: str) -> ir.Node | None:
    producer = value.producer() if value is not None else None
    return producer if producer is not None and producer.op_type == operator else None


def _get_only_consumer(node: ir.Node | None, operator: str) -> ir.Node | None:
    consumers = node.successors() if node is not None else ()
    return consumers[0] if [consumer.op_type for consumer in consumers] == [operator] else None
