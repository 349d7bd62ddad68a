"""`edge convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from edge.cli import options


def run_command(
    source: Annotated[
        Path, typer.Argument(help="Images, with masks in any format that edge reads, or with none.")
    ],
    output_format: Annotated[
        Literal["coco", "labelme", "yolo", "masks"], typer.Option("--to", help="The format.")
    ],
    output_directory: Annotated[Path, typer.Option("--out", help="A new directory.")],
    predict: Annotated[
        bool,
        typer.Option(
            "--predict", help="Write the model's masks. Implied by --bundle, and by no labels."
        ),
    ] = False,
    kind: Annotated[
        Literal["leaf", "sheet", "canopy"] | None,
        typer.Option("--kind", help="What the images show, where no label states it."),
    ] = None,
    tolerance_px: Annotated[
        float,
        typer.Option(
            "--simplify", min=0, max=100, help="Use fewer vertices, within this many pixels."
        ),
    ] = 0.0,
    bundle: options.Bundle = None,
) -> None:
    """Write labels or predictions as COCO, LabelMe, YOLO or PNG masks."""
    from edge.cli.output import escape_unprintable
    from edge.inference.model import find_bundle, load_model
    from edge.perception.segmentation.conversion import convert_set, has_mask_labels

    model = None
    if not has_mask_labels(source) or predict or bundle:
        model = load_model(find_bundle(bundle, "grape", "photos"))
    result = convert_set(source, output_format, output_directory, model, kind, tolerance_px)
    for error in result.errors:
        typer.echo(escape_unprintable(f"edge: skipped {error}"), err=True)
    content = f"predictions of {model.manifest.name}" if model else "labels"
    typer.echo(
        escape_unprintable(
            f"Wrote the {content} for {result.image_count} images to {output_directory}."
        )
    )
    raise typer.Exit(int(bool(result.errors)))
