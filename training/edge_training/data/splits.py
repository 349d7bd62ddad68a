"""Split a class set into training and validation images, and report its problems."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.datasets import indexing
from edge.datasets.indexing import ClassImage
from edge.errors import EdgeError, format_name_list
from edge.imaging.reader import IMAGE_SUFFIXES, find_images
from edge_training.data.duplicate_index import load_duplicate_groups
from edge_training.recipe import ImageSet

HOLDOUT_FRACTION = 0.15
MIN_IMAGES_TO_SPLIT = 10  # per class; a smaller class is used for training only


@dataclass(frozen=True)
class Split:
    train: list[ClassImage]
    val: list[ClassImage] = field(default_factory=list)
    unlabelled: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def split_set(image_set: ImageSet, data: Path) -> Split:
    """Photos of a `test` split are read only to report their copies in other splits."""
    root = data / image_set.path
    image_set.find_training_directory(data)
    images = _list_set_images(image_set, root)
    groups = load_duplicate_groups([image.path for image in images])
    notes = [*_describe_skipped_files(root), *_describe_split_leaks(root, images, groups)]
    if image_set.measured and all(image.split != "val" for image in images):
        images = _select_holdout(images, groups)
    evaluation_groups = {
        group for image, group in zip(images, groups, strict=True) if image.split in ("val", "test")
    }
    split = Split(
        [image for image in images if image.split == "train" and image.label],
        [image for image in images if image.split == "val" and image.label],
        [
            image.path
            for image, group in zip(images, groups, strict=True)
            if not image.label and group not in evaluation_groups
        ],
        notes,
    )
    if not (split.train or image_set.kind == "unlabelled"):
        raise EdgeError(f"{root}: no labelled training photo matches '{image_set.classes}'")
    return split


def _list_set_images(image_set: ImageSet, root: Path) -> list[ClassImage]:
    if image_set.kind == "unlabelled":
        directory = indexing.find_splits(root).get("train", root)
        images = [ClassImage(path, "", "train") for path in find_images([directory])]
    elif indexing.is_table(root):
        images = [
            replace(image, split=image.split or "train")
            for image in indexing.read_image_table(root)
        ]
    else:
        directory_by_split = indexing.find_splits(root) or {"train": root}
        images = [
            replace(image, split=name)
            for name, directory in directory_by_split.items()
            for image in indexing.list_class_images(directory)
        ]
    images = [
        image
        for image in images
        if not image.label or image_set.includes_file(image.path, image.label)
    ]
    if not images:
        raise EdgeError(f"{root}: no photo matches '{image_set.classes}'")
    return images


def _select_holdout(images: list[ClassImage], groups: Array) -> list[ClassImage]:
    """Move whole `groups` to `val`, so that no duplicate of a validation image is trained on."""
    members = defaultdict(list)
    groups_by_label = defaultdict(list)
    for image, group in zip(images, groups, strict=True):
        if image.label and image.split == "train":
            members[group].append(image)
            groups_by_label[image.label].append(group)
    rng = np.random.default_rng(0)  # the same split for every seed
    holdout = set()
    for class_groups in groups_by_label.values():
        if len(class_groups) < MIN_IMAGES_TO_SPLIT:
            remaining_count = 0
        else:
            remaining_count = round(HOLDOUT_FRACTION * len(class_groups))
        for group in rng.permutation(np.unique(class_groups)):
            if len(members[group]) <= remaining_count:
                holdout.update(members[group])
                remaining_count -= len(members[group])
    return [replace(image, split="val") if image in holdout else image for image in images]


def _describe_split_leaks(root: Path, images: Sequence[ClassImage], groups: Array) -> list[str]:
    members = defaultdict(list)
    for image, group in zip(images, groups, strict=True):
        members[group].append(image)
    names = [
        " = ".join(f"{image.path.name} ({image.split})" for image in group)
        for group in members.values()
        if len({image.split for image in group}) > 1
    ]
    return _format_warning(
        root, "near-duplicates occur in several splits, which inflates its metrics", names
    )


def _describe_skipped_files(root: Path) -> list[str]:
    if indexing.is_table(root):
        return []
    names = [
        str(path.relative_to(root))
        for path in sorted(root.rglob("*"))
        if path.is_file()
        and (path.name.startswith(".") or path.suffix.lower() not in {*IMAGE_SUFFIXES, ".csv"})
    ]
    return _format_warning(root, "skipping files that are not photos", names)


def _format_warning(root: Path, description: str, names: list[str]) -> list[str]:
    return [f"{root}: {description}: {format_name_list(names, '; ')}."] if names else []
