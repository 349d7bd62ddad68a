import numpy as np
import pytest

import edge
from edge.daemon.shared_bundle import SharedBundle
from edge.errors import EdgeError
from edge.inference import tensorrt_runtime
from edge.inference.model import choose_variant, find_bundle
from edge.inference.onnx_runtime import open_onnx
from edge.simulation.example import create_example_config

BUNDLE = find_bundle(None, "grape")
FRAME_SIZE = BUNDLE.manifest.inputs.frame


def fail_builds(monkeypatch, *failing_precisions):
    """Replace TensorRT with ONNX Runtime. Return the list of the precisions that are tried."""
    precision_by_graph = {
        BUNDLE.read_graph(choose_variant(BUNDLE, "tensorrt", precision)): precision
        for precision in ("int8", "fp16", "fp32")
    }
    attempts = []

    def open_engine(graph, size, max_batch):
        attempts.append(precision_by_graph[graph])
        if attempts[-1] in failing_precisions:
            raise EdgeError(f"no {attempts[-1]} kernel")
        return open_onnx(graph, size, fuse_int8=False)

    monkeypatch.setattr(tensorrt_runtime, "open_tensorrt", open_engine)
    return attempts


def load_as_daemon(**inference):
    config = create_example_config(inference={"runtime": "tensorrt", **inference})
    return SharedBundle(config).create_model()


def test_failed_int8_build_falls_back_to_fp16(monkeypatch):
    fail_builds(monkeypatch, "int8")
    model = load_as_daemon()
    outputs = model.network(FRAME_SIZE).run(np.zeros((*FRAME_SIZE, 3), np.uint8))
    assert np.isfinite(outputs["mask"]).all()
    assert model.precision == "fp16"
    assert model.fallback_reason == "int8 failed: no int8 kernel"


def test_failed_variant_is_not_retried_for_another_size(monkeypatch):
    attempts = fail_builds(monkeypatch, "int8")
    model = edge.load(BUNDLE.path, runtime="tensorrt")
    for size in BUNDLE.manifest.inputs.sizes:
        model.network(size)
    assert attempts == ["int8"] + ["fp16"] * len(set(BUNDLE.manifest.inputs.sizes))


def test_explicit_precision_has_no_fallback(monkeypatch):
    attempts = fail_builds(monkeypatch, "int8")
    with pytest.raises(EdgeError, match="no int8 kernel"):
        load_as_daemon(precision="int8").network(FRAME_SIZE)
    assert attempts == ["int8"]


def test_first_error_is_raised_when_every_variant_fails(monkeypatch):
    fail_builds(monkeypatch, "int8", "fp16", "fp32")
    with pytest.raises(EdgeError, match="no int8 kernel"):
        load_as_daemon().network(FRAME_SIZE)
