"""A recipe's dataset and objective, and the manifest that describes its network."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from edge.bundle.manifest import InputSpec, Manifest, Role
from edge_training.data.classes import ClassDataset
from edge_training.data.classification import ClassificationDataset
from edge_training.data.dataset import MixedDataset
from edge_training.data.plain import PlainDataset
from edge_training.data.segmentation import SegmentationDataset
from edge_training.models.loading import describe_architecture
from edge_training.objectives.base import Objective
from edge_training.objectives.classification import ClassificationLoss
from edge_training.objectives.segmentation import SegmentationLoss
from edge_training.recipe import Recipe


def create_dataset(recipe: Recipe, data_directory: Path) -> MixedDataset:
    if recipe.task == "segmentation":
        return SegmentationDataset(recipe, data_directory)
    dataset_class = ClassificationDataset if recipe.augment == "field" else PlainDataset
    return dataset_class(recipe, data_directory)


def create_objective(network: nn.Module, dataset: MixedDataset) -> Objective:
    if isinstance(dataset, ClassDataset):
        return ClassificationLoss(network, dataset)
    return SegmentationLoss(network, dataset)


def create_manifest(recipe: Recipe, classes: list[str], network: nn.Module) -> Manifest:
    """`classes` are the mask's channels for segmentation."""
    is_segmentation = recipe.task == "segmentation"
    photo_size = (recipe.sides[-1], recipe.sides[-1])
    has_fixed_size = getattr(getattr(network, "backbone", None), "has_fixed_size", False)
    frame_size = recipe.frame if recipe.is_dense and not has_fixed_size else photo_size
    outputs: dict[Role, list[str]]
    if is_segmentation:
        outputs = {"mask": classes if recipe.is_dense else ["subject_leaf"]}
    else:
        outputs = {"mask": ["foliage"], "features": []} if recipe.is_dense else {"features": []}
    # All eight poses make a grade independent of rotation. Only the small network can afford them.
    poses = 8 if is_segmentation and recipe.network == "mobilenet" else 1
    # A canonical pose may be any right angle, and plain classification keeps photos upright.
    has_seen_all_rotations = is_segmentation or recipe.augment == "field"
    return Manifest(
        task=recipe.task,
        crop=recipe.crop,
        classes=[] if is_segmentation else classes,
        inputs=InputSpec(
            photo=photo_size,
            frame=frame_size,
            portrait_frame=frame_size[::-1],
            poses=poses,
            canonical_pose=recipe.network == "timm" and has_seen_all_rotations,
        ),
        outputs=outputs,
        method="paper" if recipe.network.startswith("hrnet") else "network",
        architecture=describe_architecture(recipe, classes),
    )
