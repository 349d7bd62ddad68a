"""Annotated field types that several config tables share."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from edge.bundle.starters import resolve_bundle_path


def get_config_directory(info: ValidationInfo) -> Path:
    """Return the directory of the file being validated, which relative paths start from."""
    return Path((info.context or {}).get("directory", Path()))


def _check_topic_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,63}", name):
        raise ValueError(f"{name!r} must be 1 to 64 letters, digits, spaces, '-', '_' or '.'")
    return name


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return get_config_directory(info) / path.expanduser()


def _resolve_bundle(path: Path, info: ValidationInfo) -> Path:
    return resolve_bundle_path(path.expanduser(), get_config_directory(info))


Name = Annotated[str, AfterValidator(_check_topic_name)]
ConfigPath = Annotated[Path, AfterValidator(_resolve_path)]
BundlePath = Annotated[Path, AfterValidator(_resolve_bundle)]
ANY_CASE = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
