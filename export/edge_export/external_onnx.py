"""Give a user's ONNX classifier or segmenter the input and outputs of a bundle's graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import version_converter

from edge.arrays import Array, Size
from edge.bundle.manifest import INPUT_NAME, STARTER_CROP_BY_TASK, InputSpec, Manifest, Role, Task
from edge.errors import EdgeError
from edge_export import yolo
from edge_export.graph import OPSET, GraphEditor, trace_tensors
from edge_export.source import ExportSource

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# The bundle's mask channels that each of the user's channels contributes to.
MASK_CHANNELS_BY_MEANING = {
    "background": (),
    "leaf": ("foliage", "subject_leaf"),
    "foliage": ("foliage",),
    "subject_leaf": ("subject_leaf",),
    "lesion": ("lesion",),
    "other_symptom": ("other_symptom",),
}
LEAF_CHANNELS = ("foliage", "subject_leaf")
DISEASE_PREFIX = "lesion:"  # as in lesion:rust
MIN_PROBABILITY = 1e-4  # before a logarithm; FP16 still holds it


@dataclass(frozen=True)
class ExternalOnnxModel:
    """A model that takes one float RGB image as (pixel / 255 − mean) / std.

    A YOLO file's metadata supplies the fields that are left out.
    """

    path: Path
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    classes: Sequence[str] = ()  # of a classifier
    channels: Sequence[str] = ()  # of a segmenter; with "background" they are mutually exclusive
    size: Size | None = None  # for a file with a dynamic input size
    crop: str | None = None


def create_onnx_source(external: ExternalOnnxModel) -> ExportSource:
    model = _load_model(external.path)
    metadata = yolo.read_metadata(model, external.path)
    if metadata:
        external = _apply_yolo_metadata(external, metadata)
    if bool(external.classes) == bool(external.channels):
        raise EdgeError("give --classes for a classifier, or --channels for a segmenter")
    editor = GraphEditor(model)
    size = _add_preprocessing(editor, external)
    shapes = _infer_output_shapes(editor, size, external.path)
    task: Task = "classification" if external.classes else "segmentation"
    role: Role = "scores" if external.classes else "mask"
    if external.classes:
        names = list(external.classes)
        output = _add_scores(editor, shapes[0], external)
    elif metadata:
        probabilities = yolo.add_class_masks(editor, metadata, shapes, size)
        output, names = _add_mask(editor, probabilities, external.channels, is_exclusive=True)
    else:
        probabilities = _add_probabilities(editor, shapes[0], external)
        is_exclusive = "background" in external.channels
        output, names = _add_mask(editor, probabilities, external.channels, is_exclusive)
    output.name = role
    output.type = ir.TensorType(ir.DataType.FLOAT)
    output.shape = ir.Shape([1, None, None, len(names)])
    editor.graph.outputs[:] = [output]
    manifest = Manifest(
        task=task,
        crop=external.crop or STARTER_CROP_BY_TASK[task],
        classes=list(external.classes),
        inputs=InputSpec(photo=size, frame=size, portrait_frame=size),
        outputs={role: names},
    )
    diseases = {
        name: name.removeprefix(DISEASE_PREFIX) for name in names if name.startswith(DISEASE_PREFIX)
    }
    if task == "segmentation" and diseases:
        diseases = manifest.lesion_channels | diseases
        treats = list(dict.fromkeys(diseases.values()))
        manifest = manifest.copy_with(lesion_channels=diseases, default_treats=treats)
    return ExportSource(manifest, editor.to_proto())


def _load_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path)
        onnx.checker.check_model(model)
        opset = next(
            entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")
        )
        if opset < OPSET:
            model = version_converter.convert_version(model, OPSET)
    except (OSError, DecodeError, onnx.checker.ValidationError, RuntimeError) as error:
        raise EdgeError(f"{path}: not a usable ONNX model ({error})") from error
    model.ir_version = max(model.ir_version, 8)
    return model


def _apply_yolo_metadata(
    external: ExternalOnnxModel, metadata: yolo.YoloMetadata
) -> ExternalOnnxModel:
    external = replace(
        external,
        mean=external.mean or (0, 0, 0),
        std=external.std or (1, 1, 1),
        size=external.size or metadata.size,
    )
    if metadata.task == "classify":
        return replace(external, classes=external.classes or metadata.class_names)
    channels = external.channels or metadata.class_names
    if len(channels) != len(metadata.class_names) or not all(map(_is_known_meaning, channels)):
        raise EdgeError(
            f"{external.path}: its classes are {', '.join(metadata.class_names)}; give --channels "
            f"with one of {', '.join(MASK_CHANNELS_BY_MEANING)} or lesion:DISEASE for each"
        )
    if {"leaf", *LEAF_CHANNELS}.isdisjoint(channels):
        raise EdgeError(
            f"{external.path}: none of its classes ({', '.join(channels)}) is leaf or foliage, "
            "which a severity is a fraction of"
        )
    return replace(external, channels=channels)


def _add_preprocessing(editor: GraphEditor, external: ExternalOnnxModel) -> Size:
    """Replace the float RGB input by a uint8 BGR one, and return its size."""
    inputs = [value for value in editor.graph.inputs if not value.is_initializer()]
    if len(inputs) != 1:
        raise EdgeError(f"{external.path}: has {len(inputs)} inputs; expected one image")
    pixels = inputs[0]
    shape = [length if isinstance(length, int) else 0 for length in pixels.shape or ()]
    is_image = len(shape) == 4 and shape[0] <= 1 and 3 in (shape[1], shape[3])
    if pixels.dtype != ir.DataType.FLOAT or not is_image:
        raise EdgeError(
            f"{external.path}: must take one float32 RGB image, not {pixels.dtype} of shape {shape}"
        )
    is_channels_first = shape[1] == 3
    height, width = shape[2:] if is_channels_first else shape[1:3]
    size = (height, width) if height > 0 and width > 0 else external.size
    if size is None:
        raise EdgeError(f"{external.path}: states no input size; give --size")
    image = ir.val(INPUT_NAME, ir.DataType.UINT8, [1, *size, 3])
    value = editor.apply_operator("Cast", image, to=ir.DataType.FLOAT)
    value = editor.apply_operator("Gather", value, np.array([2, 1, 0]), axis=3)
    value = editor.apply_operator(
        "Sub", value, 255 * np.array(external.mean or IMAGENET_MEAN, np.float32)
    )
    value = editor.apply_operator(
        "Div", value, 255 * np.array(external.std or IMAGENET_STD, np.float32)
    )
    if is_channels_first:
        value = editor.apply_operator("Transpose", value, perm=[0, 3, 1, 2])
    editor.replace_value(pixels, value)
    editor.graph.inputs[:] = [image]
    return size


def _infer_output_shapes(editor: GraphEditor, size: Size, path: Path) -> list[tuple[int, ...]]:
    """Run the graph once, since a file need not declare its output shapes."""
    model = editor.to_proto()
    names = [output.name for output in model.graph.output]
    try:
        [outputs] = trace_tensors(model, names, [np.zeros((*size, 3), np.uint8)])
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise EdgeError(f"{path}: cannot run on an image of size {size} ({error})") from error
    return [output.shape for output in outputs.values()]


def _is_probability(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and producer.op_type in ("Softmax", "Sigmoid")


def _add_scores(
    editor: GraphEditor, shape: tuple[int, ...], external: ExternalOnnxModel
) -> ir.Value:
    class_count = len(external.classes)
    if np.prod(shape[1:]) != class_count:
        raise EdgeError(f"{external.path}: its output {shape} does not fit {class_count} classes")
    logits = editor.graph.outputs[0]
    if _is_probability(logits):
        clipped = editor.apply_operator("Max", logits, np.array(MIN_PROBABILITY, np.float32))
        logits = editor.apply_operator("Log", clipped)
    return editor.apply_operator("Reshape", logits, np.array([1, 1, 1, class_count]))


def _add_probabilities(
    editor: GraphEditor, shape: tuple[int, ...], external: ExternalOnnxModel
) -> ir.Value:
    """Return a semantic segmenter's output as NHWC probabilities."""
    channel_count = len(external.channels)
    if len(shape) != 4 or channel_count not in (shape[1], shape[3]):
        raise EdgeError(
            f"{external.path}: its output {shape} does not fit {channel_count} channels"
        )
    output = editor.graph.outputs[0]
    is_probability = _is_probability(output)
    if shape[1] == channel_count:
        output = editor.apply_operator("Transpose", output, perm=[0, 2, 3, 1])
    if is_probability:
        return output
    return editor.apply_operator(
        "Softmax" if "background" in external.channels else "Sigmoid", output
    )


