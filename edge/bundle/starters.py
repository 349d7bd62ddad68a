"""The registry of the bundles that ship with edge."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from edge.bundle.manifest import MANIFEST_FILE
from edge.errors import EdgeError

Purpose = Literal["frames", "photos"]

STARTERS = Path(__file__).parents[1] / "starter"
STARTER_NAMES = ("grape-nano", "grape-large", "tomato-nano", "tomato-large")


def get_default_starter(crop: str, purpose: Purpose = "frames") -> Path:
    """Return the directory of the starter that serves `crop` when no bundle is given."""
    name = f"{crop}-large" if purpose == "photos" else f"{crop}-nano"
    if name not in STARTER_NAMES:
        raise EdgeError(f"crop {crop!r} has no starter (only grape and tomato do); give a bundle")
    return STARTERS / name


def resolve_bundle_path(path: Path, base_directory: Path = Path()) -> Path:
    """Resolve `path` against `base_directory`, or a starter's bare name to its directory.

    A bundle that has a starter's name and lies in `base_directory` takes precedence.
    """
    if str(path) in STARTER_NAMES and not (base_directory / path / MANIFEST_FILE).exists():
        return STARTERS / path
    return base_directory / path
