"""Seeded camera and lighting corruptions, for tests, the simulator and training.

A corruption is a pure function of the image, `strength` and `seed`. The seed fixes everything
that is random, so one seed applied to every frame of a video models one persistent fault.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import cv2
import numpy as np

from edge.arrays import Array, Grid, Image, Size
from edge.errors import EdgeError

MaskEffect = Literal["none", "moves", "hides"]
GAMMA = 2.2
MAX_BLUR_FRACTION = 0.08  # blur length at strength 1, as a fraction of the image width
MAX_ROLL_DEG = 35.0
MAX_OVEREXPOSURE_STOPS = 3.0
CACHE_SIZE = 8  # the fields of one fault are reused for every frame of a video
LINEAR_LEVELS = (np.arange(256, dtype=np.float32) / 255) ** GAMMA


@dataclass(frozen=True)
class Corruption:
    """One registry entry.

    Attributes:
        apply: Maps (image_bgr, strength, seed) to a new image of the same shape.
        mask_effect: "none" leaves label masks valid. "moves" and "hides" need `corrupt_mask`.
        description: What the corruption models, and what `strength` scales.
    """

    apply: Callable[[Image, float, int], Image]
    mask_effect: MaskEffect
    description: str


def corrupt_image(name: str, image_bgr: Image, strength: float, seed: int = 0) -> Image:
    """Return a corrupted copy of `image_bgr` (uint8, height × width × 3, any size).

    Args:
        name: A key of CORRUPTIONS.
        strength: From 0, which changes nothing, to 1.
        seed: Selects the variant, such as the shape of the mud.
    """
    corruption = _get_corruption(name, strength)
    if image_bgr.dtype != np.uint8 or image_bgr.ndim != 3 or image_bgr.shape[2] != 3:
        raise EdgeError(
            f"image_bgr must be uint8 with shape (height, width, 3), "
            f"got {image_bgr.dtype} with shape {image_bgr.shape}"
        )
    if strength == 0:
        return image_bgr.copy()
    return corruption.apply(image_bgr, strength, seed)


def corrupt_mask(name: str, mask: Grid, strength: float, seed: int = 0, fill: int = 0) -> Grid:
    """Return the label mask that matches `corrupt_image` with the same arguments.

    Args:
        mask: uint8 labels with the image's height and width.
        fill: The label of pixels that mud hides or that a moved camera newly shows.
    """
    corruption = _get_corruption(name, strength)
    if strength == 0 or corruption.mask_effect == "none":
        return mask.copy()
    size = _get_size(mask)
    if corruption.mask_effect == "hides":
        opacity, _ = _create_mud(size, strength, seed)
        return np.where(opacity > 0.5, np.array(fill, mask.dtype), mask)
    matrix = _CAMERA_MOVES[name](size, strength, seed)
    return cv2.warpAffine(mask, matrix, size[::-1], flags=cv2.INTER_NEAREST, borderValue=[fill])


def _get_corruption(name: str, strength: float) -> Corruption:
    if name not in CORRUPTIONS:
        raise EdgeError(f"unknown corruption {name!r}; expected one of {', '.join(CORRUPTIONS)}")
    if not 0 <= strength <= 1:
        raise EdgeError(f"strength must be between 0 and 1, got {strength}")
    return CORRUPTIONS[name]


def _get_size(image: Grid) -> Size:
    return image.shape[0], image.shape[1]


def _create_noise(rng: np.random.Generator, size: Size, cell_count: int) -> Grid:
    """Return smooth noise of about unit variance, with `cell_count` cells across the width."""
    height, width = size
    row_count = max(2, round(cell_count * height / width))
    cells = rng.standard_normal((row_count, cell_count), dtype=np.float32)
    return cv2.resize(cells, (width, height), interpolation=cv2.INTER_CUBIC)


def _create_row_ramp(size: Size) -> Grid:
    """Return each row's position from 0 (top) to 1 (bottom), with shape (height, 1)."""
    return np.linspace(0, 1, size[0], dtype=np.float32)[:, None]


