"""INT8 for a transformer's linear layers.

Activations have outlier channels and outlier tokens, which no fixed range covers. So each input
channel's scale moves partly into the weights (SmoothQuant, Xiao et al. 2023), and the range of the
activations is computed for each image at run time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from numpy.random import Generator

from edge.arrays import Array, Image
from edge_export.graph import GraphEditor, get_constant, trace_tensors
from edge_export.quantization.gptq import round_with_compensation

MAX_TOKENS_PER_IMAGE = 256
SMOOTHING = 0.5  # the fraction of an input channel's scale that moves into the weights
DAMPING = 0.01
MAX_WEIGHT = 127
# x86 without VNNI adds two adjacent uint8 × int8 products in 16 bits. Under this limit on the sum
# of the two weights, the result saturates only if both activations exceed 200 of 255.
MAX_PAIR_SUM = 160


@dataclass(frozen=True)
class QuantizedMatrix:
    """Approximates a weight matrix as `input_scale[:, None] * integers * output_scale`."""

    integers: Array  # int8, inputs × outputs
    input_scale: Array
    output_scale: Array
    activation_error: float  # relative squared error of the output, if its input has 8 bits too


class _InputStatistics:
    """The range and second moments of a linear layer's input."""

    def __init__(self, channel_count: int) -> None:
        self.minimum = np.zeros(channel_count, np.float32)
        self.maximum = np.zeros(channel_count, np.float32)
        self.products = np.zeros((channel_count, channel_count), np.float32)
        self.token_count = 0

    def add_sample(self, tensor: Array, rng: Generator) -> None:
        tokens = tensor.reshape(-1, tensor.shape[-1])
        self.minimum = np.minimum(self.minimum, tokens.min(axis=0))
        self.maximum = np.maximum(self.maximum, tokens.max(axis=0))
        sample = tokens[rng.permutation(len(tokens))[:MAX_TOKENS_PER_IMAGE]]
        self.products += sample.T @ sample
        self.token_count += len(sample)


def is_transformer(model: onnx.ModelProto) -> bool:
    """Return whether linear layers hold most of the weights, as in a ViT, Swin or ConvNeXt."""
    graph = GraphEditor(model).graph
    linear_sizes = {name: weight.size for _, name, weight in _find_linear_layers(graph)}
    total_size = sum(int(np.prod(tensor.dims)) for tensor in model.graph.initializer)
    return 2 * sum(linear_sizes.values()) > total_size


def quantize_matrices(
    model: onnx.ModelProto, images: Sequence[Image]
) -> dict[str, QuantizedMatrix]:
    """Quantize the weights of each linear layer for inputs like `images`, by initializer name."""
    layers = list(_find_linear_layers(GraphEditor(model).graph))
    weights = {name: weight for _, name, weight in layers}
    statistics = {name: _InputStatistics(len(weight)) for name, weight in weights.items()}
    inputs = [(node.inputs[0].name, name) for node, name, _ in layers if node.inputs[0]]
    rng = np.random.default_rng(0)
    for tensors in trace_tensors(model, list({str(name) for name, _ in inputs}), images):
        for input_name, weight_name in inputs:
            statistics[weight_name].add_sample(tensors[str(input_name)], rng)
    return {name: _quantize_matrix(weights[name], statistics[name]) for name in weights}


def rank_by_activation_error(matrices: dict[str, QuantizedMatrix]) -> list[str]:
    """Return the names of `matrices`, the most sensitive to 8-bit inputs first."""
    return sorted(matrices, key=lambda name: -matrices[name].activation_error)


def add_matrix_constants(
    editor: GraphEditor, name: str, matrix: QuantizedMatrix
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Add the initializers of `matrix`, under the names that `list_matrix_arrays` gives them."""
    integers, input_scale, output_scale = (
        editor.graph.initializers.get(key) or editor.add_constant(array, key)
        for key, array in list_matrix_arrays(name, matrix).items()
    )
    return integers, input_scale, output_scale


def list_matrix_arrays(name: str, matrix: QuantizedMatrix) -> dict[str, Array]:
    return {
        f"{name}.int8": matrix.integers,
        f"{name}.input_scale": matrix.input_scale,
        f"{name}.output_scale": matrix.output_scale,
    }


def convert_to_dynamic_int8(
    model: onnx.ModelProto, matrices: dict[str, QuantizedMatrix], float_layers: Collection[str]
) -> onnx.ModelProto:
    """Multiply in integers in every linear layer whose weight is not in `float_layers`."""
    editor = GraphEditor(model)
    for node, name, _ in list(_find_linear_layers(editor.graph)):
        if name in float_layers:
            continue
        integers, input_scale, output_scale = add_matrix_constants(editor, name, matrices[name])
        smoothed = editor.apply_operator("Mul", node.inputs[0], input_scale)
        quantized, scale, zero_point = editor.add_node(
            "DynamicQuantizeLinear", smoothed, output_count=3
        ).outputs
        # ONNX Runtime fuses this pattern and the bias after it into one kernel.
        product = editor.apply_operator("MatMulInteger", quantized, integers, zero_point)
        product = editor.apply_operator("Cast", product, to=ir.DataType.FLOAT)
        product = editor.apply_operator(
            "Mul", product, editor.apply_operator("Mul", scale, output_scale)
        )
        editor.replace_value(node.outputs[0], product)
    return editor.to_proto()


def _find_linear_layers(graph: ir.Graph) -> Iterator[tuple[ir.Node, str, Array]]:
    """Yield each MatMul by a constant matrix, with the name and values of that matrix."""
    for node in graph:
        if node.op_type == "MatMul" and (operand := node.inputs[1]) is not None:
            weight = get_constant(operand)
            if weight is not None and weight.ndim == 2 and weight.dtype == np.float32:
                yield node, str(operand.name), weight


def _quantize_matrix(weight: Array, statistics: _InputStatistics) -> QuantizedMatrix:
    input_peak = np.maximum(statistics.maximum, -statistics.minimum)
    input_peak = input_peak.clip(min=1e-3 * input_peak.max() + 1e-12)
    weight_peak = np.abs(weight).max(axis=1)
    weight_peak = weight_peak.clip(min=1e-3 * weight_peak.max() + 1e-12)
    input_scale = weight_peak ** (1 - SMOOTHING) / input_peak**SMOOTHING
    smoothed_weight = weight / input_scale[:, None]

    pair_sums = smoothed_weight[:-1:2] + smoothed_weight[1::2]
    output_scale = np.maximum(
        np.abs(smoothed_weight).max(axis=0) / MAX_WEIGHT,
        np.abs(pair_sums).max(axis=0, initial=1e-12) / MAX_PAIR_SUM,
    )
    moments = statistics.products * np.outer(input_scale, input_scale) / statistics.token_count
    damping = DAMPING * np.diagonal(moments).mean() + 1e-12
    integers = round_with_compensation(
        smoothed_weight.T / output_scale[:, None],
        moments + damping * np.eye(len(moments)),
        MAX_WEIGHT,
    ).T

    input_step = np.ptp([statistics.minimum * input_scale, statistics.maximum * input_scale]) / 255
    noise_power = input_step**2 / 12 * np.square(smoothed_weight).sum()
    signal_power = (moments @ smoothed_weight * smoothed_weight).sum()
    return QuantizedMatrix(
        np.ascontiguousarray(integers, np.int8),
        input_scale.astype(np.float32),
        output_scale.astype(np.float32),
        float(noise_power / (signal_power + 1e-12)),
    )
