import numpy as np
import pytest

from edge.errors import EdgeError
from edge.synthetic.corruptions import CORRUPTIONS, corrupt_image, corrupt_mask

LEAF_BGR = (50, 140, 70)


def create_leaf_image(height=45, width=80):
    noise = np.random.default_rng(0).integers(-15, 15, (height, width, 1))
    return (LEAF_BGR + noise).astype(np.uint8)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_is_deterministic_and_leaves_input_unchanged(name):
    image = create_leaf_image()
    corrupted = corrupt_image(name, image, 0.7, seed=3)
    assert np.array_equal(corrupted, corrupt_image(name, image, 0.7, seed=3))
    assert np.array_equal(image, create_leaf_image())


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_grows_with_strength(name):
    image = create_leaf_image()
    none, weak, strong = (
        np.abs(corrupt_image(name, image, strength).astype(int) - image).mean()
        for strength in (0, 0.4, 1)
    )
    assert none == 0 < weak < strong


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("size", [(1, 1), (7, 3), (33, 130)])
def test_corruption_preserves_shape_and_dtype(name, size):
    corrupted = corrupt_image(name, create_leaf_image(*size), 0.5, seed=2)
    assert (corrupted.shape, corrupted.dtype) == ((*size, 3), np.uint8)


@pytest.mark.parametrize("name", ["tilt", "knock", "mud"])
@pytest.mark.parametrize("seed", range(4))
def test_corrupted_mask_marks_the_foliage_that_stays_visible(name, seed):
    image = corrupt_image(name, create_leaf_image(), 0.5, seed).astype(int)
    mask = corrupt_mask(name, np.ones((45, 80), np.uint8), 0.5, seed)
    is_green = image[..., 1] > np.maximum(image[..., 0], image[..., 2]) + 20
    assert 0.2 < mask.mean() < 0.8
    assert (is_green == mask).mean() > 0.94


def test_overexposure_multiplies_linear_light():
    one_stop = corrupt_image("overexposure", np.full((1, 1, 3), 100, np.uint8), 1 / 3)
    assert one_stop[0, 0].tolist() == [137] * 3


@pytest.mark.parametrize(
    ("name", "strength", "message"), [("snow", 0.5, "unknown corruption"), ("mud", 2, "strength")]
)
def test_invalid_argument_is_rejected(name, strength, message):
    with pytest.raises(EdgeError, match=message):
        corrupt_image(name, create_leaf_image(), strength)
