"""Samples for a segmenter: close-ups, canopy frames, and each composed with the other."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from edge.arrays import Grid, Image
from edge.bundle.agronomy import is_healthy_name
from edge.datasets import indexing
from edge.datasets.label_files import list_labelled_images
from edge.errors import EdgeError
from edge.imaging.reader import find_images
from edge.synthetic.corruptions import corrupt_image
from edge.synthetic.rows import RowLayout, SyntheticRow
from edge_training.augmentation.geometric import (
    create_mosaic,
    crop_frame,
    draw_mosaic_layout,
    paste_patch,
    paste_sample,
    shrink_sample,
    warp_whole_image,
)
from edge_training.augmentation.synthetic_lesions import (
    CHANNELS,
    FOLIAGE,
    LESION,
    SUBJECT,
    add_distractor,
    add_oil_spots,
    add_sunlight,
)
from edge_training.augmentation.textures import create_sky
from edge_training.data import pseudo_masks
from edge_training.data import segmentation_labels as labels
from edge_training.data.boxes import find_boxes
from edge_training.data.dataset import MixedDataset, Sampler
from edge_training.data.samples import (
    ABSENT,
    LazySample,
    Sample,
    choose_item,
    create_sample,
    create_weighted_sampler,
    draw_log_uniform,
)
from edge_training.data.teacher_masks import create_mask_teacher
from edge_training.recipe import ImageSet

DISTRACTOR_PROBABILITY = 0.25
UNLABELLED_PROBABILITY = 0.2
MOSAIC_PROBABILITY = 0.25


class SiteImage(NamedTuple):
    """An image with the user's masks, which defines where a site adapter applies."""

    load_sample: LazySample
    is_frame: bool


