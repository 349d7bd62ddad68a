"""An example machine, for the demo, the benchmark and the simulator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from edge.config import Config
from edge.inference.model import find_bundle


def create_example_config(camera: Mapping[str, Any] | None = None, **overrides: Any) -> Config:
    """Return a config with one camera 2 m ahead of two sections on one side of a 2.5 m row.

    `camera` overrides keys of the camera, and `overrides` replaces top-level keys.
    """
    geometry = {"view_length_m": 1.0, "ahead_of_nozzles_m": 2.0, "scene_moves": "left"}
    return Config.model_validate(
        {
            "version": 1,
            "device": "example",
            "crop": "grape",
            "row_spacing_m": 2.5,
            "speed": {"source": "fixed", "kmh": 5.4},
            "rates": {"base_l_ha": 300, "max_l_ha": 400, "clean_l_ha": 200},
            "cameras": [{"name": "left", "source": "drive.avi", **geometry, **(camera or {})}],
            "sections": [
                {"name": "top", "camera": "left", "band": [0.0, 0.5], "share": 0.25},
                {"name": "bottom", "camera": "left", "band": [0.5, 1.0], "share": 0.25},
            ],
        }
        | overrides
    )


def apply_example_product(config: Config) -> Config:
    """Return `config` with a product for its bundle: all diseases, if none is a default."""
    manifest = find_bundle(config.bundle, config.crop).manifest
    if manifest.default_treats:
        return config
    product = config.product.model_copy(update={"treats": manifest.diseases})
    return config.model_copy(update={"product": product})
