"""Random light, colour and sharpness for a whole batch, on the device that trains."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

GAMMA = 2.2
UNCHANGED_PROBABILITY = 0.25
LUMA_BGR = (0.114, 0.587, 0.299)


@torch.no_grad()
def augment_batch(images: Tensor) -> Tensor:
    """Augment uint8 NHWC BGR `images` independently, with torch's global generator.

    torchvision's colour transforms draw one parameter for a whole batch, so they are not used.
    """
    with torch.autocast(images.device.type, enabled=False):
        pixels = images.permute(0, 3, 1, 2).contiguous().float().div_(255)
        pixels = _vary_sharpness(_vary_tone(_vary_light(pixels)))
        augmented = pixels.mul_(255).add_(0.5).clamp_(0, 255).byte().permute(0, 2, 3, 1)
        return images.where(_draw_flags(pixels, UNCHANGED_PROBABILITY), augmented).contiguous()


def _vary_light(pixels: Tensor) -> Tensor:
    """Vary exposure, white balance and dappled shade, in stops of linear light; add flare."""
    exposure = _draw_uniform(pixels, -0.9, 0.9)
    exposure += _draw_flags(pixels, 0.12) * _draw_uniform(pixels, 0.5, 2.0)
    exposure -= _draw_flags(pixels, 0.10) * _draw_uniform(pixels, 0.5, 2.2)
    mean_light = (pixels[..., ::8, ::8] ** GAMMA).mean((1, 2, 3), keepdim=True)
    exposure = exposure.minimum(-mean_light.clamp(min=1e-3).log2())  # or it would turn white
    warmth = _draw_uniform(pixels, -0.4, 0.3)
    warmth += _draw_flags(pixels, 0.25) * _draw_uniform(pixels, 0.2, 1.2)
    blue = -warmth * _draw_uniform(pixels, 0.8, 1.5)
    white_balance = torch.cat([blue, _draw_uniform(pixels, -0.2, 0.2), warmth], 1)
    cells = torch.randn(len(pixels), 1, 7, 7, device=pixels.device)
    dapple = functional.interpolate(cells, (56, 56), mode="bilinear").mul(3).tanh()
    dapple *= _draw_flags(pixels, 0.25) * _draw_uniform(pixels, 0.3, 1.1)
    # A gain in linear light is its GAMMA-th root on encoded levels.
    pixels *= functional.interpolate(2 ** (dapple / GAMMA), pixels.shape[2:], mode="bilinear")
    flare = _draw_flags(pixels, 0.15) * _draw_uniform(pixels, 0, 0.25)
    gains = 2 ** ((exposure + white_balance) / GAMMA)
    return pixels.mul_(gains * (1 - flare)).add_(gains * flare).clamp_(max=1)


def _vary_tone(pixels: Tensor) -> Tensor:
    """Bend the tone curve, and scale the saturation."""
    pixels.lerp_(pixels.square(), _draw_uniform(pixels, -0.45, 0.45))
    # A tensor of the weights would be a blocking copy to the GPU.
    planes = pixels.split(1, dim=1)
    luma = planes[0] * LUMA_BGR[0] + planes[1] * LUMA_BGR[1] + planes[2] * LUMA_BGR[2]
    return pixels.lerp_(luma, 1 - _draw_uniform(pixels, -0.4, 0.35).exp())


def _vary_sharpness(pixels: Tensor) -> Tensor:
    """Blend towards a blurred copy, or away from it as a phone's sharpening does; add noise."""
    blurred = functional.interpolate(
        functional.avg_pool2d(pixels, 2), pixels.shape[2:], mode="bilinear"
    )
    pixels.lerp_(blurred, _draw_flags(pixels, 0.5) * _draw_uniform(pixels, -0.9, 1))
    noise_level = _draw_flags(pixels, 0.2) * _draw_uniform(pixels, 0.004, 0.03)
    return pixels.addcmul_(noise_level, torch.randn_like(pixels[:1]))


def _draw_uniform(pixels: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(len(pixels), 1, 1, 1, device=pixels.device).uniform_(low, high)


def _draw_flags(pixels: Tensor, probability: float) -> Tensor:
    return _draw_uniform(pixels, 0, 1) < probability
