"""Samples for a classifier: where the leaves are, and which of them the label describes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from edge.arrays import Grid, Image
from edge.bundle.agronomy import is_healthy_name
from edge.datasets.indexing import ClassImage
from edge.errors import EdgeError
from edge_training.augmentation.geometric import (
    create_mosaic,
    crop_frame,
    draw_mosaic_layout,
    paste_patch,
    paste_sample,
    shrink_sample,
    warp_region,
    warp_whole_image,
)
from edge_training.augmentation.leafless_scenes import create_collage
from edge_training.data import pseudo_masks
from edge_training.data.boxes import find_boxes
from edge_training.data.classes import ClassDataset
from edge_training.data.dataset import Sampler
from edge_training.data.samples import (
    ABSENT,
    NO_CLASS,
    NO_LABEL,
    UNKNOWN,
    UNKNOWN_DISEASE,
    Layers,
    LazySample,
    Sample,
    choose_item,
    create_sample,
    draw_log_uniform,
)
from edge_training.data.teacher_masks import TEACHER_WEIGHT, create_mask_teacher
from edge_training.recipe import SINGLE_LEAF_KINDS, ImageSet

LEAF, LABELLED, HEALTHY = range(3)  # channels: any leaf, one of the sample's class, a healthy one
LABEL_BY_KIND = {
    "other_leaves": NO_CLASS,
    "other_plants": NO_CLASS,
    "other_diseases": UNKNOWN_DISEASE,
}
COLLAGE_PROBABILITY = 0.7  # of the backgrounds, if the recipe has no real scenes without leaves
MIN_TEACHER_CONFIDENCE = 0.7
MIN_TEACHER_DISEASED_PROBABILITY = 0.9
FRAME_ZOOM_RANGE = (1.0, 2.6)  # a training crop is about two thirds of a frame's short side


class ClassificationDataset(ClassDataset):
    def prepare_sets(self) -> None:
        super().prepare_sets()
        healthy_indices = [
            index for index, name in enumerate(self.classes) if is_healthy_name(name)
        ]
        self._healthy_label = healthy_indices[0] if len(healthy_indices) == 1 else None
        self._field_leaves: dict[int | None, list[LazySample]] = defaultdict(list)
        self._mask_teacher = create_mask_teacher(self.recipe)
        self._healthy_frame_sets: list[list[LazySample]] = []

    def create_sampler(self, image_set: ImageSet) -> Sampler:
        match image_set.kind:
            case "leaves" | "other_leaves" | "other_diseases":
                return self._create_field_leaf_sampler(image_set)
            case "picked_leaves" | "other_plants":
                return self._create_picked_leaf_sampler(image_set)
            case "scenes":
                return self._create_scene_sampler(image_set)
            case "masked":
                images = self.list_masked_images(image_set)
                return _create_frame_sampler(self.load_masked_images(images, _label_canopy))
            case "healthy_frames":
                return self._create_healthy_frame_sampler(image_set)
            case "frames":
                return _create_frame_sampler(self.load_frames(image_set, self._label_unknown_frame))
            case "no_leaf":
                return self.create_scenery_sampler(image_set)
        raise EdgeError(f"a classification recipe cannot use a set of kind {image_set.kind!r}")

    def create_leafless_sample(self, image_bgr: Image) -> Sample:
        return create_sample(image_bgr, [ABSENT] * 3)

    def create_leaf_sample(self, image_bgr: Image, label: int) -> Sample:
        centre = pseudo_masks.draw_ellipse(image_bgr, scale=0.7)
        green = pseudo_masks.find_green(image_bgr)
        leaf = (1, pseudo_masks.draw_ellipse(image_bgr) | green)  # the subject may have any colour
        return create_sample(
            image_bgr, [leaf, (np.maximum(centre, 0.25 * green), 1), ABSENT], label
        )

    def draw_background(self, rng: Generator, image_size: int) -> Sample:
        photo_pools = [pool for pool in self._field_leaves.values() if pool]
        if self._scenery or not photo_pools or rng.random() > COLLAGE_PROBABILITY:
            return super().draw_background(rng, image_size)

        def draw_photo() -> Image:
            return choose_item(rng, choose_item(rng, photo_pools))().image_bgr

        return self.create_leafless_sample(create_collage(rng, image_size, draw_photo))

    def draw_strong_view(self, rng: Generator, sample: Sample, image_size: int) -> Sample:
        return warp_whole_image(rng, sample, image_size, draw_log_uniform(rng, 0.8, 1.6))

    def _load_leaves(
        self, image_set: ImageSet, is_picked: bool
    ) -> tuple[list[LazySample], list[int]]:
        def get_label(image: ClassImage) -> int:
            return LABEL_BY_KIND.get(image_set.kind) or self.get_class_index(image.label)

        images = self.get_training_images(image_set)
        label_leaf = _label_picked_leaf if is_picked else self.create_leaf_sample
        leaves = self.load_class_images(
            images, lambda image, pixels: label_leaf(pixels, get_label(image))
        )
        if image_set.kind in SINGLE_LEAF_KINDS:
            leaves = self.attach_embeddings(leaves, [image.path for image in images])
        return leaves, [get_label(image) for image in images]

    def _create_field_leaf_sampler(self, image_set: ImageSet) -> Sampler:
        leaves, labels = self._load_leaves(image_set, is_picked=False)
        for leaf, label in zip(leaves, labels, strict=False):
            self._field_leaves[label].append(leaf)
        choose_index = self.create_balanced_sampler(labels)
        has_scenery = any(other_set.kind == "no_leaf" for other_set in self.recipe.sets)
        background_probability = 0.04 if has_scenery else 0.1

        def draw_sample(rng: Generator, image_size: int) -> Sample:
            index = choose_index(rng)
            label = labels[index]
            choice = rng.random()
            if choice < background_probability:  # a set of leaves alone never shows what is not one
                return self.draw_background(rng, image_size)
            if label >= 0 and choice > 0.9 and self._field_leaves.get(self._healthy_label):
                return self._draw_mosaic(rng, label, image_size)
            if label >= 0 and choice > 0.8 and self._healthy_frame_sets:
                return self._draw_row(rng, self._field_leaves[label], label, image_size)
            zoom = draw_log_uniform(rng, 0.74, 1.65)
            return warp_whole_image(rng, leaves[index](), image_size, zoom)

        return draw_sample

    def _draw_mosaic(self, rng: Generator, label: int, image_size: int) -> Sample:
        """Tile leaves as small as in a frame, some of class `label` and the others healthy."""
        assert self._healthy_label is not None
        row_count, tile_size = draw_mosaic_layout(rng, image_size)
        diseased_fraction = rng.choice([0.2, 0.4, 0.7])
        tiles = []
        for _ in range(row_count**2):
            tile_label = label if rng.random() < diseased_fraction else self._healthy_label
            leaf = choose_item(rng, self._field_leaves[tile_label])()
            tile = self.draw_strong_view(rng, leaf, tile_size)
            tiles.append(tile if tile_label == label else _move_to_healthy_channel(tile))
        return replace(create_mosaic(tiles, image_size), label=label)

    def _draw_row(
        self, rng: Generator, leaves: list[LazySample], label: int, image_size: int
    ) -> Sample:
        """Paste a few `leaves` of class `label` into a healthy frame, or a leafless background."""
        if self._healthy_frame_sets and rng.random() < 0.8:
            frame = choose_item(rng, choose_item(rng, self._healthy_frame_sets))()
            scene = _move_to_healthy_channel(crop_frame(rng, frame, image_size, FRAME_ZOOM_RANGE))
        else:
            scene = self.draw_background(rng, image_size)
        for _ in range(rng.integers(1, 5)):
            patch_size = round(image_size * rng.uniform(0.3, 0.7))
            leaf = shrink_sample(rng, choose_item(rng, leaves)(), patch_size, 1.1)
            leaf.target[..., LABELLED] *= leaf.target[..., LABELLED] > 127
            image_bgr = cv2.convertScaleAbs(leaf.image_bgr, alpha=rng.uniform(0.65, 1.2))
            paste_patch(rng, replace(leaf, image_bgr=image_bgr), LABELLED, scene)
        return replace(scene, label=label)

    def _create_picked_leaf_sampler(self, image_set: ImageSet) -> Sampler:
        leaves, labels = self._load_leaves(image_set, is_picked=True)
        leaves_by_label = defaultdict(list)
        for leaf, label in zip(leaves, labels, strict=False):
            leaves_by_label[label].append(leaf)
        choose_index = self.create_balanced_sampler(labels)

        def draw_sample(rng: Generator, image_size: int) -> Sample:
            index = choose_index(rng)
            label = labels[index]
            choice = rng.random()
            if choice < 0.1:
                return self._draw_row(rng, leaves_by_label[label], label, image_size)
            zoom = draw_log_uniform(rng, 0.86, 1.4)
            leaf = warp_whole_image(rng, leaves[index](), image_size, zoom, 0.08)
            if choice < 0.65:
                return leaf
            # A laboratory's backgrounds identify its classes, so they are replaced.
            if choice < 0.8 and (field_leaves := self._field_leaves.get(label)):
                scene = warp_whole_image(rng, choose_item(rng, field_leaves)(), image_size, 1.0)
            else:
                scene = self.draw_background(rng, image_size)
            return paste_sample(leaf, LEAF, scene)

        return draw_sample

    def _create_scene_sampler(self, image_set: ImageSet) -> Sampler:
        boxes = find_boxes(self.data_directory / image_set.path)
        images = [image for image in self.get_training_images(image_set) if boxes.get(image.path)]
        if not images:
            raise EdgeError(
                f"{self.data_directory / image_set.path}: no leaf_boxes.csv names its photos"
            )

        def label_scene(image: ClassImage, image_bgr: Image) -> Sample:
            ellipses = [
                pseudo_masks.draw_ellipse(image_bgr, box, 0.85) for box in boxes[image.path]
            ]
            boxed = np.any(ellipses, axis=0)
            leaf = boxed | pseudo_masks.find_green(image_bgr)
            # Not every leaf has a box, and in a diseased scene the others may well be healthy.
            labelled = leaf if is_healthy_name(image.label) else boxed
            layers: Layers = [(leaf, np.where(leaf, 1, 0.3)), (labelled, 1), ABSENT]
            return create_sample(image_bgr, layers, self.get_class_index(image.label))

        scenes = self.load_class_images(images, label_scene)
        choose_index = self.create_balanced_sampler([image.label for image in images])

        def draw_sample(rng: Generator, image_size: int) -> Sample:
            index = choose_index(rng)
            scene = scenes[index]()
            height, width = scene.image_bgr.shape[:2]
            box = choose_item(rng, boxes[images[index].path])
            x0, y0, x1, y1 = np.multiply(box, (width, height) * 2)
            span_px = np.sqrt((x1 - x0) * (y1 - y0)) * draw_log_uniform(rng, 1, 4.5)
            span_px = min(max(span_px, 90), height)
            return warp_region(rng, scene, image_size, span_px, ((x0 + x1) / 2, (y0 + y1) / 2))

        return draw_sample

    def _create_healthy_frame_sampler(self, image_set: ImageSet) -> Sampler:
        label = self._healthy_label
        if label is None:
            raise EdgeError(f"healthy_frames needs exactly one healthy class, got {self.classes}")

        def label_frame(_: Path, image_bgr: Image) -> Sample:
            green = pseudo_masks.find_green(image_bgr)
            # Fruit, stems and soil are not disease, should the network take them for leaves.
            layers: Layers = [
                (green, np.where(green, 0.8, 0.3)),
                (np.maximum(green, 0.3), 1),
                ABSENT,
            ]
            return create_sample(image_bgr, layers, label)

        frames = self.load_frames(image_set, label_frame)
        self._healthy_frame_sets.append(frames)
        return _create_frame_sampler(frames)

    def _label_unknown_frame(self, _: Path, image_bgr: Image) -> Sample:
        if not self._mask_teacher:
            green = pseudo_masks.find_green(image_bgr)
            return create_sample(image_bgr, [(green, 0.3 * green), UNKNOWN, UNKNOWN], NO_LABEL)
        leaf, probability_by_class = self._mask_teacher.classify_frame(image_bgr)
        name, probability = max(probability_by_class.items(), key=lambda item: item[1])
        diseased_probability = sum(
            value for other, value in probability_by_class.items() if not is_healthy_name(other)
        )
        label = NO_LABEL
        if probability >= MIN_TEACHER_CONFIDENCE:
            label = self.get_class_index(name)
        elif diseased_probability >= MIN_TEACHER_DISEASED_PROBABILITY:
            label = UNKNOWN_DISEASE
        return create_sample(image_bgr, [(leaf, TEACHER_WEIGHT), (leaf, 1), ABSENT], label)


def _create_frame_sampler(frames: list[LazySample]) -> Sampler:
    return lambda rng, size: crop_frame(rng, choose_item(rng, frames)(), size, FRAME_ZOOM_RANGE)


def _move_to_healthy_channel(sample: Sample) -> Sample:
    return replace(sample, target=np.take(sample.target, [LEAF, HEALTHY, LABELLED], axis=-1))


def _label_picked_leaf(image_bgr: Image, label: int) -> Sample:
    leaf = pseudo_masks.find_picked_leaf(image_bgr)
    return create_sample(image_bgr, [(leaf, 1), (leaf, 1), ABSENT], label)


def _label_canopy(image_bgr: Image, mask: Grid) -> Sample:
    is_known = (mask > 0) | ~pseudo_masks.find_green(image_bgr)  # far rows are leaves too
    return create_sample(image_bgr, [(mask > 0, is_known), UNKNOWN, UNKNOWN])
