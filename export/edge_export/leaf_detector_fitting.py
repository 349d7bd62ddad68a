"""Fit a LeafDetector to a classifier's frozen features, on scenes whose leaves have boxes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from edge.arrays import Array, Box, Image
from edge.imaging.reader import read_image
from edge.imaging.transforms import crop_to_box, resize_antialiased
from edge.inference.leaf_detector import (
    DISTANCE_UNIT,
    MAX_LOG_DISTANCE,
    LeafDetector,
    compute_cell_centres,
)
from edge.inference.model import Model
from edge.perception.tta import POSES, Pose, infer_with_tta

SINGLE_LEAF_BOX = (0.04, 0.04, 0.96, 0.96)
CROP_FRACTION_RANGE = (0.55, 0.8)
MIN_VISIBLE_FRACTION = 0.4  # of a box's area, for it to count in a crop
COMPONENT_COUNT = 64  # principal components, since a few hundred scenes cannot fit all features
HIDDEN_WIDTH = 48
LAYER_COUNT = 3
STEP_COUNT = 1500
BATCH_SIZE = 12
LEARNING_RATE = 5e-3
WEIGHT_DECAY = 0.1
CHANNEL_DROPOUT = 0.2


def fit_leaf_detector(
    model: Model,
    boxes_by_scene: Mapping[Path, Sequence[Box]],
    single_leaves: Sequence[Path],
    excluded_feature_count: int = 0,
    step_count: int = STEP_COUNT,
) -> LeafDetector:
    """Without `single_leaves`, the leaflets of a close-up would be taken for separate leaves.

    The last `excluded_feature_count` features get no weight.
    """
    grids = []
    boxes = []
    for image_bgr, image_boxes in _generate_views(boxes_by_scene, single_leaves):
        resized_bgr = resize_antialiased(image_bgr, model.manifest.inputs.photo)
        grids.append(infer_with_tta(model, resized_bgr)["features"])
        boxes.append(image_boxes)
    features = np.stack(grids)
    mean, axes = _compute_principal_axes(features, excluded_feature_count)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        first, *layers = _train_layers(features @ axes - mean @ axes, boxes, step_count)
    weights = first.weight.detach().numpy().reshape(HIDDEN_WIDTH, 2, -1).transpose(1, 2, 0)
    projection = axes @ weights
    first_bias, *biases = (layer.state_dict()["bias"].numpy() for layer in (first, *layers))
    return LeafDetector(
        projection,
        np.stack([layer.weight.detach().numpy() for layer in layers]),
        np.stack([first_bias - mean @ projection.sum(axis=0), *biases]),
    )


def _generate_views(
    boxes_by_scene: Mapping[Path, Sequence[Box]], single_leaves: Sequence[Path]
) -> Iterator[tuple[Image, Array]]:
    """Yield each image with its boxes (N, 4), and one random crop of each scene."""
    rng = np.random.default_rng(0)
    for path in single_leaves:
        yield read_image(path), np.array([SINGLE_LEAF_BOX])
    for path, boxes in boxes_by_scene.items():
        image_bgr = read_image(path)
        yield image_bgr, np.array(boxes)
        size = rng.uniform(*CROP_FRACTION_RANGE)
        x, y = rng.uniform(0, 1 - size, 2)
        shifted = (np.array(boxes) - (x, y, x, y)) / size
        clipped = shifted.clip(0, 1)
        is_visible = _compute_areas(clipped) > MIN_VISIBLE_FRACTION * _compute_areas(shifted)
        if is_visible.any():
            yield crop_to_box(image_bgr, (x, y, x + size, y + size)), clipped[is_visible]


def _compute_principal_axes(features: Array, excluded_feature_count: int) -> tuple[Array, Array]:
    """Return the mean (D,) and the axes (D, COMPONENT_COUNT), which are halfway to whitening."""
    rows = features.reshape(-1, features.shape[-1])[::3]
    variances, axes = np.linalg.eigh(np.cov(rows[:, : rows.shape[1] - excluded_feature_count].T))
    variances = variances[-COMPONENT_COUNT:] + 1e-3 * variances.max()
    axes = axes[:, -COMPONENT_COUNT:] / (variances * variances.mean()) ** 0.25
    return rows.mean(axis=0), np.pad(axes, [(0, excluded_feature_count), (0, 0)]).astype(np.float32)


def _train_layers(inputs: Array, boxes: Sequence[Array], step_count: int) -> list[nn.Conv2d]:
    """Train on `inputs` (images, size, size, components), in all eight poses."""
    layers = [nn.Conv2d(2 * inputs.shape[-1], HIDDEN_WIDTH, 1)]
    layers += [nn.Conv2d(HIDDEN_WIDTH, HIDDEN_WIDTH, 3, padding=1) for _ in range(LAYER_COUNT)]
    optimizer = torch.optim.AdamW(nn.ModuleList(layers).parameters(), weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, step_count)
    centres = compute_cell_centres(*inputs.shape[1:3])
    for step in range(step_count):
        pose = POSES[step % len(POSES)]
        indices = torch.randint(len(inputs), (BATCH_SIZE,)).tolist()
        grids = np.stack([pose.transform_grid(inputs[index]) for index in indices])
        posed_boxes = [_transform_boxes(boxes[index], pose) for index in indices]
        targets = [_assign_boxes(image_boxes, centres) for image_boxes in posed_boxes]
        hidden = torch.from_numpy(grids).permute(0, 3, 1, 2)
        hidden = torch.cat([hidden, hidden.mean((2, 3), keepdim=True).expand_as(hidden)], 1)
        hidden = layers[0](functional.dropout2d(hidden, CHANNEL_DROPOUT))
        for layer in layers[1:]:
            hidden = layer(hidden.relu())
        outputs = hidden.permute(0, 2, 3, 1).flatten(0, 2)
        loss = _compute_loss(outputs, torch.from_numpy(np.vstack(targets)).float())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
    return layers


def _transform_boxes(boxes: Array, pose: Pose) -> Array:
    is_flipped = np.array([pose.flip_x, pose.flip_y] * 2)
    flipped = np.where(is_flipped, 1 - boxes[:, [2, 3, 0, 1]], boxes)
    return flipped[:, [1, 0, 3, 2]] if pose.transpose else flipped


def _assign_boxes(boxes: Array, centres: Array) -> Array:
    """Return each cell's centredness in its best box, and its distances to that box's sides."""
    before = centres[:, None] - boxes[:, :2]
    after = boxes[:, 2:] - centres[:, None]
    ratios = np.minimum(before, after).clip(min=0) / np.maximum(before, after)
    candidates = np.dstack([np.sqrt(ratios.prod(axis=-1)), before, after])
    return np.asarray(candidates[np.arange(len(centres)), candidates[..., 0].argmax(axis=1)])


def _compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    signs = torch.tensor([-1, -1, 1, 1])  # from distances to corners around the cell's centre
    boxes = signs * DISTANCE_UNIT * outputs[:, 1:5].clamp(max=MAX_LOG_DISTANCE).exp()
    box_losses = generalized_box_iou_loss(boxes, signs * targets[:, 1:])
    # Otherwise the many cells of a large box would outweigh all small leaves.
    weights = targets[:, 0] / (targets[:, 1:3] + targets[:, 3:]).prod(1).sqrt()
    centredness_loss = functional.binary_cross_entropy_with_logits(outputs[:, 0], targets[:, 0])
    return centredness_loss + (weights * box_losses).sum() / (weights.sum() + 1e-6)


def _compute_areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
