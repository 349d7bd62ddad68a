import cv2
import numpy as np
import pytest

from edge.camera.recordings import read_recorded_frames
from edge.control.events import SpeedReading, VisualMotion
from edge.control.odometer import Odometer
from edge.imaging.transforms import resize_antialiased
from edge.perception.motion import MotionEstimator
from edge.simulation.example import create_example_config
from edge.synthetic.corruptions import corrupt_image


def estimate_motions(images, scene_moves="left", noise_levels=3):
    """Return the motions of `images` at 5 frames a second, after the first frame."""
    estimator = MotionEstimator(create_example_config({"scene_moves": scene_moves}).cameras[0])
    rng = np.random.default_rng(0)
    motions = []
    for index, image in enumerate(images):
        image = resize_antialiased(image, (192, 320))
        noisy = (image + rng.normal(0, noise_levels, image.shape)).clip(0, 255).astype(np.uint8)
        estimator.record_noise(0.2 * index, changed_fraction=0.8 if noise_levels else 0.001)
        motions.append(estimator.estimate_motion(0.2 * index, noisy))
    return motions[1:]


@pytest.mark.parametrize(
    ("scene_moves", "step_m", "expected"),
    [
        ("left", 0.2, "forward"),
        ("right", 0.2, "backward"),
        ("up", 0.2, "sideways"),
        ("left", 0, "still"),
    ],
)
def test_motion_follows_scene_and_scene_moves(row, scene_moves, step_m, expected):
    images = [row.render_view(index * step_m)[0] for index in range(4)]
    assert estimate_motions(images, scene_moves) == [expected] * 3


def test_swaying_scene_is_still(row):
    assert set(
        estimate_motions([row.render_view(0.01 * (index % 2))[0] for index in range(8)])
    ) == {"still"}


def test_frames_without_sensor_noise_prove_no_standstill(row):
    assert set(estimate_motions([row.render_view(0)[0]] * 4, noise_levels=0)) == {"unclear"}


@pytest.mark.parametrize(("name", "strength"), [("mud", 1), ("mud", 0.85), ("tilt", 1)])
def test_covered_camera_proves_no_standstill(row, name, strength):
    images = [corrupt_image(name, row.render_view(0.04 * index)[0], strength) for index in range(8)]
    assert "still" not in estimate_motions(images)


def test_static_textured_overlay_proves_no_standstill(row):
    overlay = row.render_view(3)[0][:250]
    images = [
        cv2.vconcat([overlay, row.render_view(0.04 * index)[0][100:234]]) for index in range(8)
    ]
    assert "still" not in estimate_motions(images)


def test_creeping_past_far_rows_is_not_still(row):
    images = [row.render_view(1.6 + 0.035 * index)[0] for index in range(11)]
    assert "still" not in estimate_motions(images)[4:]


def test_dead_sensor_is_disputed_on_real_drive(shared_data):
    config = create_example_config(speed={"source": "mqtt"})
    estimator = MotionEstimator(config.cameras[0])
    odometer = Odometer(config.speed)
    disputes = []
    for at_s, frame in read_recorded_frames(shared_data / "videos/vineyard_drive.mp4", 5):
        odometer.integrate_reading(SpeedReading(at_s, 0))
        if motion := estimator.estimate_motion(at_s, resize_antialiased(frame, (320, 512))):
            odometer.check_camera_motion(VisualMotion(at_s, "left", motion))
        disputes.append(odometer.has_sensor_conflict)
    assert np.mean(disputes) > 0.9
