"""The keys that record what produced a row of results."""

from __future__ import annotations

from typing import Any

import edge
from edge.inference.model import Model
from edge.perception.segmentation.scale import SeverityScale

PROVENANCE_KEYS = ("bundle", "bundle_sha256", "edge_version", "scale")


def get_provenance(model: Model, scale: SeverityScale | None = None) -> dict[str, Any]:
    """Return the provenance of `model`'s results. `scale` is None for results with no grade."""
    bundle_sha256 = model.bundle.sha256 if model.bundle else None
    return serialize_provenance(model.manifest.name, bundle_sha256, scale)


def serialize_provenance(
    bundle_name: str | None, bundle_sha256: str | None, scale: SeverityScale | None
) -> dict[str, Any]:
    return {
        "bundle": bundle_name,
        "bundle_sha256": bundle_sha256,
        "edge_version": edge.__version__,
        "scale": scale.describe() if scale else None,
    }
