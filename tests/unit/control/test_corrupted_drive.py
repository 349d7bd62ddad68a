"""Frames through vision and control, with a colour model that fails under most corruptions."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.colour_model import load_colour_model

from edge.errors import EdgeError
from edge.imaging.transforms import resize_antialiased
from edge.perception.bands import check_bundle_compatibility
from edge.simulation.example import create_example_config
from edge.simulation.video_drive import simulate_frame_drive
from edge.synthetic.corruptions import CORRUPTIONS, corrupt_image
from edge.synthetic.rows import RowLayout, SyntheticRow

GAP_M = (2.0, 4.0)
FRAME_S = 0.2
STEP_M = 1.5 * FRAME_S
MAX_DRY_M = 0.5
SIZE = (192, 320)


@pytest.fixture(scope="module")
def views():
    """Each frame's image and foliage mask."""
    row = SyntheticRow(RowLayout(9.0, gaps=(GAP_M,)))
    pairs = [row.render_view(STEP_M * index) for index in range(24)]
    return [
        (resize_antialiased(image, SIZE), resize_antialiased(255 * np.sign(mask), SIZE) > 0)
        for image, mask in pairs
    ]


def drive_images(images, crop="grape", **camera):
    frames = [(FRAME_S * index, image) for index, image in enumerate(images)]
    return simulate_frame_drive(
        load_colour_model(crop), create_example_config(camera, crop=crop), frames
    )


def measure_dry_m(drive):
    positions_m = np.arange(drive.cover.shape[1]) / 100
    return max(drive.measure_shut_m((positions_m < GAP_M[0]) | (positions_m > GAP_M[1])))


def assert_gap_shut(drive):
    assert drive.measure_shut_m() == pytest.approx([1.6, 1.6], abs=0.15)
    assert measure_dry_m(drive) == 0
    assert drive.alerts == []


@pytest.mark.parametrize("crop", ["grape", "tomato"])
@pytest.mark.parametrize(
    ("scene_moves", "orient"),
    [
        ("left", np.copy),
        ("right", lambda image: cv2.flip(image, 1)),
        ("up", cv2.transpose),
        ("down", lambda image: cv2.flip(cv2.transpose(image), 0)),
    ],
)
def test_gap_with_far_rows_shuts(views, crop, scene_moves, orient):
    images = [orient(image) for image, _ in views]
    assert_gap_shut(drive_images(images, crop, scene_moves=scene_moves))


def test_gap_with_blank_sky_in_one_band_shuts(views):
    is_top = np.arange(SIZE[0])[:, None] < 0.55 * SIZE[0]
    sky = np.uint8([240, 225, 210])
    assert_gap_shut(
        drive_images([np.where((is_top & ~mask)[..., None], sky, image) for image, mask in views])
    )


def test_gap_with_soil_passing_at_ground_speed_shuts(views):
    step_px = round(STEP_M * SIZE[1])
    noise = np.random.default_rng(0).uniform(0.7, 1.3, (48, 700, 1))
    soil = resize_antialiased((noise * [90, 115, 140]).astype(np.uint8), (SIZE[0], 2800))
    images = [
        np.where(mask[..., None], image, soil[:, step_px * index :][:, : SIZE[1]])
        for index, (image, mask) in enumerate(views)
    ]
    assert_gap_shut(drive_images(images))


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize(
    ("crop", "strength", "onset_index", "ramp_frames"),
    [("grape", 0.5, 0, 1), ("tomato", 0.35, 3, 1), ("tomato", 1, 8, 1), ("grape", 0.7, 6, 6)],
    ids=["from_start", "on_foliage", "inside_gap", "gradual"],
)
def test_corruption_leaves_little_dry(views, name, crop, strength, onset_index, ramp_frames):
    ramp = np.clip((np.arange(len(views)) - onset_index + 1) / ramp_frames, 0, 1).tolist()
    images = [
        corrupt_image(name, image, strength * fraction, seed=onset_index)
        for (image, _), fraction in zip(views, ramp, strict=True)
    ]
    assert measure_dry_m(drive_images(images, crop)) <= MAX_DRY_M


@pytest.mark.parametrize(
    ("name", "strength"),
    [("tilt", 0.3), ("tilt", 0.5), ("knock", 1), ("mud", 0.5), ("infrared", 0.7), ("mist", 0.5)],
)
def test_corruption_gives_base_rate_and_advice(views, name, strength):
    drive = drive_images([corrupt_image(name, image, strength) for image, _ in views])
    assert drive.rates_l_ha[0, 250:350].tolist() == [300] * 100
    assert "check" in drive.alerts[0].message


def test_reversed_scene_moves_alerts_and_shuts_nothing(views):
    drive = drive_images([image for image, _ in views], scene_moves="right")
    assert drive.measure_shut_m() == [0, 0]
    assert "camera_direction" in [alert.kind for alert in drive.alerts]


def test_bundle_without_default_treats_is_refused():
    model = load_colour_model("tomato")
    model = replace(model, manifest=model.manifest.copy_with(classes=["healthy", "leaf_miner"]))
    with pytest.raises(EdgeError, match=r"set product\.treats to some of leaf_miner"):
        check_bundle_compatibility(model, create_example_config(crop="tomato"))
    check_bundle_compatibility(
        model, create_example_config(crop="tomato", product={"treats": ["leaf_miner"]})
    )
