"""From a float graph to a bundle: fit its parts, make each variant, and keep those that pass."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, cycle
from pathlib import Path

import numpy as np

from edge.arrays import Image, Size
from edge.bundle.manifest import PROBES_FILE, Manifest, ModelVariant
from edge.bundle.reader import check_stages_match, open_bundle
from edge.bundle.writer import check_output_unused, serialize_arrays, write_bundle
from edge.datasets.indexing import list_images
from edge.errors import EdgeError
from edge.evaluation.measure import measure_model
from edge.imaging.reader import read_image
from edge.imaging.transforms import resize_antialiased
from edge.inference.backend import InferenceBackend
from edge.inference.model import Model
from edge.inference.onnx_runtime import open_onnx
from edge.inference.probes import make_probes, measure_probe_error
from edge_export import candidates
from edge_export.calibration_scenes import create_other_scenes
from edge_export.candidates import VariantCandidate
from edge_export.output_cache import OutputCache
from edge_export.parity import Reports, check_agreement, check_parity
from edge_export.postprocessing import fit_model
from edge_export.probe_images import draw_probe_images
from edge_export.quantization.linear import is_transformer, quantize_matrices
from edge_export.source import ExportSource as ExportSource
from edge_export.weights import SHARED_WEIGHTS, SharedWeights, serialize_state_dict

CALIBRATION_IMAGE_COUNT = 96
TRANSFORMER_CALIBRATION_IMAGE_COUNT = 24
MAX_CONVERSION_ERROR = 0.01  # on the probes, from the original model to its FP32 graph
MAX_PROBE_ERROR = 0.4  # from the FP32 graph to a variant
log = logging.getLogger("edge.export")


def export_bundle(source: ExportSource, output_path: Path) -> Manifest:
    """Write the bundle of `source` to `output_path`, and return its manifest."""
    check_output_unused(output_path)
    if source.second_stage:
        check_stages_match(source.manifest, source.second_stage)
    transformer = is_transformer(source.graph)
    image_count = TRANSFORMER_CALIBRATION_IMAGE_COUNT if transformer else CALIBRATION_IMAGE_COUNT
    images = _read_calibration_images(source, image_count)
    if (source.frozen_parent or source.parent) and images and not transformer:
        images += create_other_scenes(images)
    if source.compact and not transformer:
        raise EdgeError("--compact needs a transformer; this model's weights are convolutions")
    if source.compact and not images:
        raise EdgeError("--compact needs --data with photos, to round the weights for them")
    if not images:
        log.warning("INT8 is not written: it needs --data with photos, which need no labels.")
    shared_weights = None
    if transformer:
        matrices = quantize_matrices(source.graph, images) if images else {}
        # With 8-bit weights already, INT8 arithmetic gains too little speed for its error.
        int8_matrices = {} if source.compact else matrices
        groups = candidates.generate_transformer_candidates(source.graph, int8_matrices)
        if source.compact:
            shared_weights = SharedWeights(source.graph, matrices)
            groups = candidates.link_candidates(groups, shared_weights)
            # The gate takes other photos than those that the weights were rounded for.
            images = _read_calibration_images(source, image_count, offset=0.5)
    else:
        groups = candidates.generate_convolutional_candidates(source.graph, images)
    builder = _BundleBuilder(source, images, transformer, shared_weights)
    for group in groups:
        fault = builder.add_first_passing(group)
        if not builder.variants:
            raise EdgeError(f"nothing was written, since the FP32 variant fails: {fault}")
    if source.state_dict:
        builder.files |= serialize_state_dict(source.state_dict, shared_weights)
    manifest = builder.reference.manifest.model_copy(update={"variants": builder.variants})
    write_bundle(output_path, manifest, builder.files, source.second_stage)
    return open_bundle(output_path.absolute()).manifest


class _BundleBuilder:
    """Collects a bundle's files, and gates each variant against the source's FP32 graph.

    With `shared_weights`, the head and thresholds are fitted on those rounded weights, so the
    labelled sets pass through one graph only.
    """

    def __init__(
        self,
        source: ExportSource,
        images: Sequence[Image],
        transformer: bool,
        shared_weights: SharedWeights | None,
    ) -> None:
        self._source = source
        self._transformer = transformer
        self._datasets = source.validation or {}
        self._sizes = source.manifest.inputs.sizes
        self.variants: list[ModelVariant] = []
        get_network = _create_network_factory(source.graph.SerializeToString(), fuse_int8=False)
        # Every start runs the probes, and one image already costs a transformer most of a second.
        probe_images = draw_probe_images()[: 1 if transformer else None]
        self._images = images or [
            resize_antialiased(image, self._sizes[0]) for image in probe_images
        ]
        self._probes = make_probes(probe_images, self._sizes, get_network)
        if source.original:
            error = self._measure_probe_error(source.original)
            if not error <= MAX_CONVERSION_ERROR:
                raise EdgeError(
                    f"nothing was written: the FP32 graph differs from the model by {error:.1%}"
                )
        model = Model(source.manifest, None, get_network, "onnxruntime", "fp32")
        weight_files = {}
        if shared_weights:
            weight_files[SHARED_WEIGHTS] = shared_weights.serialize_initializers()
            graph = shared_weights.link_model(source.graph).SerializeToString()
            get_rounded_network = _create_network_factory(
                graph + weight_files[SHARED_WEIGHTS], fuse_int8=False
            )
            model = replace(model, network=get_rounded_network)
        self.reference, self.files = fit_model(model, source)
        self.files |= {PROBES_FILE: serialize_arrays(self._probes), **weight_files}
        self._unrounded = replace(self.reference, network=OutputCache(get_network).get_network)
        self._reference_reports = self._measure_datasets(self.reference)
        if faults := [f for report in self._reference_reports.values() for f in report.unreadable]:
            raise EdgeError("; ".join(faults))

    def add_first_passing(self, alternatives: Iterable[VariantCandidate]) -> str | None:
        """Add the first of `alternatives` that passes the gate, or return the last one's fault."""
        for candidate in alternatives:
            if (fault := self._add_if_passing(candidate)) is None:
                log.info("%s passes the parity gate.", candidate.file)
                return None
            layer_count = len(candidate.float_layers)
            log.info("%s, %d layers in float: %s.", candidate.file, layer_count, fault)
        log.warning("%s is not written: %s.", candidate.file, fault)
        return fault

    def _add_if_passing(self, candidate: VariantCandidate) -> str | None:
        graph = candidate.graph.SerializeToString()
        if candidate.graph is self._source.graph:
            self._add_variant(candidate, graph, 0.0, self._reference_reports)
            return None
        is_reference = candidate.precision == "fp32"  # of a compact bundle
        get_network = self.reference.network
        if not is_reference:
            get_network = _create_network_factory(
                graph + self.files.get(SHARED_WEIGHTS, b""),
                fuse_int8=candidate.precision == "int8" and "onnxruntime" in candidate.runtimes,
            )
        probe_error = self._measure_probe_error(get_network)
        if not probe_error <= MAX_PROBE_ERROR:
            return f"its outputs on the probes are off by {probe_error:.0%}"
        model = replace(self.reference, network=get_network)
        # A CPU emulates FP16, which would take a transformer minutes on a validation set.
        is_emulated = self._transformer and candidate.precision == "fp16"
        if self._datasets and not (is_emulated or is_reference):
            reports = self._measure_datasets(model)
            fault = check_parity(reports, self._reference_reports)
        else:
            reports = self._reference_reports if is_reference else {}
            fault = check_agreement(model, self._unrounded, self._images)
        if fault is None:
            self._add_variant(candidate, graph, probe_error, reports)
        return fault

    def _add_variant(
        self, candidate: VariantCandidate, graph: bytes, probe_error: float, reports: Reports
    ) -> None:
        self.files[candidate.file] = graph
        self.variants.append(
            ModelVariant(
                precision=candidate.precision,
                runtimes=candidate.runtimes,
                file=candidate.file,
                weights_file=SHARED_WEIGHTS if self._source.compact else None,
                # Another processor rounds differently, but by about as much.
                probe_tolerance=round(2 * probe_error + 0.05, 3),
                accuracy={
                    name: {metric: round(value, 3) for metric, value in report.figures.items()}
                    for name, report in reports.items()
                },
                float_layers=list(candidate.float_layers),
            )
        )

    def _measure_probe_error(self, get_network: Callable[[Size], InferenceBackend]) -> float:
        errors = [measure_probe_error(self._probes, get_network(s), s) for s in self._sizes]
        return float(np.max(errors))

    def _measure_datasets(self, model: Model) -> Reports:
        return {name: measure_model(model, path) for name, path in self._datasets.items()}


def _create_network_factory(graph: bytes, fuse_int8: bool) -> Callable[[Size], InferenceBackend]:
    """Each session has one thread, since evaluation runs one photo on each core."""
    return cache(lambda size: open_onnx(graph, size, threads=1, fuse_int8=fuse_int8))


def _read_calibration_images(
    source: ExportSource, total_count: int, offset: float = 0
) -> list[Image]:
    """Read an equal number of photos from each calibration directory, spread evenly through it.

    `offset` shifts the selection by a fraction of the stride between two photos.
    """
    selections = []
    for directory in source.calibration:
        paths = list_images(directory)
        if not paths:
            raise EdgeError(f"{directory}: no photos to fit the INT8 ranges on")
        count = min(max(total_count // len(source.calibration), 1), len(paths))
        indices = (int((index + offset) * len(paths) // count) for index in range(count))
        selections.append([paths[index] for index in indices])
    inputs = source.manifest.inputs
    sizes = cycle([inputs.photo] * 3 + [inputs.frame])  # a frame's activations are larger
    pairs = zip(chain(*selections), sizes, strict=False)
    return [resize_antialiased(read_image(path, 2 * max(size)), size) for path, size in pairs]
