"""Tiny bundles that decide by colour, and images for them. Building one needs `onnx`."""

from dataclasses import replace

import cv2
import numpy as np

from edge.bundle.manifest import (
    CLASS_STATISTICS_FILE,
    HOLDOUT_FILE,
    PROBES_FILE,
    InputSpec,
    Manifest,
    ModelVariant,
)
from edge.bundle.writer import serialize_arrays, write_bundle
from edge.datasets.indexing import list_class_images
from edge.inference.model import Head, Model, serialize_head_files
from edge.inference.onnx_runtime import open_onnx
from edge.inference.probes import make_probes
from edge_calibration.few_shot.class_statistics import embed_training_images
from edge_calibration.few_shot.embedding import embed_images
from edge_calibration.few_shot.holdout import compute_holdout
from edge_calibration.model.similarity import calibrate_similarity, fit_similarity

COLOURS_BGR = {
    "blight": (30, 60, 130),
    "healthy": (40, 140, 60),
    "rust": (30, 130, 190),
    "purple_spot": (110, 40, 190),
    "yellow_spot": (90, 210, 210),
    "not_a_leaf": (200, 110, 60),
}
CLASSES = ["blight", "healthy", "rust"]
FEATURE_COUNT = 24
INPUTS = InputSpec(photo=(96, 96), frame=(96, 160), portrait_frame=(160, 96), leaf_passes=1)
SEGMENTER_CHANNELS = ["foliage", "subject_leaf", "lesion"]
LEAF_WEIGHTS = (-10, 5, 5)  # on BGR from 0 to 1: blue is below the mean of green and red


def write_class_images(directory, name, seeds, colour_name=None):
    """Write one textured image of the colour `colour_name` or `name` for each of `seeds`."""
    (directory / name).mkdir(parents=True, exist_ok=True)
    colour_name = colour_name or name
    for seed in seeds:
        rng = np.random.default_rng([seed, list(COLOURS_BGR).index(colour_name)])
        shading = cv2.resize(rng.normal(0, 12, (12, 12)), (96, 96))[..., None]
        colour = COLOURS_BGR[colour_name] + rng.normal(0, 6, 3)
        image = (colour + shading + rng.normal(0, 6, (96, 96, 1))).clip(0, 255)
        cv2.imwrite(str(directory / name / f"{seed}.png"), image.astype(np.uint8))
    return directory


def build_graph(layers, stride):
    """Build a graph whose outputs are each (weight, bias, activation) on average-pooled BGR."""
    from onnx import TensorProto, helper, numpy_helper

    pooling = {"kernel_shape": [stride] * 2, "strides": [stride] * 2}
    nodes = [
        helper.make_node("Cast", ["image"], ["float"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["float"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("AveragePool", ["planes"], ["pooled"], **pooling),
        helper.make_node("Transpose", ["pooled"], ["cells"], perm=[0, 2, 3, 1]),
    ]
    initializers = []
    for name, (weight, bias, activation) in layers.items():
        initializers += [
            numpy_helper.from_array(np.float32(weight) / np.float32(255), f"{name}.weight"),
            numpy_helper.from_array(np.float32(bias), f"{name}.bias"),
        ]
        nodes += [
            helper.make_node("MatMul", ["cells", f"{name}.weight"], [f"{name}.product"]),
            helper.make_node("Add", [f"{name}.product", f"{name}.bias"], [f"{name}.sum"]),
            helper.make_node(activation, [f"{name}.sum"], [name]),
        ]
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, ["n", "height", "width", 3])
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in layers]
    graph = helper.make_graph(nodes, "colours", [image], outputs, initializers)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def write_graph_bundle(path, manifest, graph, files):
    images = np.random.default_rng(0).integers(256, size=(1, 32, 32, 3), dtype=np.uint8)
    probes = make_probes(images, manifest.inputs.sizes, lambda size: open_onnx(graph, size))
    variant = ModelVariant(
        precision="fp32", runtimes=["onnxruntime"], file="fp32.onnx", probe_tolerance=0.05
    )
    manifest = manifest.model_copy(update={"variants": [variant]})
    write_bundle(
        path, manifest, {"fp32.onnx": graph, PROBES_FILE: serialize_arrays(probes), **files}
    )
    return path


def write_classifier(directory, omitted_files=()):
    """Write `train`, `val` and `bundle` under `directory`, and return the bundle's path."""
    for name in CLASSES:
        write_class_images(directory / "train", name, range(100, 110))
        write_class_images(directory / "val", name, range(200, 220))
    weight = np.random.default_rng(0).normal(0, 4, (3, FEATURE_COUNT))
    layers = {
        "mask": (4 * np.transpose([LEAF_WEIGHTS]), [4], "Sigmoid"),
        "features": (weight, -0.45 * weight.sum(axis=0), "Relu"),
    }
    graph = build_graph(layers, 16)
    manifest = Manifest(
        task="classification",
        crop="tomato",
        classes=CLASSES,
        inputs=INPUTS,
        outputs={"mask": ["foliage"], "features": []},
    )
    network = open_onnx(graph, INPUTS.photo)
    model = Model(manifest, None, lambda _: network, "onnxruntime", "fp32")
    images = list_class_images(directory / "train")
    features = embed_images(model, [image.path for image in images]).features
    inputs = np.column_stack([features, np.ones(len(features))])
    targets = 6 * np.eye(len(CLASSES))[[CLASSES.index(image.label) for image in images]]
    layer = np.linalg.solve(inputs.T @ inputs + np.eye(FEATURE_COUNT + 1), inputs.T @ targets)
    head = Head(np.float32(1), np.float32(0.62), np.float32(layer[:-1]), np.float32(layer[-1]))
    training = embed_training_images(model, [directory / "train"])
    holdout = compute_holdout(model, {"val": directory / "val"})
    head = replace(head, similarity=calibrate_similarity(fit_similarity(training), head, holdout))
    files = {
        **serialize_head_files(head),
        CLASS_STATISTICS_FILE: training.statistics.serialize(),
        HOLDOUT_FILE: holdout.serialize(),
    }
    files = {name: content for name, content in files.items() if name not in omitted_files}
    return write_graph_bundle(directory / "bundle", manifest, graph, files)


def write_segmenter(path, leaf_bias=-1.0, lesion_bias=0.0):
    """Write a bundle that finds `draw_striped_leaf`'s leaf and stripe. A bias of ±99 saturates."""
    weight = 30 * np.transpose([LEAF_WEIGHTS, LEAF_WEIGHTS, (0, -8, 10)])
    bias = 30 * np.array([leaf_bias, leaf_bias, lesion_bias])
    manifest = Manifest(
        task="segmentation",
        crop="grape",
        classes=[],
        inputs=INPUTS.model_copy(update={"photo": (200, 200)}),
        outputs={"mask": SEGMENTER_CHANNELS},
    )
    return write_graph_bundle(
        path, manifest, build_graph({"mask": (weight, bias, "Sigmoid")}, 1), {}
    )


def write_leaf_set(directory, lesion_fractions):
    """Write `draw_striped_leaf` images with exact masks, one for each of `lesion_fractions`."""
    from support.synthetic_leaves import draw_striped_leaf

    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for seed, fraction in enumerate(lesion_fractions):
        mask = np.zeros((400, 400), np.uint8)
        mask[100:300, 100:300] = 1
        mask[100 : 100 + round(200 * fraction), 100:300] = 2
        cv2.imwrite(str(directory / f"images/{seed}.png"), draw_striped_leaf(fraction, seed=seed))
        cv2.imwrite(str(directory / f"masks/{seed}.png"), mask)
    return directory
