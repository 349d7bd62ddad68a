"""The default networks, which are fully convolutional and take images of any size.

They use only convolutions, ReLU, additions and upsampling, which all quantize well to INT8.
"""

from __future__ import annotations

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_export.graph import PIXEL_SCALE, PIXEL_ZERO

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"


class CappedReLU(nn.Hardtanh):
    """Clamp to 12. Uncapped, outliers reach 100 times the typical value and widen INT8 ranges."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 12.0)  # in place would keep a copy for the backward pass anyway


class MobileBackbone(nn.Module):
    """MobileNetV4-small on uint8 NHWC BGR, with feature maps at strides 4, 8, 16 and 32."""

    channels = (32, 64, 96, 128)

    def __init__(self, pretrained: bool, freeze_stem: bool = False) -> None:
        super().__init__()
        source: Any = timm.create_model(BACKBONE, pretrained=pretrained, act_layer=CappedReLU)
        convolution = source.conv_stem
        norm = source.bn1
        blocks = source.blocks
        with torch.no_grad():  # move ImageNet's RGB order, mean and deviation into the weights
            mean = 255 * torch.tensor(source.pretrained_cfg["mean"]).view(3, 1, 1)
            deviation = 255 * torch.tensor(source.pretrained_cfg["std"]).view(3, 1, 1)
            weight = convolution.weight / deviation
            norm.running_mean -= (weight * (PIXEL_ZERO - mean)).sum((1, 2, 3))
            convolution.weight.copy_(weight.flip(1) / PIXEL_SCALE)
        self.stem = nn.Sequential(convolution, norm, blocks[0])
        self.stages = nn.ModuleList(blocks[1:4])
        # The pretrained stem needs no training, and is a third of a step's cost.
        self.frozen_stem = freeze_stem
        self.stem.requires_grad_(not freeze_stem)

    def train(self, mode: bool = True) -> MobileBackbone:
        super().train(mode)
        self.stem.train(mode and not self.frozen_stem)
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = [
            self.stem(((images.float() - PIXEL_ZERO) * PIXEL_SCALE).permute(0, 3, 1, 2))
        ]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps


class MobileSegmenter(nn.Module):
    """Independent logits for each of `channels` masks, at stride 4."""

    feature_size = MobileBackbone.channels[-1]

    def __init__(self, channels: int, pretrained: bool, freeze_stem: bool = False) -> None:
        super().__init__()
        self.backbone = MobileBackbone(pretrained, freeze_stem)
        stride_4, stride_8, stride_16, top = MobileBackbone.channels
        self.top = _create_pointwise(top, stride_8)
        # The stride-16 map is ten times the scale of the others until it is normalised.
        self.laterals = nn.ModuleList(
            [_create_pointwise(stride_16, stride_8), nn.Identity(), nn.Identity()]
        )
        self.merges = nn.ModuleList(
            [
                nn.Sequential(_create_depthwise(stride_8), _create_pointwise(stride_8, stride_8)),
                nn.Sequential(_create_depthwise(stride_8), _create_pointwise(stride_8, stride_4)),
                nn.Sequential(
                    _create_pointwise(stride_4, stride_4),
                    _create_depthwise(stride_4),
                    _create_pointwise(stride_4, 16),
                ),
            ]
        )
        self.masks = nn.Conv2d(16, channels, 1)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        feature_maps = self.backbone(images)
        logits = self.decode_features(images, feature_maps)
        return {"mask": logits, "backbone_features": feature_maps[-1]}

    def decode_features(self, _images: Tensor, feature_maps: list[Tensor]) -> Tensor:
        *skips, top = feature_maps
        decoded = self.top(top)
        for lateral, merge, skip in zip(self.laterals, self.merges, reversed(skips), strict=True):
            decoded = merge(lateral(skip) + functional.interpolate(decoded, scale_factor=2.0))
        return self.masks(decoded)


class MobileClassifier(nn.Module):
    """Leaf logits and features at stride 32. The class head stays outside the exported graph."""

    feature_size = 512

    def __init__(self, class_count: int, pretrained: bool, freeze_stem: bool = False) -> None:
        super().__init__()
        self.backbone = MobileBackbone(pretrained, freeze_stem)
        self.features = _create_pointwise(MobileBackbone.channels[-1], self.feature_size)
        self.leaf = nn.Conv2d(self.feature_size, 1, 1)
        self.head = nn.Linear(self.feature_size, class_count)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.features(self.backbone(images)[-1])
        return {"mask": self.leaf(features), "features": features, "backbone_features": features}


def _create_pointwise(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        CappedReLU(),
    )


def _create_depthwise(channels: int) -> nn.Module:
    convolution = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels), CappedReLU())
