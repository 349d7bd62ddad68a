"""ONNX graph operations that every variant needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from edge.arrays import Array, Image
from edge.bundle.manifest import INPUT_NAME

OPSET = 18
MAX_IR_VERSION = 10  # the newest that JetPack 6 reads
ACTIVATIONS = ("Relu", "Clip")
# Graphs normalize as (pixel − PIXEL_ZERO) × PIXEL_SCALE. That is also how INT8 reads a byte,
# so the CPU's INT8 graph feeds the camera's bytes straight to its first convolution.
PIXEL_ZERO = 114
PIXEL_SCALE = 1 / 64
# Their sums of squares and exponentials overflow FP16 on a transformer's outlier activations.
FP32_OPERATORS = ("LayerNormalization", "InstanceNormalization", "ReduceL2", "Softmax")


class GraphEditor:
    """Edit a copy of an ONNX model. Nodes may be added in any order; `to_proto` sorts them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = ir.from_proto(model)
        self.graph = self._model.graph

    def add_constant(self, array: Array, name: str = "constant") -> ir.Value:
        """Add an initializer. `name` gets a numeric suffix if it is taken."""
        if name in self.graph.initializers:
            return self.add_constant(array, f"{name}_{len(self.graph.initializers)}")
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add_node(
        self,
        operator: str,
        *operands: ir.Value | Array | None,
        output_count: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """Add a node. An array among `operands` becomes an initializer."""
        inputs = [
            operand
            if operand is None or isinstance(operand, ir.Value)
            else self.add_constant(operand)
            for operand in operands
        ]
        return ir.node(operator, inputs, attributes, num_outputs=output_count, graph=self.graph)

    def apply_operator(
        self, operator: str, *operands: ir.Value | Array | None, **attrs: Any
    ) -> ir.Value:
        """Add a node with one output, and return that output."""
        return self.add_node(operator, *operands, **attrs).outputs[0]

    def replace_value(self, old_value: ir.Value, new_value: ir.Value) -> None:
        """Make every consumer of `old_value`, and any graph output, read `new_value`."""
        if old_value.is_graph_output():
            new_value.name = old_value.name
            new_value.type = old_value.type
            new_value.shape = old_value.shape
        old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)

    def to_proto(self) -> onnx.ModelProto:
        """Drop unused nodes and the exporter's metadata, which holds the trainer's file paths."""
        for graph_pass in (
            passes.TopologicalSortPass(),
            passes.RemoveUnusedNodesPass(),
            passes.RemoveUnusedOpsetsPass(),
            passes.ClearMetadataAndDocStringPass(),
            passes.NameFixPass(),
        ):
            graph_pass(self._model)
        for value in (*self.graph.inputs, *self.graph.outputs):
            value.metadata_props.clear()
        for index, node in enumerate(self.graph):
            node.name = node.name or f"{node.op_type}_{index}"
        self._model.metadata_props.clear()
        self._model.ir_version = min(self._model.ir_version, MAX_IR_VERSION)
        model = ir.to_proto(self._model)
        del model.graph.value_info[:]  # rewrites make it stale, and runtimes infer it again
        return model


def prune_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a sorted copy of `model` without unused nodes or metadata."""
    return GraphEditor(model).to_proto()


def get_constant(value: ir.Value | None) -> Array | None:
    """Return the array of the initializer `value`, or None for a computed value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Compute in half precision, except for FP32_OPERATORS. The outputs stay float32."""
    return prune_graph(
        convert_float_to_float16(
            onnx.shape_inference.infer_shapes(model),  # a copy, which the converter modifies
            keep_io_types=True,
            disable_shape_infer=True,
            op_block_list=[*DEFAULT_OP_BLOCK_LIST, *FP32_OPERATORS],
        )
    )


def trace_tensors(
    model: onnx.ModelProto, names: Sequence[str], images: Iterable[Image]
) -> Iterator[dict[str, Array]]:
    """Yield the values of the intermediate tensors `names` for each of `images`."""
    traced_model = copy_model(model)
    del traced_model.graph.output[:]
    traced_model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = onnxruntime.InferenceSession(traced_model.SerializeToString())
    for image_bgr in images:
        yield dict(zip(names, session.run(names, {INPUT_NAME: image_bgr[None]}), strict=True))


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(model.SerializeToString())
