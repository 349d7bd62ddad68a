"""`edge export`. Only a run directory needs torch; building engines needs only TensorRT."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edge.cli.output import print_table
from edge.errors import EdgeError

if TYPE_CHECKING:
    from edge.bundle.reader import Bundle
    from edge_export.external_onnx import ExternalOnnxModel
    from edge_export.source import ExportSource

DEFAULT_BACKBONE_SIZE = 224
RgbValues = tuple[float, float, float]


def export(
    model_path: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL", help="A run directory, an ONNX file, a bundle, or timm:NAME."
        ),
    ],
    output_path: Annotated[
        Path | None, typer.Option("--out", help="The new bundle: a directory, or a .zip.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="Your photos or frames, to fit INT8 on. Labels are optional."),
    ] = None,
    target: Annotated[
        Literal["onnx", "tensorrt"],
        typer.Option("--format", help="'tensorrt' also builds the engines for this GPU."),
    ] = "onnx",
    cameras: Annotated[int, typer.Option(min=1, max=4, help="The engines' batch size.")] = 1,
    compact: Annotated[
        bool, typer.Option("--compact", help="Store a transformer's weights once, in 8 bits.")
    ] = False,
    second_stage: Annotated[
        str | None,
        typer.Option(
            metavar="BUNDLE", help="A bundle to embed for crops and photos, or 'none' for no stage."
        ),
    ] = None,
    crop: Annotated[str | None, typer.Option(help="The bundle's crop, such as apple.")] = None,
    classes: Annotated[str, typer.Option(help="An ONNX classifier's classes: a,b,c.")] = "",
    channels: Annotated[
        str, typer.Option(help="An ONNX segmenter's channels: background,leaf,lesion:rust.")
    ] = "",
    mean: Annotated[
        RgbValues | None, typer.Option(help="An ONNX model's RGB mean. By default ImageNet's.")
    ] = None,
    std: Annotated[RgbValues | None, typer.Option(help="Its RGB standard deviation.")] = None,
    size: Annotated[
        tuple[int, int] | None, typer.Option(help="Height and width, for ONNX or timm.")
    ] = None,
) -> None:
    """Make a bundle with FP32, FP16 and INT8 variants, or build a bundle's TensorRT engines."""
    if output_path is None and (target == "onnx" or second_stage):
        raise EdgeError("give --out for the new bundle")
    bundle_path = _find_bundle_path(model_path)
    if output_path and bundle_path and second_stage and not (data or compact or crop):
        _copy_with_second_stage(bundle_path, second_stage, output_path)
    elif output_path is not None:
        from edge.bundle.writer import check_output_unused
        from edge_export import pipeline
        from edge_export.external_onnx import ExternalOnnxModel

        check_output_unused(output_path)
        options = ExternalOnnxModel(
            model_path, mean, std, _split_names(classes), _split_names(channels), size, crop
        )
        source = _apply_options(_load_source(options), data, compact, crop)
        if second_stage:
            source = replace(source, second_stage=_open_second_stage(second_stage))
        manifest = pipeline.export_bundle(source, output_path)
        print_table(
            {"variant": variant.file, "set": name, **metrics}
            for variant in manifest.variants
            for name, metrics in variant.accuracy.items()
        )
    if output_path is not None:
        typer.echo(f"Wrote {output_path}.")
    if target == "tensorrt":
        _build_engines(output_path or model_path, cameras)


def _find_bundle_path(model_path: Path) -> Path | None:
    """Return the path of the bundle that `model_path` names, or None for another kind of model."""
    from edge.bundle.manifest import MANIFEST_FILE
    from edge.bundle.starters import resolve_bundle_path

    # A run directory may have a starter's name.
    path = model_path if model_path.exists() else resolve_bundle_path(model_path)
    return path if path.suffix.lower() == ".zip" or (path / MANIFEST_FILE).exists() else None


def _open_second_stage(name: str) -> Bundle | None:
    from edge.bundle.reader import open_bundle

    return None if name == "none" else open_bundle(Path(name))


def _copy_with_second_stage(bundle_path: Path, second_stage: str, output_path: Path) -> None:
    """Needs no ONNX library, since the graphs are copied as they are."""
    from edge.bundle.reader import open_bundle
    from edge.bundle.writer import replace_second_stage, save_bundle

    parent = open_bundle(bundle_path)
    save_bundle(replace_second_stage(output_path, parent, _open_second_stage(second_stage)))


def _load_source(options: ExternalOnnxModel) -> ExportSource:
    from edge.bundle.reader import open_bundle
    from edge_export.external_onnx import create_onnx_source
    from edge_export.source import create_bundle_source

    path = options.path
    if path.suffix.lower() == ".onnx":
        return create_onnx_source(options)
    if bundle_path := _find_bundle_path(path):
        return create_bundle_source(open_bundle(bundle_path))

    from edge_training import export_sources

    if str(path).startswith("timm:"):
        image_size = options.size[0] if options.size else DEFAULT_BACKBONE_SIZE
        return export_sources.load_backbone_source(str(path).removeprefix("timm:"), image_size)
    return export_sources.load_run_source(path)


def _apply_options(
    source: ExportSource, data: Path | None, compact: bool, crop: str | None
) -> ExportSource:
    """Fit INT8 on `data`, and check parity on its labels if the model is new and has no others."""
    from edge.datasets.indexing import find_splits, is_labelled

    manifest = source.manifest.copy_with(crop=crop or source.manifest.crop)
    source = replace(source, manifest=manifest, compact=source.compact or compact)
    if data is None:
        if source.parent:
            raise EdgeError(f"{source.parent.path}: give --data with photos to refit INT8 on")
        return source
    splits = find_splits(data)
    training_directory = splits.get("train") or splits.get("val") or data
    if splits and training_directory == data:
        raise EdgeError(f"{data}: has only a test split, which no model may be fitted on")
    source = replace(source, calibration=[training_directory])
    validation_directory = splits.get("val", training_directory)
    can_predict = manifest.classes or manifest.task == "segmentation"
    if (
        source.validation
        or source.parent
        or not (can_predict and is_labelled(validation_directory))
    ):
        return source
    name = f"{data.resolve().name}/{validation_directory.name}"
    return replace(source, validation={name: validation_directory})


def _build_engines(bundle_path: Path, camera_count: int) -> None:
    from edge.bundle.reader import open_bundle
    from edge.config.services import Inference
    from edge.inference.model import load_model
    from edge.perception.refinement import load_second_stage

    bundle = open_bundle(bundle_path)
    model = load_model(bundle, "tensorrt", batch=camera_count)
    for input_size in model.manifest.inputs.sizes:
        model.network(input_size)
    typer.echo(f"The {model.precision} engines are built, checked and cached.")
    if stage_model := load_second_stage(bundle, Inference(runtime="tensorrt")):
        typer.echo(f"So is the second stage's {stage_model.precision} engine.")


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
