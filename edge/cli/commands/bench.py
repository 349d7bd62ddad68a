"""`edge bench`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edge.cli import options
from edge.cli.output import print_rows, print_table

if TYPE_CHECKING:
    from edge.bench.results import BenchResult


def run_command(
    bundle: options.Bundle = None,
    crop: Annotated[
        Literal["grape", "tomato"] | None, typer.Option(help="One starter, instead of both.")
    ] = None,
    runtime: options.Runtime = None,
    precision: options.Precision = None,
    config: Annotated[
        Path | None, typer.Option(help="Your machine's config, for its cameras and sections.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option(help="A video or directory, instead of a drawn row.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="A labelled set, for accuracy beside speed.")
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, help="For each variant. Several minutes show throttling.")
    ] = 2.5,
    daemon: Annotated[
        bool, typer.Option(help="Also time the running daemon, with the config's cameras.")
    ] = True,
    save: Annotated[Path | None, typer.Option(help="Write the results to this file.")] = None,
    compare: Annotated[Path | None, typer.Option(help="A saved file to compare with.")] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Time frame to command on this device, for each variant."""
    from edge.bench import results
    from edge.bench.trials import plan_trials, run_trials

    baselines = results.read_results(compare) if compare else []
    trials = plan_trials(bundle, crop, runtime, precision, config, source, data, seconds)
    measurements = [
        results.compare_with_baseline(result, baselines) for result in run_trials(trials, daemon)
    ]
    if as_json:
        print_rows(
            (result.model_dump(exclude_none=True) for result in measurements), as_json, as_csv
        )
    elif as_csv:
        rows = [result.flatten_fields() for result in measurements]
        keys = dict.fromkeys(key for row in rows for key in row)
        print_rows((keys | row for row in rows), as_csv=True)
    else:
        _print_report(measurements, shows_timeline=seconds >= 30)
    if save:
        results.write_results(save, measurements)


def _print_report(measurements: list[BenchResult], shows_timeline: bool) -> None:
    columns = {
        f"{result.task} {result.precision}": result.flatten_fields() for result in measurements
    }
    metric_names = dict.fromkeys(key for column in columns.values() for key in column)
    print_table(
        {"": metric_name, **{name: column.get(metric_name) for name, column in columns.items()}}
        for metric_name in metric_names
        if metric_name not in ("task", "precision", "version")
    )
    for result in measurements if shows_timeline else []:
        print(f"\n{result.task} {result.precision}, over time:")
        print_table(window.model_dump() for window in result.timeline)
    print()
    for result in measurements:
        if not result.top_speed_kmh and not result.stages_ms["control"]:
            print(f"{result.task} {result.precision}: takes photos only, so no command is timed.")
            continue
        print(
            f"{result.task} {result.precision}: serves {result.cameras} camera(s) at 15 frames a "
            f"second, decoding apart, and driving at up to {result.top_speed_kmh:g} km/h."
        )
