"""A fixed tiny model that segments drawn rows by colour, so that retraining breaks no test."""

import atexit
import io
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper
from support.processes import write_config

from edge.bundle.manifest import HEAD_FILE, PROBES_FILE, Manifest
from edge.bundle.reader import open_bundle
from edge.bundle.writer import write_bundle
from edge.inference.model import load_model
from edge.inference.onnx_runtime import open_onnx
from edge.inference.probes import make_probes

INPUTS = {"photo": (192, 192), "frame": (192, 320), "portrait_frame": (320, 192)}
# Each row is a half-space of blue, green and red. A leaf has little blue, or else little red.
HALF_SPACES = [
    (-1.9, 1, 0),
    (0, 1, -1.42),
    (-2.4, 1, 0),
    (0, 1.25, -1),
    (0, -0.88, 1),
]
GRAPH = """
<ir_version: 8, opset_import: ["" : 18]>
colour (uint8[batch, height, width, 3] image) => ({outputs}) {{
    levels = Cast <to = 1> (image)
    planes = Transpose <perm = [0, 3, 1, 2]> (levels)
    cells = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (planes)
    margins = Conv (cells, half_spaces)
    tests = Sigmoid (margins)
    low_blue, low_red, no_blue, not_brown, yellow = Split <axis = 1, num_outputs = 5> (tests)
    green = Mul (low_blue, low_red)
    vivid = Mul (no_blue, not_brown)
    foliage = Max (green, vivid)
    lesion = Mul (vivid, yellow)
    {tail}
}}
"""
SEGMENTER = {
    "outputs": "float[batch, rows, columns, 2] mask",
    "tail": """channels = Concat <axis = 1> (foliage, lesion)
    mask = Transpose <perm = [0, 2, 3, 1]> (channels)""",
}
CLASSIFIER = {
    "outputs": "float[batch, rows, columns, 1] mask, float[batch, rows, columns, 2] scores",
    "tail": """mask = Transpose <perm = [0, 2, 3, 1]> (foliage)
    healthy = Sub (foliage, lesion)
    classes = Concat <axis = 1> (healthy, lesion)
    scores = Transpose <perm = [0, 2, 3, 1]> (classes)""",
}
MANIFEST_FIELDS = {
    "grape": {"task": "segmentation", "classes": [], "outputs": {"mask": ["foliage", "lesion"]}},
    "tomato": {
        "task": "classification",
        "classes": ["healthy", "early_blight"],
        "outputs": {"mask": ["foliage"], "scores": ["healthy", "early_blight"]},
    },
}


def serialize_arrays(arrays):
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)
    return stream.getvalue()


@cache
def get_colour_bundle(crop="grape"):
    """Return the path of a segmenter for "grape", or of a classifier for "tomato"."""
    model = onnx.parser.parse_model(GRAPH.format(**(SEGMENTER if crop == "grape" else CLASSIFIER)))
    weights = np.float32(HALF_SPACES)[..., None, None]
    model.graph.initializer.append(numpy_helper.from_array(weights, "half_spaces"))
    graph = model.SerializeToString()
    images = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3), np.uint8)
    probes = make_probes(images, INPUTS.values(), lambda size: open_onnx(graph, size, 1))
    head = {"temperature": np.array(0.1), "unsure_below": np.array(0.6)}
    files = {"fp32.onnx": graph, PROBES_FILE: serialize_arrays(probes)}
    if crop == "tomato":
        files[HEAD_FILE] = serialize_arrays(head)
    variant = {"precision": "fp32", "runtimes": ["onnxruntime"], "file": "fp32.onnx"}
    manifest = Manifest(
        crop=crop,
        inputs=INPUTS,
        variants=[variant | {"probe_tolerance": 0.05}],
        files=dict.fromkeys(files, ""),
        **MANIFEST_FIELDS[crop],
    )
    directory = Path(tempfile.mkdtemp(prefix="edge-colour-"))
    atexit.register(shutil.rmtree, directory)
    write_bundle(directory / "colour", manifest, files)
    return directory / "colour"


@cache
def load_colour_model(crop="grape"):
    return load_model(open_bundle(get_colour_bundle(crop)), threads=1)


def write_daemon_config(directory, source, url=None, top="", **parts):
    """Write a config that runs the colour model, unless `top` names another bundle."""
    if "bundle =" not in top:
        top += f'\nbundle = "{get_colour_bundle(parts.get("crop", "grape"))}"'
    return write_config(directory, source, url, top=top, **parts)
