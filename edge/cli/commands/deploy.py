"""`edge deploy`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edge.cli import options
from edge.cli.output import escape_unprintable


def run_command(
    bundle: Annotated[Path, typer.Argument(help="A bundle directory or zip, or a starter's name.")],
    config: options.ConfigFile = options.DEFAULT_CONFIG,
    drive: Annotated[
        Path | None,
        typer.Option("--log", help="The field log to compare on. By default the newest."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Deploy even if the behaviour checks fail.")
    ] = False,
) -> None:
    """Check a bundle on this device, and make it the daemon's. Keeps the old one for rollback."""
    from edge.daemon.deployment import deploy_bundle

    typer.echo(escape_unprintable(deploy_bundle(bundle, config, drive, force).describe()))
