"""Where a section sprays, relative to the GNSS antenna."""

from __future__ import annotations

from edge.config import Config, Section


def compute_section_offset_m(config: Config, section: Section) -> float:
    """Return how far right of the antenna `section` sprays."""
    if section.offset_m is not None:
        return section.offset_m
    if section.width_m:  # a boom's sections lie from left to right
        widths_m = [other.width_m or 0 for other in config.sections]
        left_edge_m = sum(widths_m[: config.sections.index(section)]) - sum(widths_m) / 2
        return left_edge_m + section.width_m / 2
    # A scene that moves left is seen by a camera that looks left.
    scene_moves = next(
        (camera.scene_moves for camera in config.cameras if camera.name == section.camera), ""
    )
    return {"left": -0.5, "right": 0.5}.get(scene_moves, 0) * (config.row_spacing_m or 0)
