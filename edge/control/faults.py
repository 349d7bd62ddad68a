"""Detect camera and speed faults, and format their messages for the driver."""

from __future__ import annotations

import math

from edge.config import Camera, Config
from edge.control.commands import ActiveFaults, AlertKind
from edge.control.events import RECORDING_ENDED, CameraFault, FrameEvidence
from edge.control.odometer import SPEED_TIMEOUT_S, Odometer
from edge.perception.camera_reports import FROZEN, STATIC, Motion

STARTUP_TIMEOUT_S = 5.0  # for a camera and its network to give their first frame
FRAME_TIMEOUT_S = 1.0
MAX_LATENESS_S = 0.75  # beyond the camera's delay_s
LATE_ALERT_S = 1.0
OPPOSITE_DIRECTIONS = {"left": "right", "right": "left", "up": "down", "down": "up"}

CHECK_AIM = "check the camera's aim and lens"
CHECK_CAMERA = "check its lens, aim and connection"
SECTION_FAULTS: dict[str, tuple[AlertKind, str]] = {
    "not_seen": ("no_foliage", f"has not seen foliage yet; beside a row, {CHECK_AIM}"),
    "too_long": ("no_foliage", f"has seen no foliage for {{max_gap_m:g}} m; {CHECK_AIM}"),
    "vanished": ("no_foliage", f"lost sight of the foliage; {CHECK_AIM}"),
    "unrecognised": ("poor_view", "sees plants that the model does not recognise; clean the lens"),
    STATIC: ("poor_view", f"sees no movement in most of its band; {CHECK_AIM}"),
    "washed_out": ("poor_view", "sees a washed-out picture; check for mist, drift or glare"),
    "discoloured": ("poor_view", "sees foliage that is not green; check the infrared filter"),
    "blurred": ("poor_view", "sees a blurred picture; shorten the exposure or slow down"),
}


class CameraMonitor:
    """Tracks whether one camera delivers usable frames on time."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._last_frame_s = STARTUP_TIMEOUT_S - FRAME_TIMEOUT_S
        self._cause: str | None = None
        self._lateness_s = 0.0
        self._late_since_s = math.inf

    def add_frame(self, frame: FrameEvidence) -> None:
        self._last_frame_s = frame.at_s
        self._cause = None
        self._lateness_s = frame.at_s - frame.captured_s - self._camera.delay_s
        is_late = self._lateness_s > MAX_LATENESS_S
        self._late_since_s = min(self._late_since_s, frame.at_s) if is_late else math.inf

    def add_fault(self, fault: CameraFault) -> None:
        self._last_frame_s = min(self._last_frame_s, fault.at_s)
        self._cause = fault.cause

    def allow_still_scene(self, now_s: float) -> None:
        """Call at a standstill, where identical frames are no fault."""
        if self._cause == FROZEN:
            self._last_frame_s = now_s

    def get_outage_cause(self, now_s: float) -> str | None:
        """Return why there has been no usable frame for FRAME_TIMEOUT_S, or None."""
        return (
            (self._cause or "no frames") if now_s - self._last_frame_s > FRAME_TIMEOUT_S else None
        )

    def get_faults(self, now_s: float, direction_mismatch: Motion | None) -> ActiveFaults:
        name = self._camera.name
        if (cause := self.get_outage_cause(now_s)) == RECORDING_ENDED:
            return {}
        if cause:
            return {("camera_fault", name): f"camera {name}: {cause}; {CHECK_CAMERA}"}
        faults: ActiveFaults = {}
        if self._last_frame_s - self._late_since_s >= LATE_ALERT_S:
            faults["camera_late", name] = (
                f"camera {name} is {self._lateness_s:.1f} s late; "
                "check its network link, or lower its bit rate"
            )
        if direction_mismatch:
            advice = f'set scene_moves = "{OPPOSITE_DIRECTIONS[self._camera.scene_moves]}"'
            if direction_mismatch == "sideways":
                advice = "correct scene_moves"
            faults["camera_direction", name] = (
                f"camera {name} sees the scene move {direction_mismatch}; "
                f"if the machine is driving forward, {advice}"
            )
        return faults


def describe_section_faults(
    config: Config, camera: Camera, causes: list[str | None]
) -> ActiveFaults:
    """Return one fault of each kind for `camera`, from the cause in each of its sections."""
    names_by_kind: dict[AlertKind, list[str]] = {}
    text_by_kind: dict[AlertKind, str] = {}
    for section, cause in zip(config.get_camera_sections(camera), causes, strict=True):
        if cause in SECTION_FAULTS:
            kind, text = SECTION_FAULTS[cause]
            names_by_kind.setdefault(kind, []).append(section.name)
            text_by_kind.setdefault(kind, text.format(max_gap_m=config.max_gap_m))
    return {
        (kind, camera.name): f"camera {camera.name} ({', '.join(names)}) {text_by_kind[kind]}"
        for kind, names in names_by_kind.items()
    }


def detect_speed_faults(now_s: float, odometer: Odometer, max_kmh: float) -> ActiveFaults:
    assumption = f"assuming {max(odometer.kmh, 0):.1f} km/h"
    if odometer.has_sensor_conflict:
        return {("speed_lost", ""): f"the picture contradicts the speed; {assumption}"}
    if odometer.is_speed_lost(now_s):
        if now_s <= SPEED_TIMEOUT_S:
            return {}
        return {("speed_lost", ""): f"no speed reading; {assumption}"}
    if odometer.kmh > 1.1 * max_kmh:
        return {("too_fast", ""): f"{odometer.kmh:.1f} km/h; the cameras allow {max_kmh:g}"}
    return {}
