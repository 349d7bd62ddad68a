import numpy as np
import pytest
from support.onnx_models import build_engines, parse_model, save_classifier, save_model
from support.tiny_bundles import draw_frame

import edge
from edge.bundle.reader import open_bundle
from edge.errors import EdgeError
from edge.inference.onnx_runtime import open_onnx
from edge_export.external_onnx import ExternalOnnxModel, create_onnx_source
from edge_training.export_cli import export

YOLO_METADATA = {"task": "segment", "names": {0: "hoja", 1: "roya"}, "imgsz": [64, 128]}
# (x0, y0, x1, y1, confidence, class, the coefficient of one prototype that is 1 everywhere)
LEAF = (0, 0, 64, 64, 0.9, 0, 5)
LESION = (32, 0, 96, 16, 0.8, 1, 5)  # half of it lies outside the leaf
DOUBTFUL_LESION = (0, 32, 32, 64, 0.2, 1, 5)
EMPTY_LEAF = (96, 32, 128, 64, 0.9, 0, -5)
DUPLICATE_LEAF = (0, 0, 80, 64, 0.5, 0, 5)


def save_yolo_segmenter(path, detections, **metadata):
    """Save a model with the constant output `detections`, in either of YOLO's layouts."""
    model = parse_model(
        f"(float[1, 3, 64, 128] images) => "
        f"(float{[1, *detections.shape]} output0, float[1, 1, 16, 32] output1)",
        """
        output0 = Identity (detections)
        cells = Conv <strides = [4, 4]> (images, zeros)
        output1 = Exp (cells)
        """,
        detections=np.float32(detections[None]),
        zeros=np.zeros((1, 3, 4, 4)),
    )
    return save_model(model, path, **YOLO_METADATA | metadata)


def convert_to_anchors(rows):
    """Return columns of (centre x, centre y, width, height, class scores, coefficient)."""
    start, end, confidence, label, coefficient = np.hsplit(np.float32(rows), [2, 4, 5, 6])
    scores = confidence * (label == [0, 1])
    return np.hstack([(start + end) / 2, end - start, scores, coefficient]).T


def infer_mask(source):
    size = source.manifest.inputs.photo
    network = open_onnx(source.graph.SerializeToString(), size)
    mask = network.run(np.zeros((*size, 3), np.uint8))["mask"]
    return dict(zip(source.manifest.outputs["mask"], np.moveaxis(mask, -1, 0), strict=True))


def test_semantic_segmenter_grades_a_leaf(tmp_path):
    model = parse_model(
        "(float[1, 3, 64, 64] image) => (float[1, 3, 64, 64] mask)",
        "mask = Conv (image, weight)",
        weight=np.float32([[0, 0, 40], [0, 40, 0], [40, 0, 0]])[..., None, None],
    )
    path = save_model(model, tmp_path / "model.onnx")
    export(path, tmp_path / "own", channels="background,leaf,lesion", mean=(0, 0, 0), std=(1, 1, 1))
    image_bgr = np.full((64, 64, 3), (120, 0, 0), np.uint8)
    image_bgr[:40] = (0, 200, 0)
    image_bgr[:10] = (0, 0, 200)
    [result] = edge.grade(image_bgr, bundle=tmp_path / "own")
    assert (result.status, result.severity_pct) == ("ok", pytest.approx(25, abs=1))


def test_yolo_classifier_needs_no_options(tmp_path):
    metadata = {"task": "classify", "names": {0: "rust", 1: "leaf_healthy"}, "imgsz": [64, 64]}
    export(save_classifier(tmp_path / "yolo.onnx", **metadata), tmp_path / "own")
    image_bgr = draw_frame((100, 100, 140))
    [result] = edge.diagnose(image_bgr, bundle=tmp_path / "own")
    expected = 1 / (1 + np.exp(-9 * 40 / 255))  # with no normalization but the division by 255
    assert (result.label, result.confidence) == ("rust", pytest.approx(expected, abs=0.002))


