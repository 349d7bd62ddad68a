"""Batches drawn from several sets. A batch depends only on the seed, the step and the process."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from edge.arrays import Array, Grid, Image
from edge.camera.recordings import read_recorded_frames
from edge.datasets.indexing import ClassImage, MaskedImage, list_masked_images
from edge.errors import EdgeError
from edge.imaging.reader import ImageReadError, find_images, read_image
from edge.perception.jobs import map_in_parallel
from edge_training.augmentation.camera import corrupt_sample
from edge_training.augmentation.geometric import warp_whole_image
from edge_training.augmentation.textures import create_clutter, create_surface
from edge_training.data.sample_cache import SampleCache
from edge_training.data.samples import LazySample, Sample, choose_item, create_weighted_sampler
from edge_training.data.splits import Split, split_set
from edge_training.recipe import CLASS_KINDS, ImageSet, Recipe
from edge_training.teachers import EmbeddingTeacher

Sampler = Callable[[Generator, int], Sample]  # draws a random sample of the given image size
Item = TypeVar("Item")
log = logging.getLogger("edge.train")


@dataclass(frozen=True)
class Batch:
    """The last `len(pool_indices)` samples are FixMatch's unlabelled ones."""

    images: Tensor  # uint8 NHWC BGR
    target: Tensor  # NCHW from 0 to 1, at the network's output stride
    weight: Tensor
    labels: Tensor
    label_noise: Tensor  # of each sample's set
    embeddings: Tensor  # zeros where the teacher has none
    weak_images: Tensor  # the weakly augmented views of the unlabelled samples
    pool_indices: Tensor

    def to(self, device: torch.device) -> Batch:
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in vars(self).values()))

    def pin_memory(self) -> Batch:
        return Batch(*(tensor.pin_memory() for tensor in vars(self).values()))


