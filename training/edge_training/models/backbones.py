"""Any timm model as a list of NCHW feature maps."""

from __future__ import annotations

from typing import Any

import timm
import torch
from timm.layers.drop import DropPath
from timm.layers.pos_embed import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from edge_training.models.pretrained import (
    InputNormalization,
    create_timm_model,
    has_fixed_input_size,
)

PATCH_SIZE = 16  # other patch sizes are resampled, so that every input size is a multiple of 32
TAP_COUNT = 4


class TransformerBackbone(nn.Module):
    """The tokens of four evenly spaced blocks of a plain ViT, for any input size.

    timm resamples position embeddings with antialiasing, which TensorRT does not implement.
    """

    has_fixed_size = False

    def __init__(self, name: str, image_size: int, pretrained: bool) -> None:
        super().__init__()
        self.model = create_timm_model(
            name, image_size, pretrained, num_classes=0, patch_size=PATCH_SIZE, drop_path_rate=0.1
        )
        config = self.model.pretrained_cfg
        self.normalise = InputNormalization(config["mean"], config["std"])
        self.channels = [self.model.embed_dim] * TAP_COUNT
        self.strides = [PATCH_SIZE] * TAP_COUNT
        depth = len(self.model.blocks)
        self._tap_indices = [depth * (tap + 1) // TAP_COUNT - 1 for tap in range(TAP_COUNT)]

    def forward(self, images: Tensor) -> list[Tensor]:
        patches = self.model.patch_embed.proj(self.normalise(images))
        height, width = patches.shape[2:]
        tokens = self.model.norm_pre(self._add_positions(patches))
        feature_maps = []
        for index, block in enumerate(self.model.blocks):
            tokens = block(tokens)
            if index in self._tap_indices:
                patch_tokens = self.model.norm(tokens[:, self.model.num_prefix_tokens :])
                feature_maps.append(patch_tokens.transpose(1, 2).unflatten(2, (height, width)))
        return feature_maps

    def freeze_blocks(self, block_count: int) -> None:
        """Freeze the embeddings and the first `block_count` blocks, and drop no residual branch."""
        self.model.requires_grad_(False)
        self.model.blocks[block_count:].requires_grad_(True)
        self.model.norm.requires_grad_(True)
        for module in self.model.modules():
            if isinstance(module, DropPath):
                module.drop_prob = 0.0

    def resample_positions(self, positions: Tensor) -> Tensor:
        """Return `positions`, the `pos_embed` of another image size, at this model's size."""
        model = self.model
        return resample_abs_pos_embed(
            positions,
            list(model.patch_embed.grid_size),
            num_prefix_tokens=0 if model.no_embed_class else model.num_prefix_tokens,
            antialias=False,  # as in `forward`
        )

    def _add_positions(self, patches: Tensor) -> Tensor:
        model = self.model
        prefix = torch.cat(
            [token for token in (model.cls_token, model.reg_token) if token is not None], 1
        )
        positions = model.pos_embed
        if not model.no_embed_class:
            prefix = prefix + positions[:, : model.num_prefix_tokens]
            positions = positions[:, model.num_prefix_tokens :]
        grid = positions.transpose(1, 2).unflatten(2, model.patch_embed.grid_size)
        patches = patches + functional.interpolate(grid, patches.shape[2:], mode="bicubic")
        prefix = prefix.expand(patches.shape[0], -1, -1)
        return torch.cat([prefix, patches.flatten(2).transpose(1, 2)], 1)


class PyramidBackbone(nn.Module):
    """The last three stages of a model that timm can build with `features_only`."""

    def __init__(self, name: str, image_size: int, pretrained: bool) -> None:
        super().__init__()
        self.model = create_timm_model(
            name, image_size, pretrained, features_only=True, out_indices=(-3, -2, -1)
        )
        config = self.model.pretrained_cfg
        self.normalise = InputNormalization(config["mean"], config["std"])
        self.channels = self.model.feature_info.channels()
        self.strides = self.model.feature_info.reduction()
        self.has_fixed_size = has_fixed_input_size(name)

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = self.model(self.normalise(images))
        if getattr(self.model, "output_fmt", None) == "NHWC":
            return [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        return list(feature_maps)


def create_backbone(name: str, image_size: int, pretrained: bool) -> Any:
    """Create a backbone that takes NHWC BGR images with levels from 0 to 255."""
    if has_fixed_input_size(name):
        with torch.device("meta"):
            model = timm.create_model(name)
        if type(model) is VisionTransformer and model.cls_token is not None:
            return TransformerBackbone(name, image_size, pretrained)
    return PyramidBackbone(name, image_size, pretrained)
