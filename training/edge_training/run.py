"""A run directory: settings, a checkpoint to resume, and the best weights. Nothing is pickled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from edge.errors import EdgeError, format_validation_error
from edge.files.atomic import replace_atomically, write_atomically
from edge.files.toml import StrictModel
from edge.synthetic.rows import DRAWN_ROWS
from edge_training.recipe import ImageSet, Recipe


class RunSettings(StrictModel):
    version: Literal[1, 2] = 2  # version 1 holds a recipe of version 1
    recipe: Recipe
    data: Path
    classes: list[str]

    def get_set_name(self, image_set: ImageSet) -> str:
        return DRAWN_ROWS if image_set.kind == "drawn" else (self.data / image_set.path).name


@dataclass(frozen=True)
class RunDirectory:
    directory: Path

    @property
    def settings_path(self) -> Path:
        return self.directory / "settings.json"

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / "checkpoint.safetensors"

    @property
    def best_weights_path(self) -> Path:
        return self.directory / "best.safetensors"

    @property
    def curves_path(self) -> Path:
        return self.directory / "curves.csv"

    def get_listing_path(self, set_index: int) -> Path:
        """Return the CSV of validation images for the recipe's set at `set_index`."""
        return self.directory / f"val-{set_index}.csv"

    def read_settings(self) -> RunSettings:
        try:
            return RunSettings.model_validate_json(self.settings_path.read_bytes())
        except OSError as error:
            raise EdgeError(
                f"{self.directory}: not a run of `edge train`: no settings.json"
            ) from error
        except ValidationError as error:
            raise EdgeError(f"{self.settings_path}: {format_validation_error(error)}") from error

    def write_settings(self, settings: RunSettings) -> bool:
        """Start a new run and return True, or confirm that the directory holds this same run."""
        if not self.checkpoint_path.exists():
            self.delete_weights()
            write_atomically(self.settings_path, settings.model_dump_json(indent=2))
            return True
        if self.read_settings().model_copy(update={"version": settings.version}) != settings:
            raise EdgeError(
                f"{self.directory}: holds a run with other settings; choose a new --out"
            )
        return False

    def delete_weights(self) -> None:
        self.checkpoint_path.unlink(missing_ok=True)
        self.best_weights_path.unlink(missing_ok=True)

    def save_checkpoint(
        self, step: int, parts: Mapping[str, nn.Module], optimizer: torch.optim.Optimizer
    ) -> None:
        tensors = {"step": torch.tensor(step)}
        for part_name, part in parts.items():
            tensors |= {f"{part_name}/{key}": value for key, value in part.state_dict().items()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{key}": value for key, value in state.items()}
        _write_tensors(self.checkpoint_path, tensors)

    def load_checkpoint(
        self, parts: Mapping[str, nn.Module], optimizer: torch.optim.Optimizer | None = None
    ) -> int:
        """Load every one of `parts`, and return the completed steps, or 0 with no checkpoint."""
        if not self.checkpoint_path.exists():
            return 0
        tensors = _read_tensors(self.checkpoint_path)
        for name, part in parts.items():
            load_weights(
                part, _select_prefix(f"{name}/", tensors), f"{self.checkpoint_path}: {name}"
            )
        if optimizer is not None:
            parameters = [
                parameter for group in optimizer.param_groups for parameter in group["params"]
            ]
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in _select_prefix("optimiser/", tensors).items():
                index, name = key.split("/")
                # The multi-tensor kernels need each moment in its parameter's memory format.
                template = parameters[int(index)] if value.ndim else value
                state.setdefault(int(index), {})[name] = torch.empty_like(template).copy_(value)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return int(tensors["step"])

    def save_best_weights(self, network: nn.Module) -> None:
        _write_tensors(self.best_weights_path, network.state_dict())

    def load_best_weights(self, network: nn.Module) -> None:
        """Load the weights of the best validation check, or the latest if there was none."""
        if self.best_weights_path.exists():
            load_weights(
                network, _read_tensors(self.best_weights_path), str(self.best_weights_path)
            )
        elif not self.load_checkpoint({"network": network}):
            raise EdgeError(f"{self.directory}: has no checkpoint yet")


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], source_name: str) -> None:
    """Load `tensors`, which must match `module` exactly."""
    for key, expected in module.state_dict().items():
        if key not in tensors:
            raise EdgeError(f"{source_name}: the tensor {key} is missing")
        if tensors[key].shape != expected.shape:
            raise EdgeError(
                f"{source_name}: the tensor {key} has shape {list(tensors[key].shape)}, "
                f"expected {list(expected.shape)}"
            )
    if unexpected_keys := module.load_state_dict(tensors, strict=False).unexpected_keys:
        raise EdgeError(f"{source_name}: the network has no tensor {unexpected_keys[0]}")


def _write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with replace_atomically(path) as temporary_path:
        save_file({key: value.contiguous() for key, value in tensors.items()}, temporary_path)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise EdgeError(f"{path}: damaged ({error})") from error


def _select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)
    }