class MixedDataset(ABC):
    """The sets of a recipe. Each task's subclass defines how a set becomes samples."""

    classes: list[str]

    def __init__(self, recipe: Recipe, data_directory: Path) -> None:
        self.recipe = recipe
        self.data_directory = data_directory
        self.embedding_size = 0
        self.teacher = None
        if recipe.teacher and not recipe.teacher.online and recipe.teacher.is_timm_model:
            self.teacher = EmbeddingTeacher(recipe.teacher.model, recipe.teacher.side)
        self.splits = self._split_sets()
        self._stored_size = 7 * max(recipe.sides) // 4  # of an image's short side, at most
        self._cache = SampleCache()
        self._scenery: list[LazySample] = []
        self._read_errors: list[str] = []
        self.prepare_sets()
        self._sets = [image_set for image_set in recipe.sets if image_set.kind != "unlabelled"]
        self._samplers = [self.create_sampler(image_set) for image_set in self._sets]
        if self._read_errors:
            raise EdgeError("; ".join(self._read_errors))
        self._choose_set = create_weighted_sampler([image_set.share for image_set in self._sets])

    @abstractmethod
    def prepare_sets(self) -> None:
        """Called after the sets are split, and before any sampler is created."""

    @abstractmethod
    def create_sampler(self, image_set: ImageSet) -> Sampler: ...

    @abstractmethod
    def create_leafless_sample(self, image_bgr: Image) -> Sample: ...

    def draw_unlabelled(self, rng: Generator, image_size: int) -> list[tuple[int, Image, Sample]]:
        """Return the pool index, weak view and strong view of each unlabelled sample."""
        return []

    def create_batch(self, step: int, process_index: int = 0) -> Batch:
        rng = np.random.default_rng([self.recipe.seed, step, process_index])
        image_size = self.recipe.get_image_size(step)
        set_indices = [self._choose_set(rng) for _ in range(self.recipe.batch)]
        samples = [self._samplers[index](rng, image_size) for index in set_indices]
        unlabelled = self.draw_unlabelled(rng, image_size)
        samples += [strong_view for _, _, strong_view in unlabelled]
        if self.recipe.augment == "field":
            samples = [corrupt_sample(rng, sample) for sample in samples]
        label_noise = [self._sets[index].label_noise for index in set_indices]
        no_embedding = np.zeros(self.embedding_size, np.float32)
        embeddings = [
            no_embedding if sample.embedding is None else sample.embedding for sample in samples
        ]
        grid_size = image_size // self.recipe.output_stride
        return Batch(
            images=torch.from_numpy(np.stack([sample.image_bgr for sample in samples])),
            target=_stack_labels([sample.target for sample in samples], grid_size),
            weight=_stack_labels([sample.weight for sample in samples], grid_size),
            labels=torch.tensor([sample.label for sample in samples]),
            label_noise=torch.tensor(label_noise + [0] * len(unlabelled)).float(),
            embeddings=torch.from_numpy(np.stack(embeddings)),
            weak_images=torch.from_numpy(np.array([view for _, view, _ in unlabelled], np.uint8)),
            pool_indices=torch.tensor([index for index, _, _ in unlabelled], dtype=torch.long),
        )

    def draw_background(self, rng: Generator, image_size: int) -> Sample:
        if self._scenery and rng.random() < 0.55:
            scenery = choose_item(rng, self._scenery)()
            return warp_whole_image(rng, scenery, image_size, rng.uniform(1, 1.8))
        create_image = create_surface if rng.random() < 0.5 else create_clutter
        return self.create_leafless_sample(create_image(rng, image_size))

    def create_scenery_sampler(self, image_set: ImageSet) -> Sampler:
        self._scenery += self.load_frames(
            image_set, lambda _, image_bgr: self.create_leafless_sample(image_bgr)
        )
        return self.draw_background

    def create_balanced_sampler(self, labels: Sequence[object]) -> Callable[[Generator], int]:
        """Return a function that draws an index, favouring small classes by `recipe.balance`."""
        class_sizes = Counter(labels)
        exponent = -self.recipe.balance
        return create_weighted_sampler([class_sizes[label] ** exponent for label in labels])

    def get_training_images(self, image_set: ImageSet) -> list[ClassImage]:
        return next(split.train for other_set, split in self.splits if other_set is image_set)

    def load_samples(
        self, items: Iterable[Item], decode_sample: Callable[[Item], Sample]
    ) -> list[LazySample]:
        """Decode each item once. Unreadable ones are collected, so that one error names all."""

        def cache_item(item: Item) -> LazySample | ImageReadError:
            try:
                return self._cache.add_sample(partial(decode_sample, item))
            except ImageReadError as error:
                return error

        results = list(map_in_parallel(cache_item, items))
        self._read_errors += [
            str(result) for result in results if isinstance(result, ImageReadError)
        ]
        return [result for result in results if not isinstance(result, ImageReadError)]

    def load_class_images(
        self, images: Sequence[ClassImage], label_image: Callable[[ClassImage, Image], Sample]
    ) -> list[LazySample]:
        return self.load_samples(
            images, lambda image: label_image(image, self.read_image(image.path))
        )

    def load_masked_images(
        self, images: Sequence[MaskedImage], label_image: Callable[[Image, Grid], Sample]
    ) -> list[LazySample]:
        def decode_sample(image: MaskedImage) -> Sample:
            image_bgr = self.read_image(image.path)
            size = image_bgr.shape[1::-1]
            mask = cv2.resize(image.read_mask(), size, interpolation=cv2.INTER_NEAREST_EXACT)
            return label_image(image_bgr, mask)

        return self.load_samples(images, decode_sample)

    def list_masked_images(self, image_set: ImageSet) -> list[MaskedImage]:
        return list_masked_images(image_set.find_training_directory(self.data_directory))

    @staticmethod
    def read_masks(images: Iterable[MaskedImage]) -> Iterable[Grid]:
        """Yield the readable masks. `load_masked_images` reports the others."""
        for image in images:
            with suppress(ImageReadError):
                yield image.read_mask()

    def load_frames(
        self, image_set: ImageSet, label_image: Callable[[Path, Image], Sample]
    ) -> list[LazySample]:
        """Load the images of a directory, or the frames of a video."""
        source = image_set.find_training_directory(self.data_directory)
        if source.is_file():
            return self.load_samples(self.read_video(image_set), partial(label_image, source))
        paths = [path for path in find_images([source]) if image_set.includes_file(path)]
        if not paths:
            raise EdgeError(f"{source}: no image matches the set's `classes` and `exclude`")
        return self.load_samples(paths, lambda path: label_image(path, self.read_image(path)))

    def read_video(self, image_set: ImageSet) -> Iterable[Image]:
        frames = read_recorded_frames(self.data_directory / image_set.path, 1)
        for _, frame in islice(frames, *(image_set.frames or (None,))):
            if isinstance(frame, ImageReadError):
                raise frame
            yield self._shrink_image(frame)

    def read_image(self, path: Path) -> Image:
        return self._shrink_image(read_image(path, self._stored_size))

    def attach_embeddings(
        self, samples: list[LazySample], paths: Sequence[Path]
    ) -> list[LazySample]:
        """Add the cached teacher's embeddings, less their mean, which only identifies the set."""
        settings = self.recipe.teacher
        if not (self.teacher and settings and settings.weight and paths) or self._read_errors:
            return samples
        embeddings = self.teacher.embed_images(paths)
        embeddings -= embeddings.mean(axis=0)
        self.embedding_size = embeddings.shape[1]

        def load_sample(sample: LazySample, embedding: Array) -> Sample:
            return replace(sample(), embedding=embedding)

        return [partial(load_sample, *pair) for pair in zip(samples, embeddings, strict=True)]

    def _split_sets(self) -> list[tuple[ImageSet, Split]]:
        """Split every set of classes. One error names the problems of all sets."""
        splits = []
        errors = []
        for image_set in self.recipe.sets:
            if image_set.kind in (*CLASS_KINDS, "unlabelled"):
                try:
                    splits.append((image_set, split_set(image_set, self.data_directory)))
                except EdgeError as error:
                    errors.append(str(error))
        if errors:
            raise EdgeError("; ".join(errors))
        for _, split in splits:
            for note in split.notes:
                log.warning("%s", note)
        return splits

    def _shrink_image(self, image_bgr: Image) -> Image:
        scale = self._stored_size / min(image_bgr.shape[:2])
        if scale >= 1:
            return image_bgr
        return cv2.resize(image_bgr, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def _stack_labels(arrays: list[Grid], grid_size: int) -> Tensor:
    size = (grid_size, grid_size)
    grids = [cv2.resize(array, size, interpolation=cv2.INTER_AREA) for array in arrays]
    return torch.from_numpy(np.stack(grids)).permute(0, 3, 1, 2) / 255
