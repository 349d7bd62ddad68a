"""`edge label`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edge.cli import options, serving
from edge.errors import EdgeError

if TYPE_CHECKING:
    from edge.web.server import PageServer


def run_command(
    source: Annotated[
        Path,
        typer.Argument(help="Images, to edit masks; or a CSV of files, to assign classes."),
    ],
    classes: Annotated[
        str | None,
        typer.Option(help="a,b,c. With a directory, assign these classes in its labels.csv."),
    ] = None,
    kind: Annotated[
        Literal["leaf", "sheet", "canopy"] | None,
        typer.Option(help="What unlabelled images show. By default the model decides for each."),
    ] = None,
    port: serving.Port = 0,
    browser: serving.Browser = True,
    bundle: options.Bundle = None,
) -> None:
    """Edit masks or assign classes on a local page. Every change is saved at once."""
    from edge.datasets import indexing
    from edge.inference.model import find_bundle, load_model
    from edge.web.mask_labelling import MaskLabellingServer

    server: PageServer
    if classes or indexing.is_table(source):
        server = _create_class_server(source, classes or "", port, bundle)
    else:
        # On the CPU, because a CUDA context belongs to one thread and requests use several.
        model = load_model(find_bundle(bundle, "grape", "photos"), "onnxruntime")
        server = MaskLabellingServer(source, model, port, kind)
        if (source / "labels.csv").is_file():
            typer.echo(f"To assign classes instead, run: edge label {source / 'labels.csv'}")
    serving.serve_until_interrupted(server, "Label", browser)


def _create_class_server(source: Path, classes: str, port: int, bundle: Path | None) -> PageServer:
    from edge.datasets import indexing
    from edge.imaging.reader import find_images
    from edge.web.class_labelling import ClassLabellingServer

    table_path = source if indexing.is_table(source) else source / "labels.csv"
    if table_path != source and not table_path.exists():
        image_paths = list(find_images([source])) if source.is_dir() else []
        if not image_paths:
            raise EdgeError(f"{source}: expected a directory of images, or a CSV")
        indexing.write_listing(table_path, [indexing.ClassImage(path, "") for path in image_paths])
    elif table_path != source:
        _report_unlisted_images(source, table_path)
    class_names = [name.strip() for name in classes.split(",") if name.strip()]
    class_names = class_names or _list_bundle_classes(table_path, bundle)
    return ClassLabellingServer(table_path, class_names, port)


def _report_unlisted_images(directory: Path, table_path: Path) -> None:
    from edge.datasets.lookup import ImageFinder
    from edge.files.tables import FILE_COLUMN_NAMES, read_table
    from edge.imaging.reader import find_images

    finder = ImageFinder(directory)
    listed_paths = {
        finder.find_image(row["file"]) for row in read_table(table_path, FILE_COLUMN_NAMES).rows
    }
    if unlisted_paths := sorted(set(find_images([directory])) - listed_paths):
        typer.echo(
            f"edge: {table_path} has no row for {len(unlisted_paths)} images, such as "
            f"{unlisted_paths[0].name!a}; add their rows to label them",
            err=True,
        )


def _list_bundle_classes(table_path: Path, bundle: Path | None) -> list[str]:
    """Offer the tomato starter's classes unless the table names only other diseases."""
    from edge.datasets.indexing import LABEL_COLUMN_NAMES
    from edge.files.tables import FILE_COLUMN_NAMES, normalize_name, read_table
    from edge.inference.model import find_bundle

    class_names = find_bundle(bundle, "tomato").manifest.classes
    labels = {
        normalize_name(row["label"])
        for row in read_table(table_path, FILE_COLUMN_NAMES, LABEL_COLUMN_NAMES).rows
    }
    diseases = labels - {"", "healthy"}
    is_other_crop = diseases and diseases.isdisjoint(map(normalize_name, class_names))
    return [] if is_other_crop and bundle is None else class_names
