"""A bundle's weights: shared by its graphs in compact form, and read back for training."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnx_ir as ir
import safetensors.numpy
from onnx import numpy_helper
from safetensors import SafetensorError

from edge.arrays import Array
from edge.bundle.manifest import WEIGHTS_FILE
from edge.bundle.reader import Bundle, BundleError
from edge_export.graph import GraphEditor
from edge_export.quantization.linear import (
    QuantizedMatrix,
    add_matrix_constants,
    list_matrix_arrays,
)

if TYPE_CHECKING:
    from torch import Tensor

SHARED_WEIGHTS = "weights.onnx"
REFERENCES = "weight_references.json"
MIN_SHARED_SIZE = 4096  # a smaller tensor stays in each graph, in its own precision


class SharedWeights:
    """The large initializers of `model`, stored once: `matrices` in INT8, and the rest in FP16."""

    def __init__(self, model: onnx.ModelProto, matrices: Mapping[str, QuantizedMatrix]) -> None:
        self._matrices = matrices
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._fp16_arrays = {
            name: array.astype(np.float16)
            for name, array in arrays.items()
            if name not in matrices
            and array.size >= MIN_SHARED_SIZE
            and _is_within_fp16_range(array)
        }
        self._name_by_digest = {
            _compute_digest(arrays[name]): name for name in (*matrices, *self._fp16_arrays)
        }
        self._stored_arrays = {f"{name}.fp16": array for name, array in self._fp16_arrays.items()}
        for name, matrix in matrices.items():
            self._stored_arrays |= list_matrix_arrays(name, matrix)

    def serialize_initializers(self) -> bytes:
        """Return an ONNX model that holds only initializers. See `Bundle.read_graph`."""
        tensors = map(numpy_helper.from_array, self._stored_arrays.values(), self._stored_arrays)
        return onnx.ModelProto(graph=onnx.GraphProto(initializer=tensors)).SerializeToString()

    def link_model(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Return `model` without the shared initializers, and with nodes that decode them.

        Runtimes fold those nodes into constants when they load the graph.
        """
        editor = GraphEditor(model)
        for name, initializer in list(editor.graph.initializers.items()):
            if name in self._matrices:
                decoded = self._decode_matrix(editor, name)
            elif name in self._fp16_arrays:
                decoded = editor.add_constant(self._fp16_arrays[name], f"{name}.fp16")
            else:
                continue
            editor.replace_value(
                initializer, editor.apply_operator("Cast", decoded, to=initializer.dtype)
            )
        linked = editor.to_proto()
        unshared_tensors = [
            tensor for tensor in linked.graph.initializer if tensor.name not in self._stored_arrays
        ]
        del linked.graph.initializer[:]
        linked.graph.initializer.extend(unshared_tensors)
        return linked

    def find_reference(self, array: Array) -> tuple[str, bool] | None:
        """Return the shared initializer that holds `array`, and whether it is transposed."""
        for transposed in (False, True):
            if name := self._name_by_digest.get(_compute_digest(array.T if transposed else array)):
                return name, transposed
        return None

    def _decode_matrix(self, editor: GraphEditor, name: str) -> ir.Value:
        # TensorRT accepts an INT8 constant only as the input of DequantizeLinear.
        integers, input_scale, output_scale = add_matrix_constants(
            editor, name, self._matrices[name]
        )
        smoothed = editor.apply_operator("DequantizeLinear", integers, output_scale, axis=1)
        return editor.apply_operator(
            "Mul", smoothed, editor.apply_operator("Unsqueeze", input_scale, np.array([1]))
        )


def serialize_state_dict(
    state_dict: Mapping[str, Tensor], shared_weights: SharedWeights | None
) -> dict[str, bytes]:
    """Return the bundle files that hold `state_dict`, omitting what `shared_weights` holds.

    Vectors stay in FP32, since a batch normalization's variance can lie outside FP16's range.
    """
    arrays = {}
    references = {}
    for key, tensor in state_dict.items():
        array = tensor.detach().cpu().numpy()
        if shared_weights and (reference := shared_weights.find_reference(array)):
            references[key] = {"initializer": reference[0], "transposed": reference[1]}
        else:
            dtype = np.float16 if array.ndim > 1 and _is_within_fp16_range(array) else array.dtype
            arrays[key] = np.array(array, dtype, order="C")
    files = {WEIGHTS_FILE: safetensors.numpy.save(arrays)}
    if references:
        files[REFERENCES] = json.dumps({"version": 1, "tensors": references}).encode()
    return files


def read_state_dict(bundle: Bundle) -> dict[str, Tensor]:
    """Return the torch state dict that `bundle` was exported from, with floats in FP32."""
    import torch

    if WEIGHTS_FILE not in bundle.files:
        raise BundleError(f"{bundle.path}: has no {WEIGHTS_FILE}, so it cannot be trained further")
    try:
        arrays = safetensors.numpy.load(bundle.files[WEIGHTS_FILE])
        if REFERENCES in bundle.files:
            arrays |= _read_referenced_arrays(bundle)
    except (SafetensorError, KeyError, ValueError) as error:
        raise BundleError(f"{bundle.path}: its weights cannot be read ({error})") from error
    tensors = {key: torch.from_numpy(array.copy()) for key, array in arrays.items()}
    return {
        key: tensor.float() if tensor.is_floating_point() else tensor
        for key, tensor in tensors.items()
    }


def _read_referenced_arrays(bundle: Bundle) -> dict[str, Array]:
    graph = onnx.load_from_string(bundle.files[SHARED_WEIGHTS]).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    arrays = {}
    for key, reference in json.loads(bundle.files[REFERENCES])["tensors"].items():
        name = reference["initializer"]
        if f"{name}.fp16" in stored:
            array = stored[f"{name}.fp16"]
        else:
            smoothed = stored[f"{name}.int8"] * stored[f"{name}.output_scale"]
            array = smoothed * stored[f"{name}.input_scale"][:, None]
        arrays[key] = array.T if reference["transposed"] else array
    return arrays


def _is_within_fp16_range(array: Array) -> bool:
    return array.dtype == np.float32 and np.abs(array).max(initial=0) <= np.finfo(np.float16).max


def _compute_digest(array: Array) -> tuple[tuple[int, ...], bytes]:
    return array.shape, hashlib.sha256(array.tobytes()).digest()
