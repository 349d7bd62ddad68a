"""`edge review`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edge.cli import serving


def run_command(
    log_path: Annotated[
        Path, typer.Argument(metavar="LOG", help="A field log, or a directory for its last one.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory that frames are added to.")
    ] = Path("frames"),
    count: Annotated[int, typer.Option(min=1, max=500, help="How many frames to propose.")] = 20,
    port: serving.Port = 0,
    browser: serving.Browser = True,
    bundle: Annotated[
        Path | None, typer.Option("--bundle", help="By default the bundle in the log's config.")
    ] = None,
) -> None:
    """Look through a drive on a timeline, and add the frames to label to a set."""
    from edge.cli import frame_sets
    from edge.field.drive_timeline import DriveTimeline
    from edge.field.frame_proposals import FrameSet
    from edge.field.maps.runs import find_log_files
    from edge.field.recorded import open_log
    from edge.web.review import ReviewServer

    with open_log(find_log_files([log_path])[-1]) as log:
        timeline = DriveTimeline(log)
    model, large_model = frame_sets.load_drive_models(log, bundle)
    frame_set = FrameSet(output_directory, large_model or model)
    server = ReviewServer(timeline, model, large_model, frame_set, count, port)
    serving.serve_until_interrupted(server, "Review", browser)
    frame_sets.print_next_step(frame_set, model)
