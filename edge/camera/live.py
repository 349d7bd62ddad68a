"""A USB camera, a CSI camera or a network stream."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import cv2

from edge.arrays import Image
from edge.camera.timestamps import StreamClock
from edge.config import Camera
from edge.errors import EdgeError

OPEN_TIMEOUT_S = 4.0
READ_TIMEOUT_S = 1.5
HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?")
JETSON_RELEASE_PATH = Path("/etc/nv_tegra_release")
# nvarguscamerasrc's presets, by kelvin.
ARGUS_WHITE_BALANCE_MODES = {2800: 2, 4000: 3, 5500: 5, 6500: 6, 7500: 8}
CONFIG_KEY_BY_PROPERTY = {
    cv2.CAP_PROP_EXPOSURE: "exposure_ms",
    cv2.CAP_PROP_GAIN: "gain",
    cv2.CAP_PROP_WB_TEMPERATURE: "white_balance_k",
}
log = logging.getLogger(__name__)


class CameraLostError(EdgeError):
    """The camera is unavailable. A retry may succeed."""


def read_live_frames(camera: Camera) -> Iterator[Image]:
    """Yield frames as they arrive. Raise CameraLostError when they stop."""
    with closing(read_timed_frames(camera)) as frames:
        for _, image_bgr in frames:
            yield image_bgr


def read_timed_frames(
    camera: Camera, select_frame: Callable[[float], bool] = lambda _: True
) -> Generator[tuple[float, Image], None, None]:
    """Yield each frame with the monotonic time at which an idle link would have delivered it.

    A frame whose time `select_frame` rejects is not converted to an image. Raise CameraLostError
    when frames stop.
    """
    device = _open_capture(camera)
    redacted_source = redact_secrets(camera.source)
    try:
        if not device.isOpened():
            raise CameraLostError(f"cannot open {redacted_source}")
        clock = StreamClock() if _has_timestamps(camera.source, device) else None
        while device.grab():
            due_s = time.monotonic()
            if clock:
                due_s = clock.compute_due_time_s(device.get(cv2.CAP_PROP_POS_MSEC) / 1000, due_s)
            if select_frame(due_s):
                is_retrieved, image_bgr = device.retrieve()
                if not is_retrieved:
                    break
                yield due_s, image_bgr
        raise CameraLostError(f"{redacted_source} stopped giving frames")
    finally:
        device.release()


def redact_secrets(source: str) -> str:
    """Return a URL's scheme and host. Cameras take passwords before the host, and after it too."""
    scheme, separator, rest = source.partition("://")
    if not separator:
        return source
    first_part, last_part = (
        re.split(r"[/?#]", part)[0] for part in (rest, rest.rpartition("@")[2])
    )
    # In "camera/path?password=a@b" the last "@" does not end a user name.
    is_ambiguous = "@" in rest and HOST.fullmatch(first_part)
    is_safe = HOST.fullmatch(last_part) and not is_ambiguous
    return f"{scheme}://{last_part if is_safe else '…'}"


def _has_timestamps(source: str, device: cv2.VideoCapture) -> bool:
    """Return whether a stream carries its camera's clock. A local device has no link to lag."""
    if "://" not in source or source.startswith("csi://"):
        return False
    # Outside RTSP, Motion JPEG has no timestamps, and FFmpeg synthesizes them at 25 fps.
    is_mjpeg = device.get(cv2.CAP_PROP_FOURCC) == cv2.VideoWriter.fourcc(*"MJPG")
    return source.startswith("rtsp") or not is_mjpeg


