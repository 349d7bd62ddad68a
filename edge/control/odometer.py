"""Speed and distance along the row, from the speed sensor fused with the cameras."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from edge.config import STANDSTILL_KMH, Speed
from edge.control.events import SpeedReading, VisualMotion
from edge.control.visual_motion import MotionStreak, VisualMotionTracker
from edge.position.track import (
    MAX_NOISE_KMH,
    MAX_REVERSE_KMH,
    MAX_REVERSE_M,
    compute_angle_difference_deg,
)

SPEED_TIMEOUT_S = 1.5
REVERSE_KMH = -0.3  # a sensor at rest jitters around zero
MAX_PLAUSIBLE_KMH = 60.0
ACCELERATION_M_S2 = 0.5  # how fast a working sprayer may change speed between readings
TURN_DEG = 25.0
TURN_WINDOW_M = 4.0
SENSOR_CONFLICT_S = 1.0  # of the image contradicting the sensor
MIN_STANDSTILL_S = 0.5
GEAR_CHANGE_S = 2.0  # reversing starts at most this long after a reading under MAX_NOISE_KMH
HISTORY_S = 5.0  # older frames cannot be located


class _Sample(NamedTuple):
    at_s: float
    distance_m: float
    speed_m_s: float


class _Heading(NamedTuple):
    distance_m: float
    heading_deg: float


class Odometer:
    """Integrates speed readings, corrected by what the cameras show.

    Attributes:
        kmh: The fused speed, negative in reverse. While speed is lost, the last good one.
        has_sensor_conflict: The image contradicts the sensor, so neither gives a distance.
    """

    def __init__(self, speed: Speed) -> None:
        self.kmh = speed.kmh
        self.has_sensor_conflict = False
        self.visual_motion = VisualMotionTracker()
        self._is_fixed = speed.source == "fixed"
        self._sensor_kmh = speed.kmh
        self._cruise_kmh = speed.kmh
        self._reading_s = -math.inf
        self._reading_interval_s = 0.0
        self._regime_start_s = 0.0  # when the sensor last crossed a threshold of `_get_regime`
        self._slow_s = -math.inf  # time of the last reading under MAX_NOISE_KMH
        self._is_noise = False  # the last reading came while the image was still
        self._is_gear_inverted = False
        self._samples = deque([_Sample(0.0, 0.0, speed.kmh / 3.6)])
        self._headings: deque[_Heading] = deque()

    def integrate_reading(self, reading: SpeedReading) -> bool:
        """Integrate `reading` into the distance.

        Returns:
            True if the row map must be reset: after a turn, a speed timeout, or reversing.
        """
        is_plausible = abs(reading.kmh) <= MAX_PLAUSIBLE_KMH
        if self._is_fixed or not is_plausible or reading.at_s < max(self._reading_s, 0):
            return False
        was_lost = self.is_speed_lost(reading.at_s)
        self._reading_interval_s = 0.0 if was_lost else reading.at_s - self._reading_s
        self._reading_s = reading.at_s
        if _get_regime(reading.kmh) != _get_regime(self._sensor_kmh):
            self._regime_start_s = reading.at_s
        if abs(reading.kmh) < MAX_NOISE_KMH:
            self._slow_s = reading.at_s
        self._sensor_kmh = reading.kmh
        self._is_noise = self._is_standing(reading.at_s)
        previous = self._samples[-1]
        at_s = max(reading.at_s, previous.at_s)
        speed_m_s = self._fuse_speed(at_s)
        distance_m = (
            previous.distance_m + (at_s - previous.at_s) * (previous.speed_m_s + speed_m_s) / 2
        )
        self._add_sample(_Sample(at_s, distance_m, speed_m_s))
        return self._detect_turn(reading, distance_m) or was_lost or self.kmh < REVERSE_KMH

    def check_camera_motion(self, report: VisualMotion) -> None:
        """Check the sensor against one camera's `report`."""
        is_driving = self.kmh >= STANDSTILL_KMH and not self.is_speed_lost(report.at_s)
        self.visual_motion.add_report(report, self.speed_m_s if is_driving else 0.0)
        self.update_state(report.at_s)

    def update_state(self, now_s: float) -> None:
        """Apply whatever has changed without a new reading, such as a camera's timeout."""
        if self._is_fixed:
            return
        at_s = max(now_s, self._samples[-1].at_s)
        speed_m_s = self._fuse_speed(at_s)
        if speed_m_s != self.speed_m_s:
            distance_m = self.get_distance_m(at_s)
            self._add_sample(_Sample(at_s, distance_m, self.speed_m_s))
            self._add_sample(_Sample(at_s, distance_m, speed_m_s))

    def get_distance_m(self, at_s: float) -> float:
        """Return the position of the nozzles at `at_s`."""
        later = None
        for sample in reversed(self._samples):
            if sample.at_s <= at_s:
                break
            later = sample
        elapsed_s = at_s - sample.at_s
        speed_m_s = sample.speed_m_s
        if later is not None and later.at_s > sample.at_s:
            speed_m_s += (later.speed_m_s - speed_m_s) * elapsed_s / (later.at_s - sample.at_s) / 2
        return sample.distance_m + elapsed_s * speed_m_s

    def get_uncertainty_m(self, now_s: float) -> float:
        """Return the distance error that a change of speed between readings can cause."""
        if self._is_fixed:
            return 0.0
        interval_s = max(now_s - self._reading_s, self._reading_interval_s)
        return ACCELERATION_M_S2 * min(interval_s, SPEED_TIMEOUT_S) ** 2 / 2

    def is_speed_lost(self, now_s: float) -> bool:
        return self.has_sensor_conflict or (
            now_s - self._reading_s > SPEED_TIMEOUT_S and not self._is_fixed
        )

    @property
    def speed_m_s(self) -> float:
        return self._samples[-1].speed_m_s

    @property
    def stopped(self) -> bool:
        return self.kmh < STANDSTILL_KMH

    def _add_sample(self, sample: _Sample) -> None:
        if sample.speed_m_s < STANDSTILL_KMH / 3.6 <= self.speed_m_s:
            recent_kmh = 3.6 * max(recent.speed_m_s for recent in self._samples)
            if recent_kmh > MAX_NOISE_KMH:
                self._cruise_kmh = recent_kmh
        self._samples.append(sample)
        while len(self._samples) > 2 and self._samples[1].at_s < sample.at_s - HISTORY_S:
            self._samples.popleft()

    def _fuse_speed(self, now_s: float) -> float:
        """Update `kmh` and `has_sensor_conflict`, and return the speed to integrate, in m/s."""
        streaks = self.visual_motion.get_streaks(now_s)
        kmh = self._correct_direction(streaks)
        is_stale = now_s - self._reading_s > SPEED_TIMEOUT_S
        if self._is_standing(now_s):
            self.has_sensor_conflict = False
            self.kmh = 0.0
            return 0.0
        if is_stale and self._is_noise:
            kmh = self._cruise_kmh  # the image no longer proves the standstill
        durations_s = [
            streak.get_duration_s(self._regime_start_s)
            if streak.motion == ("forward" if kmh < STANDSTILL_KMH else "still")
            else 0.0
            for streak in streaks.values()
        ]
        if kmh < STANDSTILL_KMH:  # a dead wheel sensor reads as a standstill
            self.has_sensor_conflict = max(durations_s, default=0) >= SENSOR_CONFLICT_S
            self.kmh = self._cruise_kmh if self.has_sensor_conflict else kmh
        else:
            self.has_sensor_conflict = (
                kmh > MAX_NOISE_KMH and min(durations_s, default=0) >= SENSOR_CONFLICT_S
            )
            self.kmh = kmh
        return max(kmh, 0.0) / 3.6

    def _is_standing(self, now_s: float) -> bool:
        """Return whether every camera proves a standstill that no fresh reading rules out."""
        if now_s - self._reading_s <= SPEED_TIMEOUT_S and abs(self._sensor_kmh) > MAX_NOISE_KMH:
            return False
        streaks = self.visual_motion.get_streaks(now_s).values()
        return bool(streaks) and all(
            streak.motion == "still" and streak.get_duration_s(0.0) >= MIN_STANDSTILL_S
            for streak in streaks
        )

    def _correct_direction(self, streaks: dict[str, MotionStreak]) -> float:
        """Return the sensor's speed with the sign that the image shows.

        GNSS gives no gear. Any camera can open the valves by showing forward motion. Only a
        verified one can shut them, since a reversed `scene_moves` also looks like reversing.
        """
        if self._sensor_kmh > -STANDSTILL_KMH:
            self._is_gear_inverted = False
            is_reversing = [
                self._is_reversing(camera, streak) for camera, streak in streaks.items()
            ]
            return -self._sensor_kmh if is_reversing and all(is_reversing) else self._sensor_kmh
        recent_motions = {
            streak.motion
            for camera, streak in streaks.items()
            if streak.end_s >= self._regime_start_s and not self.visual_motion.get_mismatch(camera)
        }
        if recent_motions & {"forward", "backward"}:
            self._is_gear_inverted = "forward" in recent_motions
        return -self._sensor_kmh if self._is_gear_inverted else self._sensor_kmh

    def _is_reversing(self, camera: str, streak: MotionStreak) -> bool:
        distance_m = streak.get_duration_s(0.0) * self._sensor_kmh / 3.6
        return (
            streak.motion == "backward"
            and self.visual_motion.is_verified(camera)
            and streak.start_s - self._slow_s <= GEAR_CHANGE_S
            and self._sensor_kmh <= MAX_REVERSE_KMH
            and 0 < distance_m <= MAX_REVERSE_M
        )

    def _detect_turn(self, reading: SpeedReading, distance_m: float) -> bool:
        if reading.heading_deg is None or self.stopped:  # heading is noise at a standstill
            return False
        headings = self._headings
        while headings and headings[0].distance_m < distance_m - TURN_WINDOW_M:
            headings.popleft()
        headings.append(_Heading(distance_m, reading.heading_deg))
        turn_deg = compute_angle_difference_deg(reading.heading_deg, headings[0].heading_deg)
        has_turned = turn_deg > TURN_DEG
        if has_turned:
            headings.clear()
        return has_turned


def _get_regime(kmh: float) -> tuple[bool, bool, bool]:
    return kmh <= -STANDSTILL_KMH, kmh < STANDSTILL_KMH, kmh <= MAX_NOISE_KMH
