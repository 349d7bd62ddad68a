"""The capture paths that a Jetson takes, with software in place of its hardware decoder."""

import shlex
import subprocess

import cv2
import pytest
from support.processes import is_listening, require_program, start_process, wait_until

from edge.camera.live import CameraLostError, build_gstreamer_pipeline, read_live_frames
from edge.daemon.broker_process import find_free_port
from edge.simulation.example import create_example_config

SERVER_CONFIG = """
rtspAddress: 127.0.0.1:{rtsp_port}
rtspTransports: [udp, tcp]
rtpAddress: 127.0.0.1:{rtp_port}
rtcpAddress: 127.0.0.1:{rtcp_port}
rtmp: false
hls: false
webrtc: false
srt: false
paths:
  all_others:
"""


def create_camera(source):
    return create_example_config({"source": source}).cameras[0]


def test_rtsp_pipeline_reads_over_tcp_from_a_server_that_offers_udp(tmp_path):
    rtsp_port = find_free_port()
    rtp_port = find_free_port() // 2 * 2
    (tmp_path / "mediamtx.yml").write_text(
        SERVER_CONFIG.format(rtsp_port=rtsp_port, rtp_port=rtp_port, rtcp_port=rtp_port + 1)
    )
    url = f"rtsp://127.0.0.1:{rtsp_port}/row"
    publisher_options = (
        "-nostdin -v error -re -f lavfi -i testsrc=size=64x48:rate=15 -c:v libx264 -g 5 "
        f"-tune zerolatency -pix_fmt yuv420p -rtsp_transport tcp -f rtsp {url}"
    )
    pipeline = build_gstreamer_pipeline(create_camera(url)).replace("nvvidconv", "videoconvert")
    pipeline = pipeline[: pipeline.index("appsink")] + "identity eos-after=6 ! fdsink sync=false"
    command = [require_program("gst-launch-1.0"), "--quiet", *shlex.split(pipeline)]
    with start_process([require_program("mediamtx"), "mediamtx.yml"], cwd=tmp_path) as server:
        wait_until(lambda: is_listening(rtsp_port))
        with start_process([require_program("ffmpeg"), *publisher_options.split()]):
            wait_until(lambda: server.has_output("is publishing"))
            frames = subprocess.run(command, capture_output=True, timeout=30).stdout
        [session_line] = [line for line in server.lines if "is reading" in line]
    assert "with TCP" in session_line
    assert len(frames) == 5 * 64 * 48 * 3


@pytest.mark.parametrize(("source", "device"), [("7", 7), ("/dev/video7", "/dev/video7")])
def test_usb_camera_opens_through_v4l2(monkeypatch, source, device):
    """OpenCV would prefer GStreamer, which ignores the exposure, gain and format settings."""
    calls = []
    closed_capture = cv2.VideoCapture()
    monkeypatch.setattr(cv2, "VideoCapture", lambda *call: calls.append(call) or closed_capture)
    with pytest.raises(CameraLostError):
        next(read_live_frames(create_camera(source)))
    assert calls == [(device, cv2.CAP_V4L2)]
