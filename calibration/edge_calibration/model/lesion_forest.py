"""Fit Li et al.'s random forest, which finds the lesions among a leaf's K-means regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edge.arrays import Array, Box, Grid
from edge.datasets import indexing
from edge.datasets.label_files import LabelledImage, list_labelled_images
from edge.datasets.label_masks import UNLABELLED_INDEX
from edge.errors import EdgeError
from edge.imaging.reader import read_image
from edge.imaging.transforms import compute_square_box, crop_to_box
from edge.inference.forest import MAX_DEPTH, Forest
from edge.perception.jobs import map_in_parallel
from edge.perception.segmentation.region_marks import list_marked_leaves
from edge.perception.segmentation.regions import FEATURE_COUNT, add_relative_colours, split_leaf
from edge.perception.severity import compute_severity_pct

TREE_COUNT = 100
MIN_SAMPLES_PER_NODE = 3


@dataclass(frozen=True)
class LeafExample:
    """The regions of one labelled leaf. Each array has one row for each region."""

    image_path: Path
    features: Array
    area_fractions: Array
    lesion_fractions: Array
    severity_pct: float
    box: Box | None = None  # None if the label covers every subject leaf of the image

    @property
    def lesion(self) -> Array:
        return self.lesion_fractions > 0.5


def read_examples(directory: Path) -> list[LeafExample]:
    """Read the masks and `edge label` files of `directory`, except those of a `test` split."""
    if directory.resolve().name.lower() == "test":
        raise EdgeError(f"{directory}: is a test split, which no model may be fitted on")
    splits = indexing.find_splits(directory)
    directories = (
        [path for name, path in splits.items() if name != "test"] if splits else [directory]
    )
    examples: list[LeafExample] = []
    for path in directories:
        examples += _read_label_examples(path) or (
            read_mask_examples(path) if indexing.has_masks(path) else []
        )
    return examples


def read_mask_examples(directory: Path) -> list[LeafExample]:
    images = indexing.list_masked_images(directory)
    examples = map_in_parallel(lambda image: _create_example(image.path, image.read_mask), images)
    return [example for example in examples if example]


def has_both_classes(examples: Sequence[LeafExample]) -> bool:
    """Return whether some region is mostly lesion, and some region mostly healthy."""
    is_lesion = [example.lesion_fractions[example.area_fractions > 0] > 0.5 for example in examples]
    return bool(examples) and len(np.unique(np.concatenate(is_lesion))) == 2


def fit_forest(
    examples: Sequence[LeafExample], as_published: bool = False, seed: int = 0
) -> Forest:
    """Fit a forest that estimates the lesion fraction of each region.

    With `as_published`, it calls each whole region lesion or healthy, from the paper's 16 features.
    """
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    has_area = np.concatenate([example.area_fractions for example in examples]) > 0
    inputs = np.vstack(
        [add_relative_colours(example.features, example.area_fractions) for example in examples]
    )
    lesion_fractions = np.concatenate([example.lesion_fractions for example in examples])[has_area]
    settings = {"max_depth": MAX_DEPTH, "max_features": "sqrt", "random_state": seed}
    if as_published:
        forest = RandomForestClassifier(TREE_COUNT, **settings)
        forest.fit(inputs[has_area, :FEATURE_COUNT], lesion_fractions > 0.5)
    else:
        forest = RandomForestRegressor(
            TREE_COUNT, min_samples_leaf=MIN_SAMPLES_PER_NODE, **settings
        )
        forest.fit(inputs[has_area], lesion_fractions)
    return convert_forest(forest)


def convert_forest(forest: Any) -> Forest:
    """Convert a fitted scikit-learn forest, regressor or binary classifier, to plain arrays."""
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
    children = []
    for root, tree in zip(roots, trees, strict=True):
        pairs = np.column_stack([tree.children_left, tree.children_right])
        children.append(root + np.where(pairs < 0, np.arange(len(pairs))[:, None], pairs))
    values = np.concatenate([tree.value[:, 0] for tree in trees])
    is_regression = not hasattr(forest, "classes_")
    lesion = values[:, 0] if is_regression else values @ forest.classes_ / values.sum(axis=1)
    return Forest(
        roots=roots,
        feature=np.concatenate([tree.feature.clip(min=0) for tree in trees]).astype(np.uint8),
        threshold=np.concatenate([tree.threshold for tree in trees]),
        children=np.concatenate(children).astype(np.int32),
        lesion=lesion.astype(np.float32),
        is_regression=is_regression,
    )


def _create_example(image_path: Path, read_mask: Callable[[], Grid]) -> LeafExample | None:
    mask = read_mask()
    if not (mask > 0).any():
        return None
    box = compute_square_box(mask > 0, mask.shape, 0)
    mask = crop_to_box(mask, box)
    regions = split_leaf(crop_to_box(read_image(image_path), box), mask > 0)
    is_lesion = mask == indexing.LESION
    severity_pct = compute_severity_pct(int(is_lesion.sum()), int((mask > 0).sum()))
    return LeafExample(
        image_path,
        regions.features,
        regions.area_fractions,
        regions.compute_overlaps(is_lesion),
        severity_pct,
    )


def _read_label_examples(directory: Path) -> list[LeafExample]:
    """Read the leaves that `edge label` stored as masks, or as version 1 region marks."""
    images = [
        image
        for image in list_labelled_images(directory)
        if image.kind != "canopy" and "lesion" in image.labelled_channels
    ]
    mask_examples = map_in_parallel(
        lambda image: _create_example(image.image_path, partial(_read_index_mask, image)), images
    )
    marked_examples = [
        LeafExample(
            image_path,
            np.array([region.features for region in leaf.regions]),
            np.array([region.share for region in leaf.regions]),
            np.array([region.lesion for region in leaf.regions], float),
            leaf.severity_pct,
            leaf.box,
        )
        for image_path, leaf in list_marked_leaves(directory)
    ]
    return [example for example in mask_examples if example] + marked_examples


def _read_index_mask(image: LabelledImage) -> Grid:
    mask = image.read_masks().to_index_mask()
    return np.where(mask == UNLABELLED_INDEX, 0, mask)
