"""Plot values along a row as strips that share one distance axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from edge.arrays import Array, Image
from edge.errors import EdgeError
from edge.files.atomic import replace_atomically

FIGURE_WIDTH_IN = 16.5
FIGURE_DPI = 100
MIN_BAR_HEIGHT = 0.05  # keeps the colour of a rate of 0 visible
DEFAULT_COLOUR = "#282828"
COLOUR_BY_REASON = {
    "disease": "#d74632",
    "clean": "#50aa64",
    "no_canopy": "#e1e1e1",
    "unsure": "#ebaf46",
    "camera_fault": "#8c5aaa",
    "speed_lost": "#6e6e6e",
    "uniform": "#5096c8",
    "outside_field": "#1e1e1e",
}


@dataclass(frozen=True)
class BarStrip:
    """`heights` from 0 to 1 at even steps along the row, each coloured by its reason."""

    label: str
    heights: Array
    reasons: Sequence[str]

    height_in = 0.6

    def draw_on(self, axes: Axes, length_m: float) -> None:
        edges_m = np.linspace(0, length_m, len(self.heights) + 1)
        heights = np.maximum(self.heights, MIN_BAR_HEIGHT)
        reasons = np.array(self.reasons)
        for reason in dict.fromkeys(self.reasons):
            colour = COLOUR_BY_REASON.get(reason, DEFAULT_COLOUR)
            reason_heights = np.where(reasons == reason, heights, 0)
            # One vertex pair for each change of height, not for each step.
            starts = np.flatnonzero(np.diff(reason_heights, prepend=-1))
            axes.stairs(
                reason_heights[starts], [*edges_m[starts], length_m], fill=True, color=colour
            )


@dataclass(frozen=True)
class ImageStrip:
    label: str
    image_bgr: Image

    height_in = 1.6

    def draw_on(self, axes: Axes, length_m: float) -> None:
        axes.imshow(self.image_bgr[..., ::-1], aspect="auto", extent=(0, length_m, 0, 1))


Strip = BarStrip | ImageStrip


def plot_strips(strips_by_title: Mapping[str, Sequence[Strip]], length_m: float) -> Figure:
    """Stack groups of strips, each under its title, above a legend of the reasons."""
    heights_in = [strip.height_in for strips in strips_by_title.values() for strip in strips]
    height_in = sum(heights_in) + 0.35 * len(strips_by_title) + 0.9
    figure = Figure((FIGURE_WIDTH_IN, height_in), dpi=FIGURE_DPI, layout="constrained")
    axes_grid = figure.subplots(
        len(heights_in), sharex=True, squeeze=False, height_ratios=heights_in
    )
    unused_axes = list(axes_grid[:, 0])
    unused_axes[-1].set_xlabel("Distance along the row (m)")
    for title, strips in strips_by_title.items():
        unused_axes[0].set_title(title, loc="left")
        for strip in strips:
            axes = unused_axes.pop(0)
            strip.draw_on(axes, length_m)
            axes.set(xlim=(0, length_m), ylim=(0, 1), yticks=[])
            axes.set_ylabel(strip.label, rotation=0, ha="right", va="center")
            axes.spines[["top", "left", "right"]].set_visible(False)
    handles = [Patch(color=colour, label=reason) for reason, colour in COLOUR_BY_REASON.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def check_figure_path(path: Path) -> None:
    """Raise EdgeError unless `path` has an image suffix and its directory exists."""
    is_supported = path.suffix[1:].lower() in FigureCanvasAgg.get_supported_filetypes()
    if not is_supported or not path.parent.is_dir():
        raise EdgeError(f"{path}: give a .png or .jpg name in a directory that exists")


def save_figure(figure: Figure, path: Path) -> None:
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path)
