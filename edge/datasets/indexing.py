"""List the images of a labelled set: class directories, a CSV, or any format of masks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from edge.arrays import Grid
from edge.datasets import annotation_formats, label_files, mask_images
from edge.datasets.label_map import LEAF as LEAF
from edge.datasets.label_map import LESION as LESION
from edge.datasets.label_map import UNLABELLED as UNLABELLED
from edge.datasets.label_masks import get_outline_channel
from edge.datasets.lookup import ImageFinder, list_subdirectories
from edge.datasets.masked_image import MaskedImage as MaskedImage
from edge.datasets.splits import SPLITS as SPLITS
from edge.datasets.splits import find_splits as find_splits
from edge.errors import EdgeError, format_name_list
from edge.files.tables import FILE_COLUMN_NAMES, Table, normalize_name, read_table, write_table
from edge.imaging.reader import find_images

LABEL_COLUMN_NAMES = ("label", "class", "disease", "diagnosis")  # accepted names of one column
# What a file or directory shows to be an export that holds no masks or classes that edge reads.
_UNSUPPORTED_EXPORTS = {
    "annotations.xml": "is in CVAT's XML format; export it as COCO or Segmentation mask",
    "Annotations/*.xml": "holds Pascal VOC boxes, not outlines; export it as COCO or masks",
    "obj.names": "holds YOLO boxes, not outlines; export it as YOLO segmentation",
    "JPEGImages": "has JPEGImages but no SegmentationClass; export it as Segmentation mask",
    "data.yaml": "has data.yaml but no labels/*.txt beside its images/",
    "project-*.json": "is in Label Studio's own JSON format; export it as COCO",
}


class _HasSplit(Protocol):
    @property
    def split(self) -> str | None: ...


Item = TypeVar("Item", bound=_HasSplit)


@dataclass(frozen=True)
class ClassImage:
    path: Path
    label: str  # empty in a CSV's row that has none yet
    split: str | None = None  # where a CSV has that column


def is_table(path: Path) -> bool:
    has_table_suffix = path.suffix.lower() in (".csv", ".tsv", ".txt")
    return has_table_suffix and not path.is_dir() and not mask_images.is_subset_list(path)


def has_masks(source: Path) -> bool:
    """Return True if the set has masks: as images, as outlines, or from `edge label`."""
    return source.exists() and (
        mask_images.has_mask_images(source)
        or annotation_formats.has_outlines(source)
        or bool(_list_editor_labels(source))
    )


def is_labelled(source: Path) -> bool:
    return is_table(source) or has_masks(source) or len(_list_class_directories(source)) > 1


def has_lesion_labels(masks: Iterable[Grid]) -> bool:
    """Return whether a set's masks mark lesions, or else only a canopy's foliage."""
    return any((mask == LESION).any() for mask in masks)


def list_class_images(source: Path) -> list[ClassImage]:
    """List the labelled images of class directories, or of a CSV."""
    if is_table(source):
        if images := [image for image in read_image_table(source) if image.label]:
            return images
        raise EdgeError(f"{source}: no photo has a label yet; run `edge label {source}`")
    _check_supported(source)
    paths_by_class = {path: list(find_images([path])) for path in _list_class_directories(source)}
    if empty := [directory for directory, paths in paths_by_class.items() if not paths]:
        raise EdgeError("; ".join(f"{directory}: this class has no photos" for directory in empty))
    if not paths_by_class:
        raise EdgeError(f"{source}: expected a directory for each class, or images/ and masks/")
    return [
        ClassImage(path, directory.name)
        for directory, paths in paths_by_class.items()
        for path in paths
    ]


def read_image_table(path: Path) -> list[ClassImage]:
    """Return every row of a CSV of files and labels. Files are relative to the CSV's directory."""
    table = read_table(path, FILE_COLUMN_NAMES, LABEL_COLUMN_NAMES)
    finder = ImageFinder(path.parent)
    first_spellings: dict[str, str] = {}
    images: dict[Path, ClassImage] = {}
    errors = []
    for row in table.rows:
        label = first_spellings.setdefault(normalize_name(row["label"]), row["label"])
        image = ClassImage(finder.find_image(row["file"]), label, detect_split(table, row))
        if not image.path.is_file():
            errors.append(f"no photo {row['file']!r}")
        elif images.setdefault(image.path, image) != image:
            errors.append(f"{row['file']} is listed twice, with other labels")
    if errors:
        raise EdgeError(f"{path}: {format_name_list(errors, '; ')}")
    return list(images.values())


