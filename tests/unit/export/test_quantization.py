import cv2
import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.onnx_models import parse_model

from edge.inference.onnx_runtime import open_onnx
from edge.inference.probes import compute_relative_error
from edge_export.graph import PIXEL_SCALE, PIXEL_ZERO, convert_to_fp16
from edge_export.quantization import static
from edge_export.quantization.equalization import equalize_channels
from edge_export.quantization.gptq import ConvolutionRounder, round_with_compensation
from edge_export.quantization.ranges import RangeEstimator

SIZE = (64, 96)


@pytest.fixture(scope="module")
def images(row):
    return [
        cv2.resize(row.render_view(start_m)[0], SIZE[::-1]) for start_m in np.arange(0, 3.6, 0.5)
    ]


@pytest.fixture(scope="module")
def model():
    """A network with the starters' normalization, stem and upsampling, and uneven channels."""
    rng = np.random.default_rng(0)
    return parse_model(
        "(uint8[batch, rows, columns, 3] image) => (float[batch, h, w, 2] mask)",
        """
        floats = Cast <to = 1> (image)
        centred = Sub (floats, zero)
        scaled = Mul (centred, scale)
        pixels = Transpose <perm = [0, 3, 1, 2]> (scaled)
        stem = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (pixels, stem_weight, stem_bias)
        fine = Relu (stem)
        down = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (fine, down_weight)
        coarse = Relu (down)
        upsampled = Resize (coarse, , factors)
        merged = Add (fine, upsampled)
        logits = Conv (merged, head_weight)
        mask = Transpose <perm = [0, 2, 3, 1]> (logits)
        """,
        zero=float(PIXEL_ZERO),
        scale=PIXEL_SCALE,
        stem_weight=rng.normal(size=(8, 3, 3, 3)) * np.geomspace(1, 0.05, 8)[:, None, None, None],
        stem_bias=rng.normal(0, 0.1, 8),
        down_weight=rng.normal(0, 0.05, (8, 8, 3, 3)),
        factors=[1.0, 1.0, 2.0, 2.0],
        head_weight=rng.normal(size=(2, 8, 1, 1)),
    )


@pytest.fixture(scope="module")
def quantizer(model, images):
    return static.StaticQuantizer(model, images)


def infer_masks(model, images, fuse_int8=True):
    network = open_onnx(model.SerializeToString(), SIZE, fuse_int8=fuse_int8)
    return np.stack([outputs["mask"] for outputs in network.infer(images)])


def test_equalization_changes_weights_but_not_outputs(model, images):
    equalized = equalize_channels(model, images)
    original_tensors = {tensor.raw_data for tensor in model.graph.initializer}
    assert (
        sum(tensor.raw_data not in original_tensors for tensor in equalized.graph.initializer) > 4
    )
    assert compute_relative_error(infer_masks(equalized, images), infer_masks(model, images)) < 1e-5


@pytest.mark.parametrize("runtime", ["onnxruntime", "tensorrt"])
def test_static_int8_stays_close_to_float(quantizer, model, images, runtime):
    masks = infer_masks(quantizer.quantize_model(runtime), images, runtime == "onnxruntime")
    assert 0 < compute_relative_error(masks, infer_masks(model, images)) < 0.03


def test_float_layers_reduce_the_error(quantizer, model, images):
    *_, float_layers = quantizer.generate_float_layer_sets()
    exact = infer_masks(model, images)
    with_float, without_float = (
        compute_relative_error(
            infer_masks(quantizer.quantize_model("onnxruntime", layers), images), exact
        )
        for layers in (float_layers, [])
    )
    assert with_float < 0.7 * without_float


def test_cpu_tuning_changes_operators_but_not_outputs(quantizer, images, monkeypatch):
    tuned = quantizer.quantize_model("onnxruntime")
    monkeypatch.setattr(static, "tune_for_cpu", lambda model, _: model)
    plain = quantizer.quantize_model("onnxruntime")
    assert {"Resize", "Cast"}.isdisjoint(node.op_type for node in tuned.graph.node)
    assert [16, 12, 3, 2] in [list(tensor.dims) for tensor in tuned.graph.initializer]
    assert compute_relative_error(infer_masks(tuned, images), infer_masks(plain, images)) < 1e-3


def test_fp16_keeps_normalization_and_softmax_in_fp32():
    model = parse_model(
        "(float[1, 4] x) => (float[1, 4] y)",
        "a = Mul (x, x) b = LayerNormalization (a, gain) "
        "c = Mul (b, b) d = Softmax (c) y = Neg (d)",
        gain=np.ones(4),
    )
    graph = onnx.shape_inference.infer_shapes(convert_to_fp16(model)).graph
    types = {info.name: info.type.tensor_type.elem_type for info in graph.value_info}
    fp32_operators = {node.op_type for node in graph.node if types.get(node.input[0]) == 1} - {
        "Cast"
    }
    assert fp32_operators == {"LayerNormalization", "Softmax"}


@pytest.mark.parametrize(("shape", "group_count"), [((8, 16, 1, 1), 1), ((16, 1, 3, 3), 16)])
def test_convolution_rounding_lies_on_the_grid_and_beats_nearest(shape, group_count):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=shape).astype(np.float32)
    smooth = cv2.blur(rng.normal(size=(40, 40, 3)), (7, 7)) @ rng.normal(size=(3, 16))
    tensor = np.float32(smooth.transpose(2, 0, 1)[None] + 0.1)
    rounder = ConvolutionRounder(weight, np.zeros(shape[0], np.float32), group_count)
    rounder.add_input(tensor, rng)
    rounded, bias = rounder.round_weights(7)
    step = np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / 7

    def measure_error(candidate, bias):
        windows = sliding_window_view(tensor[0], shape[2:], axis=(1, 2))
        subscripts = "iyxhw,oihw->yxo" if group_count == 1 else "oyxhw,oihw->yxo"
        return np.square(np.einsum(subscripts, windows, candidate - weight) + bias).mean()

    np.testing.assert_allclose(rounded / step, np.round(rounded / step), atol=1e-3)
    assert measure_error(rounded, bias) < 0.6 * measure_error(np.round(weight / step) * step, 0)


def test_compensation_carries_errors_between_blocks():
    rng = np.random.default_rng(0)
    inputs = np.tile(rng.normal(size=(2000, 64)), 3)  # correlated only across blocks
    weight = rng.uniform(-20, 20, (16, 192))
    integers = round_with_compensation(weight, inputs.T @ inputs / 2000 + 0.01 * np.eye(192), 127)
    compensated, nearest = (
        np.var(inputs @ (rounded - weight).T) for rounded in (integers, np.round(weight))
    )
    assert compensated < 0.4 * nearest


def test_range_excludes_a_single_outlier():
    estimator = RangeEstimator()
    rng = np.random.default_rng(0)
    for _ in range(600):
        estimator.add_sample(rng.random(8192), rng)
    estimator.add_sample(np.where(np.arange(8192) == 5, 3.0, 0.5), np.random.default_rng(1))
    minimum, maximum = estimator.estimate_range(symmetric=False)
    assert minimum == 0
    assert 1 <= maximum < 2.9
