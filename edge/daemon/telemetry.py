"""Build the feed's observation and health messages."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

from edge.config import Config
from edge.control.events import SpeedReading
from edge.control.odometer import SPEED_TIMEOUT_S, Odometer
from edge.control.state import ControlState
from edge.daemon.inference_worker import FrameResult
from edge.daemon.vision import VisionPipeline
from edge.feed.messages import CameraHealth, Health, Observation, SectionView
from edge.field.entries import WallClockEntry
from edge.perception.cell_readers import BandFinding

HEALTH_INTERVAL_S = 1.0
# a board without a clock battery starts in 1970
MIN_VALID_TIME = datetime(2025, 1, 1, tzinfo=timezone.utc)
MAX_CLOCK_STEP_S = 2.0
MAX_HEALTH_FAULTS = 20  # keeps the payload within the limit of its readers

THERMAL_DIRECTORY = Path("/sys/class/thermal")


class Telemetry:
    def __init__(self, config: Config, run: str, odometer: Odometer) -> None:
        self._config = config
        self._run = run
        self._odometer = odometer
        self._cameras = {camera.name: camera for camera in config.cameras}
        self.frame_counts = dict.fromkeys(self._cameras, 0)
        self._recent_frames: list[tuple[str, float]] = []  # camera and latency_ms since `health_s`
        self._fix: SpeedReading | None = None
        self.health_s = 0.0

    def update_position(self, reading: SpeedReading) -> None:
        if reading.lat is not None:
            self._fix = reading

    def build_observation(
        self, now_s: float, captured_s: float, result: FrameResult
    ) -> Observation:
        frame = result.frame
        camera = self._cameras[frame.camera]
        latency_ms = round(1000 * (now_s - captured_s), 1)
        self.frame_counts[camera.name] += 1
        self._recent_frames.append((camera.name, latency_ms))
        sections = self._config.get_camera_sections(camera)
        unusable = (BandFinding("unusable"),) * len(sections)
        findings = result.evidence.findings if result.evidence else unusable
        utc = datetime.now(timezone.utc) - timedelta(milliseconds=latency_ms)
        fix = self._fix if self._fix and now_s - self._fix.at_s <= SPEED_TIMEOUT_S else None
        return Observation(
            run=self._run,
            camera=camera.name,
            frame=frame.number,
            captured_ms=round(1000 * captured_s),
            distance_m=round(
                self._odometer.get_distance_m(captured_s) + camera.ahead_of_nozzles_m, 3
            ),
            lat=fix.lat if fix else None,
            lon=fix.lon if fix else None,
            utc=utc.isoformat(timespec="milliseconds") if utc > MIN_VALID_TIME else None,
            latency_ms=latency_ms,
            fault=frame.fault,
            sections=[
                SectionView(
                    name=section.name,
                    status=finding.status,
                    cover=finding.cover,
                    severity_pct=finding.severity_pct,
                    grade=finding.grade,
                    label=finding.label,
                    confidence=finding.confidence,
                    shares=finding.shares,
                )
                for section, finding in zip(sections, findings, strict=True)
            ],
        )

    def build_health(
        self,
        state: ControlState,
        faults: Mapping[tuple[str, str], str],
        vision: VisionPipeline,
        ignored_messages: int,
    ) -> Health:
        """Return the health since the last call."""
        interval_s = max(state.at_s - self.health_s, 1e-3)
        recent_counts = Counter(camera for camera, _ in self._recent_frames)
        latencies_ms = [latency_ms for _, latency_ms in self._recent_frames]
        self._recent_frames.clear()
        self.health_s = state.at_s
        inference = vision.inference
        network = inference.network
        return Health(
            run=self._run,
            uptime_s=round(state.at_s, 1),
            mode=state.mode,
            job=state.job,
            runtime=network.runtime if network else None,
            precision=network.precision if network else None,
            bundle=inference.bundle.manifest.name,
            bundle_sha256=inference.bundle.sha256,
            latency_p50_ms=statistics.median_high(latencies_ms) if latencies_ms else None,
            latency_max_ms=max(latencies_ms, default=None),
            temperature_c=read_temperature_c(),
            ignored_messages=ignored_messages,
            faults=list(faults.values())[:MAX_HEALTH_FAULTS],
            cameras=[
                CameraHealth(
                    name=name,
                    fps=round(recent_counts[name] / interval_s, 1),
                    frames=self.frame_counts[name],
                    dropped=inference.queue.dropped[name],
                    skipped=vision.skipped_counts[name],
                )
                for name in self._cameras
            ],
            second_stage=vision.second_stage.build_health(),
        )


class WallClockMonitor:
    """Detects when the wall clock is first set, is corrected, or changes its offset from UTC."""

    def __init__(self) -> None:
        self._start_timestamp_s = 0.0  # the run's time zero on the wall clock
        self._utc_offset: timedelta | None = None

    def poll_change(self, now_s: float) -> WallClockEntry | None:
        timestamp_s = time.time()
        local_time = datetime.fromtimestamp(timestamp_s, timezone.utc).astimezone()
        has_stepped = abs(timestamp_s - now_s - self._start_timestamp_s) > MAX_CLOCK_STEP_S
        has_changed = has_stepped or local_time.utcoffset() != self._utc_offset
        if local_time < MIN_VALID_TIME or not has_changed:
            return None
        self._start_timestamp_s = timestamp_s - now_s
        self._utc_offset = local_time.utcoffset()
        return WallClockEntry(now_s, local_time.isoformat(timespec="seconds"))


def read_temperature_c() -> float | None:
    """Return the temperature of the hottest zone, or None if the system reports none."""
    readings = []
    for path in THERMAL_DIRECTORY.glob("thermal_zone*/temp"):
        with suppress(OSError, TypeError, ValueError):  # a powered-down zone refuses the read
            readings.append(int(path.read_bytes()) / 1000)
    return max(readings, default=None)
