"""A real RTSP server, fed by ffmpeg."""

import signal

from support.colour_model import write_daemon_config
from support.processes import (
    EDGE,
    is_listening,
    require_program,
    start_process,
    subscribe_to_feed,
    wait_until,
)

from edge.daemon.broker_process import find_free_port

SERVER = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
{off}
paths:
  all_others:
"""


def test_daemon_recovers_absent_frozen_or_resized_stream(tmp_path, mosquitto, row):
    port = find_free_port()
    video = tmp_path / "row.avi"
    row.write_video(video, speed_m_s=1.5)
    protocols = "rtmp hls webrtc srt"
    settings = SERVER.format(
        port=port, off="\n".join(f"{name}: false" for name in protocols.split())
    )
    (tmp_path / "mediamtx.yml").write_text(settings)

    def start_stream(size):
        options = f"-v error -re -stream_loop -1 -i {video} -s {size} -g 10 -preset ultrafast"
        options += f" -c:v libx264 -pix_fmt yuv420p -rtsp_transport tcp -f rtsp rtsp://127.0.0.1:{port}/row"
        return start_process([require_program("ffmpeg"), "-nostdin", *options.split()])

    def wait_for_frames():
        observation_count = len(get_messages("observation/left"))
        wait_until(
            lambda: len(get_messages("observation/left")) > observation_count + 10, timeout_s=30
        )

    source = f"rtsp://viewer:hunter2@127.0.0.1:{port}/row"
    config = write_daemon_config(tmp_path, source, mosquitto.url, top="bench_test = true")
    with (
        start_process([require_program("mediamtx"), "mediamtx.yml"], cwd=tmp_path) as server,
        subscribe_to_feed(mosquitto.port) as get_messages,
        start_process([*EDGE, "run", "--config", config]) as daemon,
    ):
        wait_until(
            lambda: (
                is_listening(port)
                and daemon.has_output("cannot open rtsp://127.0.0.1")
                and get_messages("alert")
            )
        )
        with start_stream("640x384"):
            wait_for_frames()
            server.send_signal(signal.SIGSTOP)
            wait_until(lambda: daemon.has_output("stopped giving frames"))
            wait_until(
                lambda: get_messages("command")[-1]["sections"][0]["reason"] == "camera_fault"
            )
        server.send_signal(signal.SIGCONT)
        with start_stream("360x480"):
            wait_for_frames()
    assert not daemon.has_output("hunter2")
    assert "hunter2" not in str(get_messages("alert"))
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "logs").rglob("*.*"))
