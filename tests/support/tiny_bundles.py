"""Fixed tiny bundles whose networks apply colour rules to 4×4 pixel cells. They need no onnx."""

import json
from pathlib import Path

import numpy as np

from edge.bundle.reader import open_bundle
from edge.bundle.writer import write_bundle

FIXTURES = Path(__file__).parents[1] / "fixtures"
SEGMENTER = FIXTURES / "0.2.0" / "bundles" / "segmenter.zip"
CLASSIFIER = FIXTURES / "0.2.0" / "bundles" / "classifier.zip"  # healthy, late_blight, mosaic_virus
LEAF_IMAGES = FIXTURES / "0.2.0" / "bundles" / "images"
GREEN_BGR = (40, 130, 60)  # healthy foliage
YELLOW_BGR = (40, 170, 185)  # a lesion, or late_blight


def copy_bundle(source_path, output_path, files=None, second_stage=None, **manifest_changes):
    """Write the bundle at `source_path` to `output_path` in the current format, with changes."""
    bundle = open_bundle(Path(source_path))
    manifest = bundle.manifest.copy_with(**{"name": "", **manifest_changes})
    stage = open_bundle(Path(second_stage)) if second_stage else None
    write_bundle(output_path, manifest, {**bundle.files, **(files or {})}, stage)
    return output_path


def edit_manifest(directory, **changes):
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | changes))


def draw_frame(colour_bgr, size=(256, 384), seed=0):
    """Return a textured frame of one colour, which passes the image quality checks."""
    rng = np.random.default_rng(seed)
    texture = np.kron(rng.normal(0, 12, (size[0] // 8, size[1] // 8, 1)), np.ones((8, 8, 1)))
    return (np.array(colour_bgr) + texture).clip(0, 255).astype(np.uint8)
