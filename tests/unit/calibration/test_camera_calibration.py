import re
from itertools import islice

import cv2
import numpy as np
import pytest
from support.processes import run_edge, write_config

from edge.camera.recordings import read_recorded_frames
from edge.config import read_config
from edge.errors import EdgeError
from edge.perception.undistort import undistort_image
from edge_calibration.camera import optics
from edge_calibration.camera.calibrator import CameraCalibrator
from edge_calibration.camera.config_file import update_camera_config
from edge_calibration.camera.geometry import measure_drive


def test_drive_calibration_writes_view_length_and_keeps_comments(tmp_path, row):
    row.write_video(tmp_path / "row.avi", 1.2)
    config = write_config(tmp_path, "row.avi", moves="up")
    config_text = config.read_text().replace(
        "view_length_m = 1.0", "view_length_m = 1.7  # by tape"
    )
    config.write_text("# My sprayer\n" + config_text)
    result = run_edge("calibrate", "--drive", "row.avi", "--kmh", 4.32, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    camera = read_config(config).cameras[0]
    assert (camera.view_length_m, camera.scene_moves) == (pytest.approx(1, rel=0.03), "left")
    assert re.search(r"(?s)^# My sprayer.*  # by tape", config.read_text())
    assert cv2.imread(str(tmp_path / "edge-calibration.png")) is not None


def test_drive_direction_is_detected_and_standstill_rejected(row):
    frames = [
        (step / 5, np.ascontiguousarray(np.rot90(row.render_view(0.2 * step)[0])))
        for step in range(8)
    ]
    assert measure_drive(frames, 1).scene_moves == "down"
    with pytest.raises(EdgeError, match="hardly moves"):
        measure_drive([(step, frames[0][1]) for step in range(8)], 1)


def test_real_drive_tracks_the_near_row(shared_data):
    frames = read_recorded_frames(shared_data / "videos/vineyard_drive.mp4", 5)
    geometry = measure_drive(islice(frames, 30), 1.5)
    assert geometry.scene_moves == "left"
    assert 640 * geometry.near_views_per_s / 5 == pytest.approx(138, rel=0.05)


def test_invalid_calibration_leaves_config_unchanged(tmp_path):
    config = write_config(tmp_path, "row.avi")
    before = config.read_bytes()
    with pytest.raises(EdgeError, match=r"left as it was.*too close to the nozzles"):
        update_camera_config(config, "left", {"delay_s": 2.5})
    assert config.read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 1


def test_board_calibration_removes_distortion(tmp_path):
    matrix = np.array([[500.0, 0, 320], [0, 500, 240], [0, 0, 1]])
    distortion = np.array([-0.25, 0.05, 0, 0])
    pixels = np.mgrid[:640, :480].T.reshape(-1, 1, 2).astype(np.float32)
    distortion_map = cv2.undistortPoints(pixels, matrix, distortion, P=matrix).reshape(480, 640, 2)
    board = cv2.resize(optics.draw_board(), None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    rng = np.random.default_rng(0)
    (tmp_path / "views").mkdir()
    for index, (x, y) in enumerate([(0, 0), (-1, -1), (1, -1), (1, 1), (-1, 1), (0, 1), (1, 0)]):
        rotation = cv2.Rodrigues(rng.normal(0, 0.3, 3))[0]
        projected = matrix @ np.column_stack(
            [rotation[:, :2], rotation @ (-287, -212, 0) + (230 * x, 150 * y, 900)]
        )
        view = cv2.warpPerspective(board, projected, (640, 480), borderValue=255)
        cv2.imwrite(
            str(tmp_path / f"views/{index}.png"),
            cv2.remap(view, distortion_map, None, cv2.INTER_LINEAR, borderValue=255),
        )
    config = write_config(tmp_path, "row.avi")
    calibrator = CameraCalibrator(config, None, 2, tmp_path / "lens.png")
    calibrator.save_values(calibrator.fit_lens(str(tmp_path / "views")))
    camera = read_config(config).cameras[0]
    assert camera.lens[4] == pytest.approx(-0.25, abs=0.04)
    line = cv2.line(np.zeros((480, 640, 3), np.uint8), (0, 40), (640, 40), (255, 255, 255), 3)
    filmed = cv2.remap(line, distortion_map, None, cv2.INTER_LINEAR)
    heights = [
        np.ptp(image[:, 90:550, 0].argmax(axis=0))
        for image in (filmed, undistort_image(camera, filmed))
    ]
    assert heights[0] > 8 > 3 >= heights[1]


def test_grey_card_removes_colour_cast(tmp_path, row):
    card = np.full((200, 300, 3), (100, 130, 160), np.uint8)
    cv2.imwrite(str(tmp_path / "card.png"), card)
    config = write_config(tmp_path, "row.avi")
    calibrator = CameraCalibrator(config, "left", 2, tmp_path / "card-result.png")
    calibrator.save_values(calibrator.fit_colour(str(tmp_path / "card.png")))
    assert undistort_image(read_config(config).cameras[0], card)[0, 0] == pytest.approx(
        [130] * 3, abs=1
    )
    with pytest.raises(EdgeError, match="not plain"):
        optics.fit_colour_gains(row.render_view(0)[0])


def test_config_update_keeps_file_mode_and_symbolic_link(tmp_path):
    config = write_config(tmp_path, "row.avi")
    config.chmod(0o600)
    (tmp_path / "link.toml").symlink_to(config)
    update_camera_config(tmp_path / "link.toml", "left", {"delay_s": 0.1})
    assert read_config(config).cameras[0].delay_s == 0.1
    assert config.stat().st_mode & 0o777 == 0o600
