"""`edge calibrate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edge.cli import options
from edge.cli.options import DEFAULT_CONFIG
from edge.cli.output import escape_unprintable, print_table
from edge.errors import EdgeError

if TYPE_CHECKING:
    from edge_calibration.model.forest_calibration import ForestCalibrationResult


def calibrate(
    labels: Annotated[
        Path | None, typer.Argument(help="Photos marked with `edge label`, or a set with masks.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The new bundle.")] = None,
    may_lose: Annotated[
        float | None,
        typer.Option(min=0, max=100, help="Points that the severity error may rise: 0.5."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Write the bundle even if it is worse, or unchecked.")
    ] = False,
    as_published: Annotated[
        bool, typer.Option("--as-published", help="Fit the paper's forest of whole regions.")
    ] = False,
    meta: options.MetadataPath = None,
    bundle: options.Bundle = None,
    drive: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Fit view_length_m and scene_moves to this recording."),
    ] = None,
    kmh: Annotated[
        float | None,
        typer.Option(min=0.1, max=40, help="The drive's speed."),
    ] = None,
    delay: Annotated[
        bool,
        typer.Option("--delay", help="Fit delay_s by filming a flashing page."),
    ] = False,
    board: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Fit the lens distortion to chessboard images."),
    ] = None,
    print_board: Annotated[Path | None, typer.Option(help="Write the board to this PNG.")] = None,
    grey_card: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Fit the colour gains to an image of a grey card."),
    ] = None,
    config: Annotated[Path, typer.Option(help="The config file to update.")] = DEFAULT_CONFIG,
    camera: Annotated[
        str | None, typer.Option(help="The camera's name, if there are several.")
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=2, max=300, help="The duration of a live recording.")
    ] = 15,
    picture: Annotated[Path, typer.Option(help="The plot of the result.")] = Path(
        "edge-calibration.png"
    ),
) -> None:
    """Fit the lesion forest to your labels, or a camera's geometry, delay, lens or colour.

    A SOURCE is a video, a photo, a directory, or 'live' for the config's camera.
    """
    if sum(map(bool, (labels, drive, delay, board, grey_card, print_board))) != 1:
        raise EdgeError(
            "give one of LABELS, --drive, --delay, --board, --grey-card and --print-board"
        )
    if picture.suffix.lower() != ".png" or not picture.parent.is_dir():
        raise EdgeError(f"{picture}: --picture takes a .png in a directory that exists")
    if labels:
        from edge_calibration.model.forest_calibration import calibrate_forest
        from edge_calibration.refusal import UpdateRefusedError

        if out is None:
            raise EdgeError("give --out for the new bundle")
        try:
            result = calibrate_forest(labels, out, bundle, meta, may_lose, force, as_published)
        except UpdateRefusedError as refusal:
            _print_forest_outcome(refusal.outcome, meta, picture)
            raise
        _print_forest_outcome(result, meta, picture)
        for objection in result.objections:
            typer.echo(escape_unprintable(f"edge: forced, although {objection}"), err=True)
        typer.echo(
            escape_unprintable(f"Wrote {out}, with a forest from {len(result.groups)} leaves.")
        )
        return
    from edge_calibration.camera.calibrator import CameraCalibrator, write_board

    if print_board:
        write_board(print_board)
        typer.echo(escape_unprintable(f"Print {print_board}, and fix it to something flat."))
        return
    calibrator = CameraCalibrator(config, camera, seconds, picture)
    if drive:
        values = calibrator.fit_geometry(drive, kmh)
    elif board:
        values = calibrator.fit_lens(board)
    elif grey_card:
        values = calibrator.fit_colour(grey_card)
    else:
        values = calibrator.fit_delay()
    old_values = calibrator.camera.model_dump(mode="json")
    print_table({"key": key, "old": old_values[key], "new": new} for key, new in values.items())
    calibrator.save_values(values)
    typer.echo(escape_unprintable(f"Wrote it to {config}. Picture: {picture}"))


def _print_forest_outcome(
    result: ForestCalibrationResult, metadata_path: Path | None, figure_path: Path
) -> None:
    from dataclasses import replace

    from edge.cli.metric_output import print_metric_table, split_report
    from edge.evaluation.plots import plot_agreement

    reports = {"old": result.before, "new, cross-validated": result.after}
    parts = [
        replace(split_report(report, metadata_path, None)[0], name=name, groups=result.groups)
        for name, report in reports.items()
        if report
    ]
    if parts:
        typer.echo("95% intervals are in brackets.")
        print_metric_table(parts)
    if result.after:
        severities = result.after.outcomes
        plot_agreement(severities["true_pct"], severities["found_pct"]).savefig(figure_path)
        typer.echo(escape_unprintable(f"Picture: {figure_path}"))