class SegmentationDataset(MixedDataset):
    def prepare_sets(self) -> None:
        self.classes = list(CHANNELS)
        self.site_images: list[SiteImage] = []
        self._mask_teacher = create_mask_teacher(self.recipe)
        self._outlined_leaves: list[LazySample] = []
        self._teacher_outlined_leaves: list[list[LazySample]] = []  # for each set
        self._picked_leaves: list[LazySample] = []
        self._close_ups: list[LazySample] = []
        self._healthy_frames: list[LazySample] = []
        self._diseased_canopy_samplers: list[Sampler] = []

    def create_sampler(self, image_set: ImageSet) -> Sampler:
        match image_set.kind:
            case "masked":
                return self._create_masked_sampler(image_set)
            case "labelled":
                return self._create_labelled_sampler(image_set)
            case "diseased_canopy":
                return self._create_diseased_canopy_sampler(image_set)
            case "leaves":
                return self._create_lesion_free_sampler(image_set)
            case "diseased_leaves":
                return self._create_diseased_leaf_sampler(image_set)
            case "picked_leaves":
                return self._create_picked_leaf_sampler(image_set)
            case "healthy_frames":
                return self._create_canopy_sampler(self._load_healthy_frames(image_set), False)
            case "drive":
                return self._create_canopy_sampler(self._load_drive(image_set), False)
            case "frames":
                frames = self.load_frames(image_set, lambda _, frame: self._label_unknown(frame))
                return lambda rng, size: crop_frame(rng, choose_item(rng, frames)(), size)
            case "no_leaf":
                return self.create_scenery_sampler(image_set)
            case "drawn":
                return self._create_drawn_sampler()
        raise EdgeError(f"a segmentation recipe cannot use a set of kind {image_set.kind!r}")

    def create_leafless_sample(self, image_bgr: Image) -> Sample:
        return create_sample(image_bgr, [ABSENT] * len(CHANNELS))

    def _complete_photo(self, sample: Sample, *channels: int) -> Sample:
        return self._mask_teacher.label_photo(sample, channels) if self._mask_teacher else sample

    def _complete_frame(self, sample: Sample, *channels: int) -> Sample:
        return self._mask_teacher.label_frame(sample, channels) if self._mask_teacher else sample

    def _label_unknown(self, image_bgr: Image) -> Sample:
        return self._complete_frame(labels.label_nothing(image_bgr), *range(len(CHANNELS)))

    def _create_masked_sampler(self, image_set: ImageSet) -> Sampler:
        images = self.list_masked_images(image_set)
        if not indexing.has_lesion_labels(self.read_masks(images)):
            frames = self.load_masked_images(images, labels.label_healthy_canopy)
            self.site_images += [SiteImage(frame, is_frame=True) for frame in frames]
            return self._create_canopy_sampler(frames, True)
        leaves = self.load_masked_images(
            images, lambda *pair: self._complete_photo(labels.label_masked_leaf(*pair), FOLIAGE)
        )
        self.site_images += [SiteImage(leaf, is_frame=False) for leaf in leaves]
        if image_set.measured:  # otherwise of another crop
            leaves = self.attach_embeddings(leaves, [image.path for image in images])
            self._outlined_leaves += leaves
            self._close_ups += leaves
        return lambda rng, size: self._draw_leaf(rng, choose_item(rng, leaves)(), size, 0.45)

    def _create_labelled_sampler(self, image_set: ImageSet) -> Sampler:
        directory = image_set.find_training_directory(self.data_directory)
        images = list_labelled_images(directory)
        if not images:
            raise EdgeError(f"{directory}: has no finished label; run `edge label {directory}`")
        samples = self.load_samples(
            images,
            lambda image: self._complete_frame(
                labels.label_channels(self.read_image(image.image_path), image),
                *range(len(CHANNELS)),
            ),
        )
        are_frames = [image.kind == "canopy" for image in images]
        self.site_images += map(SiteImage, samples, are_frames)
        unlabelled_paths = {*find_images([directory])} - {image.image_path for image in images}
        unlabelled = self.load_samples(
            sorted(unlabelled_paths) if self.recipe.teacher or self.recipe.site_count else [],
            lambda path: self._label_unknown(self.read_image(path)),
        )

        def draw_sample(rng: Generator, image_size: int) -> Sample:
            if unlabelled and rng.random() < UNLABELLED_PROBABILITY:
                return crop_frame(rng, choose_item(rng, unlabelled)(), image_size)
            index = int(rng.integers(len(samples)))
            if not are_frames[index]:
                return self._draw_leaf(rng, samples[index](), image_size, 0.3)
            sample = crop_frame(rng, samples[index](), image_size, (0.85, 1.4))
            if rng.random() < 0.15:  # or a site with no disease would erase what a lesion is
                return add_oil_spots(rng, sample, draw_log_uniform(rng, 2, 9))
            return sample

        return draw_sample

    def _create_picked_leaf_sampler(self, image_set: ImageSet) -> Sampler:
        leaves = self.load_class_images(
            self.get_training_images(image_set),
            lambda image, pixels: labels.label_picked_leaf(pixels, is_healthy_name(image.label)),
        )
        self._picked_leaves += leaves
        return lambda rng, size: self._draw_leaf(rng, choose_item(rng, leaves)(), size, 0.85)

    def _create_lesion_free_sampler(self, image_set: ImageSet) -> Sampler:
        images = self.get_training_images(image_set)
        is_healthy = [is_healthy_name(image.label) for image in images]
        leaves = self.load_class_images(
            images,
            lambda image, pixels: self._complete_photo(
                labels.label_leaf_without_lesions(pixels, is_healthy_name(image.label)),
                FOLIAGE,
                SUBJECT,
            ),
        )
        leaves = self.attach_embeddings(leaves, [image.path for image in images])
        self._close_ups += leaves
        if self._mask_teacher:
            self._teacher_outlined_leaves.append(leaves)
        choose_index = self.create_balanced_sampler(is_healthy)

        def draw_sample(rng: Generator, image_size: int) -> Sample:
            if rng.random() < MOSAIC_PROBABILITY:
                return self._draw_mosaic(rng, lambda: leaves[choose_index(rng)](), image_size)
            index = choose_index(rng)
            zoom = draw_log_uniform(rng, 0.7, 2.2)
            sample = warp_whole_image(rng, leaves[index](), image_size, zoom)
            if is_healthy[index] and rng.random() < 0.3:
                return add_oil_spots(rng, sample, rng.uniform(4, 20))
            return add_distractor(rng, sample) if rng.random() < DISTRACTOR_PROBABILITY else sample

        return draw_sample

    def _create_diseased_leaf_sampler(self, image_set: ImageSet) -> Sampler:
        leaves = self.load_class_images(
            self.get_training_images(image_set),
            lambda _, image_bgr: self._complete_photo(
                labels.label_diseased_leaf(image_bgr), FOLIAGE, SUBJECT, LESION
            ),
        )
        if self._mask_teacher:
            self._teacher_outlined_leaves += [leaves] * 2

        def draw_sample(rng: Generator, image_size: int) -> Sample:
            if rng.random() < MOSAIC_PROBABILITY:
                return self._draw_mosaic(rng, lambda: choose_item(rng, leaves)(), image_size)
            # A stronger zoom could crop out the lesions that the image-level label promises.
            zoom = draw_log_uniform(rng, 0.6, 1.15)
            return warp_whole_image(rng, choose_item(rng, leaves)(), image_size, zoom, 0.05)

        return draw_sample

    def _draw_mosaic(self, rng: Generator, draw_leaf: LazySample, image_size: int) -> Sample:
        """Tile close-ups, which shows real symptoms in daylight as small as a frame has them."""
        row_count, tile_size = draw_mosaic_layout(rng, image_size)
        leaves = [draw_leaf() for _ in range(row_count)]
        neighbours = self._close_ups or [draw_leaf]
        leaves += [choose_item(rng, neighbours)() for _ in range(row_count**2 - row_count)]
        tiles = [warp_whole_image(rng, leaf, tile_size, rng.uniform(0.9, 1.3)) for leaf in leaves]
        mosaic = create_mosaic([tiles[index] for index in rng.permutation(len(tiles))], image_size)
        mosaic.weight[..., SUBJECT] = 0
        return replace(mosaic, label=leaves[0].label)

    def _draw_leaf(
        self, rng: Generator, sample: Sample, image_size: int, composition_probability: float
    ) -> Sample:
        """Draw one subject leaf, as it was photographed or on another background."""
        if self.recipe.augment == "plain":
            return warp_whole_image(rng, sample, image_size, draw_log_uniform(rng, 0.9, 1.22))
        is_composed = rng.random() < composition_probability
        zoom = draw_log_uniform(rng, *((0.62, 1.3) if is_composed else (0.86, 1.65)))
        leaf = warp_whole_image(rng, sample, image_size, zoom)
        if not leaf.target[::4, ::4, LESION:].any() and rng.random() < 0.45:
            leaf = add_oil_spots(rng, leaf, rng.uniform(5, 22))
        if rng.random() < DISTRACTOR_PROBABILITY:
            leaf = add_distractor(rng, leaf)
        if not is_composed:
            return leaf
        pools = [pool for pool in (self._close_ups, self._healthy_frames) if pool]
        if not pools or rng.random() < 0.35:
            return paste_sample(leaf, SUBJECT, self.draw_background(rng, image_size))
        source = choose_item(rng, choose_item(rng, pools))()
        scene = warp_whole_image(rng, source, image_size, rng.uniform(0.8, 2.4), 0.3)
        blur_px = int(rng.choice([1, 1, 3, 5, 9]))
        scene = replace(scene, image_bgr=cv2.blur(scene.image_bgr, (blur_px, blur_px)))
        # Neighbours are pasted too, or a pasted edge would identify the subject.
        self._paste_leaves(rng, scene, int(rng.integers(3)), (0.3, 0.6))
        scene.target[..., SUBJECT] = 0
        scene.weight[..., SUBJECT] = 255
        return paste_sample(leaf, SUBJECT, scene)

    def _paste_leaves(
        self, rng: Generator, scene: Sample, leaf_count: int, size_range: tuple[float, float]
    ) -> None:
        """Paste cut-out leaves into `scene` in place, at about the brightness of its foliage."""
        pools = [self._outlined_leaves] * 3 + [self._picked_leaves] + self._teacher_outlined_leaves
        pools = [pool for pool in pools if pool]
        scene_level = _measure_foliage_level(scene)
        for _ in range(leaf_count if pools else 0):
            patch_size = round(len(scene.image_bgr) * draw_log_uniform(rng, *size_range))
            leaf = shrink_sample(rng, choose_item(rng, choose_item(rng, pools))(), patch_size)
            gain = (scene_level / _measure_foliage_level(leaf)) ** 0.8 * rng.uniform(0.75, 1.4)
            leaf = replace(leaf, image_bgr=cv2.convertScaleAbs(leaf.image_bgr, alpha=gain))
            paste_patch(rng, leaf, SUBJECT, scene)

    def _load_healthy_frames(self, image_set: ImageSet) -> list[LazySample]:
        boxes = find_boxes(self.data_directory / image_set.path)  # of bunches and trunks

        def label_frame(path: Path, image_bgr: Image) -> Sample:
            not_foliage = labels.mark_box_centres(image_bgr, boxes.get(path, []))
            return self._complete_frame(labels.label_healthy_frame(image_bgr, not_foliage), FOLIAGE)

        return self.load_frames(image_set, label_frame)

    def _load_drive(self, image_set: ImageSet) -> list[LazySample]:
        def label_frame(frames: tuple[Image, ...]) -> Sample:
            sample = labels.label_healthy_frame(frames[1], pseudo_masks.find_far_pixels(*frames))
            return self._complete_frame(sample, FOLIAGE)

        streams = tee(self.read_video(image_set), 3)
        shifted = [islice(stream, offset, None) for offset, stream in enumerate(streams)]
        return self.load_samples(zip(*shifted, strict=False), label_frame)

    def _create_canopy_sampler(self, frames: list[LazySample], has_masks: bool) -> Sampler:
        self._healthy_frames += frames

        def draw_sample(rng: Generator, image_size: int) -> Sample:
            sample = crop_frame(rng, choose_item(rng, frames)(), image_size)
            sample = self._vary_canopy(rng, sample, has_masks)
            choice = rng.random()
            if choice < 0.22:
                return add_oil_spots(rng, sample, draw_log_uniform(rng, 2, 12))
            if choice < 0.4:
                self._paste_leaves(rng, sample, int(rng.integers(2, 9)), (0.1, 0.4))
                sample.weight[..., SUBJECT] = 0
            elif choice < 0.48 and self._diseased_canopy_samplers:
                patch_size = round(image_size * rng.uniform(0.4, 0.8))
                patch = choose_item(rng, self._diseased_canopy_samplers)(rng, patch_size)
                patch = _convert_to_daylight(rng, patch, _measure_foliage_level(sample))
                paste_patch(rng, patch, FOLIAGE, sample)
            return sample

        return draw_sample

    def _vary_canopy(self, rng: Generator, sample: Sample, has_masks: bool) -> Sample:
        choice = rng.random()
        if choice < 0.15:
            return add_distractor(rng, sample)
        if choice < 0.18:  # autumn colours are foliage, and are not lesions
            return replace(sample, image_bgr=corrupt_image("autumn", sample.image_bgr, 1))
        if has_masks and choice < 0.26:  # seldom, since such light reveals the mask
            return add_sunlight(rng, sample)
        if has_masks and choice < 0.32:  # under lamps, as a diseased canopy may have been shot
            dark_bgr = cv2.convertScaleAbs(sample.image_bgr, alpha=rng.uniform(0.05, 0.3))
            return paste_sample(sample, FOLIAGE, replace(sample, image_bgr=dark_bgr))
        return sample

    def _create_diseased_canopy_sampler(self, image_set: ImageSet) -> Sampler:
        images = self.list_masked_images(image_set)
        frames = self.load_masked_images(images, labels.label_diseased_canopy)
        lesion_areas = [frame().target[..., LESION].mean() / 255 for frame in frames]
        choose_index = create_weighted_sampler(np.sqrt(np.add(lesion_areas, 0.002)))

        def crop_canopy(rng: Generator, image_size: int) -> Sample:
            return crop_frame(rng, frames[choose_index(rng)](), image_size, (0.7, 1.8))

        def draw_sample(rng: Generator, image_size: int) -> Sample:
            sample = crop_canopy(rng, image_size)
            choice = rng.random()
            if choice < 0.35:
                return sample
            sample = _convert_to_daylight(rng, sample, rng.uniform(70, 160))
            if choice < 0.45:
                return sample
            if choice < 0.65:
                background = self.create_leafless_sample(create_sky(rng, image_size))
            elif choice < 0.85 and self._healthy_frames:
                background = crop_frame(rng, choose_item(rng, self._healthy_frames)(), image_size)
            else:
                background = self.draw_background(rng, image_size)
            return paste_sample(sample, FOLIAGE, background)

        self._diseased_canopy_samplers.append(crop_canopy)
        return draw_sample

    def _create_drawn_sampler(self) -> Sampler:
        layout = RowLayout(3.0, gaps=((1.1, 1.9),), mildew=((2.1, 3.0),))

        def label_view(view: tuple[Image, Grid]) -> Sample:
            image_bgr, mask = view
            lesion = (mask == indexing.LESION, 1)
            return create_sample(image_bgr, [(mask > 0, 1), labels.NO_SUBJECT, lesion, ABSENT])

        row_count = min(self.recipe.steps // 50 + 1, 24)
        rows = (SyntheticRow(layout, seed + 1) for seed in range(row_count))  # the demo's seed is 0
        views = (row.render_view(start_m) for row in rows for start_m in (0.0, 0.7, 1.4, 2.0))
        frames = self.load_samples(views, label_view)
        return lambda rng, size: crop_frame(rng, choose_item(rng, frames)(), size)


def _measure_foliage_level(sample: Sample) -> float:
    """Return the mean green level of the foliage, from 0 to 255."""
    weights = sample.target[::4, ::4, FOLIAGE] + 0.1
    return max(float(np.average(sample.image_bgr[::4, ::4, 1], weights=weights)), 10)


def _convert_to_daylight(rng: Generator, sample: Sample, foliage_level: float) -> Sample:
    """Bring lamp-lit foliage to `foliage_level` by a mix of gamma and gain, with bluer shade."""
    level = _measure_foliage_level(sample) / 255
    full_gamma = np.log(min(foliage_level, 230) / 255) / np.log(min(level, 0.9))
    gamma = full_gamma ** rng.uniform(0, 0.9)
    gains = foliage_level / 255 / level**gamma * np.array([rng.uniform(0.95, 1.4), 1, 1])
    table = 255 * np.linspace(0, 1, 256)[:, None] ** gamma * gains
    return replace(sample, image_bgr=cv2.LUT(sample.image_bgr, np.uint8(table.clip(0, 255))[None]))
