"""Build a network from an architecture, and apply function-preserving morphisms to it."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_training.models.pretrained import InputNormalization
from edge_training.research.search.architecture import Architecture, Morphism


class ConvolutionBlock(nn.Module):
    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(input_channels)
        self.convolution = nn.Conv2d(input_channels, output_channels, 3, 1, 1)


class MorphableNetwork(nn.Module):
    """A classifier with a ReLU after every layer, so that an inserted identity has no effect."""

    def __init__(self, architecture: Architecture, class_count: int, grey: bool = False) -> None:
        super().__init__()
        self.architecture = architecture
        self.normalise = InputNormalization(grey=grey)
        widths = [layer.width for layer in architecture.layers]
        self.blocks: Any = nn.ModuleList(map(ConvolutionBlock, [3, *widths], widths))
        self.joins: Any = nn.ModuleList()
        for skip in architecture.skips:
            input_channels = widths[skip.start]
            if skip.kind == "concat":
                input_channels += widths[skip.end]
            self.joins.append(nn.Conv2d(input_channels, widths[skip.end], 1))
        self.dense = nn.Conv2d(widths[-1], architecture.dense, 1)
        self.head = nn.Linear(architecture.dense, class_count)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        layers = self.architecture.layers
        outputs = list[Tensor]()
        feature_map = self.normalise(images)
        for index, (layer, block) in enumerate(zip(layers, self.blocks, strict=True)):
            feature_map = block.convolution(block.norm(feature_map))
            for skip, join in zip(self.architecture.skips, self.joins, strict=True):
                if skip.end == index:
                    pool_count = sum(between.pool for between in layers[skip.start + 1 : index])
                    skip_features = outputs[skip.start]
                    skip_features = (
                        functional.max_pool2d(skip_features, 2**pool_count)
                        if pool_count
                        else skip_features
                    )
                    is_addition = skip.kind == "add"
                    feature_map = (
                        feature_map + join(skip_features)
                        if is_addition
                        else join(torch.cat([feature_map, skip_features], 1))
                    )
            feature_map = (
                functional.max_pool2d(feature_map, 2) if layer.pool else feature_map
            ).relu()
            outputs.append(feature_map)
        pooled = functional.dropout(feature_map.mean((2, 3), keepdim=True), 0.25, self.training)
        return {"features": self.dense(pooled).relu()}


@torch.no_grad()
def morph_network(parent: MorphableNetwork, morph: Morphism, images: Tensor) -> MorphableNetwork:
    """Return a child with the same outputs as `parent`. `images` calibrate a new normalisation."""
    parent_architecture = parent.architecture
    layer_index = morph.layer_index
    child = MorphableNetwork(
        parent_architecture.apply_morph(morph), parent.head.out_features, parent.normalise.grey
    )
    inherited_blocks = [
        block
        for index, block in enumerate(child.blocks)
        if (morph.kind, index) != ("deeper", layer_index + 1)
    ]
    for old, new in zip(parent.blocks, inherited_blocks, strict=True):
        _copy_weights(old.norm, new.norm)
        _copy_weights(old.convolution, new.convolution)
    for skip, old, new in zip(parent_architecture.skips, parent.joins, child.joins, strict=False):
        if (skip.kind, morph.kind, skip.end) == ("concat", "wider", layer_index):
            # The channels of the layer itself come first, so the new ones go in the middle.
            old = copy.deepcopy(old)
            width = parent_architecture.layers[layer_index].width
            main_weight = old.weight[:, :width]
            skip_weight = old.weight[:, width:]
            old.weight = nn.Parameter(
                torch.cat([main_weight, torch.zeros_like(main_weight), skip_weight], 1)
            )
        _copy_weights(old, new)
    _copy_weights(parent.dense, child.dense)
    _copy_weights(parent.head, child.head)
    if morph.kind == "deeper":
        _initialize_as_identity(child, child.blocks[layer_index + 1], images)
    elif morph.kind != "wider":
        join = child.joins[-1]
        nn.init.zeros_(join.bias)
        initialize_weight = nn.init.dirac_ if morph.kind == "concat" else nn.init.zeros_
        initialize_weight(join.weight)
    return child.eval()


def _copy_weights(old: nn.Module, new: nn.Module) -> None:
    """Copy `old` into the first channels of `new`. Old outputs give new inputs no weight."""
    for name, tensor in new.state_dict().items():
        source = old.state_dict()[name]
        if tensor.ndim > 1:
            tensor[: len(source)] = 0
        tensor[tuple(map(slice, source.shape))] = source


def _initialize_as_identity(
    network: MorphableNetwork, block: ConvolutionBlock, images: Tensor
) -> None:
    """Make `block` an identity, in training too, from the activation statistics of `images`."""
    activations: list[Tensor] = []
    hook = block.norm.register_forward_pre_hook(lambda _, inputs: activations.append(inputs[0]))
    network.eval()(images)
    hook.remove()
    variance, mean = torch.var_mean(activations[0], (0, 2, 3))
    state = {"weight": (variance + block.norm.eps).sqrt(), "bias": mean}
    block.norm.load_state_dict(state | {"running_mean": mean, "running_var": variance}, False)
    nn.init.dirac_(block.convolution.weight)
    block.convolution.state_dict()["bias"].zero_()
