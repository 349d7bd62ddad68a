import numpy as np
import pytest

from edge.camera.live import redact_secrets
from edge.camera.timestamps import StreamClock


def compute_lateness_s(timestamps_s, arrivals_s):
    clock = StreamClock()
    pairs = zip(timestamps_s, arrivals_s, strict=True)
    return [
        arrival_s - clock.compute_due_time_s(stamp_s, arrival_s) for stamp_s, arrival_s in pairs
    ]


def test_slow_link_makes_frames_late():
    timestamps_s = np.arange(0, 10, 0.1)
    lateness_s = compute_lateness_s(timestamps_s, 500 + timestamps_s / 0.65)
    assert lateness_s[-1] == pytest.approx(9.9 / 0.65 - 9.9, abs=0.02)


@pytest.mark.parametrize("drift", [-3e-4, 3e-4])
def test_clock_drift_does_not_accumulate(drift):
    timestamps_s = np.arange(0, 36_000, 1.0)
    assert max(compute_lateness_s(timestamps_s, 7 + timestamps_s * (1 + drift))) < 0.001


def test_initial_burst_does_not_shift_later_frames():
    assert compute_lateness_s([0, 1, 2, 3, 4], [9, 9, 9, 10, 11.5])[3:] == pytest.approx(
        [0, 0.5], abs=0.01
    )


@pytest.mark.parametrize("timestamps_s", [[0, 0, 0, 0], [50, 51, 0, 1], [0, 1, 900, 901]])
def test_absent_or_jumping_timestamps_give_arrival_time(timestamps_s):
    assert compute_lateness_s(timestamps_s, [5, 6, 7, 8]) == pytest.approx([0] * 4)


@pytest.mark.parametrize(
    "url",
    ["rtsp://admin:hunter2/cam", "rtsp://admin:hunter2192.168.1.9/x", "http://cam/x?pw=a@hunter2"],
)
def test_malformed_url_is_redacted_to_its_scheme(url):
    assert redact_secrets(url).endswith("://…")
