"""`edge init`."""

from __future__ import annotations

import json
from pathlib import Path
from string import Template
from typing import Annotated, Literal

import typer

from edge.cli import options
from edge.errors import EdgeError

OWNER_ONLY_MODE = 0o600


def run_command(
    path: Annotated[Path, typer.Argument(help="Where to write it.")] = options.DEFAULT_CONFIG,
    crop: Annotated[Literal["grape", "tomato"], typer.Option()] = "grape",
    source: Annotated[
        str, typer.Option(help="A device, csi://0, rtsp://…, a video or a directory.")
    ] = "/dev/video0",
) -> None:
    """Write a config that observes and never commands, for you to fill in."""
    from edge.config import check_source, is_live
    from edge.files.atomic import write_atomically

    if path.exists():
        raise EdgeError(f"{path}: exists already, and is left as it is")
    try:
        check_source(source)
    except ValueError as error:
        raise EdgeError(f"--source {error}") from None
    # Cameras take a password before the host, in the query, or in the path.
    may_hold_password = "://" in source and not source.startswith("csi://")
    if not is_live(source):
        source = str(Path(source).resolve())
    template = Template(Path(__file__).with_name("sprayer.toml").read_text(encoding="utf-8"))
    quoted_source = json.dumps(source, ensure_ascii=False)  # a JSON string is a TOML string
    content = template.substitute(crop=crop, source=quoted_source)
    write_atomically(path, content, OWNER_ONLY_MODE if may_hold_password else None)
    access = ", readable only by you" if may_hold_password else ""
    typer.echo(f"Wrote {path}{access}. Fill in your machine, then: edge run --config {path}")