def build_gstreamer_pipeline(camera: Camera) -> str:
    """Return a Jetson's pipeline for a CSI camera, or for a stream with hardware decoding."""
    if csi := re.fullmatch(r"csi://(\d+)", camera.source):
        source_elements = f"nvarguscamerasrc sensor-id={csi[1]}"
        if camera.exposure_ms:
            source_elements += ' exposuretimerange="{0} {0}"'.format(
                round(1e6 * camera.exposure_ms)
            )
        if camera.gain is not None:
            source_elements += f' gainrange="{camera.gain:g} {camera.gain:g}"'
            source_elements += ' ispdigitalgainrange="1 1"'
        if kelvin := camera.white_balance_k:
            nearest_k = min(ARGUS_WHITE_BALANCE_MODES, key=lambda preset_k: abs(preset_k - kelvin))
            source_elements += f" wbmode={ARGUS_WHITE_BALANCE_MODES[nearest_k]}"
        width, height = camera.resolution
        source_elements += f" ! video/x-raw(memory:NVMM),width={width},height={height}"
    else:
        uri = quote(camera.source, safe=":/?#[]@&=%+,;")  # so that it stays one value
        source_elements = f'uridecodebin uri="{uri}"'
        if uri.startswith("rtsp"):
            # TCP neither loses nor reorders packets, so it needs no jitter buffer.
            source_elements += " source::protocols=tcp source::latency=0"
            # Keep the camera's timestamps. By default they are shifted after a stall.
            source_elements += " source::buffer-mode=none"
    return (
        f"{source_elements} ! nvvidconv ! video/x-raw,format=BGRx ! videoconvert "
        "! video/x-raw,format=BGR ! appsink drop=true max-buffers=1 sync=false"
    )


def get_usb_settings(camera: Camera) -> dict[int, float]:
    settings: dict[int, float] = {
        cv2.CAP_PROP_FOURCC: cv2.VideoWriter.fourcc(*"MJPG"),  # USB 2 is too slow for raw frames
        cv2.CAP_PROP_FRAME_WIDTH: camera.resolution[0],  # a device gives its nearest size
        cv2.CAP_PROP_FRAME_HEIGHT: camera.resolution[1],
    }
    if camera.exposure_ms:  # V4L2: 1 is manual, and exposure counts in 100 µs
        settings[cv2.CAP_PROP_AUTO_EXPOSURE] = 1
        settings[cv2.CAP_PROP_EXPOSURE] = max(round(10 * camera.exposure_ms), 1)
    if camera.gain is not None:
        settings[cv2.CAP_PROP_GAIN] = camera.gain
    if camera.white_balance_k:
        settings[cv2.CAP_PROP_AUTO_WB] = 0
        settings[cv2.CAP_PROP_WB_TEMPERATURE] = camera.white_balance_k
    return settings


def _open_capture(camera: Camera) -> cv2.VideoCapture:
    source = camera.source
    if "://" not in source:
        return _open_usb(camera)
    timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, round(1000 * OPEN_TIMEOUT_S)]
    timeouts += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, round(1000 * READ_TIMEOUT_S)]
    if JETSON_RELEASE_PATH.exists() and cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        return cv2.VideoCapture(build_gstreamer_pipeline(camera), cv2.CAP_GSTREAMER, timeouts)
    if source.startswith("csi://"):
        raise CameraLostError(f"{source} needs a Jetson, with JetPack's OpenCV")
    # Each further decoding thread would hold back a frame.
    return cv2.VideoCapture(source, cv2.CAP_FFMPEG, [*timeouts, cv2.CAP_PROP_N_THREADS, 1])


def _open_usb(camera: Camera) -> cv2.VideoCapture:
    # OpenCV prefers GStreamer where it has it, and that backend ignores the settings below.
    if camera.source.isdigit():
        device = cv2.VideoCapture(int(camera.source), cv2.CAP_V4L2)
    else:  # a path under /dev/v4l/by-id is a link
        device = cv2.VideoCapture(str(Path(camera.source).resolve()), cv2.CAP_V4L2)
    rejected_properties = {
        key for key, value in get_usb_settings(camera).items() if not device.set(key, value)
    }
    if device.isOpened() and (
        names := [
            name for key, name in CONFIG_KEY_BY_PROPERTY.items() if key in rejected_properties
        ]
    ):
        log.warning("Camera %s does not take %s.", camera.name, " or ".join(names))
    return device
