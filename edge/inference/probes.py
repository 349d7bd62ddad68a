"""Inputs with known outputs, which show whether a variant computes correctly on this device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import cv2
import numpy as np

from edge.arrays import Array, Image, Size
from edge.inference.backend import InferenceBackend

MIN_RMS = 0.1  # keeps the relative error meaningful for an output that is nearly all zero
MAX_STORED_VALUES = 16_384  # of each output
_SAMPLING_PRIME = 2_654_435_761  # its multiples visit every position and channel evenly


def make_probes(
    images: Array, sizes: Iterable[Size], get_network: Callable[[Size], InferenceBackend]
) -> dict[str, Array]:
    """Return the arrays of probes.npz: `images`, and their outputs at each of `sizes`."""
    probes = {"images": images}
    for size in sizes:
        for key, output in _infer_probes(images, get_network(size), size).items():
            is_large = output.size > MAX_STORED_VALUES
            stored = _sample_values(output, MAX_STORED_VALUES) if is_large else output
            probes[key] = stored.astype(np.float16)
    return probes


def measure_probe_error(
    probes: Mapping[str, Array], network: InferenceBackend, size: Size
) -> float:
    """Return the largest relative error over probes and outputs; NaN if an output has any."""
    errors = []
    for key, output in _infer_probes(probes["images"], network, size).items():
        expected = probes[key].astype(np.float32)
        actual = _sample_values(output, len(expected)) if expected.ndim == 1 else output
        errors.append(compute_relative_error(actual, expected))
    return float(np.max(errors))


def compute_relative_error(actual: Array, expected: Array) -> float:
    """Return the RMS of the difference, divided by the RMS of `expected`."""
    return _compute_rms(actual - expected) / max(_compute_rms(expected), MIN_RMS)


def _infer_probes(images: Array, network: InferenceBackend, size: Size) -> dict[str, Array]:
    height, width = size
    # The only interpolation that is bit-exact across processors and OpenCV versions.
    resized_images: list[Image] = [
        cv2.resize(image_bgr, (width, height), interpolation=cv2.INTER_LINEAR_EXACT)
        for image_bgr in images
    ]
    return {
        f"{role}_{index}_{height}x{width}": output
        for index, outputs in enumerate(network.infer(resized_images))
        for role, output in outputs.items()
    }


def _sample_values(output: Array, count: int) -> Array:
    return output.ravel()[np.arange(count, dtype=np.int64) * _SAMPLING_PRIME % output.size]


def _compute_rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