@pytest.mark.parametrize(
    "detections",
    [
        np.float32([LEAF, LESION, DOUBTFUL_LESION, EMPTY_LEAF]),
        convert_to_anchors([DUPLICATE_LEAF, DOUBTFUL_LESION, LESION, EMPTY_LEAF, LEAF]),
    ],
    ids=["final detections", "anchors"],
)
def test_yolo_instances_become_class_masks(tmp_path, detections):
    path = save_yolo_segmenter(tmp_path / "yolo.onnx", detections)
    mask = infer_mask(create_onnx_source(ExternalOnnxModel(path, channels=["leaf", "lesion"])))
    expected_lesion = np.zeros((16, 32))
    expected_lesion[:4, 8:24] = 1
    expected_foliage = expected_lesion.copy()
    expected_foliage[:, :16] = 1
    np.testing.assert_array_equal(mask["lesion"], expected_lesion)
    np.testing.assert_array_equal(mask["foliage"], expected_foliage)


def test_yolo_class_map_becomes_class_masks(tmp_path):
    model = parse_model(
        "(float[1, 3, 64, 128] images) => (uint8[1, 64, 128] output0)",
        "logits = Add (images, bias) labels = ArgMax <axis = 1, keepdims = 0> (logits) "
        "output0 = Cast <to = 2> (labels)",
        bias=np.eye(3)[np.repeat([0, 1, 2], [64, 48, 16])].T[:, None],
    )
    metadata = {"task": "semantic", "names": dict(enumerate(["background", "leaf", "lesion"]))}
    path = save_model(model, tmp_path / "yolo.onnx", **YOLO_METADATA | metadata)
    mask = infer_mask(create_onnx_source(ExternalOnnxModel(path)))
    assert mask["foliage"].mean() == 0.5
    assert mask["lesion"].mean() == 0.125


def test_yolo_segmenter_names_its_disease_and_builds_for_tensorrt(tmp_path):
    path = save_yolo_segmenter(tmp_path / "yolo.onnx", convert_to_anchors([LEAF, LESION]))
    export(path, tmp_path / "own", channels="leaf,lesion:rust", crop="coffee")
    [result] = edge.grade(draw_frame((40, 130, 60)), bundle=tmp_path / "own", canopy=True)
    bundle = open_bundle(tmp_path / "own")
    assert result.severity_pct == pytest.approx(100 * 1024 / 4608, abs=0.1)
    assert (bundle.manifest.diseases, bundle.manifest.default_treats) == (["rust"], ["rust"])
    assert build_engines(bundle, tmp_path / "timing") == ["fp32", "fp16"]


@pytest.mark.parametrize(
    ("metadata", "channels", "message"),
    [
        ({}, "", "its classes are hoja, roya; give --channels"),
        ({}, "leaf", "its classes are hoja, roya; give --channels"),
        ({}, "lesion,other_symptom", "none of its classes .* is leaf"),
        ({"task": "detect"}, "leaf,lesion", "its YOLO task is 'detect'"),
        ({"names": "{0: "}, "leaf,lesion", "metadata is invalid"),
        ({"names": {0: "leaf"}}, "", "not those of a YOLO segment model"),
    ],
)
def test_unusable_yolo_file_error_names_the_cause(tmp_path, metadata, channels, message):
    path = save_yolo_segmenter(tmp_path / "yolo.onnx", convert_to_anchors([LEAF]), **metadata)
    with pytest.raises(EdgeError, match=message):
        export(path, tmp_path / "own", channels=channels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --classes"),
        ({"classes": "a,b,c"}, "does not fit 3 classes"),
        ({"channels": "leaf,lesion"}, "does not fit 2 channels"),
    ],
)
def test_wrong_option_error_names_the_cause(tmp_path, options, message):
    with pytest.raises(EdgeError, match=message):
        export(save_classifier(tmp_path / "model.onnx"), tmp_path / "own", **options)
    assert not (tmp_path / "own").exists()


def test_text_file_is_not_a_model(tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(EdgeError, match="not a usable ONNX model"):
        export(tmp_path / "text.onnx", tmp_path / "own", classes="a,b")
