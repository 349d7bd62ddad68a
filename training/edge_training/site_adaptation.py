"""Prepare a new site adapter for training: the parent's weights, and the gate of the site."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from edge.arrays import Image, Size
from edge.bundle.manifest import InputSpec
from edge.errors import EdgeError
from edge.imaging.transforms import resize_antialiased
from edge.perception.tta import POSES
from edge.synthetic.corruptions import corrupt_image
from edge_training.augmentation.photometric import augment_batch
from edge_training.data.samples import choose_item
from edge_training.data.segmentation import SegmentationDataset, SiteImage
from edge_training.models.loading import load_resampled_weights, load_trained_network
from edge_training.models.site_adapter import SiteSegmenter, pool_feature_maps
from edge_training.tasks import create_manifest

MAX_GATE_IMAGE_COUNT = 300
GATE_VIEW_COUNT = 120  # of all images together, but at least two of each
MAX_VIEWS_PER_IMAGE = 12
MIN_CROP_FRACTION = 0.6
BLUR_PROBABILITY = 0.2
MAX_BLUR_STRENGTH = 0.4


@torch.no_grad()
def initialize_site_adapter(network: SiteSegmenter, dataset: SegmentationDataset) -> None:
    """Make `network` compute what the recipe's `start` does, and fit its last gate to `dataset`."""
    recipe = dataset.recipe
    assert recipe.start is not None
    parent = load_trained_network(recipe.start)
    if recipe.site_count != parent.settings.site_count + 1:
        raise EdgeError(
            f"site_count must be {parent.settings.site_count + 1}, one more than that of "
            f"{recipe.start}, or 0; got {recipe.site_count}"
        )
    *old_adapters, new_adapter = network.get_adapters()
    if old_adapters:
        tensors = network.state_dict() | parent.network.state_dict()
        load_resampled_weights(network, tensors, recipe.start)
    else:
        load_resampled_weights(network.base, parent.network.state_dict(), recipe.start)
    inputs = create_manifest(recipe, dataset.classes, network).inputs
    features = _compute_site_features(network.eval(), dataset, inputs)
    new_adapter.gate.fit_site(features)
    # A transformer gets square crops of frames when it is a second stage.
    has_square_frames = bool(recipe.backbone) or inputs.frame[0] == inputs.frame[1]
    has_photos = not all(image.is_frame for image in dataset.site_images)
    new_adapter.accepts_photos.fill_(has_photos or has_square_frames)

    active_decoder = network.base  # the one that gives the parent's output on most of the site
    size = inputs.photo if has_photos else inputs.frame
    for adapter in old_adapters:
        if adapter.compute_weights(features[:, 0], *size).mean() > 0.5:
            active_decoder = adapter.decoder
    tensors = active_decoder.state_dict()
    new_adapter.decoder.load_state_dict(
        {key: tensors[key] for key in new_adapter.decoder.state_dict()}
    )


def _compute_site_features(
    network: SiteSegmenter, dataset: SegmentationDataset, inputs: InputSpec
) -> Tensor:
    """Return the pooled features of the labelled images, as images × views × channels."""
    if not dataset.site_images:
        raise EdgeError("site_count needs a set of kind `labelled` or `masked`")
    rng = np.random.default_rng(dataset.recipe.seed)
    indices = rng.permutation(len(dataset.site_images))[:MAX_GATE_IMAGE_COUNT]
    view_count = int(np.clip(GATE_VIEW_COUNT // len(indices), 2, MAX_VIEWS_PER_IMAGE))
    features = [
        pool_feature_maps(network.backbone(view))
        for index in indices
        for view in _draw_views(rng, dataset.site_images[index], inputs, view_count)
    ]
    return torch.cat(features).unflatten(0, (len(indices), view_count))


def _draw_views(
    rng: Generator, image: SiteImage, inputs: InputSpec, view_count: int
) -> Iterator[Tensor]:
    """Yield batches of one view: the image as the device sees it, then crops in varied light."""
    image_bgr = image.load_sample().image_bgr
    size = inputs.get_frame_input_size(image_bgr.shape) if image.is_frame else inputs.photo
    yield _create_batch(image_bgr, size)
    for _ in range(view_count - 1):
        shape = np.array(image_bgr.shape[:2])
        height, width = np.ceil(shape * rng.uniform(MIN_CROP_FRACTION, 1)).astype(int)
        top, left = rng.integers(shape - (height, width) + 1)
        crop_bgr = image_bgr[top : top + height, left : left + width]
        if not image.is_frame:
            crop_bgr = choose_item(rng, POSES).transform_grid(crop_bgr)
        elif rng.random() < BLUR_PROBABILITY:
            crop_bgr = corrupt_image("motion_blur", crop_bgr, rng.uniform(0.05, MAX_BLUR_STRENGTH))
        yield augment_batch(_create_batch(crop_bgr, size))


def _create_batch(image_bgr: Image, size: Size) -> Tensor:
    return torch.tensor(resize_antialiased(np.ascontiguousarray(image_bgr), size)[None])
