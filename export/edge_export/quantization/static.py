"""Static INT8 in Q/DQ form. ONNX Runtime and TensorRT each need a file of their own."""

from __future__ import annotations

import logging
import math
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from edge.arrays import Array, Image
from edge.bundle.manifest import INPUT_NAME, Runtime
from edge_export.graph import (
    ACTIVATIONS,
    PIXEL_SCALE,
    PIXEL_ZERO,
    GraphEditor,
    get_constant,
    prune_graph,
    trace_tensors,
)
from edge_export.quantization.cpu_tuning import tune_for_cpu
from edge_export.quantization.equalization import (
    equalize_channels,
    find_convolutions,
    set_convolution_parameters,
)
from edge_export.quantization.gptq import ConvolutionRounder
from edge_export.quantization.ranges import Range, RangeEstimator
from edge_export.quantization.sensitivity import find_adjacent_layers, measure_quantization_error

SENSITIVITY_IMAGE_COUNT = 8
DOMINANT_ERROR_FRACTION = 0.08  # a tensor that causes more of the error always stays in float
EXTRA_FLOAT_TENSOR_COUNTS = (0, 1, 2, 3, 4, 6, 14)
# The CPU's weights take 7 bits, since x86 without VNNI saturates on 8.
MAX_WEIGHT_BY_RUNTIME = {"onnxruntime": 64, "tensorrt": 127}


