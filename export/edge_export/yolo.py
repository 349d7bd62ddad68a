"""Decode the outputs of an Ultralytics YOLO ONNX file into one mask for each class."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from edge.arrays import Size
from edge.errors import EdgeError
from edge_export.graph import GraphEditor

SUPPORTED_TASKS = ("classify", "segment", "semantic")
# Ultralytics' own defaults for prediction.
MIN_CONFIDENCE = 0.25
MAX_IOU = 0.7
MAX_DETECTIONS = 300
MAX_CANDIDATES = 1000  # compared in pairs
SEMANTIC_STRIDE = 4
Shape = tuple[int, ...]


@dataclass(frozen=True)
class YoloMetadata:
    task: str
    class_names: list[str]
    size: Size


@dataclass(frozen=True)
class _Detections:
    """Graph values with one row for each detection."""

    top_left: ir.Value  # x and y, as fractions of the image: areas in pixels overflow FP16
    bottom_right: ir.Value
    confidence: ir.Value  # one column
    classes: ir.Value  # one-hot
    coefficients: ir.Value  # of the prototype masks


def read_metadata(model: onnx.ModelProto, path: Path) -> YoloMetadata | None:
    """Return what Ultralytics' exporter recorded, or None for another tool's file."""
    properties = {entry.key: entry.value for entry in model.metadata_props}
    if not properties.keys() >= {"task", "names", "imgsz"}:
        return None
    if properties["task"] not in SUPPORTED_TASKS:
        raise EdgeError(
            f"{path}: its YOLO task is {properties['task']!r}; "
            f"expected one of {', '.join(SUPPORTED_TASKS)}"
        )
    try:
        names = ast.literal_eval(properties["names"])
        height, width = ast.literal_eval(properties["imgsz"])
        class_names = [str(names[index]) for index in range(len(names))]
        return YoloMetadata(properties["task"], class_names, (int(height), int(width)))
    except (SyntaxError, ValueError, TypeError, KeyError) as error:
        raise EdgeError(f"{path}: its `names` or `imgsz` metadata is invalid ({error})") from error


def add_class_masks(
    editor: GraphEditor, metadata: YoloMetadata, shapes: Sequence[Shape], size: Size
) -> ir.Value:
    """Return an NHWC value that holds the fraction of each cell that each class covers."""
    class_count = len(metadata.class_names)
    ranks = [len(shape) for shape in shapes]
    if metadata.task == "semantic" and ranks == [3]:
        return _decode_class_map(editor, class_count)
    if ranks == [3, 4]:
        _, coefficient_count, mask_height, mask_width = shapes[1]
        rows = editor.apply_operator("Squeeze", editor.graph.outputs[0], np.array([0]))
        if shapes[0][2] == 6 + coefficient_count:
            detections = _decode_final_detections(editor, rows, class_count, size)
            return _draw_masks(editor, detections, (mask_height, mask_width))
        if shapes[0][1] == 4 + class_count + coefficient_count:
            detections = _decode_anchors(editor, rows, class_count, shapes[0][2], size)
            return _draw_masks(editor, detections, (mask_height, mask_width))
    raise EdgeError(
        f"the output shapes {list(shapes)} are not those of a YOLO {metadata.task} model "
        f"with {class_count} classes"
    )


def _decode_class_map(editor: GraphEditor, class_count: int) -> ir.Value:
    """Decode a map of class indices. A model with one class marks it with 1."""
    class_map = editor.graph.outputs[0]
    producer = class_map.producer()
    if producer is not None and producer.op_type == "Cast":  # TensorRT has no internal uint8
        class_map = producer.inputs[0] or class_map
    indices = editor.apply_operator("Unsqueeze", _to_float(editor, class_map), np.array([1]))
    class_indices = np.arange(class_count) if class_count > 1 else np.ones(1)
    is_class = editor.apply_operator(
        "Equal", indices, class_indices.astype(np.float32)[:, None, None]
    )
    window = [SEMANTIC_STRIDE] * 2
    masks = editor.apply_operator(
        "AveragePool", _to_float(editor, is_class), kernel_shape=window, strides=window
    )
    return editor.apply_operator("Transpose", masks, perm=[0, 2, 3, 1])


def _decode_final_detections(
    editor: GraphEditor, rows: ir.Value, class_count: int, size: Size
) -> _Detections:
    """Decode rows of (x0, y0, x1, y1, confidence, class, coefficients), which need no NMS."""
    image_extent = np.array(size[::-1], np.float32)
    class_indices = np.arange(class_count, dtype=np.float32)
    return _Detections(
        editor.apply_operator("Div", _slice_columns(editor, rows, 0, 2), image_extent),
        editor.apply_operator("Div", _slice_columns(editor, rows, 2, 4), image_extent),
        _slice_columns(editor, rows, 4, 5),
        _to_float(
            editor,
            editor.apply_operator("Equal", _slice_columns(editor, rows, 5, 6), class_indices),
        ),
        _slice_columns(editor, rows, 6),
    )


def _decode_anchors(
    editor: GraphEditor, columns: ir.Value, class_count: int, anchor_count: int, size: Size
) -> _Detections:
    """Decode columns of (centre x, centre y, width, height, class scores, coefficients)."""
    rows = editor.apply_operator("Transpose", columns)
    scores = _slice_columns(editor, rows, 4, 4 + class_count)
    candidate_count = min(anchor_count, MAX_CANDIDATES)
    confidence, indices = editor.add_node(
        "TopK",
        editor.apply_operator("ReduceMax", scores, np.array([1]), keepdims=0),
        np.array([candidate_count]),
        output_count=2,
    ).outputs
    rows = editor.apply_operator("Gather", rows, indices)
    class_index = editor.apply_operator(
        "ArgMax", editor.apply_operator("Gather", scores, indices), axis=1
    )
    image_extent = np.array(size[::-1], np.float32)
    centre = editor.apply_operator("Div", _slice_columns(editor, rows, 0, 2), image_extent)
    half_extent = editor.apply_operator("Div", _slice_columns(editor, rows, 2, 4), 2 * image_extent)
    candidates = _Detections(
        editor.apply_operator("Sub", centre, half_extent),
        editor.apply_operator("Sum", centre, half_extent),
        confidence,
        _to_float(editor, editor.apply_operator("Equal", class_index, np.arange(class_count))),
        _slice_columns(editor, rows, 4 + class_count),
    )
    return _suppress_duplicates(editor, candidates, candidate_count)


def _suppress_duplicates(editor: GraphEditor, candidates: _Detections, count: int) -> _Detections:
    """Drop each of the sorted `candidates` that overlaps an earlier one of its class.

    This is Fast NMS (Bolya et al. 2019), whose fixed shapes suit TensorRT.
    """
    top_left = candidates.top_left
    bottom_right = candidates.bottom_right
    overlap_start = editor.apply_operator(
        "Max", editor.apply_operator("Unsqueeze", top_left, np.array([1])), top_left
    )
    overlap_end = editor.apply_operator(
        "Min", editor.apply_operator("Unsqueeze", bottom_right, np.array([1])), bottom_right
    )
    overlap_extent = editor.apply_operator(
        "Relu", editor.apply_operator("Sub", overlap_end, overlap_start)
    )
    intersection = editor.apply_operator("ReduceProd", overlap_extent, np.array([2]), keepdims=0)
    area = editor.apply_operator(
        "ReduceProd", editor.apply_operator("Sub", bottom_right, top_left), np.array([1])
    )
    area_sum = editor.apply_operator("Sum", area, editor.apply_operator("Transpose", area))
    # IoU = I / (A + B − I) > t exactly when I > (A + B) × t / (1 + t).
    limit = editor.apply_operator("Mul", area_sum, np.array(MAX_IOU / (1 + MAX_IOU), np.float32))
    overlaps = _to_float(editor, editor.apply_operator("Greater", intersection, limit))
    classes = candidates.classes
    same_class = editor.apply_operator(
        "MatMul", classes, editor.apply_operator("Transpose", classes)
    )
    conflicts = editor.apply_operator(
        "Trilu", editor.apply_operator("Mul", overlaps, same_class), np.array(1)
    )
    is_duplicate = editor.apply_operator("ReduceMax", conflicts, np.array([0]), keepdims=0)
    confidence, indices = editor.add_node(
        "TopK",
        editor.apply_operator("Sub", candidates.confidence, is_duplicate),
        np.array([min(count, MAX_DETECTIONS)]),
        output_count=2,
    ).outputs
    return _Detections(
        editor.apply_operator("Gather", top_left, indices),
        editor.apply_operator("Gather", bottom_right, indices),
        editor.apply_operator("Unsqueeze", confidence, np.array([1])),
        editor.apply_operator("Gather", classes, indices),
        editor.apply_operator("Gather", candidates.coefficients, indices),
    )


def _draw_masks(editor: GraphEditor, detections: _Detections, mask_size: Size) -> ir.Value:
    """Unite the confident detections' masks by class, each cropped to its box."""
    height, width = mask_size
    prototypes = editor.apply_operator(
        "Reshape", editor.graph.outputs[1], np.array([-1, height * width])
    )
    logits = editor.apply_operator("MatMul", detections.coefficients, prototypes)
    # The result is 0.5 at the edge of YOLO's mask.
    masks = editor.apply_operator("HardSigmoid", logits, alpha=1.0)
    masks = editor.apply_operator("Reshape", masks, np.array([-1, height, width]))
    for column, length, shape in ((0, width, [-1, 1, width]), (1, height, [-1, height, 1])):
        centres = ((np.arange(length) + 0.5) / length).astype(np.float32)
        start = _slice_columns(editor, detections.top_left, column, column + 1)
        end = _slice_columns(editor, detections.bottom_right, column, column + 1)
        is_inside = editor.apply_operator(
            "And",
            editor.apply_operator("LessOrEqual", start, centres),
            editor.apply_operator("Less", centres, end),
        )
        inside = editor.apply_operator("Reshape", _to_float(editor, is_inside), np.array(shape))
        masks = editor.apply_operator("Mul", masks, inside)
    min_confidence = np.array(MIN_CONFIDENCE, np.float32)
    is_confident = editor.apply_operator("Greater", detections.confidence, min_confidence)
    classes = editor.apply_operator("Mul", detections.classes, _to_float(editor, is_confident))
    masks = editor.apply_operator("Reshape", masks, np.array([-1, height * width]))
    class_masks = editor.apply_operator(
        "MatMul", editor.apply_operator("Transpose", classes), masks
    )
    class_masks = editor.apply_operator("Transpose", class_masks)
    return editor.apply_operator("Reshape", class_masks, np.array([1, height, width, -1]))


def _slice_columns(editor: GraphEditor, rows: ir.Value, start: int, stop: int = 2**30) -> ir.Value:
    return editor.apply_operator("Slice", rows, np.array([start]), np.array([stop]), np.array([1]))


def _to_float(editor: GraphEditor, value: ir.Value) -> ir.Value:
    return editor.apply_operator("Cast", value, to=ir.DataType.FLOAT)
