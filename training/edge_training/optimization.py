"""The optimizer and the learning rate schedule of a recipe."""

from __future__ import annotations

import math
import re

import torch
from torch import nn

from edge_training.recipe import Recipe

WARMUP_FRACTION = 0.03
BLOCK_INDEX = re.compile(r"network\.backbone\.model\.blocks\.(\d+)\.")


def create_optimizer(objective: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    parameters = {
        name: parameter
        for name, parameter in objective.named_parameters()
        if parameter.requires_grad
    }
    block_count = 1 + max((_get_block_index(name) for name in parameters), default=0)
    grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        is_weight = parameter.ndim > 1 and not name.endswith(("pos_embed", "_token"))
        learning_rate = recipe.learning_rate
        is_backbone = name.startswith("network.backbone.") and (recipe.pretrained or recipe.start)
        # A mobilenet's normalization layers must move quickly, to make up for its capped ReLU.
        if is_backbone and (is_weight or recipe.backbone):
            depth = 0 if name.endswith(("model.norm.weight", "model.norm.bias")) else block_count
            depth = max(depth - 1 - _get_block_index(name), 0)
            learning_rate = recipe.pretrained_learning_rate * recipe.layer_decay**depth
        weight_decay = recipe.weight_decay if is_weight else 0.0
        grouped.setdefault((learning_rate, weight_decay), []).append(parameter)
    groups = [
        {"params": members, "peak_lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), members in grouped.items()
    ]
    if recipe.optimiser in ("sgd", "nesterov"):
        nesterov = recipe.optimiser == "nesterov"
        return torch.optim.SGD(groups, momentum=0.9, nesterov=nesterov, foreach=True)
    optimizer_class = torch.optim.AdamW if recipe.optimiser == "adamw" else torch.optim.Adam
    return optimizer_class(groups, foreach=True)


def set_learning_rates(optimizer: torch.optim.Optimizer, recipe: Recipe, step: int) -> None:
    """Warm up, then decay by half a cosine, not at all, or by a tenth after each quarter.

    The rates depend only on `step`, so a resumed run needs no scheduler state.
    """
    progress = step / recipe.steps
    decay = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "constant": 1.0,
        "steps": 0.1 ** int(4 * progress),
    }[recipe.schedule]
    warmup = min(1.0, (step + 1) / (WARMUP_FRACTION * recipe.steps))
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * warmup * decay


def _get_block_index(parameter_name: str) -> int:
    """Return the index of the transformer block that holds the parameter, or -1."""
    match = BLOCK_INDEX.match(parameter_name)
    return int(match[1]) if match else -1
