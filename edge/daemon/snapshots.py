"""Select the frames to store: disease, uncertainty, alerts, the driver's flags, and video."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from edge.arrays import Image
from edge.config import Config
from edge.control.commands import Alert
from edge.daemon.frame_buffer import FrameMetadata, FrameRingBuffer
from edge.daemon.inference_worker import FrameResult
from edge.field.entries import FrameEntry, PhotoEntry
from edge.field.image_store import ImageStore
from edge.perception.refinement import DiseaseFinding

MIN_SPACING_VIEWS = {"evidence": 2, "unsure": 5}  # view lengths between two photos
FLAG_HISTORY_S = 5.0
FLAG_INTERVAL_S = 0.5
CAMERA_ALERT_KINDS = ("camera_fault", "no_foliage", "poor_view", "camera_direction")


class SnapshotSelector:
    def __init__(
        self, config: Config, store: ImageStore, buffers: Mapping[str, FrameRingBuffer]
    ) -> None:
        self._config = config
        self._store = store
        self._buffers = buffers
        self._cameras = {camera.name: camera for camera in config.cameras}
        self._stored_m: dict[tuple[str, str], float] = {}  # by camera and reason
        self._evidence_photos: dict[str, PhotoEntry] = {}
        history_length = round(FLAG_HISTORY_S / FLAG_INTERVAL_S)
        self._flag_history: dict[str, deque[tuple[PhotoEntry, Image]]] = {
            camera.name: deque(maxlen=history_length) for camera in config.cameras
        }
        self.latest: dict[str, FrameMetadata] = {}

    def add_result(
        self, now_s: float, result: FrameResult, captured_s: float, distance_m: float
    ) -> None:
        """Store the frame of `result` if it qualifies. `distance_m` is that of its centre."""
        metadata = result.frame
        camera = metadata.camera
        self.latest[camera] = metadata
        if self._config.web.enabled:  # only the cab page can flag
            self._extend_flag_history(
                metadata, PhotoEntry(captured_s, camera, "flag", "", distance_m)
            )
        if result.evidence is None:
            return
        if self._config.log.video:
            self._store_frame(metadata, FrameEntry(now_s, camera, captured_s, "", 0, 0))
        findings = result.evidence.findings
        worst = max(findings, key=lambda finding: finding.severity_pct or 0, default=None)
        if worst and (worst.severity_pct or 0) >= self._config.disease_pct:
            photo = PhotoEntry(
                now_s, camera, "evidence", "", distance_m, worst.severity_pct, worst.label
            )
        elif any(finding.status == "unsure" for finding in findings):
            photo = PhotoEntry(now_s, camera, "unsure", "", distance_m)
        else:
            return
        if self._is_due(photo):
            self._record_photo(photo, self._store_frame(metadata, photo))

    def add_finding(
        self, metadata: FrameMetadata, finding: DiseaseFinding, captured_s: float, nozzles_m: float
    ) -> None:
        """Store a frame in which the second stage found disease, if a photo is due.

        Args:
            nozzles_m: The position of the nozzles at `captured_s`.
        """
        camera = metadata.camera
        distance_m = round(nozzles_m + self._cameras[camera].ahead_of_nozzles_m, 3)
        photo = PhotoEntry(
            captured_s, camera, "evidence", "", distance_m, finding.severity_pct, finding.label
        )
        if self._is_due(photo) and (frame := self._buffers[camera].read_refined_frame(metadata)):
            self._record_photo(photo, self._store.enqueue_image(photo, *frame))

    def find_evidence_photo(self, camera: str, nozzles_m: float) -> PhotoEntry | None:
        """Return the camera's last photo of disease, unless it lies well behind the nozzles."""
        photo = self._evidence_photos.get(camera)
        max_age_m = (MIN_SPACING_VIEWS["evidence"] + 1) * self._cameras[camera].view_length_m
        return photo if photo and nozzles_m - photo.distance_m <= max_age_m else None

    def store_alert_photo(self, now_s: float, alert: Alert, distance_m: float) -> str | None:
        """Return the file that shows what `alert` is about, storing a frame if need be."""
        if alert.kind == "untreated_disease":  # it is at the nozzles now, and out of view
            camera = next(
                section.camera for section in self._config.sections if section.name == alert.subject
            )
            photo = self.find_evidence_photo(camera, distance_m) if camera else None
            return (photo.file or None) if photo else None
        if alert.kind in CAMERA_ALERT_KINDS and (metadata := self.latest.get(alert.subject)):
            return self._store_frame(
                metadata, PhotoEntry(now_s, alert.subject, "alert", "", distance_m)
            )
        return None

    def store_flagged_frames(self, now_s: float) -> None:
        """Store each camera's frames of the last FLAG_HISTORY_S."""
        for history in self._flag_history.values():
            for photo, image_bgr in history:
                if now_s - photo.at_s <= FLAG_HISTORY_S + FLAG_INTERVAL_S:
                    self._store.enqueue_image(photo, image_bgr)
            history.clear()

    def _is_due(self, photo: PhotoEntry) -> bool:
        """Return whether `photo` is far enough from the last one with its camera and reason."""
        spacing_m = MIN_SPACING_VIEWS[photo.reason] * self._cameras[photo.camera].view_length_m
        previous_m = self._stored_m.get((photo.camera, photo.reason), -math.inf)
        return photo.distance_m - previous_m >= spacing_m

    def _record_photo(self, photo: PhotoEntry, file: str | None) -> None:
        self._stored_m[photo.camera, photo.reason] = photo.distance_m
        if photo.reason == "evidence":
            self._evidence_photos[photo.camera] = replace(photo, file=file or "")

    def _extend_flag_history(self, metadata: FrameMetadata, photo: PhotoEntry) -> None:
        history = self._flag_history[photo.camera]
        is_due = not history or photo.at_s - history[-1][0].at_s >= FLAG_INTERVAL_S
        if is_due and (image_bgr := self._read_frame(metadata)) is not None:
            history.append((photo, image_bgr))

    def _read_frame(self, metadata: FrameMetadata) -> Image | None:
        buffer = self._buffers[metadata.camera]
        image_bgr = buffer.read_full_frame(metadata)
        return buffer.read(metadata) if image_bgr is None else image_bgr

    def _store_frame(self, metadata: FrameMetadata, entry: PhotoEntry | FrameEntry) -> str | None:
        """Store a photo at full resolution, and a video frame as the network saw it."""
        buffer = self._buffers[metadata.camera]
        is_photo = isinstance(entry, PhotoEntry)
        image_bgr = self._read_frame(metadata) if is_photo else buffer.read(metadata)
        if image_bgr is None:
            return None
        masks = buffer.read_areas(metadata) if is_photo and not metadata.fault else None
        return self._store.enqueue_image(entry, image_bgr, masks)
