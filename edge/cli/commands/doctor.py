"""`edge doctor`."""

from __future__ import annotations

import logging
import os

import typer

from edge.cli import options
from edge.cli.output import escape_unprintable, print_rows


def run_command(
    config: options.ConfigFile = options.DEFAULT_CONFIG, as_json: options.Json = False
) -> None:
    """Check cameras, broker, position, runtime, bundle, field, clock and disk."""
    from edge.config import read_config
    from edge.daemon.doctor import run_checks

    logging.getLogger("edge.feed").setLevel(logging.ERROR)  # the checks report these faults
    logging.getLogger("edge.position").setLevel(logging.ERROR)
    machine_config = read_config(config)  # makes its paths absolute
    os.chdir("/")  # a worker process dies if it cannot enter the working directory
    checks = list(run_checks(machine_config))
    if as_json:
        print_rows((check.to_dict() for check in checks), as_json=True)
    else:
        for check in checks:
            typer.echo(escape_unprintable(f"{check.status:8}{check.name}: {check.result}"))
            if check.fix:
                typer.echo(f"{'':8}fix: {check.fix}")
    raise typer.Exit(int(any(check.status == "failed" for check in checks)))
