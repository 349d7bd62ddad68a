"""The report's maps of one block, as PNG."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap
from matplotlib.figure import Figure

from edge.arrays import Array
from edge.field.maps.blocks import Block, compute_bounds
from edge.field.maps.findings import Location
from edge.field.maps.passes import Pass, StretchArrays
from edge.field.maps.raster import Layer, Raster
from edge.position.plane import TangentPlane

MAX_PIXELS = 600_000
MIN_PIXEL_M = 0.125
MIN_POSITIONED_FRACTION = 0.2  # a stray fix must not hide a drive that had none
CHANGE_CELL_M = 4.0  # wider than GNSS drifts between two days
FIGURE_WIDTH_IN = 6.4
ROW_LABEL_PT = 9
MAX_DENSE_LABELS = 40
# It darkens steadily, so it also reads in greyscale.
SEVERITY_COLORMAP = LinearSegmentedColormap.from_list(
    "severity", ["#b5e3a6", "#f2b01e", "#d7301f", "#4a0014"]
)


@dataclass(frozen=True)
class ColourScale:
    label: str
    colormap: str | Colormap
    minimum: float
    maximum: float


@dataclass(frozen=True)
class SeverityChange:
    png: bytes
    before_pct: float
    after_pct: float


class BlockFigures:
    """Draws in metres east and north or, without GNSS, along each row with its sections stacked."""

    def __init__(self, block: Block, format_row: Callable[[Pass, int], str]) -> None:
        self._block = block
        self._format_row = format_row
        has_position = np.concatenate([pass_.stretches.has_position for pass_ in block.passes])
        self._plane = None
        if has_position.mean() > MIN_POSITIONED_FRACTION:
            west, south = compute_bounds(pass_.stretches.corners for pass_ in block.passes)[0]
            self._plane = TangentPlane(south, west)
        self._bounds = compute_bounds(map(self._project_corners, block.passes))

    @property
    def is_by_distance(self) -> bool:
        return self._plane is None

    def draw_severity(
        self, date: str, scale: ColourScale, markers: Mapping[int, Location]
    ) -> bytes:
        """Draw the highest severity on `date`, with `markers` by photo number."""
        raster = Raster.from_bounds(self._bounds, np.full(2, MIN_PIXEL_M), MAX_PIXELS)
        grid = raster.compute_max(self._create_layers(date, attrgetter("severity_pct")))
        return self._draw_map(raster, grid, scale, date, markers)

    def draw_rate(self, date: str, scale: ColourScale) -> bytes:
        raster = Raster.from_bounds(self._bounds, np.full(2, MIN_PIXEL_M), MAX_PIXELS)
        grid = raster.compute_mean(self._create_layers(date, attrgetter("rate_l_ha")))
        return self._draw_map(raster, grid, scale, date, {})

    def draw_change(self, first_date: str, last_date: str) -> SeverityChange | None:
        """Return None if no foliage was seen on both dates."""
        cell_size = np.array([CHANGE_CELL_M, 1 if self.is_by_distance else CHANGE_CELL_M])
        raster = Raster.from_bounds(self._bounds, cell_size, MAX_PIXELS)
        before_pct, after_pct = (
            raster.compute_mean(self._create_layers(date, attrgetter("severity_pct")))
            for date in (first_date, last_date)
        )
        change = after_pct - before_pct
        is_shared = np.isfinite(change)
        if not is_shared.any():
            return None
        limit = max(float(np.abs(change[is_shared]).max()), 1)
        scale = ColourScale("change in severity, points", "RdYlBu_r", -limit, limit)
        png = self._draw_map(raster, change, scale, last_date, {})
        return SeverityChange(png, before_pct[is_shared].mean(), after_pct[is_shared].mean())

    def _create_layers(
        self, date: str, get_values: Callable[[StretchArrays], Array]
    ) -> Iterator[Layer]:
        for pass_ in self._block.passes_by_date[date]:
            yield self._project_corners(pass_), get_values(pass_.stretches)

    def _project_corners(self, pass_: Pass) -> Array:
        """Return the (S, N, 4, 2) corners of `pass_` in the figure's coordinates."""
        stretches = pass_.stretches
        if self._plane:
            lon, lat = np.moveaxis(stretches.corners, -1, 0)
            return np.stack(self._plane.to_metres(lat, lon), axis=-1)
        first_line = 0
        for earlier in self._block.passes_by_date[pass_.date]:
            if earlier is pass_:
                break
            first_line += _count_rows(earlier)[-1] * (len(earlier.config.sections) + 1)
        section_count = len(pass_.config.sections)
        row_lines = first_line + (_count_rows(pass_) - 1) * (section_count + 1)
        y = -(row_lines + np.arange(section_count)[:, None])[..., None] - np.array([0.0, 1, 1, 0])
        if stretches.row.any():
            y[:, stretches.row == 0] = np.nan
        edges_m = stretches.edges_m
        x = np.stack([edges_m[:-1]] * 2 + [edges_m[1:]] * 2, -1) - stretches.row_start_m[:, None]
        return np.stack(np.broadcast_arrays(x, y), axis=-1)

    def _draw_map(
        self,
        raster: Raster,
        grid: Array,
        scale: ColourScale,
        date: str,
        markers: Mapping[int, Location],
    ) -> bytes:
        left, right, bottom, top = raster.extent
        height_ratio = 0.3 if self.is_by_distance else (top - bottom) / (right - left)
        figure = Figure((FIGURE_WIDTH_IN, float(np.clip(5 * height_ratio + 1, 2.8, 4.4))))
        figure.set_layout_engine("constrained")
        axes = figure.subplots()
        placement: dict[str, Any] = {
            "origin": "lower",
            "extent": raster.extent,
            "interpolation": "nearest",
            "aspect": "auto",
        }
        driven = raster.compute_max(
            self._create_layers(date, lambda stretches: 0 * stretches.litres)
        )
        axes.imshow(driven, cmap="gray", vmin=-3, vmax=1, **placement)
        image = axes.imshow(
            grid, scale.colormap, vmin=scale.minimum, vmax=scale.maximum, **placement
        )
        figure.colorbar(image, label=scale.label)
        margin_x = 0.1 * (right - left)  # for the labels
        margin_y = 0.1 * (top - bottom)
        axes.update_datalim(
            [(left - margin_x, bottom - margin_y), (right + margin_x, top + margin_y)]
        )
        axes.autoscale()
        if self._plane:
            origin = f"{self._plane.lat:.6f}, {self._plane.lon:.6f}"
            axes.set(xlabel=f"metres east of {origin}", ylabel="metres north")
            axes.set_aspect("equal", adjustable="datalim")
        else:
            axes.set(xlabel="metres along the row", ylabel="sections, row by row", yticks=[])
        figure.draw_without_rendering()  # fixes the transform that the labels are spaced by
        self._draw_row_labels(axes, self._block.passes_by_date[date])
        self._draw_markers(axes, markers)
        content = io.BytesIO()
        figure.savefig(content, format="png", dpi=150)
        return content.getvalue()

    def _draw_row_labels(self, axes: Axes, passes: Sequence[Pass]) -> None:
        """Label the start of each row, except where the label would cover an earlier one."""
        font_px = ROW_LABEL_PT * axes.figure.dpi / 72
        occupied_px = np.empty((0, 2))
        row_count = sum(_count_rows(pass_)[-1] for pass_ in passes)
        clearance = 1 if row_count <= MAX_DENSE_LABELS else 2.5  # labels must not hide the map
        for pass_ in passes:
            centres = self._project_corners(pass_).mean(axis=(0, 2))
            is_drawn = np.isfinite(centres).all(axis=1) & (pass_.stretches.row > 0)
            rows = pass_.stretches.row[is_drawn]
            centres = centres[is_drawn]
            centres_px = axes.transData.transform(centres)
            row_numbers, starts, counts = np.unique(rows, return_index=True, return_counts=True)
            for row, start, count in zip(row_numbers, starts, counts, strict=True):
                text = self._format_row(pass_, int(row))
                size_px = font_px * np.array([0.7 * len(text) + 0.6, 1.4])
                backward = centres_px[start] - centres_px[start + count - 1]
                label_px = centres_px[start] + 0.9 * size_px * backward / (np.hypot(*backward) or 1)
                if (np.abs(occupied_px - label_px) < clearance * size_px).all(axis=1).any():
                    continue
                occupied_px = np.vstack([occupied_px, label_px])
                x, y = axes.transData.inverted().transform(label_px)
                label = axes.text(x, y, text, size=ROW_LABEL_PT, ha="center", va="center")
                label.set_bbox({"facecolor": "white", "linewidth": 0, "alpha": 0.8, "pad": 1})
                label.set_in_layout(False)

    def _draw_markers(self, axes: Axes, markers: Mapping[int, Location]) -> None:
        for number, location in markers.items():
            x, y = location.interpolate_point(self._project_corners(location.pass_))
            marker = axes.annotate(
                str(number),
                (x, y),
                xytext=(22 if number % 2 else -22, 10),
                textcoords="offset points",
                size=ROW_LABEL_PT,
                color="white",
                ha="center",
                bbox={"boxstyle": "circle,pad=0.2", "facecolor": "#0d47a1", "edgecolor": "white"},
                arrowprops={"arrowstyle": "-", "color": "#0d47a1", "shrinkB": 0},
            )
            marker.set_in_layout(False)


def _count_rows(pass_: Pass) -> Array:
    """Return how many rows of `pass_` have begun by each stretch, and at least 1."""
    rows = pass_.stretches.row
    return np.cumsum((np.diff(rows, prepend=0) != 0) & (rows > 0)).clip(min=1)
