"""Read and embed the images that `edge adapt` is given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.datasets import duplicates, indexing
from edge.errors import EdgeError
from edge.files.tables import normalize_name
from edge.imaging.reader import read_image
from edge.inference.model import Model
from edge_calibration.few_shot.embedding import (
    Embeddings,
    ImageSource,
    embed_images,
    embed_unlabelled,
)
from edge_calibration.few_shot.heads import FeatureSamples
from edge_calibration.few_shot.holdout import HoldoutSet, embed_holdout_set

MAX_LABELLED_IMAGES = 3000
THUMBNAIL_DECODE_SIZE = 256


@dataclass(frozen=True)
class AdaptationInputs:
    classes: list[str]  # the old ones first
    samples: FeatureSamples
    labelled_paths: list[Path]
    has_leaf: Array  # for each labelled image
    groups: Array  # for each labelled image; near-duplicates share a number
    unlabelled_sources: list[ImageSource]
    omitted: list[str]  # unlabelled files that cannot be used, each with the reason


def read_inputs(
    model: Model, labelled_path: Path, unlabelled_path: Path | None, old_classes: Sequence[str]
) -> AdaptationInputs:
    images, unlabelled_rows = _list_training_images(labelled_path)
    name_by_spelling = {normalize_name(image.label): image.label for image in images}
    name_by_spelling |= {normalize_name(name): name for name in old_classes}
    classes = [
        *old_classes,
        *(name for name in name_by_spelling.values() if name not in old_classes),
    ]
    if len(classes) < 2:
        raise EdgeError(f"{labelled_path}: a new crop needs two classes or more; add `healthy`")
    paths = [image.path for image in images]
    labels = np.array(
        [classes.index(name_by_spelling[normalize_name(image.label)]) for image in images]
    )
    labelled = embed_images(model, paths)
    if labelled.errors:
        raise EdgeError("; ".join(f"{path}: {cause}" for path, cause in labelled.errors.items()))
    pools = [embed_images(model, unlabelled_rows)]
    if unlabelled_path:
        pools.append(embed_unlabelled(model, unlabelled_path))
    sources, unlabelled_features = _filter_unlabelled(pools, labelled)
    thumbnails = [
        duplicates.compute_thumbnail(read_image(path, THUMBNAIL_DECODE_SIZE)) for path in paths
    ]
    return AdaptationInputs(
        classes,
        FeatureSamples(labelled.features, labels, unlabelled_features),
        paths,
        labelled.has_leaf,
        duplicates.group_duplicates(thumbnails),
        sources,
        [f"{path}: {cause}" for pool in pools for path, cause in pool.errors.items()],
    )


def read_user_holdout(model: Model, path: Path, inputs: AdaptationInputs) -> HoldoutSet:
    """Embed the old classes' images under `path`: its `val` split, if it has splits."""
    splits = indexing.find_splits(path)
    if path.resolve().name.lower() == "test" or (splits and "val" not in splits):
        raise EdgeError(f"{path}: --holdout tunes the update, so it takes a val split, never test")
    images = indexing.list_class_images(splits.get("val", path))
    if any(image.split for image in images):
        images = [image for image in images if image.split == "val"]
    holdout_set = embed_holdout_set(model, path.resolve().name, images)
    fitted_features = {features.tobytes() for features in inputs.samples.labelled}
    is_unseen = np.array([row.tobytes() not in fitted_features for row in holdout_set.features])
    if not is_unseen.any():
        raise EdgeError(
            f"{path}: --holdout has no photo of the bundle's classes "
            f"({', '.join(model.manifest.classes)}) other than those being fitted"
        )
    return HoldoutSet(
        holdout_set.name, holdout_set.features[is_unseen], holdout_set.labels[is_unseen]
    )


def _list_training_images(source: Path) -> tuple[list[indexing.ClassImage], list[Path]]:
    """List the labelled images and a CSV's unlabelled rows, except those of a `test` split."""
    splits = indexing.find_splits(source)
    if source.resolve().name.lower() == "test" or (splits and "train" not in splits):
        raise EdgeError(f"{source}: no model may be fitted on a test split; give training photos")
    source = splits.get("train", source)
    if indexing.has_masks(source):
        raise EdgeError(
            f"{source}: has masks, and `edge adapt` takes classes; "
            f"fine-tune with `edge train {source} --start BUNDLE --out RUN`"
        )
    if indexing.is_table(source):
        images = indexing.read_image_table(source)
    else:
        images = indexing.list_class_images(source)
    images = [image for image in images if image.split != "test"]
    labelled = [image for image in images if image.label]
    if not 0 < len(labelled) <= MAX_LABELLED_IMAGES:
        raise EdgeError(
            f"{source}: has {len(labelled)} labelled photos; give 1 to {MAX_LABELLED_IMAGES}"
        )
    return labelled, [image.path for image in images if not image.label]


def _filter_unlabelled(
    pools: Sequence[Embeddings], labelled: Embeddings
) -> tuple[list[ImageSource], Array]:
    """Drop images with no leaf, and copies of labelled ones, which would leak into validation."""
    labelled_features = {features.tobytes() for features in labelled.features}
    sources = []
    kept_features = []
    for pool in pools:
        for index in np.flatnonzero(pool.has_leaf):
            if pool.features[index].tobytes() not in labelled_features:
                sources.append(pool.sources[index])
                kept_features.append(pool.features[index])
    return sources, np.array(kept_features, np.float32).reshape(-1, labelled.features.shape[1])
