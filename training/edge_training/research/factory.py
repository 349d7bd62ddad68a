"""The papers' networks, as the model factory creates them."""

from __future__ import annotations

from torch import nn

from edge_training.recipe import NetworkSettings
from edge_training.research.hrnet import HrnetOcr
from edge_training.research.published import PooledClassifier
from edge_training.research.search.architecture import Architecture
from edge_training.research.search.network import MorphableNetwork


def create_published_model(
    settings: NetworkSettings, class_count: int, pretrained: bool
) -> nn.Module:
    if settings.network.startswith("hrnet"):
        return HrnetOcr(settings.network, settings.width, pretrained)
    if settings.network == "searched":
        return MorphableNetwork(
            settings.architecture or Architecture.create_seed(), class_count, settings.grey
        )
    return PooledClassifier(settings.network, class_count, settings.width, settings.grey)
