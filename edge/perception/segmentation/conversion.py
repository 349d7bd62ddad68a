"""Converts a set's labels, or a model's predictions for it, to another annotation format."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edge.arrays import Grid
from edge.datasets import annotation_writers, indexing, label_files
from edge.datasets.annotation_writers import AnnotatedImage, OutputFormat
from edge.datasets.label_masks import ImageKind, get_outline_channel
from edge.errors import EdgeError
from edge.files.atomic import rename_durably
from edge.imaging.reader import read_image_size
from edge.inference.model import Model
from edge.perception.segmentation.prelabelling import propose_label

MaskReader = Callable[[], dict[str, Grid]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConversionResult:
    image_count: int
    errors: list[str]  # one for each image that was skipped


def has_mask_labels(source: Path) -> bool:
    return any(map(indexing.has_masks, _find_splits(source).values()))


def convert_set(
    source: Path,
    output_format: OutputFormat,
    output_directory: Path,
    model: Model | None = None,
    kind: ImageKind | None = None,
    tolerance_px: float = 0.0,
) -> ConversionResult:
    """Write the labels of `source` or, with `model`, its predictions. Splits are kept.

    `output_directory` appears whole or not at all, and must not hold any file yet.
    """
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise EdgeError(f"{output_directory}: exists already; choose another --out")
    if source.is_dir() and output_directory.resolve().is_relative_to(source.resolve()):
        raise EdgeError(f"{output_directory}: is inside {source}, and would become part of it")
    readers_by_split = {
        name: _list_predictions(path, model, kind) if model else _list_labels(path, kind)
        for name, path in _find_splits(source).items()
    }
    readers_by_split = {name: readers for name, readers in readers_by_split.items() if readers}
    errors: list[str] = []
    image_count = 0
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_directory.parent) as temporary:
        staging_directory = Path(temporary, "set")
        for split_name, readers in readers_by_split.items():
            image_count += annotation_writers.write_annotations(
                _read_images(readers, errors),
                output_format,
                staging_directory / split_name,
                tolerance_px,
            )
        if not image_count:
            raise EdgeError(errors[0] if errors else f"{source}: no images")
        if output_format == "yolo":
            split_names = list(filter(None, readers_by_split))
            annotation_writers.write_yolo_description(staging_directory, split_names)
        rename_durably(staging_directory, output_directory.resolve())
    return ConversionResult(image_count, errors)


def _find_splits(source: Path) -> dict[str, Path]:
    if not source.exists():
        raise EdgeError(f"{source}: no such file or directory")
    return indexing.find_splits(source) or {"": source}


def _read_images(readers: dict[Path, MaskReader], errors: list[str]) -> Iterator[AnnotatedImage]:
    """Name each image by its path below the images' common directory."""
    root = os.path.commonpath([path.absolute().parent for path in readers])
    for image_path, read_masks in readers.items():
        name = "_".join(image_path.absolute().relative_to(root).with_suffix("").parts)
        try:
            yield AnnotatedImage(image_path, name, read_masks())
        except EdgeError as error:
            errors.append(str(error))


def _list_labels(source: Path, kind: ImageKind | None) -> dict[Path, MaskReader]:
    """A label from `edge label` takes precedence over an image's mask in another format."""
    images = indexing.list_masked_images(source) if indexing.has_masks(source) else []
    readers: dict[Path, MaskReader] = {
        image.path: partial(_read_index_mask, image, kind) for image in images
    }
    for labelled in label_files.list_labelled_images(source) if source.is_dir() else []:
        if get_outline_channel(labelled.kind) not in labelled.labelled_channels:
            logger.warning("edge: skipped %s: its outline is not labelled", labelled.image_path)
            continue
        if "lesion" not in labelled.labelled_channels:
            logger.warning("edge: %s: its lesions are not labelled", labelled.image_path)
        readers[labelled.image_path] = partial(_read_editor_label, labelled)
    return readers


def _list_predictions(source: Path, model: Model, kind: ImageKind | None) -> dict[Path, MaskReader]:
    model.check_capabilities("predict masks", "foliage")
    return {
        image_path: partial(_predict_masks, model, image_path, kind)
        for image_path in indexing.list_images(source)
    }


def _read_index_mask(image: indexing.MaskedImage, kind: ImageKind | None) -> dict[str, Grid]:
    stated_kind = kind or image.kind
    outline_name = {None: "leaf", "canopy": "foliage"}.get(stated_kind, "subject_leaf")
    return annotation_writers.split_index_mask(image.read_index_mask(), outline_name)


def _read_editor_label(image: label_files.LabelledImage) -> dict[str, Grid]:
    return annotation_writers.split_channel_masks(image.read_masks())


def _predict_masks(model: Model, image_path: Path, kind: ImageKind | None) -> dict[str, Grid]:
    label = propose_label(model, image_path, kind)
    channel_masks = label.to_channel_masks(read_image_size(image_path))
    return annotation_writers.split_channel_masks(channel_masks)
