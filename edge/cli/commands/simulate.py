"""`edge simulate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edge.cli import options
from edge.cli.output import print_rows


def run_command(
    config: Annotated[
        Path | None, typer.Option(help="Your machine's config, instead of an example.")
    ] = None,
    job: Annotated[
        str | None, typer.Option(help="A job of the config, for its rates and its field.")
    ] = None,
    example_field: Annotated[
        bool, typer.Option("--example-field", help="Cross an example field with two exclusions.")
    ] = False,
    length_m: Annotated[
        float,
        typer.Option(min=30, max=20_000, help="The row's length; across a field, its maximum."),
    ] = 500,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    out: Annotated[Path | None, typer.Option(help="Draw the first 40 m of each row here.")] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Drive the daemon's control along known rows, with errors and faults, and score it."""
    from edge.config import read_config
    from edge.field.geodata.loading import load_field_maps
    from edge.simulation import plots, scenarios
    from edge.simulation.scoring import score_drive

    if out:
        plots.check_figure_path(out)
    machine_config = read_config(config) if config else scenarios.create_example_machine()
    machine_config.check_job(job)
    field_map = (
        scenarios.create_example_field()
        if example_field
        else load_field_maps(machine_config).get(job)
    )
    drives = scenarios.simulate_scenarios(machine_config.apply_job(job), length_m, seed, field_map)
    rows = [{"scenario": name, **score_drive(drive)} for name, drive in drives.items()]
    print_rows(rows, as_json, as_csv)
    if out:
        plots.save_figure(scenarios.plot_drives(drives), out)