def _is_known_meaning(meaning: str) -> bool:
    names_disease = meaning.startswith(DISEASE_PREFIX) and meaning != DISEASE_PREFIX
    return names_disease or meaning in MASK_CHANNELS_BY_MEANING


def _add_mask(
    editor: GraphEditor, probabilities: ir.Value, meanings: Sequence[str], is_exclusive: bool
) -> tuple[ir.Value, list[str]]:
    """Map the user's channels to the bundle's. Return the mask and the names of its channels."""
    if unknown := [meaning for meaning in meanings if not _is_known_meaning(meaning)]:
        raise EdgeError(
            f"--channels: {', '.join(unknown)} is not one of "
            f"{', '.join(MASK_CHANNELS_BY_MEANING)} or lesion:DISEASE"
        )
    targets = [MASK_CHANNELS_BY_MEANING.get(meaning, (meaning,)) for meaning in meanings]
    names = list(dict.fromkeys(name for channels in targets for name in channels))
    mapping: Array = np.zeros((len(meanings), len(names)), np.float32)
    for index, channels in enumerate(targets):
        is_symptom = bool(channels) and set(channels).isdisjoint(LEAF_CHANNELS)
        if is_exclusive and is_symptom:  # such a pixel is not labelled leaf, but it is leaf
            channels = (*channels, *LEAF_CHANNELS)
        mapping[index] = [name in channels for name in names]
    mask = editor.apply_operator("MatMul", probabilities, mapping)
    return editor.apply_operator("Min", mask, np.array(1, np.float32)), names
