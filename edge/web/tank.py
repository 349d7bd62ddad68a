"""The litres left in the tank, kept across restarts."""

from __future__ import annotations

from contextlib import suppress
from typing import Literal

from pydantic import Field, ValidationError

from edge.config import Config
from edge.files.atomic import write_atomically
from edge.files.toml import StrictModel

SAVE_STEP_L = 1.0


class _TankRecord(StrictModel):
    """The level at the moment when the run `run` had used `used_l`."""

    version: Literal[1] = 1
    level_l: float = Field(ge=0)
    run: str
    used_l: float = Field(ge=0)


class TankLevelTracker:
    """The level is unknown until the driver has entered a fill."""

    def __init__(self, config: Config, run: str) -> None:
        self._path = config.log_dir / f"{config.device}.tank.json"
        self._run = run
        self._record: _TankRecord | None = None
        with suppress(OSError, ValidationError):
            self._record = _TankRecord.model_validate_json(self._path.read_bytes())

    def get_level_l(self, used_l: float) -> float | None:
        """Return the level once this run has used `used_l`."""
        if self._record is None:
            return None
        counted_l = self._record.used_l if self._record.run == self._run else 0.0
        return max(self._record.level_l - (used_l - counted_l), 0.0)

    def set_level(self, level_l: float, used_l: float) -> None:
        self._record = _TankRecord(level_l=level_l, run=self._run, used_l=used_l)
        with suppress(OSError):  # the daemon alerts about a disk that fails
            write_atomically(self._path, self._record.model_dump_json())

    def save_level(self, used_l: float) -> None:
        """Store the level if it has fallen by SAVE_STEP_L."""
        level_l = self.get_level_l(used_l)
        if self._record and level_l is not None and self._record.level_l - level_l >= SAVE_STEP_L:
            self.set_level(level_l, used_l)
