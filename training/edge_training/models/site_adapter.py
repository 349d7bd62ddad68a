"""A frozen segmenter with one more decoder for each site that it was fine-tuned on.

A few frames of one site cannot constrain a network on any other image. So a site's decoder is
used only for images that resemble its frames, and all other images keep the parent's output.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

POOLED_MAP_COUNT = 3  # the backbone's last feature maps; earlier ones mostly measure the light
AXIS_COUNT = 96
RIDGE = 0.1  # added to each eigenvalue of the standardized features' covariance
MAX_FOLD_COUNT = 20
# The radius is the median distance of a held-out image of the site; 20 frames give about 0.24.
MIN_RADIUS = 0.15  # copies of one frame give almost 0
MAX_RADIUS = 0.75  # two or three frames give a radius that includes every other site
# In radii. Held-out frames of a vineyard lie mostly within 1.8, and other vineyards beyond 2.2.
OPEN_DISTANCE = 1.8
CLOSED_DISTANCE = 2.2


def pool_feature_maps(feature_maps: Sequence[Tensor]) -> Tensor:
    """Return one vector for each image: the spatial means of the last NCHW `feature_maps`."""
    return torch.cat([maps.mean((2, 3)) for maps in feature_maps[-POOLED_MAP_COUNT:]], 1)


class SiteGate(nn.Module):
    """Maps pooled features to 1 near a site and to 0 far from it, by Mahalanobis distance."""

    mean: Tensor
    scale: Tensor
    axes: Tensor
    shrinkage: Tensor

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_size))
        self.register_buffer("scale", torch.ones(feature_size))
        self.register_buffer("axes", torch.zeros(AXIS_COUNT, feature_size))
        self.register_buffer("shrinkage", torch.zeros(AXIS_COUNT))

    def forward(self, features: Tensor) -> Tensor:
        margin = CLOSED_DISTANCE - self.compute_distances(features)
        return (margin / (CLOSED_DISTANCE - OPEN_DISTANCE)).clamp(0, 1)

    def compute_distances(self, features: Tensor) -> Tensor:
        # Broadcast products, since the export would quantize a matrix product as a linear layer.
        standardized = (features - self.mean) * self.scale
        coordinates = (standardized[:, None] * self.axes).sum(2) * self.shrinkage
        whitened = standardized - (coordinates[:, :, None] * self.axes).sum(1)
        return (whitened * whitened).mean(1).sqrt()

    def fit_site(self, features: Tensor) -> None:
        """Fit to `features`: images × views × channels, where view 0 is not augmented."""
        radius = self._cross_validate_radius(features) if len(features) > 1 else MAX_RADIUS
        self._fit_gaussian(features.flatten(0, 1))
        self.scale /= min(max(radius, MIN_RADIUS), MAX_RADIUS)

    def _cross_validate_radius(self, features: Tensor) -> float:
        """Return the median distance of an image from the Gaussian of the other folds."""
        fold_indices = torch.arange(len(features)) % MAX_FOLD_COUNT
        distances = []
        for fold_index in range(min(len(features), MAX_FOLD_COUNT)):
            self._fit_gaussian(features[fold_indices != fold_index].flatten(0, 1))
            distances.append(self.compute_distances(features[fold_indices == fold_index, 0]))
        return float(torch.cat(distances).median())

    def _fit_gaussian(self, features: Tensor) -> None:
        deviation = features.std(0, correction=0)
        self.mean = features.mean(0)
        self.scale = 1 / (deviation + 0.1 * deviation.mean() + 1e-3)
        standardized = (features - self.mean) * self.scale
        _, singular_values, axes = torch.linalg.svd(standardized, full_matrices=False)
        variances = singular_values[:AXIS_COUNT] ** 2 / len(features)
        self.axes.zero_()[: len(variances)] = axes[:AXIS_COUNT]
        self.shrinkage.zero_()[: len(variances)] = 1 - (RIDGE / (RIDGE + variances)).sqrt()


class SiteAdapter(nn.Module):
    """A site's gate, and a copy of the segmenter `base` without its backbone.

    Attributes:
        accepts_photos: 0 if the site had only frames. A close-up of a leaf can resemble a close
            frame, but its input is square.
    """

    accepts_photos: Tensor

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.gate = SiteGate(sum(base.backbone.channels[-POOLED_MAP_COUNT:]))
        self.decoder = copy.deepcopy(base, memo={id(base.backbone): None})
        self.register_buffer("accepts_photos", torch.ones(()))

    def compute_weights(self, features: Tensor, height: int, width: int) -> Tensor:
        """Return the decoder's weight, from 0 to 1, for each image of `height` × `width`."""
        is_frame = torch.full_like(self.accepts_photos, abs(height - width)).clamp(max=1)
        return self.gate(features) * torch.maximum(is_frame, self.accepts_photos)


class SiteSegmenter(nn.Module):
    """The segmenter `base`, with `site_count` adapters. A later adapter overrides an earlier one.

    Only the last adapter is trained. In training mode its gate is taken as open, and the output
    `parent_mask` holds the logits without it.
    """

    def __init__(self, base: Any, site_count: int) -> None:
        super().__init__()
        self.base = base
        self.feature_size = base.feature_size
        self.adapters = nn.ModuleList(SiteAdapter(base) for _ in range(site_count))
        self.requires_grad_(False)
        self.adapters[-1].requires_grad_(True)

    @property
    def backbone(self) -> Any:
        return self.base.backbone

    def get_adapters(self) -> list[SiteAdapter]:
        return cast(list[SiteAdapter], list(self.adapters))

    def train(self, mode: bool = True) -> SiteSegmenter:
        super().train(False)
        self.training = mode
        self.adapters[-1].train(mode)
        return self

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        feature_maps = self.backbone(images)
        features = pool_feature_maps(feature_maps)
        logits = self.base.decode_features(images, feature_maps)
        for adapter in self.get_adapters():
            parent_logits = logits
            site_logits = adapter.decoder.decode_features(images, feature_maps)
            # Two subtractions stay in float, while an addition would be rounded to INT8 again.
            weights = adapter.compute_weights(features, *images.shape[1:3])[:, None, None, None]
            logits = parent_logits - weights * (parent_logits - site_logits)
        outputs = {"mask": logits, "backbone_features": feature_maps[-1]}
        if self.training:
            outputs |= {"mask": site_logits, "parent_mask": parent_logits}
        return outputs
