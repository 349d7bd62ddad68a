"""Track the machine's motion as the cameras report it."""

from __future__ import annotations

from dataclasses import dataclass

from edge.control.events import VisualMotion
from edge.perception.camera_reports import Motion

STREAK_TIMEOUT_S = 1.0
STILL_DROPOUT_S = 0.35  # an unclear image ends a standstill sooner, since that opens valves
VERIFICATION_M = 1.0
MISMATCH_M = 3.0


@dataclass
class MotionStreak:
    """Consecutive reports of one motion. Unclear reports neither extend nor end it."""

    motion: Motion
    start_s: float
    end_s: float

    def get_duration_s(self, not_before_s: float) -> float:
        return self.end_s - max(self.start_s, not_before_s)


class VisualMotionTracker:
    """Tracks each camera's streak, and whether its `scene_moves` agrees with the speed sensor."""

    def __init__(self) -> None:
        self._streaks: dict[str, MotionStreak] = {}
        # Distance driven forward with the image agreeing, less that with it disagreeing.
        self._agreement_m: dict[str, float] = {}
        self._contrary_motions: dict[str, Motion] = {}

    def add_report(self, report: VisualMotion, forward_speed_m_s: float) -> None:
        """Add `report`, received while the machine drove forward at `forward_speed_m_s`."""
        streak = self._streaks.get(report.camera)
        elapsed_s = report.at_s - streak.end_s if streak else 0.0
        if report.motion == "unclear":
            if streak and streak.motion == "still" and elapsed_s > STILL_DROPOUT_S:
                self._streaks[report.camera] = MotionStreak("unclear", report.at_s, report.at_s)
            return
        if streak is None or streak.motion != report.motion or elapsed_s > STREAK_TIMEOUT_S:
            self._streaks[report.camera] = MotionStreak(report.motion, report.at_s, report.at_s)
            return
        streak.end_s = report.at_s
        if report.motion == "still":
            return
        step_m = elapsed_s * forward_speed_m_s
        if report.motion != "forward":
            self._contrary_motions[report.camera] = report.motion
            step_m = -step_m
        agreement_m = self._agreement_m.get(report.camera, 0.0) + step_m
        self._agreement_m[report.camera] = min(max(agreement_m, -2 * MISMATCH_M), MISMATCH_M)

    def get_streaks(self, now_s: float) -> dict[str, MotionStreak]:
        """Return the streaks that have not timed out, by camera."""
        return {
            camera: streak
            for camera, streak in self._streaks.items()
            if now_s - streak.end_s < STREAK_TIMEOUT_S
        }

    def is_verified(self, camera: str) -> bool:
        return self._agreement_m.get(camera, 0.0) >= VERIFICATION_M

    def get_mismatch(self, camera: str) -> Motion | None:
        """Return the motion that `camera` persistently reports instead of "forward", if any."""
        is_mismatched = self._agreement_m.get(camera, 0.0) <= -MISMATCH_M
        return self._contrary_motions[camera] if is_mismatched else None
