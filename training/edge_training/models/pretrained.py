"""Any timm model as a feature extractor, for a teacher, few-shot learning or a baseline."""

from __future__ import annotations

from typing import Any

import timm
import torch
from torch import Tensor, nn

from edge.errors import EdgeError


def has_fixed_input_size(name: str) -> bool:
    """Return whether timm builds the model `name` for one input size, as it does a transformer."""
    if not timm.is_model(name):
        raise EdgeError(f"timm has no model named {name!r}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise EdgeError(f"timm has no weights named {name!r}") from error
    return bool(config and config.fixed_input_size)


def create_timm_model(name: str, image_size: int, pretrained: bool, **options: Any) -> Any:
    if has_fixed_input_size(name):
        options["img_size"] = image_size
    try:
        return timm.create_model(name, pretrained, **options)
    except (OSError, RuntimeError) as error:
        raise EdgeError(f"the timm model {name} cannot be loaded: {error}") from error


class PretrainedExtractor(nn.Module):
    """Return a convolutional model's last feature map.

    For a transformer, return one cell: its class token concatenated with its mean patch token.
    """

    def __init__(self, name: str, image_size: int) -> None:
        super().__init__()
        backbone = create_timm_model(name, image_size, pretrained=True, num_classes=0)
        self.backbone = backbone
        self.normalise = InputNormalization(
            backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"]
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.backbone.forward_features(self.normalise(images))
        if features.ndim == 3:
            patches = features[:, self.backbone.num_prefix_tokens :].mean(1)
            features = torch.cat([features[:, 0], patches], 1)[..., None, None]
        elif getattr(self.backbone, "output_fmt", None) == "NHWC":
            features = features.permute(0, 3, 1, 2)
        return {"features": features}


class InputNormalization(nn.Module):
    """Convert uint8 NHWC BGR to standardized NCHW RGB, or to grey in all three channels."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        mean: tuple[float, ...] = (0.485, 0.456, 0.406),
        deviation: tuple[float, ...] = (0.229, 0.224, 0.225),
        grey: bool = False,
    ) -> None:
        super().__init__()
        self.grey = grey
        self.register_buffer("mean", 255 * torch.tensor(mean), persistent=False)
        self.register_buffer("deviation", 255 * torch.tensor(deviation), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        blue, green, red = images.float().unbind(-1)
        planes = (
            [0.299 * red + 0.587 * green + 0.114 * blue] * 3 if self.grey else [red, green, blue]
        )
        return ((torch.stack(planes, -1) - self.mean) / self.deviation).permute(0, 3, 1, 2)
