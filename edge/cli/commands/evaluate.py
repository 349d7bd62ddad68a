"""`edge evaluate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edge.cli import options
from edge.cli.output import escape_unprintable, print_rows

if TYPE_CHECKING:
    from edge.bundle.manifest import Manifest

Split = Annotated[
    Literal["train", "val", "test"] | None,
    typer.Option("--split", help="By default 'test', if the set has splits."),
]
CanopyMasks = Annotated[
    bool, typer.Option("--canopy", help="The masks show whole frames with lesions, not leaves.")
]


def run_command(
    data: Annotated[
        Path,
        typer.Argument(
            help="Class directories; masks as PNG, LabelMe, COCO or from `edge label`; "
            "or a CSV of labels or scores."
        ),
    ],
    split: Split = None,
    canopy: CanopyMasks = False,
    method: options.Method = None,
    meta: options.MetadataPath = None,
    by: Annotated[str | None, typer.Option(help="Columns of --meta to report by, too.")] = None,
    plots: Annotated[
        Path | None, typer.Option(help="A directory for the confusion matrix and other plots.")
    ] = None,
    bundles: Annotated[
        list[Path] | None,
        typer.Option("--bundle", help="Instead of the starter. Repeat it to measure several."),
    ] = None,
    runtime: options.Runtime = None,
    precision: options.Precision = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Measure bundles on a labelled set, with 95% intervals."""
    from edge.bundle.manifest import TRAINING_IMAGES_FILE
    from edge.cli import metric_output
    from edge.evaluation.measure import EvaluationSet, find_split_directory
    from edge.evaluation.scores import has_scores
    from edge.inference.model import load_photo_model
    from edge.perception.provenance import get_provenance
    from edge.perception.segmentation.scale import GBT

    source = find_split_directory(data, split)
    labelled_set = EvaluationSet(source, split, canopy)
    meta = meta or (data if has_scores(data) else None)
    paths: list[Path | None] = [*bundles] if bundles else [labelled_set.default_bundle]
    models = [
        load_photo_model(path, labelled_set.crop, runtime, precision, threads=1) for path in paths
    ]
    rows = []
    errors: dict[str, None] = {}
    for index, model in enumerate(models):
        name = str(paths[index]) if bundles else model.manifest.name
        report = labelled_set.measure_model(model, method)
        parts = metric_output.split_report(report, meta, by)
        context = {"data": str(source), "runtime": model.runtime, "precision": model.precision}
        if as_json or as_csv:
            serialized = metric_output.serialize_parts(context, parts, as_csv)
            provenance = get_provenance(model, GBT if "exact_grade_pct" in report.figures else None)
            rows += [{**row, **provenance} for row in serialized]
        else:
            heading = escape_unprintable(f"{name} on {', '.join(context.values())}")
            typer.echo(("\n" if index else "") + f"{heading}. 95% intervals are in brackets.")
            metric_output.print_metric_table(parts)
            if report.classes:
                typer.echo()
                metric_output.print_confusion_matrix(report)
        metric_output.warn_of_training_images(name, report)
        has_fingerprints = TRAINING_IMAGES_FILE in model.manifest.files
        if not has_fingerprints and _is_training_split(model.manifest, source):
            typer.echo(
                escape_unprintable(f"edge: {name} was trained on a set of this name"), err=True
            )
        if plots:
            from edge.evaluation.plots import save_figures

            directory = plots / str(index + 1) if len(models) > 1 else plots
            for path in save_figures([report], directory):
                typer.echo(escape_unprintable(f"Picture: {path}"), err=True)
        errors |= dict.fromkeys(report.unreadable)
    if rows:
        columns = dict.fromkeys(key for row in rows for key in row) if as_csv else {}
        print_rows((columns | row for row in rows), as_json, as_csv)
    for error in errors:
        typer.echo(escape_unprintable(f"edge: {error}"), err=True)
    raise typer.Exit(int(bool(errors)))


def _is_training_split(manifest: Manifest, source: Path) -> bool:
    """Match by name, which is all that bundles of 0.1.0 and 0.2.0 record of their training data."""
    directory = source.resolve()
    name = directory.parent.name if directory.name.lower() == "train" else directory.name
    return name in {training_set.name for training_set in manifest.training_data}
