import subprocess

import cv2
import numpy as np
import pytest
from support.processes import require_program

from edge.camera.live import build_gstreamer_pipeline, get_usb_settings, redact_secrets
from edge.camera.recordings import read_recorded_frames
from edge.errors import EdgeError
from edge.simulation.example import create_example_config


def run_ffmpeg(*arguments):
    subprocess.run([require_program("ffmpeg"), "-v", "error", *map(str, arguments)], check=True)


@pytest.fixture
def video(tmp_path, row):
    row.write_video(tmp_path / "row.avi", speed_m_s=1.0, fps=10)
    return tmp_path / "row.avi"


def test_rotated_variable_rate_video_is_upright_and_keeps_its_timestamps(video, tmp_path):
    uneven = "select='not(between(n,2,5))',transpose=2"
    run_ffmpeg("-i", video, "-vf", uneven, "-vsync", "vfr", tmp_path / "sideways.mp4")
    run_ffmpeg(
        "-i",
        tmp_path / "sideways.mp4",
        "-c",
        "copy",
        "-metadata:s:v",
        "rotate=270",
        tmp_path / "phone.mp4",
    )
    times_s, frames = zip(*read_recorded_frames(tmp_path / "phone.mp4", 5), strict=True)
    assert times_s[:4] == pytest.approx([0, 0.1, 0.6, 0.7])
    original = next(read_recorded_frames(video, 5))[1]
    assert frames[0].shape == original.shape
    assert np.abs(frames[0].astype(int) - original).mean() < 10


def test_truncated_video_yields_its_frames_then_raises(video):
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 3])
    frames = []
    with pytest.raises(EdgeError, match=r"truncated or damaged after \d+ of 36 frames"):
        frames.extend(read_recorded_frames(video, 5))
    assert len(frames) > 5


def test_unreadable_image_in_a_directory_yields_an_error(tmp_path, row):
    (tmp_path / "1.jpg").touch()
    cv2.imwrite(str(tmp_path / "2.jpg"), row.render_view(0)[0])
    (_, error), (at_s, frame) = read_recorded_frames(tmp_path, 4)
    assert "empty" in str(error)
    assert at_s == 0.25
    assert frame.shape == (384, 640, 3)


@pytest.mark.parametrize(
    "url",
    ["rtsp://a:hunter2@cam:554/x", "rtsp://a:hu/n@ter2@cam:554", "rtsp://cam:554/x?pw=hunter2"],
)
def test_redact_secrets_keeps_only_scheme_and_host(url):
    assert redact_secrets(url) == "rtsp://cam:554"


def create_camera(source, **settings):
    return create_example_config({"source": source, **settings}).cameras[0]


def test_exposure_gain_and_white_balance_reach_usb_and_csi():
    manual_settings = {"exposure_ms": 2.5, "gain": 4, "white_balance_k": 5400}
    usb = get_usb_settings(create_camera("/dev/video0", **manual_settings))
    keys = (cv2.CAP_PROP_EXPOSURE, cv2.CAP_PROP_GAIN, cv2.CAP_PROP_AUTO_WB)
    assert [usb[key] for key in keys] == [25, 4, 0]
    csi = build_gstreamer_pipeline(create_camera("csi://1", **manual_settings))
    assert csi.startswith(
        'nvarguscamerasrc sensor-id=1 exposuretimerange="2500000 2500000" gainrange="4 4"'
    )
    assert "wbmode=5" in csi
    with pytest.raises(ValueError, match="USB and CSI only"):
        create_camera("rtsp://127.0.0.1/row", **manual_settings)


def test_pipeline_escapes_the_url():
    pipeline = build_gstreamer_pipeline(create_camera('rtsp://a:b" ! filesink@127.0.0.1/row'))
    assert pipeline.startswith('uridecodebin uri="rtsp://a:b%22%20%21%20filesink@127.0.0.1/row" ')
