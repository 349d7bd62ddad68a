"""Find images by the names in tables and annotations: any letter case, either slash, no suffix."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePath
from urllib.parse import unquote

from edge.errors import EdgeError
from edge.imaging.reader import find_images, is_visible

MASK_DIRECTORIES = ("masks", "segmentationclass", "mask", "labels", "annotations")
_MASK_STEM = re.compile(r"(.+)[_ .-](?:masks?|gt|seg|label)|mask[_ -](.+)", re.IGNORECASE)
_FOREIGN_PATH = re.compile(r"/|\.\./|~|[a-z][a-z0-9+]*:/")


def get_name(text: str) -> str:
    """Return the normal form of a file name. macOS stores é as two characters."""
    return unicodedata.normalize("NFC", text.replace("\\", "/").removeprefix("./")).casefold()


def list_names(path: PurePath) -> list[str]:
    """Return every name that may stand for the image at `path`, the most exact first."""
    parts = Path(path).absolute().parts
    if len(parts) < 2:
        return []
    tails = [PurePath(*parts[start:]) for start in range(len(parts))]
    return [get_name(name.as_posix()) for tail in tails for name in (tail, tail.with_suffix(""))]


def is_foreign_path(text: str) -> bool:
    """Return True for an absolute path or URL, which may be from another computer."""
    return bool(_FOREIGN_PATH.match(get_name(text)))


def list_path_suffixes(text: str) -> list[str]:
    """Return the names that `text` gives without its leading directories, the longest first."""
    variants = dict.fromkeys([text, unquote(text), unquote(text).partition("?")[0]])
    split_variants = [re.split(r"/|\?d=", get_name(variant)) for variant in variants]
    return ["/".join(parts[start:]) for parts in split_variants for start in range(len(parts))]


def get_masked_stem(path: Path) -> str | None:
    """Return "1" for a mask named `1_mask.png` or `mask_1.png`, and None for other files."""
    match = _MASK_STEM.fullmatch(path.stem)
    return match[1] or match[2] if match else None


def find_subdirectory(parent: Path, names: Sequence[str]) -> Path | None:
    """Return the directory in `parent` with the first of the lower-case `names`, in any case."""
    directories = {path.name.lower(): path for path in list_subdirectories(parent)}
    return next((directories[name] for name in names if name in directories), None)


def list_subdirectories(parent: Path) -> list[Path]:
    if not parent.is_dir():
        raise EdgeError(f"{parent}: no such directory")
    return sorted(path for path in parent.iterdir() if path.is_dir() and is_visible(path.name))


class ImageFinder:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def find_image(self, name: str, allow_other_directory: bool = False) -> Path:
        """Return the image that `name` refers to, or the path where it should be.

        The directories in `name` may be wrong if it is absolute, or with `allow_other_directory`.
        """
        path = self.directory / name.replace("\\", "/")
        if path.is_file():
            return path
        is_relocated = allow_other_directory or is_foreign_path(name)
        keys = list_path_suffixes(name) if is_relocated else [get_name(name)]
        matches = next(
            (self._paths_by_name[key] for key in keys if key in self._paths_by_name), [path]
        )
        if len(matches) > 1:
            raise EdgeError(
                f"{name} could be {matches[0]} or {matches[1]}; put the directory in its name"
            )
        return matches[0]

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        paths_by_name = defaultdict(list)
        mask_directories = {"masks", "SegmentationClass", "SegmentationObject"}
        for path in find_images([self.directory]):
            if mask_directories.isdisjoint(path.relative_to(self.directory).parts):
                for name in dict.fromkeys(list_names(path)):
                    paths_by_name[name].append(path)
        return paths_by_name
