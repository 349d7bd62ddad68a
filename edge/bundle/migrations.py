"""Upgrade the parsed JSON of an older manifest to the current format, one version at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from edge.bundle.manifest import FORMAT_VERSION, STARTER_CROP_BY_TASK

Fields = dict[str, Any]

FORMAT_2_TOMATO_TREATS = (
    "early_blight",
    "late_blight",
    "leaf_mold",
    "powdery_mildew",
    "septoria_leaf_spot",
    "target_spot",
)


def migrate_manifest(fields: Fields) -> Fields:
    """Return `fields` in format FORMAT_VERSION. Raise ValueError if that is impossible."""
    version = fields.get("format_version", 2)  # the key was optional in formats 1 and 2
    if type(version) is not int or version < 1:
        raise ValueError(f"format_version must be a positive integer, got {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"format version {version} is newer than this edge reads ({FORMAT_VERSION}); "
            "upgrade edge"
        )
    for source_version in range(version, FORMAT_VERSION):
        fields = _MIGRATIONS[source_version](fields)
    return fields | {"format_version": FORMAT_VERSION}


def _migrate_from_format_1(fields: Fields) -> Fields:
    """Release 0.1.0 graded a leaf in one pass over the whole photo."""
    inputs = fields.get("inputs")
    return fields | {"inputs": inputs | {"leaf_passes": 1}} if isinstance(inputs, dict) else fields


def _migrate_from_format_2(fields: Fields) -> Fields:
    """Split `task` into a task and a crop, and store what release 0.2.0 treated by default."""
    crop = fields.get("task")
    task = next((task for task, name in STARTER_CROP_BY_TASK.items() if name == crop), None)
    if task is None:
        raise ValueError(f"task must be 'grape' or 'tomato' before format 3, got {crop!r}")
    fields = fields | {"task": task, "crop": crop}
    if task == "classification" and isinstance(classes := fields.get("classes"), list):
        fields["default_treats"] = [name for name in FORMAT_2_TOMATO_TREATS if name in classes]
    return fields


_MIGRATIONS: dict[int, Callable[[Fields], Fields]] = {
    1: _migrate_from_format_1,
    2: _migrate_from_format_2,
}
