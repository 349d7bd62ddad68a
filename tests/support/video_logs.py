"""A synthetic field log with video, photos, an alert and a driver's flag."""

import cv2
from support.synthetic_logs import (
    SPEED_M_S,
    create_machine_config,
    generate_drive_entries,
    write_log,
)

from edge.control.commands import Alert
from edge.field.entries import FrameEntry, OperatorFlag, PhotoEntry

DURATION_S = 12.0
FRAME_RATE = 5
DISEASE_SPAN_M = (8.0, 10.0)  # along the row; the camera is 2 m ahead of the nozzles
ALERT_S = 7.0
FLAG_S = 10.0


def write_video_log(directory, row, has_video=True):
    """Write a drive at 1.5 m/s whose frames show `row` repeatedly. Return the log's path."""
    config = create_machine_config()
    entries = list(generate_drive_entries(config, DURATION_S, diseased_span_m=DISEASE_SPAN_M))

    def encode_view(at_s):
        lap, start_m = divmod(at_s * SPEED_M_S, 3.5)
        image_bgr = cv2.resize(row.render_view(start_m)[0], (320, 180))
        image_bgr = cv2.convertScaleAbs(image_bgr, alpha=1 - 0.02 * lap)
        return cv2.imencode(".jpg", image_bgr[:: (-1) ** int(lap)])[1].tobytes()

    for name in ("video-1", "flag"):
        (directory / "000001" / name).mkdir(parents=True)
    video_name = "000001/video-1/000001.mjpeg"
    with (directory / video_name).open("wb") as video:
        for index in range(int(DURATION_S * FRAME_RATE) if has_video else 0):
            at_s = index / FRAME_RATE
            content = encode_view(at_s)
            frame = FrameEntry(at_s + 0.05, "left", at_s, video_name, video.tell(), len(content))
            entries.append((frame.at_s, frame))
            video.write(content)
    photo = PhotoEntry(FLAG_S - 1, "left", "flag", "000001/flag/000001.jpg", 13.5)
    (directory / photo.file).write_bytes(encode_view(photo.at_s))
    alert = Alert(run="made-up", at_ms=7000, kind="too_fast", subject="", message="<b>slow down")
    entries += [(photo.at_s, photo), (FLAG_S, OperatorFlag(FLAG_S)), (ALERT_S, alert)]
    entries.sort(key=lambda entry: entry[0])
    return write_log(directory / "000001.sqlite", config, entries)
