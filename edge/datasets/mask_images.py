"""Read masks that are stored as images: `masks/`, `N_mask.png`, and the VOC layout of CVAT."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from edge.arrays import Grid
from edge.datasets.label_map import (
    BACKGROUND,
    LEAF,
    LESION,
    UNLABELLED,
    LabelMap,
    find_set_file,
    load_label_map,
)
from edge.datasets.lookup import MASK_DIRECTORIES, find_subdirectory, get_masked_stem, get_name
from edge.datasets.masked_image import MaskedImage
from edge.datasets.rasterization import check_lesions_have_leaf
from edge.errors import EdgeError, format_name_list
from edge.files.tables import read_table
from edge.imaging.reader import (
    ImageReadError,
    find_images,
    is_image_file,
    read_colour_mask,
    read_mask,
)

IMAGE_DIRECTORIES = ("images", "jpegimages", "image", "imgs", "img")
MAX_LIST_BYTES = 20_000_000
MAX_MASK_COLOURS = 64  # more are the artefacts of JPEG or of smooth resizing
_CVAT_LINE = re.compile(r"([^#:][^:]*):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::.*)?")


@dataclass(frozen=True)
class MaskLegend:
    """What the pixels of a set's masks stand for."""

    label_map: LabelMap
    names_by_colour: Mapping[int, str]  # 0xRRGGBB
    names_by_index: Mapping[int, str]


def has_mask_images(source: Path) -> bool:
    return is_subset_list(source) or bool(_find_directories(source) or _list_side_masks(source))


def is_subset_list(path: Path) -> bool:
    """Return True for a VOC list of image names, `ImageSets/Segmentation/<subset>.txt`."""
    return path.suffix == ".txt" and path.parent.name == "Segmentation" and path.is_file()


def list_mask_images(source: Path) -> list[MaskedImage]:
    """List the images and masks of a directory, or of a VOC subset list."""
    set_directory = source.parents[2] if is_subset_list(source) else source
    if directories := _find_directories(set_directory):
        image_directory, mask_directory = directories
        mask_paths = list(find_images([mask_directory]))
        image_paths = list(find_images([image_directory])) if image_directory.is_dir() else []
    else:
        image_directory = mask_directory = set_directory
        mask_paths = _list_side_masks(set_directory)
        image_paths = sorted(
            set(filter(is_image_file, set_directory.glob("[!.]*"))) - set(mask_paths)
        )
    if is_subset_list(source):
        names = set(map(get_name, _read_lines(source)))
        image_paths = [path for path in image_paths if _get_key(path, image_directory) in names]
    if not image_paths:
        raise EdgeError(f"{image_directory}: no photos; export the set with its images")
    masks_by_key = defaultdict(list)
    for path in mask_paths:
        relative_path = path.relative_to(mask_directory)
        stems = {path.stem, get_masked_stem(path) or path.stem}
        keys = {*stems, *((relative_path.parent / stem).as_posix() for stem in stems)}
        for key in keys:
            masks_by_key[get_name(key)].append(path)
    pairs = {path: _match_mask(path, image_directory, masks_by_key) for path in image_paths}
    if unmasked := [path.name for path, mask_path in pairs.items() if mask_path is None]:
        raise EdgeError(f"{mask_directory}: no mask for {format_name_list(unmasked)}")
    legend = _load_legend(set_directory)
    return [
        MaskedImage(path, mask_path, partial(_read_mask_values, mask_path, legend))
        for path, mask_path in pairs.items()
        if mask_path
    ]


def _find_directories(source: Path) -> tuple[Path, Path] | None:
    """Return the image and mask directories of a set, or of its `images/<split>` directory."""
    if not source.is_dir():
        return None
    is_split = source.parent.name.lower() in IMAGE_DIRECTORIES
    image_directory = source if is_split else find_subdirectory(source, IMAGE_DIRECTORIES)
    for name in MASK_DIRECTORIES:
        mask_directory = find_subdirectory(source.parent.parent if is_split else source, [name])
        if mask_directory and is_split:
            mask_directory = find_subdirectory(mask_directory, [source.name.lower()])
        if mask_directory and name == "segmentationclass":
            return image_directory or source / "JPEGImages", mask_directory
        has_masks = mask_directory and (name == "masks" or any(mask_directory.rglob("*.png")))
        if image_directory and mask_directory and has_masks:
            return image_directory, mask_directory
    return None


