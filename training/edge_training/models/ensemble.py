"""A timm classifier and a trained mobilenet in one graph, under one linear head."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_training.models.dense import TimmClassifier
from edge_training.models.mobile import MobileClassifier

COMPANION_WEIGHT = 0.3  # of the logits


class EnsembleClassifier(TimmClassifier):
    """The companion's features are zero until `join_companion`, so the backbone trains alone."""

    companion_gain: Tensor

    def __init__(self, name: str, image_size: int, class_count: int, pretrained: bool) -> None:
        super().__init__(name, image_size, class_count, pretrained)
        self.companion = MobileClassifier(class_count, pretrained=False).requires_grad_(False)
        self.register_buffer("companion_gain", torch.zeros(()))
        self.head = nn.Linear(self.head.in_features + MobileClassifier.feature_size, class_count)
        nn.init.normal_(self.head.weight, std=0.002)

    def train(self, mode: bool = True) -> EnsembleClassifier:
        super().train(mode)
        self.companion.eval()
        return self

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs = super().forward(images)
        features = self.companion_gain * self.companion(images)["features"]
        features = functional.interpolate(features, scale_factor=2.0)
        return outputs | {"features": torch.cat([outputs["features"], features], 1)}

    @torch.no_grad()
    def join_companion(self) -> None:
        """Make the head's logits the weighted mean of its own and the companion's."""
        self.companion_gain.fill_(1)
        self.head.weight *= 1 - COMPANION_WEIGHT
        companion_columns = self.head.weight[:, -MobileClassifier.feature_size :]
        companion_columns.copy_(COMPANION_WEIGHT * self.companion.head.weight)
        self.head.bias.lerp_(self.companion.head.bias, COMPANION_WEIGHT)

    @torch.no_grad()
    def separate_companion(self) -> None:
        """Invert `join_companion`, so that the head gives the backbone's own logits."""
        self.companion_gain.zero_()
        self.head.weight /= 1 - COMPANION_WEIGHT
        self.head.bias.sub_(COMPANION_WEIGHT * self.companion.head.bias).div_(1 - COMPANION_WEIGHT)
