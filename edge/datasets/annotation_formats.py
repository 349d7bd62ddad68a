"""Read leaves and lesions that are outlined in LabelMe JSON, COCO JSON or YOLO text."""

from __future__ import annotations

import base64
import io
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as Pillow

from edge.arrays import Grid, Size
from edge.datasets import rasterization
from edge.datasets.label_map import LEAF, LESION, find_set_file, load_label_map
from edge.datasets.lookup import ImageFinder, find_subdirectory
from edge.datasets.masked_image import MaskedImage
from edge.datasets.rasterization import Rle
from edge.errors import EdgeError
from edge.imaging.reader import ImageReadError, find_images, is_visible, read_image_size

MAX_JSON_BYTES = 500_000_000
MAX_TEXT_BYTES = 20_000_000
YOLO_CLASS_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")
CIRCLE_VERTEX_COUNT = 128

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Annotation:
    """The shapes of one image, before their labels are mapped to mask values."""

    image_path: Path
    source_path: Path
    labels: frozenset[str]
    draw: Callable[[Mapping[str, int]], Grid]  # takes the mask value of each label

    @property
    def kind(self) -> str | None:
        """Return what the names of `edge convert`'s outlines say that the image shows."""
        if "subject_leaf" in self.labels:
            return "leaf"
        return "canopy" if "foliage" in self.labels else None


def has_outlines(source: Path) -> bool:
    if find_yolo_directories(source):
        return True
    return any(_detect_json_format(_load_json(path)) for path in list_json_files(source))


def list_outlined_images(source: Path) -> list[MaskedImage]:
    """List the annotated images of a directory, or of one JSON file."""
    set_directory = source.parent if source.is_file() else source
    if set_directory.name.lower() == "annotations":
        set_directory = set_directory.parent
    if directories := find_yolo_directories(source):
        annotations = _list_yolo_annotations(*directories)
    else:
        finder = ImageFinder(set_directory)
        json_paths = list_json_files(source)
        annotations = [item for path in json_paths for item in _list_json_annotations(path, finder)]
    labels = {label for annotation in annotations for label in annotation.labels}
    values = load_label_map(set_directory).resolve_names(labels, source)
    # Where severity is labelled, an image with no shape was passed over: it is not 0% diseased.
    if LESION in values.values() and (blank := [item for item in annotations if not item.labels]):
        names = ", ".join(annotation.image_path.name for annotation in blank[:10])
        logger.warning("edge: %s: skipped %d images with no outline: %s", source, len(blank), names)
        annotations = [annotation for annotation in annotations if annotation.labels]
    return [
        MaskedImage(item.image_path, item.source_path, partial(item.draw, values), item.kind)
        for item in annotations
    ]


def list_json_files(source: Path) -> list[Path]:
    if source.is_file():
        paths = [source]
    else:
        names = ("annotations", "images", "labels")
        directories = filter(None, [source, *(find_subdirectory(source, [name]) for name in names)])
        paths = [path for directory in directories for path in sorted(directory.glob("*"))]
    return [path for path in paths if path.suffix.lower() == ".json" and is_visible(path.name)]


def is_coco_file(path: Path) -> bool:
    return _detect_json_format(_load_json(path)) == "coco"


def find_yolo_directories(source: Path) -> tuple[Path, Path] | None:
    """Return the image and label directories of a set, or of its `images/<split>` directory."""
    if not source.is_dir():
        return None
    image_directory = find_subdirectory(source, ["images"])
    label_directory = find_subdirectory(source, ["labels"])
    if not image_directory and source.parent.name.lower() == "images":
        image_directory = source
        label_directory = source.parent.parent / "labels" / source.name
    if image_directory and label_directory and any(label_directory.rglob("*.txt")):
        return image_directory, label_directory
    return None


def _detect_json_format(document: Any) -> str | None:
    if isinstance(document, dict) and "shapes" in document:
        return "labelme"
    return "coco" if isinstance(document, dict) and "annotations" in document else None


