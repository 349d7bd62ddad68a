"""The options that `grade` and `diagnose` share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edge.cli import options

if TYPE_CHECKING:
    from edge.inference.model import Model
    from edge.perception.runner import JobRunner


@dataclass(frozen=True)
class PhotoOptions:
    paths: Annotated[
        list[Path],
        typer.Argument(
            help="Photos, directories of photos, videos and field logs.", readable=False
        ),
    ]
    canopy: options.Canopy = False
    every_s: Annotated[
        float,
        typer.Option("--every-s", min=0, help="The minimum time between frames of a video or log."),
    ] = 0.0
    overlay: options.Overlay = None
    out: options.OutputPath = None
    meta: options.MetadataPath = None
    group_columns: Annotated[
        str | None, typer.Option("--by", help="Columns of --meta to summarise by: treatment,plot.")
    ] = None
    figure_path: Annotated[Path, typer.Option("--plot", help="Where --by draws its figure.")] = (
        Path("edge-summary.png")
    )
    bundle: options.Bundle = None
    runtime: options.Runtime = None
    precision: options.Precision = None
    as_json: options.Json = False
    as_csv: options.Csv = False

    def load_model(self, crop: str) -> Model:
        from edge.field.media import load_model_for_media

        return load_model_for_media(
            self.paths, self.bundle, crop, self.canopy, self.runtime, self.precision
        )

    def run_batch(self, runner: JobRunner, settings: object) -> None:
        """Process the paths. `settings` holds the other inputs that affect the rows."""
        from edge.cli.batch import BatchOptions, BatchProcessor

        batch_options = BatchOptions(
            paths=self.paths,
            every_s=self.every_s,
            overlay_directory=self.overlay,
            output_path=self.out,
            metadata_path=self.meta,
            group_columns=self.group_columns,
            figure_path=self.figure_path,
            as_json=self.as_json,
            as_csv=self.as_csv,
        )
        BatchProcessor(runner, batch_options, settings).run()


def add_photo_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the fields of `command`'s first parameter, a PhotoOptions, as its own options."""
    shared_parameters = signature(PhotoOptions, eval_str=True).parameters
    _, *command_parameters = signature(command, eval_str=True).parameters.values()
    paths, canopy, *other_parameters = shared_parameters.values()

    def run_command(**arguments: Any) -> None:
        command(
            PhotoOptions(**{name: arguments.pop(name) for name in shared_parameters}), **arguments
        )

    run_command.__doc__ = command.__doc__
    run_command.__signature__ = Signature([paths, canopy, *command_parameters, *other_parameters])  # type: ignore[attr-defined]
    return run_command
