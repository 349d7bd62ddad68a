"""Find a set's train, val and test splits, however the exporting tool lays them out."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from edge.datasets.annotation_formats import is_coco_file, list_json_files
from edge.datasets.lookup import find_subdirectory, list_subdirectories
from edge.datasets.mask_images import IMAGE_DIRECTORIES
from edge.errors import EdgeError

SPLITS = ("train", "val", "test")
_SPLIT_NAME = re.compile(r"(train|val|test)(?:ing|id|idation)?[ _-]?(?:set|data|\d{4})?")

logger = logging.getLogger(__name__)


def parse_split_name(name: str) -> str | None:
    """Return "val" for "val", "Valid", "validation" or "val2017", and likewise for the others."""
    match = _SPLIT_NAME.fullmatch(name.strip().lower())
    return match[1] if match else None


def find_splits(root: Path) -> dict[str, Path]:
    """Return the source of each split that the set has.

    A source is a directory, a COCO file or a VOC list, and the `indexing` functions take any.
    """
    if root.is_file():
        return {}
    return (
        _find_coco_splits(root)
        or _map_split_paths((path.name, path) for path in list_subdirectories(root))
        or _find_voc_splits(root)
        or _find_image_splits(root)
    )


def _find_coco_splits(root: Path) -> dict[str, Path]:
    paths = list_json_files(root)
    if not any(_find_split_word(path) and is_coco_file(path) for path in paths[:20]):
        return {}
    coco_paths = list(filter(is_coco_file, paths))
    paths = [path for path in coco_paths if path.name.startswith("instances_")] or coco_paths
    return _map_subset_paths({path: _find_split_word(path) or path.stem for path in paths})


def _find_voc_splits(root: Path) -> dict[str, Path]:
    paths = sorted(root.glob("ImageSets/Segmentation/[!.]*.txt"))
    return _map_subset_paths({path: path.stem for path in paths if path.stem != "trainval"})


def _find_image_splits(root: Path) -> dict[str, Path]:
    """Find `images/train` beside `labels/train` or `masks/train`."""
    image_directory = find_subdirectory(root, IMAGE_DIRECTORIES)
    if image_directory is None or not find_subdirectory(root, ["labels", "masks"]):
        return {}
    return _map_subset_paths({path: path.name for path in list_subdirectories(image_directory)})


def _find_split_word(path: Path) -> str | None:
    return next(filter(parse_split_name, re.split(r"[_ .-]", path.stem)), None)


def _map_subset_paths(names: dict[Path, str]) -> dict[str, Path]:
    """A lone subset is the whole set, whatever its name."""
    splits = (
        _map_split_paths((name, path) for path, name in names.items()) if len(names) > 1 else {}
    )
    for path, name in names.items():
        if splits and path not in splits.values():
            if name.endswith("default") and "train" not in splits:  # CVAT's unnamed subset
                splits = {"train": path} | splits
            else:
                logger.warning("edge: %s is not used: it is not named train, val or test", path)
    return splits


def _map_split_paths(named_paths: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for name, path in named_paths:
        if (split := parse_split_name(name)) and paths.setdefault(split, path) != path:
            raise EdgeError(f"{paths[split]} and {path} are both the {split} split; merge them")
    return {split: paths[split] for split in SPLITS if split in paths}
