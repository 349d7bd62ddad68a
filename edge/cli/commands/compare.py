"""`edge compare`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edge.cli import options
from edge.cli.commands.evaluate import CanopyMasks, Split
from edge.cli.output import escape_unprintable, print_rows, print_table
from edge.errors import EdgeError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from edge.bundle.reader import Bundle
    from edge.evaluation.comparison import DatasetComparison
    from edge.field.bundle_comparison import DriveComparison
    from edge.files.tables import Row

MAX_LISTED_ROWS = 10
VERDICTS = {
    "better": "the new bundle is better",
    "worse": "the new bundle is worse",
    "mixed": "mixed; the new bundle is better on some figures and worse on others",
    "no_clear_difference": "no clear difference",
    "not_held_out": "none, since a bundle was trained on all of these photos; compare on others",
}


def run_command(
    old: Annotated[Path, typer.Argument(help="A bundle, or a starter's name.")],
    new: Annotated[Path, typer.Argument(help="The bundle that would replace it.")],
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA_OR_LOG",
            help="A labelled set, as for `edge evaluate`, or a field log with video.",
        ),
    ],
    split: Split = None,
    canopy: CanopyMasks = False,
    meta: Annotated[
        Path | None, typer.Option(help="A CSV whose `group` column ties photos together.")
    ] = None,
    plots: Annotated[
        Path | None, typer.Option(help="A directory for pictures of the better and worse photos.")
    ] = None,
    base_l_ha: Annotated[
        float | None, typer.Option(help="For a log: instead of the run's base rate.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Report whether a new bundle is better than an old one, on labelled photos or a drive."""
    names = {"old": str(old), "new": str(new), "data": str(data)}
    if data.suffix.lower() == ".sqlite":
        from edge.field.bundle_comparison import compare_on_log
        from edge.field.recorded import open_log

        if split or canopy or meta or plots:
            raise EdgeError("--split, --canopy, --meta and --plots are for labelled sets, not logs")
        with open_log(data) as log:
            rates = {} if base_l_ha is None else {"base_l_ha": base_l_ha}
            drive = compare_on_log(old, new, log, rates)
        if as_json:
            print_rows([{**names, **drive.serialize()}], as_json=True)
        else:
            _print_drive_comparison(drive)
        return
    from edge.evaluation.comparison import compare_on_dataset
    from edge.evaluation.measure import find_split_directory
    from edge.evaluation.scores import has_scores
    from edge.inference.model import load_model

    if base_l_ha is not None:
        raise EdgeError(f"--base-l-ha is for a field log (.sqlite), and {data} is none")
    if data.is_dir() and any(data.glob("*.sqlite")):
        raise EdgeError(f"{data}: holds field logs; give one .sqlite file")
    source = find_split_directory(data, split)
    meta = meta or (data if has_scores(data) else None)
    old_model, new_model = (load_model(bundle, threads=1) for bundle in _choose_stages(old, new))
    comparison = compare_on_dataset(old_model, new_model, source, split, canopy, meta)
    if as_json:
        print_rows([{**names, "data": str(source), **comparison.serialize()}], as_json=True)
    else:
        _print_dataset_comparison(comparison, source)
    if plots:
        _save_galleries(comparison, plots)
    for error in comparison.unreadable:
        typer.echo(escape_unprintable(f"edge: {error}"), err=True)
    raise typer.Exit(int(bool(comparison.unreadable)))


def _choose_stages(old_path: Path, new_path: Path) -> list[Bundle]:
    """Return the stages that photo commands use, or the first stages if only those differ."""
    from edge.bundle.reader import open_bundle

    old, new = (open_bundle(path) for path in (old_path, new_path))
    if old.manifest.second_stage == new.manifest.second_stage:
        return [old, new]
    for path, bundle in ((old_path, old), (new_path, new)):
        if bundle.embedded_stage:
            typer.echo(
                escape_unprintable(f"edge: {path} is measured by its second stage"), err=True
            )
    return [bundle.embedded_stage or bundle for bundle in (old, new)]


def _print_dataset_comparison(comparison: DatasetComparison, source: Path) -> None:
    from edge.cli.metric_output import format_estimate

    typer.echo(
        escape_unprintable(f"{comparison.image_count} photos of {source}. * decides the verdict.")
    )
    print_table(
        {
            "figure": f"{metric.name} *" if metric.is_decisive else metric.name,
            "old": metric.old,
            "new": metric.new,
            "new less old (95% interval)": format_estimate(
                metric.new - metric.old, metric.interval
            ),
            "change": metric.change,
        }
        for metric in comparison.metrics
    )
    has_sheets = any(change.leaf > 1 for change in (*comparison.better, *comparison.worse))
    for direction, changes in (("better", comparison.better), ("worse", comparison.worse)):
        rows = [
            {**change.serialize(), "leaf": change.leaf if has_sheets else None}
            for change in changes
        ]
        _print_largest(f"Photos that got {direction}", rows)
    typer.echo()
    if comparison.training_image_count and comparison.verdict != "not_held_out":
        count = comparison.training_image_count
        typer.echo(f"{count} more photos are left out, since a bundle was trained on them.")
    typer.echo(f"Verdict: {VERDICTS[comparison.verdict]}.")


def _print_drive_comparison(drive: DriveComparison) -> None:
    typer.echo(f"Over {drive.distance_m:g} m: {drive.old_l:g} L old, {drive.new_l:g} L new.")
    print_table(section.serialize() for section in drive.sections)
    frames = sorted(drive.disagreements, key=lambda frame: -frame.differing_pct)
    rows = [frame.serialize() for frame in frames]
    _print_largest(f"Frames, of {drive.frame_count}, where the bundles disagree", rows)
    typer.echo()
    if drive.frames_missing:
        typer.echo(f"{drive.frames_missing} more frames are not in the video.")
    if drive.first_stages_only:
        typer.echo(
            "Only the first stages are compared: a second stage that did not drive has no logged "
            "verdicts, and the video lacks the full-resolution frames to compute them."
        )
    if not drive.differing_m:
        typer.echo("Verdict: both bundles command the same rates.")
        return
    newly_dry_m = sum(section.newly_dry_m for section in drive.sections)
    typer.echo(
        f"Verdict: the rates differ on {drive.differing_m:g} m, and the new bundle leaves "
        f"{newly_dry_m:g} section metres dry that the old one sprays. A log has no labels: "
        "see which is right with `edge review`."
    )


def _print_largest(title: str, rows: Sequence[Row]) -> None:
    is_truncated = len(rows) > MAX_LISTED_ROWS
    note = f" The {MAX_LISTED_ROWS} largest follow; --json lists all." if is_truncated else ""
    typer.echo(f"\n{title}: {len(rows)}.{note}")
    print_table(rows[:MAX_LISTED_ROWS])


def _save_galleries(comparison: DatasetComparison, directory: Path) -> None:
    from edge.evaluation.plots import MAX_ERROR_IMAGES, plot_gallery

    directory.mkdir(parents=True, exist_ok=True)
    for name, changes in (("better", comparison.better), ("worse", comparison.worse)):
        images = []
        for change in changes[:MAX_ERROR_IMAGES]:
            heading = change.metric if change.truth is None else f"is {change.truth}"
            images.append((Path(change.path), f"{heading}\nold {change.old}, new {change.new}"))
        plot_gallery(images).savefig(directory / f"{name}.png")
        typer.echo(escape_unprintable(f"Picture: {directory / name}.png"), err=True)
