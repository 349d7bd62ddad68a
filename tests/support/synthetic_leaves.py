"""Drawn leaves whose severity is known."""

import cv2
import numpy as np

GREEN = (40, 130, 60)
YELLOW = (40, 170, 185)
BROWN = (30, 55, 120)
PAPER = (235, 235, 235)


def draw_striped_leaf(mildew, other=0.0, seed=0):
    """Draw a square leaf on 400×400 paper, with `mildew` of it yellow and `other` of it brown."""
    image = np.full((400, 400, 3), PAPER, np.uint8)
    image[100:300, 100:300] = GREEN
    image[100 : 100 + round(200 * mildew), 100:300] = YELLOW
    image[300 - round(200 * other) : 300, 100:300] = BROWN
    noise = np.random.default_rng(seed).normal(0, 6, (200, 200, 3))
    image[100:300, 100:300] = (image[100:300, 100:300] + noise).clip(0, 255)
    return image


def segment_by_colour(images):
    blue, green, red = np.moveaxis(images[0].astype(np.float32), -1, 0)
    leaf = blue < 0.6 * np.maximum(green, red)
    other = leaf & (red > 1.5 * green)
    masks = np.stack([leaf, leaf, leaf & (red > 0.8 * green) & ~other, other], -1)
    return {"mask": masks.astype(np.float32)[None]}


def draw_vine_leaf(spots, seed=0, side=480):
    """Draw one lobed leaf with `spots` oil spots on paper, realistic enough for a starter."""
    from edge.synthetic.rows import _draw_leaf

    sprite, mask = _draw_leaf(
        np.random.default_rng(seed), 0.42 * side, np.array(GREEN, float), spots
    )
    image = np.where(mask[..., None] > 0, sprite[..., :3], np.uint8(PAPER))
    noise = np.random.default_rng(seed).normal(0, 5, image.shape) * (mask[..., None] > 0)
    image = (image + noise).clip(0, 255).astype(np.uint8)
    return cv2.copyMakeBorder(image, *[side // 10] * 4, cv2.BORDER_CONSTANT, value=PAPER)
