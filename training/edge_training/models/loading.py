"""A trained network, from a run or from a bundle."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from edge.bundle.manifest import Manifest
from edge.bundle.reader import Bundle, open_bundle
from edge.errors import EdgeError, format_validation_error
from edge.files.tables import normalize_name
from edge_export.probe_images import draw_probe_images
from edge_export.restore import restore_weights
from edge_training.models.backbones import TransformerBackbone
from edge_training.models.factory import create_model
from edge_training.recipe import NetworkSettings
from edge_training.run import RunDirectory, load_weights

# The tensors that have one row for each class.
CLASS_ROW_KEYS = {"head.weight", "head.bias", "companion.head.weight", "companion.head.bias"}


@dataclass(frozen=True)
class TrainedNetwork:
    settings: NetworkSettings
    classes: list[str]  # or, for segmentation, the mask's channels
    load_weights: Callable[[Any], None]

    @cached_property
    def network(self) -> Any:
        """Created on first use, since most callers need only `settings` and `classes`."""
        network = create_model(self.settings, len(self.classes), pretrained=False)
        self.load_weights(network)
        return network


def load_trained_network(source: Path) -> TrainedNetwork:
    """Load a run directory, a bundle's first stage, or a starter by its name."""
    run = RunDirectory(source)
    if not run.settings_path.exists():
        return _load_bundle_network(open_bundle(source))
    settings = run.read_settings()
    network_keys = settings.recipe.model_dump(include=set(NetworkSettings.model_fields))
    network_settings = NetworkSettings.model_validate(network_keys)
    return TrainedNetwork(network_settings, settings.classes, run.load_best_weights)


def load_parent_weights(network: Any, classes: Sequence[str], source: Path) -> None:
    """Initialize `network` from `source`. A class that the parent lacks keeps its random row."""
    parent = load_trained_network(source)
    tensors = (parent.network.base if parent.settings.site_count else parent.network).state_dict()
    parent_indices = {normalize_name(name): index for index, name in enumerate(parent.classes)}
    for key in CLASS_ROW_KEYS & tensors.keys() & network.state_dict().keys():
        rows = network.state_dict()[key].clone()
        if rows.shape[1:] == tensors[key].shape[1:]:  # otherwise load_weights names the mismatch
            for index, name in enumerate(classes):
                if normalize_name(name) in parent_indices:
                    rows[index] = tensors[key][parent_indices[normalize_name(name)]]
        tensors[key] = rows
    load_resampled_weights(network, tensors, source)


def load_resampled_weights(network: Any, tensors: Mapping[str, Tensor], source: Path) -> None:
    """Load `tensors`, whose position embeddings may be for another image size."""
    positions = {
        key: module.resample_positions(tensors[key])
        for name, module in network.named_modules()
        if isinstance(module, TransformerBackbone) and (key := f"{name}.model.pos_embed") in tensors
    }
    load_weights(network, {**tensors, **positions}, str(source))


def describe_architecture(settings: NetworkSettings, classes: Sequence[str]) -> dict[str, Any]:
    """Return a manifest's `architecture`, from which the network can be created again."""
    keys = settings.model_dump(mode="json", include=set(NetworkSettings.model_fields))
    return {"network": keys, "classes": list(classes)}


def _load_bundle_network(bundle: Bundle) -> TrainedNetwork:
    """A class that `edge adapt` added is not part of the network, and is not restored."""
    architecture = bundle.manifest.architecture or _describe_released_network(bundle.manifest)
    try:
        settings = NetworkSettings.model_validate(architecture.get("network"))
        classes = TypeAdapter(list[str]).validate_python(architecture.get("classes"))
    except ValidationError as error:
        raise EdgeError(f"{bundle.path}: architecture: {format_validation_error(error)}") from error

    def restore_network(network: Any) -> None:
        restore_weights(network, bundle, torch.from_numpy(draw_probe_images()))

    return TrainedNetwork(settings, classes, restore_network)


def _describe_released_network(manifest: Manifest) -> dict[str, Any]:
    """Formats 1 and 2 have no `architecture`; only their mobilenets can be restored."""
    settings = NetworkSettings.model_construct(
        task=manifest.task,
        crop=manifest.crop,
        sides=[manifest.inputs.photo[0]],
        frame=manifest.inputs.frame,
    )
    return describe_architecture(settings, manifest.classes or manifest.outputs.get("mask", []))
