"""Writes images and their masks as COCO, LabelMe, YOLO segmentation or PNG masks."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

from edge.arrays import Array, Grid, Size
from edge.datasets.image_identity import read_orientation
from edge.datasets.label_masks import IGNORE, UNLABELLED_INDEX, ChannelMasks, get_outline_channel
from edge.datasets.polygons import trace_polygons
from edge.imaging.reader import read_image

OutputFormat = Literal["coco", "labelme", "yolo", "masks"]

# In drawing order. The index is the YOLO class, and one less than the COCO category.
# `leaf` is the outline in a source that does not tell a subject leaf from foliage.
CLASS_NAMES = ("subject_leaf", "foliage", "leaf", "other_symptom", "lesion", IGNORE)
_MASK_VALUES = dict.fromkeys(CLASS_NAMES, 1) | {"lesion": 2, IGNORE: UNLABELLED_INDEX}
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_LABELME_VERSION = "5.0.0"


@dataclass(frozen=True)
class AnnotatedImage:
    """`masks` are boolean arrays of the upright image's size, by a name in `CLASS_NAMES`."""

    image_path: Path
    name: str  # the output file's name without its suffix
    masks: Mapping[str, Grid]

    @property
    def size(self) -> Size:
        height, width = next(iter(self.masks.values())).shape
        return height, width

    def trace_shapes(self, tolerance_px: float) -> Iterator[tuple[str, Array]]:
        """Yield the class name and polygon of each connected region, in drawing order."""
        for class_name in CLASS_NAMES:
            if class_name in self.masks:
                for polygon in trace_polygons(self.masks[class_name], tolerance_px):
                    yield class_name, polygon


def split_channel_masks(channel_masks: ChannelMasks) -> dict[str, Grid]:
    """Return the outline and the symptoms. Other foliage would count as part of a subject leaf."""
    outline_channel = get_outline_channel(channel_masks.kind)
    channels = (outline_channel, "other_symptom", "lesion")
    masks = {str(name): mask for name, mask in channel_masks.masks.items() if name in channels}
    return masks | {IGNORE: ~channel_masks.labelled[outline_channel]}


def split_index_mask(index_mask: Grid, outline_name: str) -> dict[str, Grid]:
    return {
        outline_name: (index_mask == 1) | (index_mask == 2),
        "lesion": index_mask == 2,
        IGNORE: index_mask == UNLABELLED_INDEX,
    }


def write_annotations(
    images: Iterable[AnnotatedImage],
    output_format: OutputFormat,
    directory: Path,
    tolerance_px: float = 0.0,
) -> int:
    """Write one split into `directory`, with a copy of each image. Return the image count."""
    image_directory = directory if output_format == "labelme" else directory / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    used_stems: set[str] = set()

    def copy_images() -> Iterator[tuple[Path, AnnotatedImage]]:
        for image in images:
            stems = (f"{image.name}_{number}" if number > 1 else image.name for number in count(1))
            stem = next(stem for stem in stems if stem.casefold() not in used_stems)
            used_stems.add(stem.casefold())
            yield _copy_upright_image(image.image_path, image_directory, stem), image

    _WRITERS[output_format](copy_images(), directory, tolerance_px)
    return len(used_stems)


def write_yolo_description(directory: Path, split_names: list[str]) -> None:
    """Write `data.yaml`. Ultralytics requires both `train` and `val`."""
    paths = {name: f"{name}/images" for name in split_names} or {"train": "images"}
    first_path = next(iter(paths.values()))
    lines = [f"{name}: {path}" for name, path in ({"val": first_path} | paths).items()]
    if "train" not in paths:
        lines.append("train: []")
    lines += ["names:", *(f"  {index}: {name}" for index, name in enumerate(CLASS_NAMES))]
    (directory / "data.yaml").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _copy_upright_image(image_path: Path, directory: Path, stem: str) -> Path:
    """Re-encode an image that other tools may not open, or may show without its EXIF rotation."""
    suffix = image_path.suffix.lower()
    if suffix in (*_JPEG_SUFFIXES, ".png", ".webp") and read_orientation(image_path) == 1:
        return Path(shutil.copyfile(image_path, directory / f"{stem}{image_path.suffix}"))
    suffix = ".jpg" if suffix in (*_JPEG_SUFFIXES, ".heic", ".heif") else ".png"
    copy_path = directory / f"{stem}{suffix}"
    copy_path.write_bytes(cv2.imencode(suffix, read_image(image_path))[1].tobytes())
    return copy_path


CopiedImages = Iterable[tuple[Path, AnnotatedImage]]


def _write_coco(images: CopiedImages, directory: Path, tolerance_px: float) -> None:
    entries = []
    annotations: list[dict[str, Any]] = []
    for image_id, (copy_path, image) in enumerate(images, 1):
        height, width = image.size
        entries.append(
            {"id": image_id, "file_name": copy_path.name, "width": width, "height": height}
        )
        for class_name, polygon in image.trace_shapes(tolerance_px):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": CLASS_NAMES.index(class_name) + 1,
                "segmentation": [polygon.ravel().tolist()],
                "area": cv2.contourArea(polygon.astype(np.int32)),
                "bbox": [*polygon.min(axis=0).tolist(), *np.ptp(polygon, axis=0).tolist()],
                "iscrowd": 0,
            }
            annotations.append(annotation)
    document: dict[str, Any] = {
        "info": {},
        "licenses": [],
        "categories": [
            {"id": category_id, "name": name, "supercategory": ""}
            for category_id, name in enumerate(CLASS_NAMES, 1)
        ],
        "images": entries,
        "annotations": annotations,
    }
    _write_file(directory / "annotations/instances_default.json", json.dumps(document).encode())


def _write_labelme(images: CopiedImages, _directory: Path, tolerance_px: float) -> None:
    for copy_path, image in images:
        shapes = [
            {
                "label": class_name,
                "points": polygon.astype(float).tolist(),
                "group_id": None,
                "shape_type": "polygon",
                "flags": {},
            }
            for class_name, polygon in image.trace_shapes(tolerance_px)
        ]
        document: dict[str, Any] = {
            "version": _LABELME_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": copy_path.name,
            "imageData": None,
            "imageHeight": image.size[0],
            "imageWidth": image.size[1],
        }
        _write_file(copy_path.with_suffix(".json"), json.dumps(document).encode())


def _write_yolo(images: CopiedImages, directory: Path, tolerance_px: float) -> None:
    for copy_path, image in images:
        lines = []
        for class_name, polygon in image.trace_shapes(tolerance_px):
            fractions = (polygon / image.size[::-1]).ravel()
            coordinates = " ".join(f"{fraction:.6f}" for fraction in fractions)
            lines.append(f"{CLASS_NAMES.index(class_name)} {coordinates}\n")
        _write_file(directory / "labels" / f"{copy_path.stem}.txt", "".join(lines).encode())


def _write_masks(images: CopiedImages, directory: Path, _tolerance_px: float) -> None:
    for copy_path, image in images:
        index_mask = np.zeros(image.size, np.uint8)
        for class_name in CLASS_NAMES:
            if class_name in image.masks:
                index_mask[image.masks[class_name]] = _MASK_VALUES[class_name]
        mask_png = cv2.imencode(".png", index_mask)[1].tobytes()
        _write_file(directory / "masks" / f"{copy_path.stem}.png", mask_png)


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)


_WRITERS: dict[OutputFormat, Callable[[CopiedImages, Path, float], None]] = {
    "coco": _write_coco,
    "labelme": _write_labelme,
    "yolo": _write_yolo,
    "masks": _write_masks,
}
