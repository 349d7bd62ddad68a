"""A bundle with one of its variants selected, verified and ready to run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import numpy as np

from edge.arrays import Array, Size, normalize_rows, softmax
from edge.bundle.manifest import (
    CLASS_STATISTICS_FILE,
    FOREST_FILE,
    HEAD_FILE,
    LEAF_DETECTOR_FILE,
    PROBES_FILE,
    SIMILARITY_FILE,
    Manifest,
    ModelVariant,
    Precision,
    Runtime,
)
from edge.bundle.reader import Bundle, BundleError, open_bundle
from edge.bundle.starters import STARTERS, Purpose, get_default_starter
from edge.bundle.writer import serialize_arrays
from edge.inference.backend import InferenceBackend
from edge.inference.borrowed_mask import borrow_foliage_mask
from edge.inference.fallback import VariantFallback
from edge.inference.forest import Forest, read_forest
from edge.inference.leaf_detector import LeafDetector, read_leaf_detector
from edge.inference.probes import measure_probe_error
from edge.inference.similarity import ClassSimilarity, read_similarity, serialize_similarity

MIN_OK_CONFIDENCE = 0.4  # however similar the image is to its class
_HEAD_FIELD_BY_STORED_KEY = {
    "temperature": "temperature",
    "unsure_below": "unsure_below",
    "weight": "weight",
    "bias": "bias",
    "frame_bias": "frame_bias",
    "centre": "centre",
    "prototypes": "prototypes",
    "least_likeness": "min_similarity",
}


@dataclass(frozen=True)
class Head:
    """Converts `features` or `scores` to calibrated class probabilities."""

    temperature: Array  # a scalar that divides the logits
    unsure_below: Array  # a scalar probability
    weight: Array | None = None  # features × classes; None where the graph gives `scores`
    bias: Array | None = None
    frame_bias: Array | None = None  # added to the logits of a frame's cells, and not of a photo
    centre: Array | None = None  # if given, `weight` takes `normalize_features` about this point
    prototypes: Array | None = None  # classes × features, as unit vectors
    min_similarity: Array | None = None  # for each class, the cosine that its photos reach
    similarity: ClassSimilarity | None = None
    class_means: Array | None = None  # of `prepare_inputs`, for each class of each training set
    mean_labels: Array | None = None  # their class indices
    healthy_indices: tuple[int, ...] = ()
    diseased_above: float = 1.0  # see Thresholds

    def bind_manifest(self, manifest: Manifest) -> Head:
        """Return a copy with the healthy classes and the `diseased_above` of `manifest`."""
        return replace(
            self,
            healthy_indices=tuple(map(manifest.classes.index, manifest.healthy_classes)),
            diseased_above=manifest.thresholds.diseased_above,
        )

    def compute_logits(self, values: Array) -> Array:
        if self.weight is None:
            return values
        return np.asarray(self.prepare_inputs(values) @ self.weight + self.bias)

    def compute_probabilities(self, values: Array) -> Array:
        return softmax(self.compute_logits(values) / self.temperature)

    def select_labels(self, logits: Array) -> Array:
        """Select the likeliest class for each photo's `logits` (..., C).

        A photo that is diseased with a probability over `diseased_above` gets its likeliest
        disease, even if each disease alone is less likely than healthy.
        """
        if self.diseased_above < 1:
            is_healthy = np.isin(np.arange(logits.shape[-1]), self.healthy_indices)
            is_diseased = softmax(logits / self.temperature) @ ~is_healthy > self.diseased_above
            logits = np.where(is_healthy & is_diseased[..., None], -np.inf, logits)
        return np.asarray(logits.argmax(axis=-1))

    def prepare_inputs(self, features: Array) -> Array:
        return features if self.centre is None else normalize_features(features, self.centre)

    def is_out_of_distribution(self, features: Array, label: int) -> bool:
        """Return whether `features` are far from class `label`, however confident the logits."""
        if self.prototypes is None or self.min_similarity is None:
            return False
        similarity = normalize_rows(self.prepare_inputs(features)) @ self.prototypes[label]
        return bool(similarity < self.min_similarity[label])

    def find_unsure_reason(self, features: Array) -> str | None:
        """Return why a photo with the pooled `features` (D,) is `unsure`, or None if it is `ok`.

        A photo that resembles its class needs less confidence than `unsure_below`, and one that
        does not needs more.
        """
        label = int(self.select_labels(self.compute_logits(features)))
        confidence = self.compute_probabilities(features)[label]
        is_confident = is_ok = confidence >= self.unsure_below
        if self.similarity and self.similarity.slope and confidence >= MIN_OK_CONFIDENCE:
            adjustment = self.similarity.slope * self.similarity.compute_excess(features, label)
            is_ok = compute_log_odds(confidence) + adjustment >= compute_log_odds(self.unsure_below)
        if is_ok and not self.is_out_of_distribution(features, label):
            return None
        return "unlike the photos of its class" if is_confident else "low confidence"


@dataclass(frozen=True)
class Model:
    manifest: Manifest
    head: Head | None
    network: Callable[[Size], InferenceBackend] = field(repr=False)
    runtime: str
    preferred_precision: str
    name: str = "the model"
    forest: Forest | None = None
    bundle: Bundle | None = field(default=None, repr=False)  # None before export
    fallback: VariantFallback | None = field(default=None, repr=False)
    leaf_detector: LeafDetector | None = field(default=None, repr=False)

    @property
    def precision(self) -> str:
        """The precision in use, which can change when `network` opens a new size."""
        return self.fallback.precision if self.fallback else self.preferred_precision

    @property
    def fallback_reason(self) -> str | None:
        return self.fallback.reason if self.fallback else None

    def check_capabilities(self, job: str, *channels: str, classes: bool = False) -> None:
        """Raise BundleError if the model lacks a mask channel, or the class scores, for `job`.

        `channels` may include "forest".
        """
        available = set(self.manifest.outputs.get("mask", []))
        if self.forest is not None:
            available.add("forest")
        if self.manifest.lesion_channels:
            available.add("lesion")
        descriptions = {"forest": "a forest, which `edge calibrate` fits"}
        missing = [
            descriptions.get(channel, f"a '{channel}' mask")
            for channel in channels
            if channel not in available
        ]
        if classes and self.head is None:
            missing.append("class scores")
        if missing:
            raise BundleError(
                f"{self.name}: this {self.manifest.crop} bundle cannot {job}: "
                f"it lacks {' and '.join(missing)}"
            )


def compute_log_odds(probabilities: Array) -> Array:
    """Compute log(p / (1 - p)), within about ±14."""
    clipped = np.clip(probabilities, 1e-6, 1 - 1e-6, dtype=float)
    return np.asarray(np.log(clipped / (1 - clipped)))


def normalize_features(features: Array, centre: Array) -> Array:
    return normalize_rows(apply_signed_root(features) - centre)


def apply_signed_root(features: Array) -> Array:
    """Compress large, rare feature values, which helps a head fitted on few photos."""
    return np.asarray(np.sign(features) * np.sqrt(np.abs(features)))


def find_bundle(path: Path | None, crop: str, purpose: Purpose = "frames") -> Bundle:
    """Open the bundle or starter named by `path`, or else the default starter of `crop`.

    For photos, return the embedded second stage if there is one. A starter embeds none, so its
    name always means its own network.
    """
    bundle = open_bundle(path or get_default_starter(crop, purpose))
    return bundle.embedded_stage if purpose == "photos" and bundle.embedded_stage else bundle


def find_stages(path: Path | None, crop: str) -> tuple[Bundle | None, Bundle]:
    """Return the first stage, if any, in front of the bundle for photos, and that bundle."""
    bundle = open_bundle(path or get_default_starter(crop, "photos"))
    if bundle.embedded_stage:
        return bundle, bundle.embedded_stage
    if bundle.path.parent == STARTERS:
        starter = find_bundle(None, bundle.manifest.crop)
        reference = starter.manifest.second_stage
        if reference and reference.sha256 == bundle.sha256:
            return starter, bundle
    return None, bundle


def load_model(
    bundle: Bundle,
    runtime: Runtime | None = None,
    precision: Precision | None = None,
    threads: int | None = None,
    batch: int = 1,
) -> Model:
    """Prepare `bundle` to run: by default on TensorRT if installed, in its fastest precision."""
    runtime = runtime or get_default_runtime()

    def open_variant(variant: ModelVariant, size: Size) -> InferenceBackend:
        graph = bundle.read_graph(variant)
        # Imported late: ONNX Runtime can abort on a Jetson with cores offline.
        if runtime == "tensorrt":
            from edge.inference.tensorrt_runtime import open_tensorrt

            network = open_tensorrt(graph, size, batch)
        else:
            from edge.inference.onnx_runtime import open_onnx

            network = open_onnx(graph, size, threads, fuse_int8=variant.precision == "int8")
        _verify_probes(bundle, variant, network, size)
        return network

    head = read_head(bundle) if HEAD_FILE in bundle.files else None
    forest = read_forest(bundle) if FOREST_FILE in bundle.files else None
    name = str(bundle.path)
    fallback = VariantFallback(list_candidate_variants(bundle, runtime, precision), open_variant)
    network = fallback.get_network
    model = Model(
        bundle.manifest,
        head,
        network,
        runtime,
        fallback.precision,
        name,
        forest,
        bundle,
        fallback,
        read_leaf_detector(bundle) if LEAF_DETECTOR_FILE in bundle.files else None,
    )
    if head is None or bundle.manifest.get_channel_index("foliage") is not None:
        return model
    starter = find_bundle(None, "grape" if bundle.manifest.crop == "grape" else "tomato")
    return borrow_foliage_mask(model, load_model(starter, runtime, threads=threads))


def load_photo_model(
    path: Path | None,
    crop: str,
    runtime: Runtime | None = None,
    precision: Precision | None = None,
    threads: int | None = None,
    purpose: Purpose = "photos",
) -> Model:
    """Load the stage for `purpose`, or the first stage if only that has `precision`."""
    runtime = runtime or get_default_runtime()
    bundle = find_bundle(path, crop, purpose)
    if precision and precision not in list_precisions(bundle, runtime):
        bundle = find_bundle(path, crop, "frames")
    return load_model(bundle, runtime, precision, threads)


def list_candidate_variants(
    bundle: Bundle, runtime: Runtime, precision: Precision | None
) -> list[ModelVariant]:
    """Return the variants to try in order: only that of `precision`, if it is given."""
    first = choose_variant(bundle, runtime, precision)
    alternatives = [] if precision else list_precisions(bundle, runtime)[1:]
    return [first, *(choose_variant(bundle, runtime, other) for other in alternatives)]


def get_default_runtime() -> Runtime:
    return "tensorrt" if find_spec("tensorrt") and find_spec("pycuda") else "onnxruntime"


def list_precisions(bundle: Bundle, runtime: Runtime) -> list[Precision]:
    """List the precisions that `bundle` has for `runtime`, the fastest first."""
    available = {
        variant.precision for variant in bundle.manifest.variants if runtime in variant.runtimes
    }
    # On a CPU, FP16 is converted back and forth, which is slower than FP32.
    order = ("int8", "fp32", "fp16") if runtime == "onnxruntime" else get_args(Precision)
    return [precision for precision in order if precision in available]


def choose_variant(bundle: Bundle, runtime: Runtime, precision: Precision | None) -> ModelVariant:
    available = list_precisions(bundle, runtime)
    selected_precision = precision or next(iter(available), None)
    for variant in bundle.manifest.variants:
        if variant.precision == selected_precision and runtime in variant.runtimes:
            return variant
    raise BundleError(
        f"{bundle.path}: has no {precision or 'usable'} variant for {runtime}; "
        f"it has {', '.join(available) or 'none'}"
    )


def serialize_head(head: Head) -> bytes:
    fields = vars(head)
    return serialize_arrays({key: fields[name] for key, name in _HEAD_FIELD_BY_STORED_KEY.items()})


def serialize_head_files(head: Head) -> dict[str, bytes]:
    """Return the bundle files that `read_head` reads, by name."""
    files = {HEAD_FILE: serialize_head(head)}
    if head.similarity:
        files[SIMILARITY_FILE] = serialize_similarity(head.similarity)
    return files


def read_head(bundle: Bundle) -> Head:
    arrays = bundle.read_arrays(HEAD_FILE, "temperature", "unsure_below")
    if unknown_keys := sorted(arrays.keys() - _HEAD_FIELD_BY_STORED_KEY.keys()):
        raise BundleError(
            f"{bundle.path}: {HEAD_FILE} has unknown arrays {', '.join(unknown_keys)}"
        )
    fields: dict[str, Any] = {_HEAD_FIELD_BY_STORED_KEY[key]: arrays[key] for key in arrays}
    head = Head(**fields)
    if head.weight is not None and head.weight.shape[-1] != len(bundle.manifest.classes):
        raise BundleError(f"{bundle.path}: {HEAD_FILE} does not fit the manifest's classes")
    if head.weight is not None and SIMILARITY_FILE in bundle.files:
        head = replace(head, similarity=read_similarity(bundle, len(head.weight)))
    if head.weight is not None and CLASS_STATISTICS_FILE in bundle.files:
        statistics = bundle.read_arrays(CLASS_STATISTICS_FILE, "means", "labels")
        class_means = statistics["means"].astype(np.float32)
        head = replace(head, class_means=class_means, mean_labels=statistics["labels"])
    return head.bind_manifest(bundle.manifest)


def _verify_probes(
    bundle: Bundle, variant: ModelVariant, network: InferenceBackend, size: Size
) -> None:
    try:
        error = measure_probe_error(bundle.read_arrays(PROBES_FILE), network, size)
    except (KeyError, ValueError) as cause:
        raise BundleError(f"{bundle.path}: its probes do not fit {variant.file}") from cause
    if not error <= variant.probe_tolerance:
        raise BundleError(
            f"{bundle.path}: {variant.file} computes wrongly on this device (probe error "
            f"{error:.3f}, allowed {variant.probe_tolerance:.3f})"
        )
