"""`edge status`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

import typer

from edge.cli import options
from edge.cli.output import print_rows


def run_command(
    config: Annotated[
        Path | None, typer.Option(help="A config to take the broker and its login from.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="By default mqtt://127.0.0.1:1883.")] = None,
    listen_s: Annotated[
        float, typer.Option(min=1, max=60, help="How long to wait for each machine's health.")
    ] = 2.5,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """List every machine on a broker: its version, bundle, job, mode and faults."""
    from edge.cli.commands.sprayer import resolve_endpoint
    from edge.feed import client
    from edge.feed.fleet import collect_fleet_status

    client.log.setLevel(logging.ERROR)  # it would announce retries, and this command makes none
    _, mqtt = resolve_endpoint(config, None, url)
    rows = collect_fleet_status(mqtt, listen_s)
    print_rows(rows, as_json, as_csv)
    if not rows:
        typer.echo("No machine is on this broker, or this login may not read its topics.", err=True)