def _list_side_masks(directory: Path) -> list[Path]:
    """List the masks that lie beside their images, as `1_mask.png` beside `1.jpg`."""
    paths = [path for path in directory.glob("[!.]*") if is_image_file(path)]
    stems = {path.stem for path in paths}
    mask_paths = [path for path in paths if get_masked_stem(path)]
    return mask_paths if any(get_masked_stem(path) in stems for path in mask_paths) else []


def _get_key(path: Path, directory: Path) -> str:
    return get_name(path.relative_to(directory).with_suffix("").as_posix())


def _match_mask(path: Path, directory: Path, masks_by_key: Mapping[str, list[Path]]) -> Path | None:
    for key in (_get_key(path, directory), get_name(path.name), get_name(path.stem)):
        candidates = masks_by_key.get(key, [])
        if len(candidates) > 1:
            raise EdgeError(f"{path}: its mask could be {candidates[0]} or {candidates[1]}")
        if candidates:
            return candidates[0]
    return None


def _load_legend(directory: Path) -> MaskLegend:
    names_by_colour = {}
    names_by_index = {}
    if path := find_set_file(directory, ["labelmap.txt"], level_count=2):  # CVAT
        for line in _read_lines(path):
            if match := _CVAT_LINE.fullmatch(line):
                red, green, blue = map(int, match.groups()[1:])
                names_by_colour[red << 16 | green << 8 | blue] = match[1].strip()
            elif not line.startswith("#"):
                raise EdgeError(f"{path}: the line {line!r} is not of the form name:R,G,B::")
        names_by_index = dict(enumerate(names_by_colour.values()))
    elif path := find_set_file(directory, ["_classes.csv"], level_count=0):  # Roboflow
        table = read_table(path, "pixel value", "class")
        names_by_index = {
            int(table.parse_number(row, "pixel value")): row["class"] for row in table.rows
        }
    elif path := find_set_file(directory, ["class_names.txt"], level_count=0):  # labelme2voc
        names_by_index = dict(enumerate(_read_lines(path)))
    return MaskLegend(load_label_map(directory), names_by_colour, names_by_index)


def _read_mask_values(path: Path, legend: MaskLegend) -> Grid:
    pixels, names = _read_named_pixels(path, legend)
    user_values = legend.label_map.user_values
    # Without a legend, 0, 1 and 2 are the mask values. 255 alone would be a binary mask's "on".
    default_values = {"0": BACKGROUND, "1": LEAF, "2": LESION, "#000000": BACKGROUND}
    if {"1", "2"} & set(names.values()) or legend.names_by_index:
        default_values["255"] = UNLABELLED
    label_map = LabelMap(legend.label_map.path, {**default_values, **user_values})
    values = label_map.resolve_names(names.values(), path)
    mask = np.zeros(pixels.shape, np.uint8)
    for pixel_value, name in names.items():
        mask[pixels == pixel_value] = values[name]
    if not (mask == LEAF).any() and not ("2" in names.values() and _is_one_region(mask)):
        try:
            check_lesions_have_leaf(mask)
        except ValueError as error:
            raise ImageReadError(f"{path}: {error}") from error
    return mask


def _read_named_pixels(path: Path, legend: MaskLegend) -> tuple[Grid, dict[int, str]]:
    """Return the mask's indices or colours, and the label of each that occurs."""
    has_colour_names = bool(legend.names_by_colour) or any(
        name.startswith("#") for name in legend.label_map.user_values
    )
    colours = read_colour_mask(path, include_palette=has_colour_names)
    pixels = read_mask(path) if colours is None else colours
    present = np.unique(pixels).tolist()
    if len(present) > MAX_MASK_COLOURS:
        raise ImageReadError(
            f"{path}: has {len(present)} colours; save masks as PNG, with no smoothing"
        )
    if colours is None:
        return pixels, {index: legend.names_by_index.get(index, str(index)) for index in present}
    return pixels, {rgb: legend.names_by_colour.get(rgb, f"#{rgb:06x}") for rgb in present}


def _is_one_region(mask: Grid) -> bool:
    """Return True for what may be one wholly diseased leaf."""
    is_lesion = (mask == LESION).view(np.uint8)
    return bool(cv2.connectedComponents(is_lesion)[0] == 2 and is_lesion.mean() > 0.1)


def _read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_LIST_BYTES:
        raise EdgeError(f"{path}: larger than {MAX_LIST_BYTES // 10**6} MB")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise EdgeError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    return [line.strip() for line in text.splitlines() if line.strip()]
