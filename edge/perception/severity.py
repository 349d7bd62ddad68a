"""The definition of severity."""

from __future__ import annotations


def compute_severity_pct(diseased_area: float, leaf_area: float) -> float:
    """Return `diseased_area` as a percentage of `leaf_area`, at most 100; 0 if there is no leaf."""
    return min(100 * float(diseased_area) / float(leaf_area), 100.0) if leaf_area > 0 else 0.0
