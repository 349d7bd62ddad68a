"""Real streams over HTTP on loopback, sent more slowly than they were filmed."""

import socket
import subprocess
import threading
import time
from contextlib import closing, suppress
from itertools import islice

import pytest
from support.processes import require_program

from edge.camera.live import read_timed_frames
from edge.simulation.example import create_example_config

FRAME_COUNT = 50
SEND_S = 4.0  # for 2 s of video


def serve_slowly(server, content_type, content):
    with suppress(OSError), server.accept()[0] as connection:
        connection.recv(4096)
        connection.sendall(f"HTTP/1.0 200 OK\r\nContent-Type: {content_type}\r\n\r\n".encode())
        chunk_size = len(content) // FRAME_COUNT + 1
        for start in range(0, len(content), chunk_size):
            connection.sendall(content[start : start + chunk_size])
            time.sleep(SEND_S / FRAME_COUNT)


@pytest.mark.parametrize(
    ("encoding", "content_type", "is_late"),
    [
        ("-c:v libx264 -preset ultrafast -g 1 -f mpegts", "video/mp2t", True),
        ("-f mpjpeg", "multipart/x-mixed-replace;boundary=ffmpeg", False),
    ],
    ids=["timestamps", "motion_jpeg_has_none"],
)
def test_slow_stream_is_late_only_by_real_timestamps(encoding, content_type, is_late):
    source = f"-v error -f lavfi -i testsrc2=size=320x240:rate=25 -frames:v {FRAME_COUNT}"
    command = [require_program("ffmpeg"), *source.split(), *encoding.split(), "-"]
    content = subprocess.run(command, capture_output=True, check=True).stdout
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(
            target=serve_slowly, args=(server, content_type, content), daemon=True
        ).start()
        url = f"http://127.0.0.1:{server.getsockname()[1]}/row"
        with closing(
            read_timed_frames(create_example_config({"source": url}).cameras[0])
        ) as frames:
            lateness_s = [time.monotonic() - due_s for due_s, _ in islice(frames, 40)]
    assert (lateness_s[-1] > 0.5) == is_late