def _list_json_annotations(path: Path, finder: ImageFinder) -> list[Annotation]:
    document = _load_json(path)
    with _report_errors(path):
        match _detect_json_format(document):
            case "labelme":
                return [_parse_labelme_header(path, document, finder)]
            case "coco":
                return _list_coco_annotations(path, document, finder)
    return []


def _parse_labelme_header(path: Path, document: Any, finder: ImageFinder) -> Annotation:
    image_path = finder.find_image(path.stem)
    if not image_path.is_file() and document.get("imagePath"):
        image_path = finder.find_image(document["imagePath"], allow_other_directory=True)
    labels = frozenset(str(shape["label"]) for shape in document["shapes"])
    # The file may embed its whole image, so it is read again and not kept.
    return Annotation(image_path, path, labels, partial(_draw_labelme, path))


def _draw_labelme(path: Path, values: Mapping[str, int]) -> Grid:
    document = _load_json(path)
    with _report_errors(path):
        size = rasterization.validate_size(document["imageHeight"], document["imageWidth"])
        shapes = []
        for shape in document["shapes"]:
            value = values[str(shape["label"])]
            if rle := _encode_labelme_shape(shape, size):
                shapes.append((value, rle))
            elif value in (LEAF, LESION):
                raise ValueError(
                    f"a {shape['shape_type']!r} shape has no area, so is no leaf or lesion"
                )
        return rasterization.draw_shapes(shapes, size, is_ordered=True)


def _encode_labelme_shape(shape: Mapping[str, Any], size: Size) -> Rle | None:
    """Return None for points and lines."""
    points = rasterization.parse_points(shape["points"])
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle" | "rotation":
            pass
        case "rectangle":
            left, top = points.min(axis=0)
            right, bottom = points.max(axis=0)
            points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
        case "circle":
            angles = np.linspace(0, 2 * np.pi, CIRCLE_VERTEX_COUNT, endpoint=False)
            radius = np.linalg.norm(points[1] - points[0])
            points = points[0] + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        case "mask":
            canvas = Pillow.new("L", size[::-1])
            patch = Pillow.open(io.BytesIO(base64.b64decode(shape["mask"])))
            canvas.paste(patch.convert("L"), tuple(points[0].round().astype(int).tolist()))
            return rasterization.encode_mask(np.asarray(canvas) > 0)
        case _:
            return None
    return rasterization.encode_polygons([points], size)


def _list_coco_annotations(path: Path, document: Any, finder: ImageFinder) -> list[Annotation]:
    names = {category["id"]: str(category["name"]) for category in document["categories"]}
    shapes = defaultdict(list)
    for annotation in document["annotations"]:
        if annotation["category_id"] not in names:
            raise ValueError(f"category_id {annotation['category_id']} is not in categories")
        label = names[annotation["category_id"]]
        shapes[annotation["image_id"]].append((label, annotation.get("segmentation")))
    subset = path.stem.partition("_")[2]  # CVAT keeps instances_Train.json's in images/Train
    annotations: dict[Path, Annotation] = {}
    for image in document["images"]:
        image_path = finder.directory / "images" / subset / image["file_name"]
        if not image_path.is_file():
            image_path = finder.find_image(image["file_name"], allow_other_directory=True)
        if image_path in annotations:
            raise ValueError(f"two entries of images refer to {image_path}")
        image_shapes = shapes[image["id"]]
        labels = frozenset(label for label, _ in image_shapes)
        draw = partial(_draw_coco, path, image, image_shapes)
        annotations[image_path] = Annotation(image_path, path, labels, draw)
    return list(annotations.values())


def _draw_coco(
    path: Path,
    image: Mapping[str, Any],
    shapes: Iterable[tuple[str, Any]],
    values: Mapping[str, int],
) -> Grid:
    with _report_errors(path, f"{image['file_name']}: "):
        size = rasterization.validate_size(image["height"], image["width"])
        regions = [(values[label], _encode_coco_shape(shape, size)) for label, shape in shapes]
        return rasterization.draw_shapes(regions, size, is_ordered=False)


