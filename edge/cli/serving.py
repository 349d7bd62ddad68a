"""What the commands that open a local page share."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from edge.web.server import PageServer

Port = Annotated[int, typer.Option("--port", min=0, max=65535, help="By default any free one.")]
Browser = Annotated[bool, typer.Option("--browser/--no-browser", help="Open the page.")]


def serve_until_interrupted(server: PageServer, verb: str, open_browser: bool) -> None:
    import webbrowser

    with server, suppress(KeyboardInterrupt):
        print(f"{verb} at {server.url} and stop with Ctrl-C.", flush=True)
        if open_browser:
            webbrowser.open(server.url)
        while True:  # a signal that arrives just before an untimed wait would not end it
            time.sleep(0.2)
