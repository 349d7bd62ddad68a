"""Refit a classifier's linear head on the unaugmented training photos, before a validation check.

A short run sees each photo only once or twice, so its head is far from converged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge.imaging.reader import read_image
from edge.imaging.transforms import resize_antialiased
from edge_training.data.classes import ClassDataset
from edge_training.data.classification import LABEL_BY_KIND
from edge_training.objectives.classification import ClassificationLoss
from edge_training.recipe import SINGLE_LEAF_KINDS

BATCH_SIZE = 8
ANCHOR_BATCH_COUNT = 16
ANCHOR_CELLS_PER_IMAGE = 32
ANCHOR_WEIGHT = 3.0
RIDGE_WEIGHT = 0.001  # on the change of the weights, for standardized features
MAX_OUTLIER_COUNT = 150  # from each set of leaves that belong to none of the classes
MAX_ITERATIONS = 300


class WeightedFeatures(NamedTuple):
    features: Tensor
    probabilities: Tensor
    weights: Tensor


def refit_head(objective: ClassificationLoss, dataset: ClassDataset) -> None:
    """Update the head of `objective.deployed_network` in place."""
    network = objective.deployed_network.eval()
    device = network.head.weight.device
    sets = []
    for image_set, split in dataset.splits:
        if image_set.kind in SINGLE_LEAF_KINDS:
            images = split.train
            labels = torch.tensor([dataset.get_class_index(image.label) for image in images])
        elif image_set.kind in LABEL_BY_KIND:  # without them, the head is sure of other plants too
            images = split.train[:: math.ceil(len(split.train) / MAX_OUTLIER_COUNT)]
            labels = torch.full((len(images),), LABEL_BY_KIND[image_set.kind])
        else:
            continue
        label_noise = torch.full((len(images),), float(image_set.label_noise), device=device)
        probabilities = objective.create_distribution(labels.to(device), label_noise)
        features = _pool_photos(objective, [image.path for image in images])
        weights = torch.full_like(label_noise, image_set.share / len(images))
        sets.append((features, probabilities, weights))
    examples = WeightedFeatures(*map(torch.cat, zip(*sets, strict=True)))
    fit_head(network.head, examples, sample_cells(network, dataset), objective.is_disease)


def fit_head(
    head: nn.Linear, examples: WeightedFeatures, cells: Tensor, is_disease: Tensor
) -> None:
    """Fit `head` to `examples`, and keep the probability of disease that it gives to `cells`.

    The daemon applies the same head to single cells of frames, which no photo resembles.
    """
    mean = examples.features.mean(0)
    deviation = examples.features.std(0) + 1e-6
    features = torch.cat([examples.features, cells])
    standardized = (features - mean) / deviation
    example_count = len(examples.features)
    weights = examples.weights / examples.weights.sum()
    with torch.no_grad():
        initial_logits = head(features)
        initial_disease = (initial_logits[example_count:].softmax(-1) @ is_disease).clamp(0, 1)
    weight_change = torch.zeros_like(head.weight, requires_grad=True)
    bias_change = torch.zeros_like(head.bias, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight_change, bias_change], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Any:
        optimizer.zero_grad()
        logits = initial_logits + functional.linear(standardized, weight_change, bias_change)
        example_losses = functional.cross_entropy(
            logits[:example_count], examples.probabilities, reduction="none"
        )
        disease = (logits[example_count:].softmax(-1) @ is_disease).clamp(1e-6, 1 - 1e-6)
        loss = weights @ example_losses + RIDGE_WEIGHT * weight_change.square().sum()
        loss = loss + ANCHOR_WEIGHT * functional.binary_cross_entropy(disease, initial_disease)
        torch.autograd.backward(loss)
        return loss

    optimizer.step(compute_loss)
    with torch.no_grad():
        head.weight.add_(weight_change / deviation)
        head.bias.add_(bias_change - weight_change @ (mean / deviation))


@torch.no_grad()
def sample_cells(network: Any, dataset: ClassDataset) -> Tensor:
    """Return the features of random leaf cells of the run's last training batches."""
    generator = torch.Generator().manual_seed(dataset.recipe.seed)
    cells = []
    for step in range(dataset.recipe.steps)[-ANCHOR_BATCH_COUNT:]:
        outputs = network(dataset.create_batch(step).images.to(network.head.weight.device))
        features = outputs["features"].permute(0, 2, 3, 1).flatten(0, 2)
        leaf = outputs["mask"].sigmoid().flatten().cpu()
        cell_count = ANCHOR_CELLS_PER_IMAGE * len(outputs["mask"])
        cells.append(features[torch.multinomial(leaf, cell_count, True, generator=generator)])
    return torch.cat(cells)


@torch.no_grad()
def _pool_photos(objective: ClassificationLoss, paths: Sequence[Path]) -> Tensor:
    network = objective.deployed_network
    size = (objective.recipe.sides[-1], objective.recipe.sides[-1])
    pooled = []
    for start in range(0, len(paths), BATCH_SIZE):
        images = np.stack(
            [
                resize_antialiased(read_image(path), size)
                for path in paths[start : start + BATCH_SIZE]
            ]
        )
        outputs = network(torch.from_numpy(images).to(network.head.weight.device))
        pooled.append(objective.pool_features(outputs))
    return torch.cat(pooled)
