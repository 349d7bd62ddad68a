"""Grade scales, and the one conversion from severity to grade."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.bundle.manifest import Manifest
from edge.errors import EdgeError
from edge.files.toml import StrictModel, read_toml


@dataclass(frozen=True)
class SeverityScale:
    grades: tuple[int, ...]  # the first is for a leaf with no lesions
    edges_pct: tuple[float, ...]  # inclusive upper edge of each grade but the first and the last
    name: str = "custom"

    def compute_steps(self, severity_pct: Array | float, healthy_pct: Array | float = 0.0) -> Array:
        """Return each severity's index in `grades`. Up to `healthy_pct`, inclusive, it is 0."""
        diseased_steps = 1 + np.searchsorted(self.edges_pct, severity_pct)
        return np.where(severity_pct <= healthy_pct, 0, diseased_steps)

    def compute_grades(
        self, severity_pct: Array | float, healthy_pct: Array | float = 0.0
    ) -> Array:
        """Return each severity's grade as a float, and NaN for NaN."""
        grades = np.array(self.grades)[self.compute_steps(severity_pct, healthy_pct)]
        return np.where(np.isnan(severity_pct), np.nan, grades)

    def compute_step(self, severity_pct: float, healthy_pct: float = 0.0) -> int:
        return int(self.compute_steps(severity_pct, healthy_pct))

    def grade(self, severity_pct: float, healthy_pct: float = 0.0) -> int:
        return self.grades[self.compute_step(severity_pct, healthy_pct)]

    def get_band_pct(self, step: int) -> tuple[float, float]:
        """Return the lower and upper severity of the grade at index `step`."""
        edges = (0, 0, *self.edges_pct, 100)
        return edges[step], edges[step + 1]

    def compute_disease_index(self, mean_grade: float) -> float:
        """Return `mean_grade` as a percentage of the way from the lowest grade to the highest."""
        return 100 * (mean_grade - self.grades[0]) / (self.grades[-1] - self.grades[0])

    def describe(self) -> str:
        """Return a built-in scale's name, or a definition that `load_scale` can read back."""
        for name, scale in SCALES.items():
            if (scale.grades, scale.edges_pct) == (self.grades, self.edges_pct):
                return name
        grades = " ".join(map(str, self.grades))
        edges = " ".join(f"{edge:g}" for edge in self.edges_pct)
        return f"{self.name} (grades {grades} / edges {edges})"


GBT = SeverityScale((0, 1, 3, 5, 7, 9), (5, 25, 50, 75), "gbt")  # GB/T 17980.122-2004
# Horsfall and Barratt 1945, counted from 0. The last grade is a wholly diseased leaf.
HORSFALL_BARRATT = SeverityScale(
    tuple(range(12)), (3, 6, 12, 25, 50, 75, 88, 94, 97, 99.95), "horsfall-barratt"
)
# EPPO PP 1/31, Plasmopara viticola.
EPPO = SeverityScale((1, 2, 3, 4, 5, 6, 7), (5, 10, 25, 50, 75), "eppo")
SCALES = {scale.name: scale for scale in (GBT, HORSFALL_BARRATT, EPPO)}

_NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
_DEFINITION = re.compile(rf"(.*) \(grades((?: -?\d+)+) / edges((?: {_NUMBER})*) ?\)")


class _ScaleFile(StrictModel):
    name: str | None = None
    grades: list[int]
    edges_pct: list[float]


def get_bundle_scale(manifest: Manifest) -> SeverityScale:
    scale = manifest.grade_scale
    return SeverityScale(tuple(scale.grades), tuple(scale.edges_pct), scale.name)


def load_scale(source: str | os.PathLike[str] | SeverityScale) -> SeverityScale:
    """Return the scale with the name `source`, or the one that the TOML file `source` defines."""
    if isinstance(source, SeverityScale):
        return source
    text = os.fspath(source)
    if text.casefold() in SCALES:
        return SCALES[text.casefold()]
    if match := _DEFINITION.fullmatch(text):
        grades = tuple(map(int, match[2].split()))
        scale = SeverityScale(grades, tuple(map(float, match[3].split())), match[1])
    elif (path := Path(text)).is_file() or path.suffix.lower() == ".toml":
        definition = read_toml(path, _ScaleFile)
        name = definition.name or path.stem
        scale = SeverityScale(tuple(definition.grades), tuple(definition.edges_pct), name)
    else:
        raise EdgeError(f"scale is {text!r}; expected {', '.join(SCALES)} or a .toml file")
    _validate_scale(scale, text)
    return scale


def _validate_scale(scale: SeverityScale, source: str) -> None:
    if len(scale.grades) < 2 or any(low >= high for low, high in pairwise(scale.grades)):
        raise EdgeError(f"{source}: grades is {list(scale.grades)}; expected 2 or more, ascending")
    if any(low >= high for low, high in pairwise((0, *scale.edges_pct, 100))):
        raise EdgeError(
            f"{source}: edges_pct is {list(scale.edges_pct)}; expected ascending values "
            "above 0 and below 100"
        )
    if len(scale.edges_pct) != len(scale.grades) - 2:
        raise EdgeError(
            f"{source}: edges_pct has {len(scale.edges_pct)} values, expected "
            f"{len(scale.grades) - 2}: the upper edge of each grade but the first and the last"
        )
