import tracemalloc

import cv2
import numpy as np
import pytest
import torch

from edge_training.augmentation.photometric import augment_batch
from edge_training.data import pseudo_masks, sample_cache
from edge_training.data.loader import load_batches
from edge_training.data.samples import create_sample
from edge_training.recipe import Recipe
from edge_training.tasks import create_dataset


def decode_sample():
    image = np.random.default_rng(0).integers(255, size=(33, 47, 3), dtype=np.uint8)
    return create_sample(image, [(image[..., 0] > 99, 0.5), (1, 1)], label=3)


def test_cache_returns_the_sample_without_decoding_again():
    cache = sample_cache.SampleCache()
    loaders = [cache.add_sample(iter([decode_sample()]).__next__) for _ in range(2)]
    for load_sample in loaders:
        np.testing.assert_equal(vars(load_sample()), vars(decode_sample()))


def test_full_cache_decodes_on_demand(monkeypatch):
    monkeypatch.setattr(sample_cache, "MAX_CACHE_BYTES", 100)
    assert sample_cache.SampleCache().add_sample(decode_sample) is decode_sample


@pytest.mark.parametrize(
    ("task", "set_name", "kinds"),
    [
        ("segmentation", "masked", ["masked", "diseased_canopy"]),
        ("segmentation", "classes", ["leaves", "diseased_leaves", "healthy_frames", "frames"]),
        ("classification", "classes", ["leaves", "picked_leaves", "healthy_frames", "no_leaf"]),
    ],
)
def test_worker_batches_depend_only_on_the_step(drawn_sets, task, set_name, kinds):
    recipe = Recipe(task=task, batch=32, sides=[64], sets=[{"kind": kind} for kind in kinds])
    dataset = create_dataset(recipe, drawn_sets / set_name)
    first, second = load_batches(dataset, range(5, 7), 0, uses_gpu=False)
    torch.testing.assert_close(vars(second), vars(dataset.create_batch(6)))
    assert not torch.equal(first.images, second.images)


def test_peak_memory_grows_by_under_8_kb_for_each_image(drawn_sets, tmp_path):
    recipe = Recipe(task="classification", batch=4, sides=[64], sets=[{"kind": "leaves"}])
    rng = np.random.default_rng(0)

    def measure_peak_bytes(image_count):
        directory = tmp_path / str(image_count)
        for index in range(image_count):
            path = directory / "ab"[index % 2] / f"{index}.bmp"
            path.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(path), rng.integers(255, size=(64, 64, 3), dtype=np.uint8))
        tracemalloc.start()
        try:
            create_dataset(recipe, directory)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    create_dataset(recipe, drawn_sets / "classes")  # imports modules, which allocates
    # A decoded sample has 37 kB.
    assert measure_peak_bytes(220) - measure_peak_bytes(20) < 200 * 8000


def test_parallax_marks_the_slow_layer_only():
    rng = np.random.default_rng(0)
    far, near = (
        cv2.blur(rng.integers(255, size=(120, 900, 3), dtype=np.uint8), (3, 3)) for _ in "ab"
    )
    frames = [
        np.vstack([far[:, 8 * index : 8 * index + 480], near[:, 105 * index : 105 * index + 480]])
        for index in range(3)
    ]
    is_far = pseudo_masks.find_far_pixels(*frames)
    assert is_far[:100].mean() > 0.9
    assert not is_far[140:].any()


def test_photometric_augmentation_reaches_sunset_colours():
    torch.manual_seed(0)
    levels = (
        augment_batch(torch.full((200, 16, 16, 3), 100, dtype=torch.uint8)).float().mean((1, 2))
    )
    red_over_blue = levels[:, 2] / levels[:, 0]
    assert (red_over_blue > 1.8).sum() >= 5
    assert (levels == 100).all(1).sum() >= 30
