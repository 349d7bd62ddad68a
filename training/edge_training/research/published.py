"""The papers' classifiers. `width` scales their channels, for a CPU."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from timm.models.resnet import Bottleneck, ResNet
from torch import Tensor, nn

from edge_training.models.pretrained import InputNormalization


class PooledClassifier(nn.Module):
    """Output one cell of pooled features, which the linear `head` maps to class logits."""

    def __init__(self, name: str, class_count: int, width: float = 1.0, grey: bool = False) -> None:
        super().__init__()
        self.normalise = InputNormalization(grey=grey)
        self.body, feature_count = BODIES[name](lambda channels: max(round(channels * width), 4))
        self.head = nn.Linear(feature_count, class_count)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs = {}
        feature_map = self.normalise(images)
        for layer in self.body.children():
            feature_map = layer(feature_map)
            if isinstance(layer, nn.AdaptiveAvgPool2d):  # only dense layers follow
                outputs["convolution_features"] = feature_map
        return outputs | {"features": feature_map.mean((2, 3), keepdim=True)}


class ResidualBlock(nn.Module):
    def __init__(
        self, branch: nn.Module, input_channels: int, output_channels: int, stride: int = 1
    ) -> None:
        super().__init__()
        self.branch = branch
        is_same_shape = input_channels == output_channels and stride == 1
        self.shortcut = (
            nn.Identity()
            if is_same_shape
            else build_convolution(input_channels, output_channels, 1, stride, None)
        )

    def forward(self, feature_map: Tensor) -> Tensor:
        return self.branch(feature_map) + self.shortcut(feature_map)


def build_convolution(
    input_channels: int,
    output_channels: int,
    kernel_size: int,
    stride: int = 1,
    slope: float | None = 0.0,
) -> nn.Sequential:
    """Return a convolution, batch normalisation and a leaky ReLU of `slope` (None: no ReLU)."""
    layers = [
        nn.Conv2d(
            input_channels, output_channels, kernel_size, stride, kernel_size // 2, bias=False
        ),
        nn.BatchNorm2d(output_channels),
    ]
    if slope is not None:
        layers.append(nn.LeakyReLU(slope) if slope else nn.ReLU())
    return nn.Sequential(*layers)


ChannelScaler = Callable[[int], int]


def _build_wrn_28_2(scale_channels: ChannelScaler) -> tuple[nn.Module, int]:
    """Zagoruyko and Komodakis 2016: three groups of four pre-activation blocks."""
    widths = [scale_channels(channels) for channels in (16, *[32] * 4, *[64] * 4, *[128] * 4)]
    layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 3, padding=1, bias=False)]
    for index, (input_channels, output_channels) in enumerate(pairwise(widths)):
        stride = 2 if index in (4, 8) else 1
        branch = nn.Sequential(
            nn.BatchNorm2d(input_channels),
            nn.LeakyReLU(0.1),
            build_convolution(input_channels, output_channels, 3, stride, 0.1),
            nn.Conv2d(output_channels, output_channels, 3, padding=1, bias=False),
        )
        layers.append(ResidualBlock(branch, input_channels, output_channels, stride))
    return nn.Sequential(*layers, nn.BatchNorm2d(widths[-1]), nn.LeakyReLU(0.1)), widths[-1]


def _build_resnet12(scale_channels: ChannelScaler) -> tuple[nn.Module, int]:
    """Kong et al. 2022: four blocks of three 3×3 convolutions, each block pooled."""
    widths = [3, *map(scale_channels, (64, 128, 256, 512))]
    layers: list[nn.Module] = []
    for input_channels, output_channels in pairwise(widths):
        branch = nn.Sequential(
            build_convolution(input_channels, output_channels, 3, slope=0.1),
            build_convolution(output_channels, output_channels, 3, slope=0.1),
            build_convolution(output_channels, output_channels, 3, slope=None),
        )
        layers += [
            ResidualBlock(branch, input_channels, output_channels),
            nn.LeakyReLU(0.1),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers), widths[-1]


def _build_sresnet(scale_channels: ChannelScaler) -> tuple[nn.Module, int]:
    """Xiao et al.: 3, 3, 5 and 3 blocks of three convolutions, then two dense layers.

    The paper's table of kernels is lost. Blocks of 1×1, 3×3 and 1×1 that narrow to half give
    about the stated three quarters of ResNet-50's parameters.
    """
    input_channels = scale_channels(64)
    layers: list[nn.Module] = [build_convolution(3, input_channels, 7, 2)]
    for block_count, channels in ((3, 128), (3, 256), (5, 512), (3, 1024)):
        layers.append(nn.MaxPool2d(2))
        output_channels = scale_channels(channels)
        bottleneck_channels = scale_channels(channels // 2)
        for _ in range(block_count):
            branch = nn.Sequential(
                build_convolution(input_channels, bottleneck_channels, 1),
                build_convolution(bottleneck_channels, bottleneck_channels, 3),
                build_convolution(bottleneck_channels, output_channels, 1, slope=None),
            )
            nn.init.zeros_(branch[-1][1].weight)  # type: ignore[index]  # as in timm's ResNet
            layers += [ResidualBlock(branch, input_channels, output_channels), nn.ReLU()]
            input_channels = output_channels
    dense = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(input_channels, input_channels, 1), nn.ReLU()]
    return nn.Sequential(*layers, *dense), input_channels


def _build_resnet50(scale_channels: ChannelScaler) -> tuple[nn.Module, int]:
    channels = tuple(map(scale_channels, (64, 128, 256, 512)))
    resnet = ResNet(Bottleneck, (3, 4, 6, 3), num_classes=0, channels=channels)  # type: ignore[arg-type]
    return nn.Sequential(*list(resnet.children())[:-2]), resnet.num_features


BODIES = {
    "wrn_28_2": _build_wrn_28_2,
    "resnet12": _build_resnet12,
    "sresnet": _build_sresnet,
    "resnet50": _build_resnet50,
}
