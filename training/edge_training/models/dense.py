"""A segmenter and a per-cell classifier on any timm backbone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_training.models.backbones import create_backbone
from edge_training.models.pretrained import InputNormalization

CELL_STRIDE = 16


class TimmSegmenter(nn.Module):
    """Independent logits for each mask channel, at stride 4.

    The backbone supplies the meaning of each region; a small convolutional stem, its outline.
    """

    def __init__(self, name: str, image_size: int, channel_count: int, pretrained: bool) -> None:
        super().__init__()
        self.backbone = create_backbone(name, image_size, pretrained)
        self.feature_size = self.backbone.channels[-1]
        self._strides = self.backbone.strides
        self.normalise = InputNormalization()
        self.stem = nn.Sequential(_create_convolution(3, 16, 2), _create_convolution(16, 32, 2))
        self.stem_stage = _create_convolution(32, 48, 2)
        self.fuse = nn.Sequential(
            _create_convolution(sum(self.backbone.channels), 128, kernel_size=1),
            _create_convolution(128, 96),
        )
        self.merges = nn.ModuleList([_create_convolution(144, 64), _create_convolution(96, 32)])
        self.masks = nn.Conv2d(32, channel_count, 1)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        feature_maps = self.backbone(images)
        logits = self.decode_features(images, feature_maps)
        return {"mask": logits, "backbone_features": feature_maps[-1]}

    def decode_features(self, images: Tensor, feature_maps: list[Tensor]) -> Tensor:
        fine = self.stem(self.normalise(images))
        decoded = self.fuse(_concatenate_cells(feature_maps, self._strides))
        for merge, skip in zip(self.merges, (self.stem_stage(fine), fine), strict=True):
            upsampled = functional.interpolate(decoded, scale_factor=2.0, mode="bilinear")
            decoded = merge(torch.cat([upsampled, skip], 1))
        return self.masks(decoded)


class TimmClassifier(nn.Module):
    """Leaf logits and features at stride 16. The class head stays outside the exported graph.

    Fine-tuning collapses the last stage onto the classes, so the features also hold a middle
    stage, from which `edge adapt` can learn a new class.
    """

    def __init__(self, name: str, image_size: int, class_count: int, pretrained: bool) -> None:
        super().__init__()
        self.backbone = create_backbone(name, image_size, pretrained)
        self.feature_size = self.backbone.channels[-1]
        channel_count = self.backbone.channels[1] + self.backbone.channels[-1]
        self.leaf = nn.Conv2d(channel_count, 1, 1)
        self.head = nn.Linear(channel_count, class_count)
        nn.init.normal_(self.head.weight, std=0.002)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        feature_maps = self.backbone(images)
        strides = self.backbone.strides
        features = _concatenate_cells(
            [feature_maps[1], feature_maps[-1]], [strides[1], strides[-1]]
        )
        return {
            "mask": self.leaf(features),
            "features": features,
            "backbone_features": feature_maps[-1],
        }


def _concatenate_cells(feature_maps: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    """Resample each map to CELL_STRIDE, and concatenate them along the channels."""
    cell_maps = []
    for feature_map, stride in zip(feature_maps, strides, strict=True):
        if stride != CELL_STRIDE:
            scale = stride / CELL_STRIDE
            feature_map = functional.interpolate(feature_map, scale_factor=scale, mode="bilinear")
        cell_maps.append(feature_map)
    return torch.cat(cell_maps, 1)


def _create_convolution(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU6(),
    )
