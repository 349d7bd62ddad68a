"""`edge replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

Rate = Annotated[float | None, typer.Option(help="Replaces the run's rate.")]


def run_command(
    log: Annotated[Path, typer.Argument(help="A field log, such as logs/000012.sqlite.")],
    base_l_ha: Rate = None,
    max_l_ha: Rate = None,
    clean_l_ha: Rate = None,
    config: Annotated[
        Path | None,
        typer.Option(help="Take rates, product, control and machine from it."),
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(help="A bundle to run on the recorded video.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Each command, as the feed carries it.")
    ] = False,
) -> None:
    """Run a drive through control again. Exits 1 if, with nothing changed, a command differs."""
    from edge.field.recorded import open_log
    from edge.field.replay import WhatIf, replay

    rates = {"base_l_ha": base_l_ha, "max_l_ha": max_l_ha, "clean_l_ha": clean_l_ha}
    what_if = WhatIf(config, {key: rate for key, rate in rates.items() if rate is not None}, bundle)
    with open_log(log) as reader:
        result = replay(
            reader, what_if, lambda command: print(command.to_json()) if as_json else None
        )
    if what_if:
        summary = f"Commanded: {result.logged_l:g} L as driven, {result.replayed_l:g} L if changed."
        if result.frames_missing:
            summary += f" {result.frames_missing} frames are not in the video."
    elif result.differing:
        summary = (
            f"{result.differing} of {result.logged} commands differ, "
            f"the first at {result.first_difference_s:g} s."
        )
        if result.explanations:
            summary += f" An earlier release wrote this log: {'; '.join(result.explanations)}."
    else:
        summary = f"All {result.logged} commands are reproduced exactly: {result.replayed_l:g} L."
    typer.echo(summary, err=as_json)
    raise typer.Exit(1 if result.differing and not what_if else 0)
