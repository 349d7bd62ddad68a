"""Embeddings by class for the episodes, with an optional cache on disk."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.bundle.writer import serialize_arrays
from edge.datasets.indexing import find_splits, list_class_images
from edge.errors import EdgeError
from edge.files.atomic import write_atomically
from edge.inference.model import Model
from edge_calibration.few_shot.embedding import embed_images


def load_class_features(
    model: Model, sets: Sequence[Path], class_names: Sequence[str], cache_path: Path | None = None
) -> dict[str, Array]:
    """Embed every image of `class_names` in all splits of `sets`, unless it is in the cache."""
    images = [
        image
        for root in sets
        for directory in find_splits(root).values() or [root]
        for image in list_class_images(directory)
        if image.label in class_names
    ]
    if missing := [name for name in class_names if all(name != image.label for image in images)]:
        raise EdgeError(f"the sets have no class {', '.join(missing)}")
    keys = {image.path: compute_cache_key(model, image.path) for image in images}
    cache = _read_cache(cache_path) if cache_path and cache_path.exists() else {}
    embedded = embed_images(model, [path for path, key in keys.items() if key not in cache])
    cache |= {keys[path]: row for path, row in zip(embedded.paths, embedded.features, strict=True)}
    if cache_path and embedded.paths:
        write_atomically(cache_path, serialize_arrays(cache))
    usable = [image for image in images if keys[image.path] in cache]
    return {
        name: np.array([cache[keys[image.path]] for image in usable if image.label == name])
        for name in class_names
    }


def compute_cache_key(model: Model, image_path: Path) -> str:
    """Hash the image's bytes with the bundle's hash and precision."""
    assert model.bundle is not None
    model_identity = f"{model.bundle.sha256}{model.precision}".encode()
    return hashlib.sha256(model_identity + image_path.read_bytes()).hexdigest()


def _read_cache(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as archive:
            cache = dict(archive)
    except (ValueError, zipfile.BadZipFile) as error:
        raise EdgeError(f"{path}: is not a cache of embeddings ({error})") from error
    if any(len(key) != 2 * hashlib.sha256().digest_size for key in cache):
        raise EdgeError(f"{path}: holds other arrays; choose another --cache")
    return cache
