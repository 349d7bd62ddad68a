"""The operator's mode and job, kept across restarts."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from edge.config import Config
from edge.control.events import Mode
from edge.files.atomic import write_atomically
from edge.files.toml import StrictModel

FORMAT_VERSION = 2  # version 1 has no job


@dataclass(frozen=True)
class OperatorState:
    mode: Mode
    job: str | None = None
    off_cause: str | None = None  # why a run starts off although the operator did not choose so


class _StoredState(StrictModel):
    version: Literal[1, 2] = 2
    mode: Mode
    job: str | None = None


class OperatorStateStore:
    """Holds the state of a running daemon, and saves every change.

    Args:
        job: Replaces the saved job. Raises EdgeError if `config` has no such job.
    """

    def __init__(self, config: Config, job: str | None = None) -> None:
        self._config = config
        self.state = load_operator_state(config)
        self.error: str | None = None  # while the state on disk is not the current one
        config.check_job(job)
        if job is not None:
            self.update_state(replace(self.state, job=job))

    def update_state(self, state: OperatorState) -> None:
        if state != self.state:
            self.state = state
            self._save_state()

    def retry_save(self) -> None:
        if self.error:
            self._save_state()

    def _save_state(self) -> None:
        try:
            save_operator_state(self._config, self.state)
        except OSError as error:
            self.error = f"the mode cannot be saved ({error}); check the mode after a restart"
        else:
            self.error = None


def load_operator_state(config: Config) -> OperatorState:
    """Return the saved state, or OFF if the operator's last choice may have been lost."""
    path = _get_state_path(config)
    try:
        stored = _StoredState.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return OperatorState("auto")
    except (OSError, ValidationError):
        return OperatorState("off", off_cause="the last mode could not be read from the disk")
    if stored.job and not config.get_job(stored.job):  # its rates may not be the config's own
        return OperatorState("off", off_cause=f"the job {stored.job!r} is no longer in the config")
    if stored.mode != "off" and not os.access(path, os.W_OK):
        return OperatorState("off", stored.job, "the disk is read-only, so OFF could not be saved")
    return OperatorState(stored.mode, stored.job)


def save_operator_state(config: Config, state: OperatorState) -> None:
    """Save `state`, even on a full disk where possible."""
    path = _get_state_path(config)
    fields = {"version": FORMAT_VERSION, "mode": state.mode, "job": state.job}
    content = json.dumps(fields).encode()
    try:
        write_atomically(path, content)
    except OSError:
        _overwrite_in_place(path, content)


def _overwrite_in_place(path: Path, content: bytes) -> None:
    """Reuse the file's disk block. An empty or torn file needs no space, and loads as OFF."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.ftruncate(descriptor, os.write(descriptor, content))
        os.fsync(descriptor)
    except OSError:
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.fsync(descriptor)
        raise
    finally:
        os.close(descriptor)


def _get_state_path(config: Config) -> Path:
    return config.log_dir / f"{config.device}.mode.json"
