import re
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest
from support.processes import EDGE, start_process, wait_until, write_config

from edge.config import read_config


def test_delay_calibration_measures_a_late_stream(tmp_path, page):
    """A fake camera streams the colour of the real page with a delay of 0.5 s."""
    history = deque([(0.0, 0)])

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            while process.poll() is None:
                level = next(
                    level
                    for at_s, level in reversed(list(history))
                    if at_s <= time.monotonic() - 0.5
                )
                frame = np.full((120, 160, 3), 90, np.uint8)
                frame[30:80, 40:100] = level
                jpeg = cv2.imencode(".jpg", frame)[1].tobytes()
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                self.wfile.write(head.encode() + jpeg + b"\r\n")
                time.sleep(0.03)

    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as camera:
        camera.handle_error = lambda *_: None  # the client disconnects
        threading.Thread(target=camera.serve_forever, daemon=True).start()
        config = write_config(tmp_path, f"http://127.0.0.1:{camera.server_port}/", web="port = 0")
        with start_process(
            [*EDGE, "calibrate", "--delay", "--seconds", 4], cwd=tmp_path
        ) as process:
            wait_until(lambda: process.has_output("http://"), 60)
            page.goto(re.search(r"http://[^,]+", "".join(process.lines))[0])
            while process.poll() is None:
                colour = page.evaluate("document.body.style.background")
                history.append((time.monotonic(), 255 * ("255" in colour)))
                time.sleep(0.005)
        camera.shutdown()
    # The stream adds 0.5 s. Polling the page, encoding and decoding add up to 0.15 s more.
    assert read_config(config).cameras[0].delay_s == pytest.approx(0.56, abs=0.1), process.lines
