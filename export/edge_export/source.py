"""The input of the export pipeline: a float graph, and the data to fit and check it on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from edge.arrays import Array, Box, Size
from edge.bundle.manifest import Manifest
from edge.bundle.reader import Bundle, BundleError
from edge.inference.backend import InferenceBackend

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ExportSource:
    manifest: Manifest  # with no variants yet
    graph: onnx.ModelProto
    original: Callable[[Size], InferenceBackend] | None = None  # what `graph` was converted from
    weight: Array | None = None  # the linear head, for a graph that gives `features`
    bias: Array | None = None
    calibration: Sequence[Path] = ()  # directories of real photos, for INT8
    validation: Mapping[str, Path] | None = None  # labelled sets, by name
    training_sets: Sequence[Path] = ()  # labelled sets, for the forest or the class statistics
    negative_sets: Sequence[Path] = ()  # held-out class directories, for the `unsure` thresholds
    leaf_boxes: Mapping[Path, Sequence[Box]] | None = None  # by scene, for a LeafDetector
    state_dict: Mapping[str, Tensor] | None = None  # stored for `edge train --start`
    training_images: Sequence[Path] | None = None  # to fingerprint; by default `training_sets`'s
    inherited_fingerprints: Sequence[Array] = ()  # of the bundle that training started from
    needs_prototypes: bool = False  # a classifier that has seen no real scene without a leaf
    companion_feature_count: int = 0  # the last features, which ClassSimilarity leaves out
    compact: bool = False  # store a transformer's weights once, in 8 bits
    parent: Bundle | None = None  # keep its head, forest and thresholds instead of fitting them
    frozen_parent: Bundle | None = None  # whose features are unchanged; keep its calibration
    second_stage: Bundle | None = None  # to embed


def create_bundle_source(bundle: Bundle) -> ExportSource:
    """Return a source that derives new variants from the FP32 graph of `bundle`."""
    variant = next(
        (candidate for candidate in bundle.manifest.variants if candidate.precision == "fp32"), None
    )
    if variant is None:
        raise BundleError(f"{bundle.path}: has no fp32 variant to derive the others from")
    if variant.weights_file:
        raise BundleError(
            f"{bundle.path}: is compact, and computes its INT8 ranges at run time, "
            "so there is nothing to refit"
        )
    manifest = bundle.manifest.copy_with(name="", parent_sha256=bundle.sha256, variants=[])
    graph = onnx.load_from_string(bundle.read_graph(variant))
    return ExportSource(manifest, graph, parent=bundle, second_stage=bundle.second_stage)