def _convert_to_uint8(levels: Array) -> Image:
    return np.asarray(np.clip(levels + 0.5, 0, 255), np.uint8)


def _blend_images(image_bgr: Image, overlay_bgr: Image, opacity: Grid) -> Image:
    weights = np.asarray(opacity, np.float32)
    return cv2.blendLinear(image_bgr, overlay_bgr, 1 - weights, weights)


def _apply_linear_gains(image_bgr: Image, gains_bgr: Array, offset_bgr: Array | float = 0) -> Image:
    """Scale and offset each channel in linear light, then encode and clip as a sensor does."""
    linear = LINEAR_LEVELS[:, None] * gains_bgr + offset_bgr
    table = _convert_to_uint8(255 * linear ** (1 / GAMMA))
    return cv2.LUT(image_bgr, table[None])


def _estimate_foliage(image_bgr: Image) -> Grid:
    """Return a soft 0 to 1 weight of green and yellow-green pixels."""
    blue, green, red = cv2.split(image_bgr.astype(np.float32))
    greenness = (green - 0.5 * blue - 0.5 * red) / (green + 10)
    return np.asarray(np.clip((greenness - 0.02) / 0.08, 0, 1) * (green > 0.85 * red), np.float32)


@lru_cache(CACHE_SIZE)
def _create_surroundings(size: Size, seed: int, shows_sky: bool) -> Image:
    """Draw the sky, from clear to overcast, or the bare ground, that a moved camera shows."""
    rng = np.random.default_rng([seed, 1])
    if not shows_sky:
        texture = 1 + 0.1 * _create_noise(rng, size, 12) + 0.08 * _create_noise(rng, size, 90)
        return _convert_to_uint8(texture[..., None] * rng.uniform(0.7, 1.3) * [95, 120, 145])
    blue_sky = np.array([235, 190, 140]) + _create_row_ramp(size)[..., None] * [10, 30, 55]
    clouds = _create_noise(rng, size, 4) + 0.4 * _create_noise(rng, size, 14)
    cloud_opacity = np.clip(rng.uniform(-0.3, 1.0) + 0.35 * clouds, 0, 1)[..., None]
    cloud_level = rng.uniform(215, 250)
    return _convert_to_uint8(blue_sky + cloud_opacity * (cloud_level - blue_sky))


def _compute_tilt_matrix(size: Size, strength: float, seed: int) -> Array:
    return np.array([[1, 0, 0], [0, 1, round(strength * size[0])]], np.float64)


def _compute_knock_matrix(size: Size, strength: float, seed: int) -> Array:
    """Roll and pitch the view. Even seeds turn it to the sky, odd seeds to the ground."""
    height, width = size
    roll_deg = strength * np.random.default_rng([seed, 2]).uniform(-MAX_ROLL_DEG, MAX_ROLL_DEG)
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), roll_deg, 1.0)
    roll = np.radians(abs(roll_deg))
    exit_distance_px = (height + height * np.cos(roll) + width * np.sin(roll)) / 2
    matrix[1, 2] += strength * exit_distance_px * (-1 if seed % 2 else 1)
    return np.asarray(matrix)


def _move_camera(image_bgr: Image, matrix: Array, surroundings_bgr: Image) -> Image:
    return cv2.warpAffine(
        image_bgr,
        matrix,
        image_bgr.shape[1::-1],
        dst=surroundings_bgr.copy(),
        borderMode=cv2.BORDER_TRANSPARENT,
    )


def _apply_tilt(image_bgr: Image, strength: float, seed: int) -> Image:
    size = _get_size(image_bgr)
    matrix = _compute_tilt_matrix(size, strength, seed)
    return _move_camera(image_bgr, matrix, _create_surroundings(size, seed, True))


def _apply_knock(image_bgr: Image, strength: float, seed: int) -> Image:
    size = _get_size(image_bgr)
    matrix = _compute_knock_matrix(size, strength, seed)
    return _move_camera(image_bgr, matrix, _create_surroundings(size, seed, seed % 2 == 0))


