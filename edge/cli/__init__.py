"""The `edge` command. Commands import what they need when called, so that it starts quickly."""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated

import typer

from edge.cli import commands
from edge.errors import EdgeError, configure_logging, create_missing_extra_error

TRAIN_EXTRA = {
    "accelerate",
    "onnx",
    "onnx_ir",
    "onnxscript",
    "platformdirs",
    "safetensors",
    "timm",
    "torch",
    "torchvision",
}


def build_app(command_name: str | None = None) -> typer.Typer:
    # Plain help, since loading Rich to box it would double the time that it takes.
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"max_content_width": 110},
    )
    app.callback()(_declare_global_options)
    for name, command in _load_commands(command_name).items():
        app.command(name)(command)
    return app


def _load_commands(command_name: str | None) -> dict[str, Callable[..., None]]:
    """Import only the command `command_name`, or every command if there is none of that name."""
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    callbacks = {
        name: import_module(f"{commands.__name__}.{name}").run_command
        for name in names
        if command_name not in names or name == command_name
    }
    if command_name not in names:
        from importlib.metadata import entry_points

        callbacks |= {entry.name: entry.load() for entry in entry_points(group="edge.commands")}
    return dict(sorted(callbacks.items()))


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin
    configure_logging()
    command_name = sys.argv[1] if len(sys.argv) > 1 else None
    try:
        build_app(command_name)(prog_name="edge")
    except ModuleNotFoundError as error:
        if error.name not in TRAIN_EXTRA:
            raise
        sys.exit(f"edge: {create_missing_extra_error(f'`edge {command_name}`', 'train')}")
    except EdgeError as error:
        sys.exit(f"edge: {' '.join(str(error).splitlines())}")
    except OSError as error:
        sys.exit(
            f"edge: {error.filename}: {error.strerror}" if error.filename else f"edge: {error}"
        )


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(f"edge {version('edge-sprayer')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Grade mildew, diagnose tomatoes, and tell a sprayer what to apply."""