def detect_split(table: Table, row: Mapping[str, str]) -> str | None:
    """Return the split in the row's `split` cell, or None if that is absent or empty."""
    column = table.find_column("split", "subset")
    text = row[column].lower() if column else ""
    split = next((name for name in SPLITS if text.startswith(name)), None)
    if text and not split:
        raise EdgeError(f"{table.locate_row(row)}: split is {text!r}; expected train, val or test")
    return split


def select_split_rows(source: Path, rows: Sequence[Item], split: str | None) -> list[Item]:
    """Return a CSV's rows of `split`; by default `test`, if it has splits."""
    if not is_table(source) or not (split or any(row.split for row in rows)):
        return list(rows)
    if selected := [row for row in rows if row.split == (split or "test")]:
        return selected
    raise EdgeError(f"{source}: no row has the split {split or 'test'}; see --split")


def write_listing(
    path: Path, images: Iterable[ClassImage], splits: bool = False, absolute: bool = False
) -> None:
    """Write a CSV of `images`. With `absolute` paths, it can be moved without them."""
    rows = (
        {
            "file": str(_resolve_directory(image.path))
            if absolute
            else get_table_relative_name(path, image.path),
            "label": image.label,
            "split": image.split,
        }
        for image in images
    )
    write_table(path, rows, ["file", "label", "split"] if splits else ["file", "label"])


def resolve_table_path(table: Path, name: str) -> Path:
    """Return the path of the file that the CSV at `table` calls `name`."""
    return table.parent / name.replace("\\", "/")


def get_table_relative_name(table: Path, image: Path) -> str:
    """Return the name of `image` relative to the CSV at `table`."""
    relative_path = os.path.relpath(_resolve_directory(image), table.parent.resolve())
    return Path(relative_path).as_posix()


def _resolve_directory(image: Path) -> Path:
    """Return the absolute path of `image`. If it is a symbolic link, it keeps its own name."""
    return image.parent.resolve() / image.name


def list_images(source: Path) -> list[Path]:
    """List the images of any set, without its masks."""
    if is_table(source):
        return [image.path for image in read_image_table(source) if image.split != "test"]
    if mask_images.has_mask_images(source) or annotation_formats.has_outlines(source):
        return [image.path for image in list_masked_images(source)]
    return list(find_images([source]))


def list_masked_images(source: Path) -> list[MaskedImage]:
    """List the images with masks in a set, or in one of its `find_splits`."""
    if mask_images.has_mask_images(source):
        return mask_images.list_mask_images(source)
    if annotation_formats.has_outlines(source):
        return annotation_formats.list_outlined_images(source)
    return _list_editor_labels(source)


def _list_editor_labels(source: Path) -> list[MaskedImage]:
    """List the finished labels of `edge label` that outline the leaf or the foliage."""
    return [
        MaskedImage(image.image_path, image.label_path, partial(_draw_label, image), image.kind)
        for image in (label_files.list_labelled_images(source) if source.is_dir() else [])
        if get_outline_channel(image.kind) in image.labelled_channels
    ]


def _draw_label(image: label_files.LabelledImage) -> Grid:
    return image.read_masks().to_index_mask()


def _list_class_directories(root: Path) -> list[Path]:
    directories = list_subdirectories(root)
    return [path for path in directories if path.name != label_files.LABEL_DIRECTORY_NAME]


def _check_supported(source: Path) -> None:
    if source.is_file():
        is_archive = source.suffix.lower() in (".zip", ".gz", ".tar", ".7z")
        advice = "unpack it first" if is_archive else "expected a directory, a CSV, LabelMe or COCO"
        raise EdgeError(f"{source}: not a labelled set; {advice}")
    for pattern, cause in _UNSUPPORTED_EXPORTS.items():
        if any(source.glob(pattern)):
            raise EdgeError(f"{source}: {cause}")
    if (source / "images").is_dir() and not has_masks(source):
        raise EdgeError(f"{source}: has images/ but no masks/, labels/ or annotations")
    if mask_images.has_mask_images(source):
        raise EdgeError(f"{source}: is labelled with masks; expected a directory for each class")
