"""`edge select`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from edge.cli import options
from edge.cli.output import escape_unprintable
from edge.errors import EdgeError

DEFAULT_FRACTION = 0.1
DEFAULT_FRAME_COUNT = 20


def select(
    source: Annotated[
        Path, typer.Argument(help="A directory of unlabelled photos, a video, or a field log.")
    ],
    count: Annotated[
        int | None, typer.Option(min=1, help="By default a tenth of the photos, or 20 frames.")
    ] = None,
    cluster_count: Annotated[
        int | None,
        typer.Option(
            "--classes",
            min=1,
            help="The number of clusters, as in the paper. By default one for each selected photo.",
        ),
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", help="By default labels.csv among photos, or frames/ for frames."),
    ] = None,
    bundle: options.Bundle = None,
    crop: Annotated[
        Literal["grape", "tomato"], typer.Option(help="A video's crop, if there is no --bundle.")
    ] = "grape",
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Select the photos, or the frames of a video or log, that are most worth labelling."""
    from edge.field.recordings import is_recording

    if is_recording(source):
        from edge.cli.frame_sets import add_proposed_frames

        output_directory = output_path or Path("frames")
        add_proposed_frames(source, output_directory, count or DEFAULT_FRAME_COUNT, bundle, crop)
    else:
        _select_photos(source, count, cluster_count, output_path, bundle, seed)


def _select_photos(
    image_directory: Path,
    count: int | None,
    cluster_count: int | None,
    output_path: Path | None,
    bundle: Path | None,
    seed: int,
) -> None:
    """List all photos in a CSV, with a `selected` column."""
    from itertools import compress

    from edge.datasets.indexing import get_table_relative_name
    from edge.files.tables import write_table
    from edge.inference.model import find_bundle, load_model
    from edge_calibration.few_shot.embedding import embed_unlabelled
    from edge_calibration.few_shot.selection import select_images

    output_path = output_path or image_directory / "labels.csv"
    if not image_directory.is_dir():
        raise EdgeError(f"{image_directory}: expected a directory of photos, a video or a log")
    if any(image_directory.glob("*.sqlite")):
        raise EdgeError(f"{image_directory}: holds field logs; name one of its .sqlite files")
    if output_path.exists():
        raise EdgeError(f"{output_path}: exists already, and may hold labels; choose another --out")
    model = load_model(find_bundle(bundle, "tomato", "photos"), threads=1)
    embedded = embed_unlabelled(model, image_directory)
    paths = list(compress(embedded.paths, embedded.has_leaf))
    leafless = dict.fromkeys(compress(embedded.paths, ~embedded.has_leaf), "no leaf")
    for path, cause in sorted((embedded.errors | leafless).items()):
        typer.echo(escape_unprintable(f"edge: left out {path}: {cause}"), err=True)
    if not paths:
        raise EdgeError(f"{image_directory}: no usable photo of a leaf")
    count = min(count or max(round(DEFAULT_FRACTION * len(paths)), 1), len(paths))
    features = embedded.features[embedded.has_leaf]
    indices, clusters = select_images(features, count, cluster_count or count, seed)
    # Similar photos are adjacent, which makes labelling faster.
    selected = sorted(indices.tolist(), key=lambda index: clusters[index])
    order = [*selected, *sorted(set(range(len(paths))) - set(selected))]
    rows = (
        {
            "file": get_table_relative_name(output_path, paths[index]),
            "label": "",
            "selected": int(rank < count),
        }
        for rank, index in enumerate(order)
    )
    write_table(output_path, rows)
    typer.echo(
        escape_unprintable(f"Picked {count} of {len(paths)} photos. Next: edge label {output_path}")
    )
