"""Small ONNX models, as other tools export them."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def parse_model(signature, body, opset=18, **arrays):
    """Parse a graph in ONNX's text syntax. Each keyword argument becomes an initializer."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    model = parser.parse_model(f"{header} model {signature} {{ {body} }}")
    for name, values in arrays.items():
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    for index, node in enumerate(model.graph.node):
        node.name = f"node_{index}"
    return model


def save_classifier(path, weights=((9, 0, 0), (0, 0, 9)), **metadata):
    """Save a two-class model of float RGB that by default tells red photos from blue ones."""
    model = parse_model(
        "(float[1, 3, 64, 64] pixels) => (float[1, 2] probabilities)",
        """
        cells = Conv (pixels, weight)
        pooled = GlobalAveragePool (cells)
        logits = Flatten (pooled)
        probabilities = Softmax (logits)
        """,
        opset=13,
        weight=np.float32(weights)[..., None, None],
    )
    return save_model(model, path, **metadata)


def save_model(model, path, **metadata):
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def build_engines(bundle, timing_cache_path):
    """Build each TensorRT variant with NVIDIA's builder, and return their precisions."""
    import pytest

    from edge.inference.engines import build_plan, create_logger

    pytest.importorskip("tensorrt_rtx_libs")
    trt = pytest.importorskip("tensorrt_rtx_bindings")
    size = bundle.manifest.inputs.photo
    return [
        variant.precision
        for variant in bundle.manifest.variants
        if "tensorrt" in variant.runtimes
        if build_plan(
            trt, create_logger(trt), bundle.read_graph(variant), size, 2, timing_cache_path
        )
    ]
