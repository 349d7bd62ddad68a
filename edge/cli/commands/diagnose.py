"""`edge diagnose`."""

from __future__ import annotations

from typing import Annotated

import typer

from edge.cli.photo_options import PhotoOptions, add_photo_options
from edge.errors import EdgeError


@add_photo_options
def run_command(
    photos: PhotoOptions,
    sections: Annotated[
        int,
        typer.Option("--sections", min=1, max=10, help="With --canopy: a row for each band."),
    ] = 1,
    treats: Annotated[
        str | None,
        typer.Option("--treats", help="The diseases that are treatable: early_blight,late_blight."),
    ] = None,
) -> None:
    """Diagnose the tomato disease in each photo."""
    from edge.perception.photo_jobs import create_diagnosis_runner

    if sections > 1 and not photos.canopy:
        raise EdgeError("--sections goes with --canopy")
    diseases = None if treats is None else [name for name in treats.split(",") if name.strip()]
    runner = create_diagnosis_runner(photos.load_model("tomato"), photos.canopy, sections, diseases)
    photos.run_batch(runner, settings=(sections, diseases))
