"""`edge adapt`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edge.cli import options
from edge.cli.output import escape_unprintable, print_rows, print_table

if TYPE_CHECKING:
    from edge_calibration.adapting import AdaptationResult


def adapt(
    labelled: Annotated[
        Path, typer.Argument(help="Class directories, or a CSV from `edge label`.")
    ],
    out: Annotated[Path, typer.Option(help="The new bundle: a directory, or a .zip.")],
    unlabelled: Annotated[
        Path | None, typer.Option(help="A directory of photos, or a recorded drive.")
    ] = None,
    new_crop: Annotated[
        bool, typer.Option("--new-crop", help="Drop the bundle's classes, and keep only yours.")
    ] = False,
    may_lose: Annotated[
        float | None,
        typer.Option(
            min=0, max=100, help="Points of accuracy that old classes may lose: 2, or 5 at a site."
        ),
    ] = None,
    holdout: Annotated[
        Path | None,
        typer.Option(help="Other labelled photos of the old classes, to measure their loss on."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Write the bundle even if it is worse, or unchecked.")
    ] = False,
    picture: Annotated[
        Path | None,
        typer.Option(help="The gallery of pseudo-labels. By default beside the new bundle."),
    ] = None,
    bundle: options.Bundle = None,
    as_json: options.Json = False,
) -> None:
    """Add a class, fit a site or start another crop, from a few photos and with no torch."""
    from edge_calibration.adapting import adapt_bundle
    from edge_calibration.refusal import UpdateRefusedError

    try:
        outcome = adapt_bundle(
            labelled, out, unlabelled, bundle, new_crop, picture, may_lose, holdout, force
        )
    except UpdateRefusedError as refusal:
        _print_outcome(refusal.outcome, as_json)
        raise
    _print_outcome(outcome, as_json)
    for objection in outcome.objections:
        typer.echo(escape_unprintable(f"edge: forced, although {objection}"), err=True)
    if not as_json:
        typer.echo(escape_unprintable(f"Wrote {out}."))


def _print_outcome(outcome: AdaptationResult, as_json: bool) -> None:
    if as_json:
        print_rows([outcome.serialize()], as_json=True)
        return
    for omitted in outcome.left_out:
        typer.echo(escape_unprintable(f"edge: left out {omitted}"), err=True)
    print_table(outcome.classes)
    if outcome.after_interval_pct is None:
        typer.echo("No class has a second, different photo, so accuracy is not measured.")
    else:
        low, high = outcome.after_interval_pct
        typer.echo(
            f"Cross-validated accuracy on your photos: {outcome.before_pct:g}% before, "
            f"{outcome.after_pct:g}% after (95% interval {low:g} to {high:g})."
        )
    if outcome.holdout:
        typer.echo()
        print_table(loss.serialize() for loss in outcome.holdout)
    if outcome.forgotten_interval_pct is not None:
        low, high = outcome.forgotten_interval_pct
        typer.echo(
            f"The old classes lose {outcome.forgotten_pct:g} points "
            f"(95% interval {low:g} to {high:g})."
        )
    if (first := outcome.first_stage) and first.after_pct is not None:
        loss = "" if first.forgotten_pct is None else f", and loses {first.forgotten_pct:g} points"
        typer.echo(f"The first stage alone reaches {first.after_pct:g}% on your photos{loss}.")
    if outcome.picture:
        typer.echo(escape_unprintable(f"The least certain pseudo-labels: {outcome.picture}"))
