"""`edge map`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from edge.cli import options
from edge.cli.output import escape_unprintable, print_rows
from edge.errors import EdgeError


def run_command(
    logs: Annotated[list[Path], typer.Argument(help="Field logs, or directories to search.")],
    out: Annotated[Path, typer.Option(help="The directory to write to.")],
    cell_m: Annotated[
        float,
        typer.Option(min=0.5, max=50, help="A stretch's length, and the prescription's grid."),
    ] = 2.0,
    config: Annotated[
        Path | None, typer.Option(help="Its rates make the prescription, instead of the runs' own.")
    ] = None,
    operator: Annotated[
        str | None, typer.Option(help="For the record of runs whose config and job name none.")
    ] = None,
    weather: Annotated[
        list[str] | None, typer.Option(help="For the record: TEXT, or DATE=TEXT for each date.")
    ] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Write a report, GIS files and an ISOXML prescription, and print the spray record."""
    from edge.config import read_config
    from edge.field.maps.writing import write_maps

    rates = read_config(config).rates if config else None
    if config and not rates:
        raise EdgeError(f"{config}: has no [rates]")
    record, files = write_maps(
        logs, out, cell_m, rates, operator=operator, weather=_parse_weather(weather or [])
    )
    print_rows(record, as_json, as_csv)
    for path in files:
        typer.echo(escape_unprintable(f"Wrote {path}"), err=True)
    if not any(path.suffix == ".XML" for path in files):
        typer.echo("GIS files need GNSS fixes. A prescription needs those, and rates.", err=True)


def _parse_weather(values: list[str]) -> str | dict[str, str]:
    matches = [re.fullmatch(r"(\d{4}-\d\d-\d\d)=(.*)", value, re.DOTALL) for value in values]
    if matches == [None]:
        return values[0]
    if None in matches:
        raise EdgeError("give --weather once as TEXT, or for each date as YYYY-MM-DD=TEXT")
    return {match[1]: match[2] for match in matches if match}
