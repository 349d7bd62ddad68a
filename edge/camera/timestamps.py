"""Converts a stream's presentation timestamps to the monotonic clock."""

from __future__ import annotations

import math

MAX_DRIFT = 0.001  # seconds per second by which the camera's clock may run slow
MAX_REWIND_S = 1.0  # a timestamp further back means that the camera restarted its clock


class StreamClock:
    """Assumes that the frame with the least delay so far arrived on time."""

    def __init__(self) -> None:
        self._offset_s = math.inf  # arrival time less timestamp, for that frame
        self._timestamp_s = -math.inf
        self._arrival_s = 0.0

    def compute_due_time_s(self, timestamp_s: float, arrival_s: float) -> float:
        """Return when the frame would have arrived over an idle link, at most `arrival_s`."""
        is_repeated = timestamp_s == self._timestamp_s  # the stream carries no timestamps
        if is_repeated or timestamp_s < self._timestamp_s - MAX_REWIND_S:
            self._offset_s = math.inf
        drifted_offset_s = self._offset_s + MAX_DRIFT * (arrival_s - self._arrival_s)
        self._offset_s = min(drifted_offset_s, arrival_s - timestamp_s)
        self._timestamp_s = timestamp_s
        self._arrival_s = arrival_s
        return timestamp_s + self._offset_s
