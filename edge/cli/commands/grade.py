"""`edge grade`."""

from __future__ import annotations

from typing import Annotated

import typer

from edge.cli import options
from edge.cli.photo_options import PhotoOptions, add_photo_options


@add_photo_options
def run_command(
    photos: PhotoOptions,
    scale: Annotated[
        str | None,
        typer.Option(
            "--scale", help="gbt, eppo, horsfall-barratt or a TOML file. By default the bundle's."
        ),
    ] = None,
    method: options.Method = None,
    dpi: Annotated[
        str | None,
        typer.Option("--dpi", help="Areas in cm² from a scan's resolution: a number, or 'file'."),
    ] = None,
    marker_cm2: Annotated[
        float | None,
        typer.Option("--marker-cm2", help="Areas in cm² from a square or disc of this area."),
    ] = None,
) -> None:
    """Grade the downy mildew severity of each photo's subject leaf, or of a sheet's leaves."""
    from edge.perception.photo_jobs import create_grading_runner

    model = photos.load_model("grape")
    runner = create_grading_runner(model, photos.canopy, scale, method, dpi, marker_cm2)
    photos.run_batch(runner, settings=method)
