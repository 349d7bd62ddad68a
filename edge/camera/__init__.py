"""Read timestamped frames from a camera, a stream or a recording."""

import os

# OpenCV and FFmpeg would print whole URLs, passwords included. Faults are raised instead.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
# Over UDP, lost packets corrupt the image. By default FFmpeg probes a stream for 5 s.
os.environ.setdefault(
    "OPENCV_FFMPEG_CAPTURE_OPTIONS", "rtsp_transport;tcp|analyzeduration;200000|fpsprobesize;0"
)

import cv2

getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # OpenCV 5 moved it
