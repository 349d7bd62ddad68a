"""Map the label names of an annotated set to mask values. A name's meaning is never guessed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from edge.errors import EdgeError
from edge.files.tables import normalize_name
from edge.files.toml import StrictModel, read_toml
from edge.imaging.reader import ImageReadError

BACKGROUND = 0
LEAF = 1
LESION = 2
UNLABELLED = 255
LABEL_MAP_NAME = "label-map.toml"
_VALUES_BY_ROLE = {"background": BACKGROUND, "leaf": LEAF, "lesion": LESION, "ignore": UNLABELLED}
_LESION_WORD = (
    r"(lesions?|spots?|(downy_?)?mildew|diseased?|symptoms?|necrosis|necrotic|sporulation)"
)
# Each pattern must match a whole name, so "leaf blight" and "unhealthy" match none.
_STANDARD_NAMES = {
    BACKGROUND: r"background|petioles?|背景",
    LEAF: r"((healthy|subject|grape|vine)_)?(leaf|leaves)(_area)?|foliage|canopy|healthy"
    r"|other_symptom|叶|叶片|叶子",
    LESION: rf"((leaf|oil)_(spots?|lesions?)|{_LESION_WORD}(_{_LESION_WORD})*)(_area)?|病斑",
    UNLABELLED: r"ignore",
}


class _LabelMapFile(StrictModel):
    background: list[str | int] = []
    leaf: list[str | int] = []
    lesion: list[str | int] = []
    ignore: list[str | int] = []


@dataclass(frozen=True)
class LabelMap:
    path: Path  # of the user's file, or where it would be
    user_values: Mapping[str, int]

    def find_value(self, name: str) -> int | None:
        """Return the mask value of `name`, ignoring an instance number as in "leaf 2"."""
        key = normalize_name(name)
        class_key = re.sub(r"^([^#\d]+?)_?\d+$", r"\1", key).strip("_")
        for candidate in (key, class_key):
            if candidate in self.user_values:
                return self.user_values[candidate]
        standard = _STANDARD_NAMES.items()
        return next((value for value, names in standard if re.fullmatch(names, class_key)), None)

    def resolve_names(self, names: Iterable[str], source: Path) -> dict[str, int]:
        """Return the mask value of each of `names`, or raise an error that lists the unknown."""
        values = {name: self.find_value(name) for name in names}
        if unknown := sorted(name for name, value in values.items() if value is None):
            listed = ", ".join(json.dumps(name, ensure_ascii=False) for name in unknown[:20])
            raise ImageReadError(
                f"{source}: unknown label {listed}; list each under leaf, lesion, background or "
                f"ignore in {self.path}, such as: lesion = [{listed}]"
            )
        return {name: value for name, value in values.items() if value is not None}


def load_label_map(directory: Path) -> LabelMap:
    """Read the set's `label-map.toml`, in `directory` or up to three levels above it."""
    path = find_set_file(directory, [LABEL_MAP_NAME])
    if path is None:
        return LabelMap(directory / LABEL_MAP_NAME, {})
    definition = read_toml(path, _LabelMapFile).model_dump()
    values: dict[str, int] = {}
    for role, value in _VALUES_BY_ROLE.items():
        for name in definition[role]:
            if values.setdefault(normalize_name(str(name)), value) != value:
                raise EdgeError(f"{path}: the label {name!r} is listed under two keys")
    return LabelMap(path, values)


def find_set_file(directory: Path, names: Iterable[str], level_count: int = 3) -> Path | None:
    """Return the nearest file with one of `names`, in `directory` or `level_count` levels above."""
    names = list(names)
    parents = [directory, *directory.absolute().parents][: level_count + 1]
    return next(
        (parent / name for parent in parents for name in names if (parent / name).is_file()), None
    )