def _encode_coco_shape(segmentation: Any, size: Size) -> Rle:
    if not segmentation:
        raise ValueError("an annotation has a box but no segmentation; export polygons or masks")
    if isinstance(segmentation, dict):
        return rasterization.parse_rle(segmentation, size)
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return rasterization.encode_polygons(map(rasterization.parse_points, parts), size)


def _list_yolo_annotations(image_directory: Path, label_directory: Path) -> list[Annotation]:
    class_names = _read_yolo_class_names(image_directory.parent)
    annotations = []
    for image_path in find_images([image_directory]):
        path = label_directory / image_path.relative_to(image_directory).with_suffix(".txt")
        labels = frozenset(label for label, _ in _read_yolo_lines(path, class_names))
        draw = partial(_draw_yolo, path, image_path, class_names)
        annotations.append(Annotation(image_path, path, labels, draw))
    if not annotations:
        raise EdgeError(f"{image_directory}: no photos; export the set with its images")
    return annotations


def _read_yolo_class_names(directory: Path) -> dict[int, str]:
    """Return {} if the set names no classes. Their numbers are then their labels."""
    import yaml

    path = find_set_file(directory, YOLO_CLASS_FILES, level_count=1)
    if path is None:
        return {}
    with _report_errors(path):
        text = _read_text(path)
        if path.suffix not in (".yaml", ".yml"):
            return dict(enumerate(filter(None, map(str.strip, text.splitlines()))))
        try:
            names = (yaml.safe_load(text) or {})["names"]
        except yaml.YAMLError as error:
            raise ValueError(f"not valid YAML: {error}") from error
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index): str(name) for index, name in pairs}


def _read_yolo_lines(path: Path, class_names: Mapping[int, str]) -> list[tuple[str, Sequence[str]]]:
    """Return each line's label and coordinates. An image with no objects may have no file."""
    with _report_errors(path):
        lines = _read_text(path).splitlines() if path.exists() else []
        records = [re.split(r"\s+", line.strip()) for line in lines if line.strip()]
        indices = [int(float(record[0])) for record in records]
        return [
            (class_names.get(index, str(index)), record[1:])
            for index, record in zip(indices, records, strict=True)
        ]


def _draw_yolo(
    path: Path, image_path: Path, class_names: Mapping[int, str], values: Mapping[str, int]
) -> Grid:
    size = read_image_size(image_path)
    lines = _read_yolo_lines(path, class_names)
    with _report_errors(path):
        shapes = []
        for label, coordinates in lines:
            if len(coordinates) < 6:
                raise ValueError("holds boxes, not outlines; export as YOLO segmentation")
            # A prediction ends in its confidence.
            points = rasterization.parse_points(coordinates[: len(coordinates) // 2 * 2])
            if np.abs(points).max() > 1.5:
                raise ValueError("a coordinate is over 1; expected fractions of the image's size")
            rle = rasterization.encode_polygons([points * size[::-1]], size)
            shapes.append((values[label], rle))
        return rasterization.draw_shapes(shapes, size, is_ordered=False)


def _load_json(path: Path) -> Any:
    with _report_errors(path):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"larger than {MAX_JSON_BYTES // 10**6} MB")
        return json.loads(path.read_bytes())


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"larger than {MAX_TEXT_BYTES // 10**6} MB")
    return path.read_text(encoding="utf-8-sig")


@contextmanager
def _report_errors(path: Path, prefix: str = "") -> Iterator[None]:
    """Convert the failures of parsing `path` to an ImageReadError."""
    try:
        yield
    except KeyError as error:
        raise ImageReadError(f"{path}: {prefix}the key {error} is missing") from error
    except UnicodeDecodeError as error:
        raise ImageReadError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise ImageReadError(f"{path}: not valid JSON ({error})") from error
    except (ValueError, OSError, Pillow.DecompressionBombError) as error:
        raise ImageReadError(
            f"{path}: {prefix}{getattr(error, 'strerror', None) or error}"
        ) from error
    except (TypeError, IndexError, AttributeError, OverflowError) as error:
        raise ImageReadError(f"{path}: {prefix}unexpected structure ({error})") from error
