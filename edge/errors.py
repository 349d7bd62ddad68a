"""Errors that the user can correct, and logging. Each message is printed as one line."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

MAX_LISTED_NAMES = 20


class EdgeError(Exception):
    """Bad input, or something missing. The message names the cause."""


def configure_logging() -> None:
    """Send edge's log messages to stderr. Call once in each process that a command starts."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("edge").setLevel(logging.INFO)


def create_missing_extra_error(feature: str, extra: str) -> EdgeError:
    return EdgeError(
        f"{feature} needs the '{extra}' extra: in a clone of edge, run "
        f'`{sys.executable} -m pip install ".[{extra}]"`'
    )


def format_name_list(names: Sequence[str], separator: str = ", ") -> str:
    """Join the first MAX_LISTED_NAMES of `names`, and count the rest."""
    listed = separator.join(names[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{listed}, and {omitted_count} more" if omitted_count > 0 else listed


def format_validation_error(error: ValidationError) -> str:
    """Format every validation error in `error` on one line, each after its key."""
    messages = []
    for detail in error.errors():
        key = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"]
        )[1:]
        if detail["type"] == "extra_forbidden":
            messages.append(f"unknown key {key}")
        elif detail["type"] == "missing":
            messages.append(f"{key} is missing")
        else:
            text = detail["msg"].removeprefix("Value error, ")
            messages.append(f"{key}: {text}" if key and not text.startswith(key) else text)
    return "; ".join(messages)
