"""`edge schemas`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer


def run_command(
    out: Annotated[
        Path | None, typer.Option(help="A directory, to write one file per topic.")
    ] = None,
) -> None:
    """The JSON Schema of every payload of the feed."""
    from edge.feed import messages
    from edge.files.atomic import write_atomically

    if out is None:
        typer.echo(json.dumps(messages.build_json_schemas(), indent=1))
        return
    for topic_suffix, schema in messages.build_json_schemas().items():
        text = json.dumps(schema, indent=1) + "\n"
        write_atomically(out / f"{topic_suffix.replace('/', '-')}.json", text)
