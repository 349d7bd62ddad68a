"""`edge rollback`."""

from __future__ import annotations

import typer

from edge.cli import options
from edge.cli.output import escape_unprintable


def run_command(config: options.ConfigFile = options.DEFAULT_CONFIG) -> None:
    """Go back to the bundle that the last `edge deploy` replaced."""
    from edge.daemon.deployment import roll_back_bundle

    typer.echo(escape_unprintable(roll_back_bundle(config).describe()))
