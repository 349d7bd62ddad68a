"""`edge demo`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from edge.cli import options
from edge.cli.commands.sprayer import open_display
from edge.cli.output import print_table
from edge.errors import EdgeError


def run_command(
    source: Annotated[
        Path | None, typer.Option(help="A video or a directory, instead of a drawn row.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The path of the figure.")] = Path("edge-demo.png"),
    bundle: options.Bundle = None,
    crop: Annotated[Literal["grape", "tomato"], typer.Option()] = "grape",
    kmh: Annotated[float, typer.Option(min=0.5, max=12, help="The driving speed.")] = 5.4,
    view_length_m: Annotated[
        float, typer.Option(min=0.2, max=10, help="The length of row in one frame.")
    ] = 1.0,
    scene_moves: Annotated[
        Literal["left", "right", "up", "down"],
        typer.Option(help="The direction in which the scene moves in the image."),
    ] = "left",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The cab page's port. By default a free one.")
    ] = 0,
    browser: Annotated[
        bool, typer.Option(help="Open the cab page, when run from a terminal.")
    ] = True,
    log_dir: Annotated[
        Path | None, typer.Option(help="Keep the field log here, for `edge replay` and `edge map`.")
    ] = None,
) -> None:
    """Run the whole pipeline, camera to sprayer, with no config or broker."""
    import webbrowser

    from edge.simulation.demo import DemoOptions, run_demo
    from edge.simulation.plots import check_figure_path, save_figure

    if source is None and (crop, view_length_m, scene_moves) != ("grape", 1.0, "left"):
        raise EdgeError("the drawn row is of vines; --crop and the geometry go with --source")
    check_figure_path(out)
    demo_options = DemoOptions(source, bundle, crop, kmh, view_length_m, scene_moves, port, log_dir)
    # With no desktop, a text browser would take over the terminal.
    has_desktop = "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    opens_browser = browser and has_desktop and sys.stdout.isatty()
    with open_display() as show_state:
        result = run_demo(demo_options, show_state, webbrowser.open if opens_browser else None)
    save_figure(result.figure, out)
    typer.echo(
        f"\n{result.frame_count} frames seen, {result.dropped_frame_count} dropped. "
        "Metres by reason:"
    )
    print_table({"section": name, **metres} for name, metres in result.metres_by_reason.items())
    typer.echo(
        f"Used {result.used_l:.2f} L against {result.uniform_l:.2f} L for a uniform pass: "
        f"{_describe_saving(result.saved_pct)}, at example rates."
    )
    if result.is_trained_on_synthetic_rows:
        typer.echo("The model trained on other drawn rows, so this shows the chain, not accuracy.")
    typer.echo(f"Picture: {out}")


def _describe_saving(saved_pct: float) -> str:
    rounded_pct = round(saved_pct)
    return f"{rounded_pct}% saved" if rounded_pct >= 0 else f"{-rounded_pct}% more"