@lru_cache(CACHE_SIZE)
def _create_mud(size: Size, strength: float, seed: int) -> tuple[Grid, Image]:
    """Return the mud's opacity and colour. `seed` modulo 4 picks top, bottom, left or right."""
    rng = np.random.default_rng([seed, 3])
    side = seed % 4
    ramp = _create_row_ramp(size) if side < 2 else _create_row_ramp(size[::-1]).T
    distance = 1 - ramp if side % 2 else ramp
    ragged_distance = distance + 0.03 * _create_noise(rng, size, 7)
    opacity = np.clip(0.5 + (strength - ragged_distance) / 0.06, 0, 1)
    # Mud on the lens is far out of focus, so it has only coarse texture.
    shading = 1 + 0.12 * _create_noise(rng, size, 5) + 0.04 * _create_noise(rng, size, 18)
    colour_bgr = rng.uniform(0.6, 1.4) * np.array([48, 72, 98])
    return opacity, _convert_to_uint8(shading[..., None] * colour_bgr)


def _apply_mud(image_bgr: Image, strength: float, seed: int) -> Image:
    opacity, mud_bgr = _create_mud(_get_size(image_bgr), strength, seed)
    return _blend_images(image_bgr, mud_bgr, opacity)


def _apply_infrared(image_bgr: Image, strength: float, seed: int) -> Image:
    """Add near infrared, which leaves reflect strongly and which red and blue pixels pass."""
    rng = np.random.default_rng([seed, 4])
    linear = cv2.LUT(image_bgr, LINEAR_LEVELS)
    infrared = linear[..., 1] * (0.5 + 1.5 * _estimate_foliage(image_bgr))
    response_bgr = np.array([0.75, 0.3, 1.1], np.float32) * rng.uniform(0.85, 1.15, 3)
    exposure = 1 / (1 + 0.7 * strength)
    mixed = exposure * (linear + infrared[..., None] * (strength * response_bgr).astype(np.float32))
    return _convert_to_uint8(255 * cv2.pow(mixed, 1 / GAMMA))


@lru_cache(CACHE_SIZE)
def _create_mist_transmission(size: Size, strength: float, seed: int) -> Grid:
    density = 1 + 0.15 * _create_noise(np.random.default_rng([seed, 5]), size, 4)
    return np.asarray(np.exp(-2.5 * strength * density.clip(min=0))[..., None], np.float32)


def _apply_mist(image_bgr: Image, strength: float, seed: int) -> Image:
    transmission = _create_mist_transmission(_get_size(image_bgr), strength, seed)
    airlight = np.float32(np.random.default_rng([seed, 6]).uniform(0.5, 0.75))
    linear = cv2.LUT(image_bgr, LINEAR_LEVELS) * transmission + airlight * (1 - transmission)
    return _convert_to_uint8(255 * cv2.pow(linear, 1 / GAMMA))


def _apply_autumn(image_bgr: Image, strength: float, seed: int) -> Image:
    """Turn green foliage through yellow (strength 0.4) and orange to red."""
    hue, saturation, value = cv2.split(cv2.cvtColor(image_bgr, cv2.COLOR_BGR2HSV))
    target_hue = np.random.default_rng([seed, 7]).uniform(-3, 5)  # OpenCV units of 2°
    shifted_hue = np.rint(hue + strength * (target_hue - hue)) % 180
    boosted_saturation = _convert_to_uint8(saturation * (1 + 0.5 * strength))
    hsv = cv2.merge([shifted_hue.astype(np.uint8), boosted_saturation, value])
    recoloured = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
    return _blend_images(image_bgr, recoloured, _estimate_foliage(image_bgr))


def _apply_motion_blur(image_bgr: Image, strength: float, seed: int) -> Image:
    radius_px = round(strength * MAX_BLUR_FRACTION * image_bgr.shape[1] / 2)
    return cv2.blur(image_bgr, (2 * radius_px + 1, 1))


