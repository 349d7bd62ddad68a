"""Pooled features of images, or of a recorded drive cut into leaf-sized tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from edge.arrays import Array, Grid, Image
from edge.bundle.reader import BundleError
from edge.camera.recordings import read_recorded_frames
from edge.datasets.indexing import list_images
from edge.errors import EdgeError
from edge.imaging.reader import IMAGE_SUFFIXES, find_images, read_image
from edge.imaging.transforms import resize_antialiased
from edge.inference.backend import ModelOutputs
from edge.inference.model import Model
from edge.perception.classification import classify
from edge.perception.jobs import DIAGNOSE_LEAF
from edge.perception.results import Diagnosis, Prediction
from edge.perception.tta import infer_with_tta

FRAME_INTERVAL_S = 0.5
MAX_TILES = 1200
CELLS_PER_IMAGE = 4
FOLIAGE_CELLS_PER_FRAME = 8
BACKGROUND_CELLS_PER_FRAME = 4
FRAME_COUNT = 32
ImageSource = Path | Image


@dataclass(frozen=True)
class Embeddings:
    """One row of `features` (N, D) and of `has_leaf` (N,) for each usable image in `sources`."""

    sources: list[ImageSource]
    features: Array
    has_leaf: Array
    cell_offsets: Array  # (CELLS_PER_IMAGE × N, D): a leaf cell's features less its image's
    errors: dict[Path, str]  # why each omitted file is unusable

    @property
    def paths(self) -> list[Path]:
        """The sources that are files."""
        return [source for source in self.sources if isinstance(source, Path)]


def embed_images(model: Model, paths: Sequence[Path]) -> Embeddings:
    """Compute the features that the classification head receives for each image."""
    require_features(model)
    predictions = [leaves[0] for leaves in _EMBEDDING_JOB.predict_paths(model, paths)]
    errors = {
        path: prediction.finding.message or ""
        for path, prediction in zip(paths, predictions, strict=True)
        if prediction.features is None
    }
    return _collect_embeddings(paths, predictions, errors)


def embed_unlabelled(model: Model, source: Path) -> Embeddings:
    """Embed a directory of images, one image, or the tiles of a video."""
    if source.is_dir() or source.suffix.lower() in IMAGE_SUFFIXES:
        if not (paths := list(find_images([source]))):
            raise EdgeError(f"{source}: no photos")
        return embed_images(model, paths)
    require_features(model)
    tiles = list(islice(_read_tiles(source, model.manifest.inputs.photo), MAX_TILES))
    predictions = [_EMBEDDING_JOB.predict_image(model, tile)[0] for tile in tiles]
    return _collect_embeddings(tiles, predictions, {})


def embed_frame_cells(model: Model, directories: Sequence[Path]) -> tuple[Array, Array]:
    """Return foliage and background features (N, D), from a few images run as frames."""
    size = model.manifest.inputs.frame
    foliage_cells: list[Array] = []
    background_cells: list[Array] = []
    for directory in directories:
        for path in sample_evenly(list_images(directory), max(FRAME_COUNT // len(directories), 1)):
            resized_bgr = resize_antialiased(read_image(path, 2 * max(size)), size)
            outputs = infer_with_tta(model, resized_bgr)
            leaf = classify.get_leaf_mask(model, outputs)
            foliage_cells.extend(_sample_cells(outputs, leaf, FOLIAGE_CELLS_PER_FRAME))
            background_cells.extend(_sample_cells(outputs, 1 - leaf, BACKGROUND_CELLS_PER_FRAME))
    return np.array(foliage_cells), np.array(background_cells)


def sample_evenly(paths: Sequence[Path], max_count: int) -> list[Path]:
    count = min(len(paths), max_count)
    return [paths[index * len(paths) // count] for index in range(count)]


def require_features(model: Model) -> None:
    if "features" not in model.manifest.outputs:
        raise BundleError(f"{model.name}: this bundle has no `features` output to learn from")


def _embed_image(model: Model, image_bgr: Image) -> list[Prediction[Diagnosis]]:
    """Return features (1 + CELLS_PER_IMAGE, D): the pooled ones, then those of leaf cells."""
    outputs = classify.infer_photo(model, image_bgr)
    finding = Diagnosis(status="ok" if classify.has_leaf(model, outputs) else "no_leaf")
    cells = _sample_cells(outputs, classify.get_leaf_mask(model, outputs), CELLS_PER_IMAGE)
    has_one_cell = outputs["features"].size == len(cells[0])
    pooled = cells[0] if has_one_cell else classify.pool_features(model, outputs)
    return [Prediction(finding, features=np.vstack([pooled, cells]))]


def _sample_cells(outputs: ModelOutputs, areas: Grid, cell_count: int) -> Array:
    """Return the features of `cell_count` cells, spread evenly over their `areas`."""
    cumulative_areas = np.cumsum(areas + 1e-6)
    quantiles = (np.arange(cell_count) + 0.5) / cell_count
    cell_indices = np.searchsorted(cumulative_areas, quantiles * cumulative_areas[-1])
    return np.asarray(outputs["features"].reshape(len(cumulative_areas), -1)[cell_indices])


_EMBEDDING_JOB = replace(DIAGNOSE_LEAF, predict=_embed_image)


def _collect_embeddings(
    sources: Sequence[ImageSource],
    predictions: Sequence[Prediction[Diagnosis]],
    errors: dict[Path, str],
) -> Embeddings:
    usable = [
        index for index, prediction in enumerate(predictions) if prediction.features is not None
    ]
    stacks = [np.asarray(predictions[index].features) for index in usable]
    return Embeddings(
        [sources[index] for index in usable],
        np.array([stack[0] for stack in stacks], np.float32),
        np.array([predictions[index].finding.status == "ok" for index in usable], bool),
        np.array([row - stack[0] for stack in stacks for row in stack[1:]], np.float32),
        errors,
    )


def _read_tiles(video_path: Path, size: tuple[int, int]) -> Iterator[Image]:
    next_frame_s = 0.0
    for timestamp_s, frame in read_recorded_frames(video_path, 1):
        if timestamp_s < next_frame_s or isinstance(frame, Exception):
            continue
        next_frame_s = timestamp_s + FRAME_INTERVAL_S
        tile_size = min(frame.shape[:2]) // 2
        for top in range(0, frame.shape[0] - tile_size + 1, tile_size):
            for left in range(0, frame.shape[1] - tile_size + 1, tile_size):
                yield resize_antialiased(
                    frame[top : top + tile_size, left : left + tile_size], size
                )
