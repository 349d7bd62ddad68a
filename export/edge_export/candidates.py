"""The graphs that may become a bundle's variants."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx

from edge.arrays import Image
from edge.bundle.manifest import Precision, Runtime
from edge_export.graph import convert_to_fp16
from edge_export.quantization import linear
from edge_export.quantization.static import StaticQuantizer
from edge_export.weights import SharedWeights

ALL_RUNTIMES: list[Runtime] = ["onnxruntime", "tensorrt"]
# The fraction of linear layers, the most sensitive first, that stay in float. More costs speed.
FLOAT_LAYER_FRACTION = 0.25
log = logging.getLogger("edge.export")


@dataclass(frozen=True)
class VariantCandidate:
    precision: Precision
    runtimes: list[Runtime]
    graph: onnx.ModelProto
    float_layers: Sequence[str] = ()

    @property
    def file(self) -> str:
        if self.precision == "int8":
            return f"int8-{self.runtimes[0]}.onnx"
        return f"{self.precision}.onnx"


# Each inner iterable holds the alternatives for one variant, the fastest first. FP32 comes first.
CandidateGroups = Iterator[Iterable[VariantCandidate]]


def generate_convolutional_candidates(
    graph: onnx.ModelProto, images: Sequence[Image]
) -> CandidateGroups:
    yield from _generate_float_candidates(graph)
    if images:
        log.info("Fitting INT8 ranges, and finding the layers that are sensitive to them.")
        quantizer = StaticQuantizer(graph, images)
        for runtime in ALL_RUNTIMES:
            yield _generate_static_candidates(quantizer, runtime)


def generate_transformer_candidates(
    graph: onnx.ModelProto, matrices: dict[str, linear.QuantizedMatrix]
) -> CandidateGroups:
    """TensorRT has no run-time ranges for INT8, so it runs a transformer in FP16."""
    yield from _generate_float_candidates(graph)
    if matrices:
        names = linear.rank_by_activation_error(matrices)
        float_layers = names[: int(FLOAT_LAYER_FRACTION * len(names))]
        int8_graph = linear.convert_to_dynamic_int8(graph, matrices, float_layers)
        yield [VariantCandidate("int8", ["onnxruntime"], int8_graph, float_layers)]


def link_candidates(groups: CandidateGroups, shared_weights: SharedWeights) -> CandidateGroups:
    for group in groups:
        yield (
            replace(candidate, graph=shared_weights.link_model(candidate.graph))
            for candidate in group
        )


def _generate_float_candidates(graph: onnx.ModelProto) -> CandidateGroups:
    yield [VariantCandidate("fp32", ALL_RUNTIMES, graph)]
    yield [VariantCandidate("fp16", ALL_RUNTIMES, convert_to_fp16(graph))]


def _generate_static_candidates(
    quantizer: StaticQuantizer, runtime: Runtime
) -> Iterator[VariantCandidate]:
    for float_layers in quantizer.generate_float_layer_sets():
        yield VariantCandidate(
            "int8", [runtime], quantizer.quantize_model(runtime, float_layers), float_layers
        )
