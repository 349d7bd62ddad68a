"""Select the frames that the network runs on, by the distance travelled between them."""

from __future__ import annotations

import math

from edge.config import DETECTION_TIME_S, Camera, Config
from edge.daemon.worker_process import SPAWN

OBSERVATIONS_PER_CELL = 5  # control needs two; the rest outvote a bad frame and track a gap's edge
MAX_INTERVAL_S = 0.2  # at a standstill too, for fault detection, motion and the cab page
CONFIRMATION_FRACTION = 0.45  # of DETECTION_TIME_S; two intervals and the inference must fit in it
JITTER_RATIO = 1.1  # an interval may be this much too long
PERIOD_SMOOTHING = 0.1
MAX_PAUSE_S = 0.025  # outlasts a slow inference, which stalls if one of its threads is preempted


class FrameSchedule:
    """Shared by the daemon, which calls `update_speed`, and one camera's process."""

    def __init__(self, config: Config, camera: Camera) -> None:
        self._top_speed_m_s = config.speed.top_kmh / 3.6
        self._step_m = camera.view_length_m / OBSERVATIONS_PER_CELL
        if self._top_speed_m_s:
            confirmation_m = CONFIRMATION_FRACTION * DETECTION_TIME_S * self._top_speed_m_s
            self._step_m = min(self._step_m, confirmation_m)
        self._is_enabled = not config.inference.every_frame
        self._interval_s = SPAWN.RawValue("d", 0.0)
        self._skipped_count = SPAWN.RawValue("q", 0)
        self._selected_s = -math.inf
        self._previous_s = -math.inf
        self.period_s = MAX_INTERVAL_S  # between the camera's frames; known only in its process
        self._has_period = False
        self.update_speed(None)

    @property
    def interval_s(self) -> float:
        """The longest time between two selected frames; 0 selects every frame."""
        return float(self._interval_s.value)

    @property
    def pause_s(self) -> float:
        """How long capture may idle after a selected frame's arrival, and not delay the next."""
        return min(max(self.period_s / 2, self.interval_s / 4), MAX_PAUSE_S)

    @property
    def skipped_count(self) -> int:
        return int(self._skipped_count.value)

    def update_speed(self, kmh: float | None) -> None:
        """Set the machine's speed. None, for an unknown one, assumes the top speed."""
        if self._is_enabled:
            speed_m_s = self._top_speed_m_s if kmh is None else abs(kmh) / 3.6
            self._interval_s.value = self._step_m / max(speed_m_s, self._step_m / MAX_INTERVAL_S)

    def select_frame(self, at_s: float) -> bool:
        """Return whether to process the frame at `at_s`: the next one would come too late."""
        elapsed_s = min(abs(at_s - self._previous_s), MAX_INTERVAL_S)
        weight = PERIOD_SMOOTHING if self._has_period else 1.0
        self.period_s += weight * (elapsed_s - self.period_s)
        self._has_period = math.isfinite(self._previous_s)
        self._previous_s = at_s
        next_interval_s = at_s + self.period_s - self._selected_s
        if at_s >= self._selected_s and next_interval_s < JITTER_RATIO * self.interval_s:
            self._skipped_count.value += 1
            return False
        self._selected_s = at_s
        return True
