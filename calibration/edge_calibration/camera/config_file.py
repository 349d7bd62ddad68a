"""Write fitted values into a config file, preserving its comments and layout."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from edge.config import read_config
from edge.errors import EdgeError
from edge.files.atomic import replace_atomically


def update_camera_config(path: Path, camera_name: str, values: Mapping[str, Any]) -> None:
    """Set `values` on one camera. The file is unchanged if the result is not a valid config."""
    document: Any = tomlkit.parse(path.read_bytes().decode("utf-8-sig"))
    camera = next(camera for camera in document["cameras"] if camera["name"] == camera_name)
    for key, value in values.items():
        camera[key] = value
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(tomlkit.dumps(document).encode())
        try:
            read_config(temporary_path)
        except EdgeError as error:
            cause = str(error).removeprefix(f"{temporary_path}: ")
            raise EdgeError(
                f"{path} is left as it was, since with {dict(values)}: {cause}"
            ) from error
