"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Bundle = Annotated[
    Path | None,
    typer.Option("--bundle", help="A bundle directory or zip, or a starter such as grape-nano."),
]
Runtime = Annotated[
    Literal["onnxruntime", "tensorrt"] | None,
    typer.Option("--runtime", help="By default TensorRT where it is installed."),
]
Precision = Annotated[
    Literal["int8", "fp16", "fp32"] | None, typer.Option("--precision", help="The variant to use.")
]
Json = Annotated[bool, typer.Option("--json", help="One JSON object a line.")]
Csv = Annotated[bool, typer.Option("--csv", help="CSV with a header.")]
Method = Annotated[
    Literal["network", "paper"] | None,
    typer.Option(
        help="What finds lesions. 'paper' is K-means and a forest. By default the bundle's."
    ),
]
MetadataPath = Annotated[
    Path | None, typer.Option("--meta", help="A CSV of your own columns, joined by file name.")
]
DEFAULT_CONFIG = Path("sprayer.toml")
ConfigFile = Annotated[Path, typer.Option("--config", help="As `edge init` writes it.")]
Paths = Annotated[
    list[Path], typer.Argument(help="Photos, and directories of photos.", readable=False)
]
Canopy = Annotated[bool, typer.Option("--canopy", help="Whole camera frames, not single leaves.")]
Overlay = Annotated[Path | None, typer.Option(help="A directory for images of the predictions.")]
OutputPath = Annotated[
    Path | None, typer.Option(help="Write the rows to this CSV. An interrupted run resumes.")
]