class StaticQuantizer:
    """Calibrates `model` on `images` once, and then quantizes it for any runtime."""

    def __init__(self, model: onnx.ModelProto, images: Sequence[Image]) -> None:
        self._model = equalize_channels(model, images)
        self._example_image = images[0]
        self._pixels_name = _find_normalized_pixels(self._model)
        estimators = self._collect_statistics(images)
        self._ranges = {
            "onnxruntime": self._estimate_unsigned_ranges(estimators),
            "tensorrt": {
                name: estimator.estimate_range(symmetric=True)
                for name, estimator in estimators.items()
            },
        }
        same_size_images = [image for image in images if image.shape == images[0].shape]
        stride = math.ceil(len(same_size_images) / SENSITIVITY_IMAGE_COUNT)
        self._errors = measure_quantization_error(
            self._model, self._ranges["onnxruntime"], same_size_images[::stride]
        )

    def generate_float_layer_sets(self) -> Iterator[list[str]]:
        """Yield growing sets of layers to leave in float, around the most sensitive tensors."""
        dominant_count = sum(error > DOMINANT_ERROR_FRACTION for error in self._errors.values())
        max_count = max(dominant_count, len(self._errors) / 2)  # past that, INT8 gains no speed
        for extra_count in EXTRA_FLOAT_TENSOR_COUNTS:
            if (count := dominant_count + extra_count) <= max_count:
                yield find_adjacent_layers(self._model, list(self._errors)[:count])

    def quantize_model(
        self, runtime: Runtime, float_layers: Collection[str] = ()
    ) -> onnx.ModelProto:
        is_cpu = runtime == "onnxruntime"
        overrides = {
            name: [{"rmin": np.array(minimum, np.float32), "rmax": np.array(maximum, np.float32)}]
            for name, (minimum, maximum) in self._ranges[runtime].items()
        }
        options: dict[str, Any] = {"TensorQuantOverrides": overrides}
        operators = ["Conv", "Add", "Resize", *ACTIVATIONS] if is_cpu else ["Conv", "Add"]
        if not is_cpu:
            # TensorRT fuses what lies between two quantized inputs, and needs float biases.
            options |= {
                "ActivationSymmetric": True,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": operators,
            }
        logging.disable(logging.WARNING)  # advice to pre-process, which this graph does not need
        try:
            with tempfile.TemporaryDirectory() as directory:
                output_path = Path(directory, "int8.onnx")
                quantize_static(
                    self._round_weights(MAX_WEIGHT_BY_RUNTIME[runtime], float_layers),
                    output_path,
                    _SingleImageReader(self._example_image),  # required, though no range is open
                    op_types_to_quantize=operators,
                    nodes_to_exclude=list(float_layers),
                    per_channel=True,
                    reduce_range=is_cpu,
                    activation_type=QuantType.QUInt8 if is_cpu else QuantType.QInt8,
                    extra_options=options,
                )
                quantized = onnx.load(output_path)
        finally:
            logging.disable(logging.NOTSET)
        if is_cpu and self._pixels_name:  # a user's graph may use the same nodes differently
            return tune_for_cpu(quantized, self._pixels_name)
        return prune_graph(quantized)

    def _collect_statistics(self, images: Sequence[Image]) -> dict[str, RangeEstimator]:
        """Sample every float tensor, and the input of every plain 2-D convolution."""
        self._rounders: dict[str, ConvolutionRounder] = {}
        input_names = {}
        for node, (weight, bias) in find_convolutions(GraphEditor(self._model).graph).items():
            if weight.ndim == 4 and max(node.attributes.get_ints("dilations", [1])) == 1:
                group_count = node.attributes.get_int("group", 1)
                self._rounders[str(node.name)] = ConvolutionRounder(weight, bias, group_count)
                input_names[str(node.name)] = str(node.inputs[0] and node.inputs[0].name)
        estimators: dict[str, RangeEstimator] = {}
        rng = np.random.default_rng(0)
        for tensors in trace_tensors(self._model, _list_float_tensors(self._model), images):
            for name, tensor in tensors.items():
                if tensor.ndim >= 2 and tensor.size:
                    estimators.setdefault(name, RangeEstimator()).add_sample(tensor, rng)
            for node_name, rounder in self._rounders.items():
                rounder.add_input(tensors[input_names[node_name]], rng)
        return estimators

    def _estimate_unsigned_ranges(self, estimators: dict[str, RangeEstimator]) -> dict[str, Range]:
        ranges = {
            name: estimator.estimate_range(symmetric=False)
            for name, estimator in estimators.items()
        }
        for node in self._model.graph.node:
            if node.op_type in ACTIVATIONS and node.output[0] in ranges:
                ranges[node.input[0]] = ranges[node.output[0]]  # clipping replaces the activation
        if self._pixels_name:
            ranges[self._pixels_name] = (
                -PIXEL_ZERO * PIXEL_SCALE,
                (255 - PIXEL_ZERO) * PIXEL_SCALE,
            )
        return ranges

    def _round_weights(self, max_integer: int, float_layers: Collection[str]) -> onnx.ModelProto:
        """Return the float graph with weights that already lie on the INT8 grid."""
        editor = GraphEditor(self._model)
        for node in editor.graph:
            if node.name in self._rounders and node.name not in float_layers:
                weight, bias = self._rounders[node.name].round_weights(max_integer)
                set_convolution_parameters(editor, node, weight, bias)
        return editor.to_proto()


class _SingleImageReader(CalibrationDataReader):
    def __init__(self, image_bgr: Image) -> None:
        self._feeds = iter([{INPUT_NAME: image_bgr[None]}])

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def _list_float_tensors(model: onnx.ModelProto) -> list[str]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    computed_names = {name for node in graph.node for name in node.output}
    return [
        info.name
        for info in (*graph.output, *graph.value_info)
        if info.name in computed_names and info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    ]


def _find_normalized_pixels(model: onnx.ModelProto) -> str | None:
    """Name the first convolution's input, if the graph normalizes by PIXEL_ZERO and PIXEL_SCALE."""
    [value] = GraphEditor(model).graph.inputs
    steps = (("Cast", None), ("Sub", PIXEL_ZERO), ("Mul", PIXEL_SCALE), ("Transpose", None))
    for operator, operand in steps:
        consumers = [node for node in value.consumers() if node.op_type != "Shape"]
        if [node.op_type for node in consumers] != [operator]:
            return None
        if operand is not None and not np.all(get_constant(consumers[0].inputs[1]) == operand):
            return None
        value = consumers[0].outputs[0]
    return value.name
