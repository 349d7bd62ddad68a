import shutil

import numpy as np
from support.onnx_models import parse_model, save_classifier, save_model
from support.processes import write_config
from support.tiny_bundles import SEGMENTER, copy_bundle

# These take minutes at full size. tests/unit/export runs each form on a small network.
PARSE_ONLY = r"^export (runs/|grape-nano --data|timm:|yolo-seg)"


def save_segmenter(path):
    model = parse_model(
        "(float[1, 3, 64, 64] image) => (float[1, 3, 64, 64] mask)",
        "mask = Conv (image, weight)",
        weight=40 * np.eye(3)[::-1, :, None, None],
    )
    save_model(model, path)


def prepare_command(command, directory, row):
    if "--classes" in command:
        save_classifier(directory / "mine.onnx")
        (directory / "labelled").rename(directory / "my-set")
        (directory / "my-set/spotted").rename(directory / "my-set/late_blight")
    if command.startswith("export mine.onnx") and "--channels" in command:
        save_segmenter(directory / "mine.onnx")
    if command.startswith("export yolo-cls.onnx"):
        names = {0: "rust", 1: "healthy"}
        save_classifier(directory / "yolo-cls.onnx", task="classify", names=names, imgsz=[64, 64])
    if (directory / "b").exists():  # the examples are alternatives, and share this output
        shutil.rmtree(directory / "b")
    if command.startswith("export small"):
        copy_bundle(SEGMENTER, directory / "small")
        copy_bundle(SEGMENTER, directory / "large")
    if command.startswith("deploy"):
        copy_bundle(SEGMENTER, directory / "site")
        copy_bundle(SEGMENTER, directory / "current")
        write_config(directory, "drive.avi", top='bundle = "current"')
