"""Initial values of a new manifest's agronomy keys. Code that runs a bundle reads the manifest."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

FUNGAL_DISEASES = (
    "downy_mildew",
    "early_blight",
    "late_blight",
    "leaf_mold",
    "powdery_mildew",
    "septoria_leaf_spot",
    "target_spot",
)
DEFAULT_LESION_CHANNEL = "lesion"
# A classifier counts whole cells as diseased, so its severities are higher than a segmenter's.
RATE_THRESHOLDS_BY_TASK = {
    "segmentation": {"disease_pct": 2.0, "max_rate_pct": 25.0},
    "classification": {"disease_pct": 10.0, "max_rate_pct": 50.0},
}
_NEGATIONS = {"no", "non", "not", "un"}


def split_words(name: str) -> list[str]:
    """Split a snake_case, CamelCase or spaced `name` into lower-case words."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced_name.lower())


def is_healthy_name(class_name: str) -> bool:
    """Return True for `healthy`, `corn_healthy` or `Tomato___healthy`; False for `unhealthy`."""
    words = split_words(class_name)
    return "healthy" in words and _NEGATIONS.isdisjoint(words[: words.index("healthy")])


def is_fungal_name(class_name: str) -> bool:
    """Return True if `class_name` ends in one of FUNGAL_DISEASES, as `Tomato___Late_blight`."""
    suffixes = tuple(f"_{disease}" for disease in FUNGAL_DISEASES)
    return "_".join(["", *split_words(class_name)]).endswith(suffixes)


def derive_class_keys(classes: Sequence[str]) -> dict[str, Any]:
    """Derive `healthy_classes` and `default_treats` from the names in `classes`."""
    return {
        "healthy_classes": [name for name in classes if is_healthy_name(name)],
        "default_treats": [name for name in classes if is_fungal_name(name)],
    }


def derive_lesion_channels(crop: str, mask_channels: Sequence[str]) -> dict[str, str]:
    """Name the disease of a mask's `lesion` channel, for a manifest that names none."""
    if DEFAULT_LESION_CHANNEL not in mask_channels:
        return {}
    return {DEFAULT_LESION_CHANNEL: "downy_mildew" if crop == "grape" else "disease"}