def _apply_warm_light(image_bgr: Image, strength: float, seed: int) -> Image:
    gains_bgr = np.array([0.5, 1.0, 1.5]) * np.random.default_rng([seed, 8]).uniform(0.93, 1.07, 3)
    return _apply_linear_gains(image_bgr, gains_bgr**strength)


def _apply_sunset(image_bgr: Image, strength: float, seed: int) -> Image:
    rng = np.random.default_rng([seed, 9])
    gains_bgr = np.array([0.25, 0.7, 1.7]) * rng.uniform(0.9, 1.1, 3) * rng.uniform(0.5, 0.9)
    flare_bgr = strength * rng.uniform(0, 0.03) * np.array([0.15, 0.5, 1.0])
    return _apply_linear_gains(image_bgr, gains_bgr**strength, flare_bgr)


def _apply_overexposure(image_bgr: Image, strength: float, seed: int) -> Image:
    return _apply_linear_gains(image_bgr, np.full(3, 2 ** (MAX_OVEREXPOSURE_STOPS * strength)))


@lru_cache(CACHE_SIZE)
def _create_residue_opacity(size: Size, strength: float, seed: int) -> Grid:
    rng = np.random.default_rng([seed, 10])
    droplets = _create_noise(rng, size, int(rng.integers(70, 200)))
    deposit = droplets + 0.5 * _create_noise(rng, size, 8)
    spots = np.clip((deposit - 1.9 + 1.4 * strength) / 0.4, 0, 1)
    return np.asarray(0.7 * spots + 0.15 * strength * (1 - spots), np.float32)


def _apply_residue(image_bgr: Image, strength: float, seed: int, tint_bgr: Array) -> Image:
    """Deposit dried droplets on foliage, lit as the leaf under them is."""
    opacity = _create_residue_opacity(_get_size(image_bgr), strength, seed)
    illumination = 45 + 1.15 * cv2.blur(image_bgr[..., 1], (9, 9)).astype(np.float32)
    residue_bgr = _convert_to_uint8(illumination[..., None] * tint_bgr)
    return _blend_images(image_bgr, residue_bgr, opacity * _estimate_foliage(image_bgr))


def _apply_copper_residue(image_bgr: Image, strength: float, seed: int) -> Image:
    return _apply_residue(image_bgr, strength, seed, np.array([1.0, 0.97, 0.72], np.float32))


def _apply_sulphur_residue(image_bgr: Image, strength: float, seed: int) -> Image:
    return _apply_residue(image_bgr, strength, seed, np.array([0.82, 1.0, 1.0], np.float32))


_CAMERA_MOVES = {"tilt": _compute_tilt_matrix, "knock": _compute_knock_matrix}
CORRUPTIONS: dict[str, Corruption] = {
    "tilt": Corruption(_apply_tilt, "moves", "sky fills the top `strength` of the frame"),
    "knock": Corruption(_apply_knock, "moves", "roll and pitch; only sky or ground at 1"),
    "mud": Corruption(_apply_mud, "hides", "mud covers `strength` of the lens from one side"),
    "infrared": Corruption(_apply_infrared, "none", "infrared-cut filter stuck open: pink"),
    "mist": Corruption(_apply_mist, "none", "fog or spray drift; 8% transmission at 1"),
    "autumn": Corruption(_apply_autumn, "none", "green leaves turn yellow, then red at 1"),
    "motion_blur": Corruption(_apply_motion_blur, "none", "horizontal; 8% of the width at 1"),
    "warm_light": Corruption(_apply_warm_light, "none", "white balance too warm"),
    "sunset": Corruption(_apply_sunset, "none", "dim orange light with flare"),
    "overexposure": Corruption(_apply_overexposure, "none", "three stops too bright at 1"),
    "copper_residue": Corruption(_apply_copper_residue, "none", "blue-green deposit on leaves"),
    "sulphur_residue": Corruption(_apply_sulphur_residue, "none", "pale yellow deposit on leaves"),
}
