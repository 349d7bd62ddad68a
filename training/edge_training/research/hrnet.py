"""HRNetV2 with an object-contextual (OCR) head, which finds the subject leaf (Li et al.)."""

from __future__ import annotations

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge.errors import EdgeError
from edge_training.models.pretrained import InputNormalization
from edge_training.research.published import build_convolution

HEAD_CHANNEL_COUNT = 512
KEY_CHANNEL_COUNT = 256


class HrnetOcr(nn.Module):
    """Predict one logit of leaf against background at stride 4. `width` scales the head."""

    def __init__(self, name: str, width: float, pretrained: bool) -> None:
        super().__init__()
        try:
            self.backbone = timm.create_model(
                name, pretrained, features_only=True, feature_location="", out_indices=(1, 2, 3, 4)
            )
        except (OSError, RuntimeError) as error:
            raise EdgeError(
                f"the weights of {name} cannot be fetched ({error}); try --set pretrained=false"
            ) from error
        self.normalise = InputNormalization()
        with torch.no_grad():
            feature_maps = self.backbone.eval()(torch.zeros(1, 3, 64, 64))
        backbone_channels = sum(feature_map.shape[1] for feature_map in feature_maps)
        channels = round(HEAD_CHANNEL_COUNT * width)
        key_channels = round(KEY_CHANNEL_COUNT * width)
        self.regions = nn.Sequential(
            build_convolution(backbone_channels, backbone_channels, 1),
            nn.Conv2d(backbone_channels, 2, 1),
        )
        self.pixels = build_convolution(backbone_channels, channels, 3)
        self.query, self.key = (
            nn.Sequential(
                build_convolution(channels, key_channels, 1),
                build_convolution(key_channels, key_channels, 1),
            )
            for _ in range(2)
        )
        self.value = build_convolution(channels, key_channels, 1)
        self.up = build_convolution(key_channels, channels, 1)
        self.out = nn.Sequential(
            build_convolution(2 * channels, channels, 1),
            nn.Dropout2d(0.05),
            nn.Conv2d(channels, 1, 1),
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        fine, *coarser = self.backbone(self.normalise(images))
        upsampled = [
            functional.interpolate(feature_map, fine.shape[2:], mode="bilinear")
            for feature_map in coarser
        ]
        concatenated = torch.cat([fine, *upsampled], 1)
        regions = self.regions(concatenated)
        pixels = self.pixels(concatenated)
        # Pool the features of each soft region, then attend from each pixel to the regions.
        objects = (pixels.flatten(2) @ regions.flatten(2).softmax(-1).transpose(1, 2))[..., None]
        query = self.query(pixels)
        key = self.key(objects).flatten(2)
        relation = (key.transpose(1, 2) @ query.flatten(2) / key.shape[1] ** 0.5).softmax(1)
        context = self.up((self.value(objects).flatten(2) @ relation).view_as(query))
        return {
            "mask": self.out(torch.cat([context, pixels], 1)),
            "first_guess": regions[:, 1:] - regions[:, :1],
        }
