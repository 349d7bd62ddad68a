"""Index one drive by time: rates, reasons, position and bookmarks."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from edge.config import Section
from edge.control.commands import Alert, Command
from edge.control.events import SpeedReading
from edge.field.log_images import LogImage, list_log_images
from edge.field.recorded import FieldLogReader

MarkKind = Literal["disease", "doubt", "alert", "flag"]

MAX_FIX_AGE_S = 3.0
NOMINAL_SPEED_M_S = 1.0  # for a log with no speed
MERGE_INTERVAL_S = 0.5  # spans of one kind that are closer than this get one mark
_MARK_KINDS_BY_REASON: dict[str, MarkKind] = {"disease": "disease", "unsure": "doubt"}
_MARK_KINDS_BY_PHOTO_REASON: dict[str, MarkKind] = {"evidence": "disease", "unsure": "doubt"}


class SectionChange(NamedTuple):
    at_s: float
    reason: str
    rate_l_ha: int


class TimedFix(NamedTuple):
    at_s: float
    lat: float
    lon: float


@dataclass(frozen=True)
class Bookmark:
    """A time to jump to. For the kinds "disease" and "doubt", `at_s` is the capture time."""

    at_s: float
    kind: MarkKind
    camera: str | None
    description: str


class DriveTimeline:
    """Holds a log's content in memory, so it stays usable after `log` is closed."""

    def __init__(self, log: FieldLogReader) -> None:
        self.config = log.config
        self.images = list_log_images(log)
        self.duration_s = max(log.get_end_s(), self.images[-1].captured_s if self.images else 0.0)
        self.changes: dict[str, list[SectionChange]] = {
            section.name: [] for section in self.config.sections
        }
        self.fixes: list[TimedFix] = []
        self._cameras = {camera.name: camera for camera in self.config.cameras}
        self._camera_images = {
            name: [image for image in self.images if image.camera == name] for name in self._cameras
        }
        marks = [
            Bookmark(at_s, "flag", None, "The driver flagged the last seconds.")
            for (at_s,) in log.select_columns("at_s", "Flag")
        ]
        speeds = []
        for at_s, entry in log.iter_entries("Command", "SpeedReading", "Alert"):
            if isinstance(entry, Command):
                self._add_command(at_s, entry)
            elif isinstance(entry, SpeedReading):
                speeds.append((at_s, abs(entry.kmh) / 3.6))
                if entry.lat is not None and entry.lon is not None:
                    self.fixes.append(TimedFix(at_s, entry.lat, entry.lon))
            elif isinstance(entry, Alert):
                camera = entry.subject if entry.subject in self._cameras else None
                marks.append(Bookmark(at_s, "alert", camera, entry.message))
        if self.config.speed.source == "fixed":  # such a run logs no readings
            speeds = [(0.0, self.config.speed.kmh / 3.6)]
        self._has_speed = any(speed_m_s for _, speed_m_s in speeds)
        speeds = sorted(speeds) or [(0.0, 0.0)]
        times_s, speeds_m_s = np.array([*speeds, (self.duration_s, speeds[-1][1])]).T
        self._times_s = np.maximum.accumulate(times_s)
        self._distances_m = np.cumsum([0, *(np.diff(self._times_s) * speeds_m_s[:-1])])
        self.marks = sorted([*marks, *self._find_view_marks()], key=lambda mark: mark.at_s)

    def get_distance_m(self, at_s: float) -> float:
        """Return the distance driven until `at_s`, in either direction."""
        return float(np.interp(at_s, self._times_s, self._distances_m))

    def compute_view_positions(self) -> dict[LogImage, float]:
        """Return the distance driven at each image, in lengths of its camera's view."""
        times_s = np.array([image.captured_s for image in self.images])
        distances_m = NOMINAL_SPEED_M_S * times_s
        if self._has_speed:
            distances_m = np.interp(times_s, self._times_s, self._distances_m)
        return {
            image: distance_m / self._cameras[image.camera].view_length_m
            for image, distance_m in zip(self.images, distances_m.tolist(), strict=True)
        }

    def get_change(self, section: Section, at_s: float) -> SectionChange | None:
        """Return the section's set point at `at_s`, or None before its first command."""
        changes = self.changes[section.name]
        index = bisect_right(changes, at_s, key=lambda change: change.at_s)
        return changes[index - 1] if index else None

    def get_change_for_view(self, section: Section, captured_s: float) -> SectionChange | None:
        """Return the set point that reached the middle of the view captured at `captured_s`."""
        ahead_m = self._get_camera_offset_m(section)
        arrival_s = self._find_time_s(self.get_distance_m(captured_s) + ahead_m)
        if arrival_s is None:
            return None
        return self.get_change(
            section, max(arrival_s, captured_s) - self.config.get_max_lag_s([section])
        )

    def get_fix(self, at_s: float) -> TimedFix | None:
        index = bisect_right(self.fixes, at_s, key=lambda fix: fix.at_s)
        is_recent = index and at_s - self.fixes[index - 1].at_s <= MAX_FIX_AGE_S
        return self.fixes[index - 1] if is_recent else None

    def find_image(self, camera: str, at_s: float, step: int = 0) -> LogImage | None:
        """Return the camera's image nearest to `at_s`; with `step` ±1, the next or previous one."""
        images = self._camera_images[camera]
        start = bisect_left(images, at_s, key=lambda image: image.captured_s)
        end = bisect_right(images, at_s, key=lambda image: image.captured_s)
        first_index = end if step > 0 else max(start - 1, 0)
        candidates = images[first_index : start if step < 0 else end + 1]
        return min(candidates, key=lambda image: abs(image.captured_s - at_s), default=None)

    def _add_command(self, at_s: float, command: Command) -> None:
        for set_point in command.sections:
            changes = self.changes.setdefault(set_point.name, [])
            rate_l_ha = round(set_point.rate_l_ha) if set_point.on else 0
            change = SectionChange(at_s, set_point.reason, rate_l_ha)
            previous = changes[-1] if changes else None
            if not previous or (previous.reason, previous.rate_l_ha) != (change.reason, rate_l_ha):
                changes.append(change)

    def _get_camera_offset_m(self, section: Section) -> float:
        return self._cameras[section.camera].ahead_of_nozzles_m if section.camera else 0.0

    def _find_time_s(self, distance_m: float) -> float | None:
        """Return when `distance_m` was first reached, or None if it never was."""
        index = int(np.searchsorted(self._distances_m, distance_m))
        if index == len(self._distances_m) or not self._has_speed:
            return None
        window = slice(max(index - 1, 0), index + 1)
        return float(np.interp(distance_m, self._distances_m[window], self._times_s[window]))

    def _find_view_marks(self) -> Iterator[Bookmark]:
        """Yield one bookmark for each group of spans: at its first photo, or else at its middle."""
        spans = [span for section in self.config.sections for span in self._list_spans(section)]
        spans += [
            _Span(kind, image.camera, image.captured_s, image.captured_s, "")
            for image in self.images
            if (kind := _MARK_KINDS_BY_PHOTO_REASON.get(image.photo_reason or ""))
        ]
        for group in _group_spans(spans):
            photo_times_s = [span.start_s for span in group if not span.section]
            longest = max(group, key=lambda span: span.end_s - span.start_s)
            at_s = photo_times_s[0] if photo_times_s else (longest.start_s + longest.end_s) / 2
            sections = ", ".join(sorted({span.section for span in group if span.section}))
            description = longest.kind.capitalize() + (f": {sections}" if sections else "")
            yield Bookmark(at_s, longest.kind, longest.camera, description)

    def _list_spans(self, section: Section) -> Iterator[_Span]:
        """Yield the capture times of what the section sprayed with the reason "disease" or
        "unsure".
        """
        lag_s = self.config.get_max_lag_s([section])
        ahead_m = self._get_camera_offset_m(section)

        def get_view_time_s(command_s: float) -> float:
            view_s = self._find_time_s(self.get_distance_m(command_s + lag_s) - ahead_m)
            return command_s if view_s is None else view_s

        runs = groupby(self.changes[section.name], key=lambda change: change.reason)
        starts = [next(run) for _, run in runs]
        end_times_s = [*(change.at_s for change in starts[1:]), self.duration_s]
        for start, end_s in zip(starts, end_times_s, strict=False):
            if section.camera and (kind := _MARK_KINDS_BY_REASON.get(start.reason)):
                times_s = (get_view_time_s(start.at_s), get_view_time_s(end_s))
                yield _Span(kind, section.camera, *times_s, section.name)


class _Span(NamedTuple):
    kind: MarkKind
    camera: str
    start_s: float
    end_s: float
    section: str  # empty for a photo


def _group_spans(spans: list[_Span]) -> list[list[_Span]]:
    groups: list[list[_Span]] = []
    end_s = 0.0
    for span in sorted(spans):
        first = groups[-1][0] if groups else None
        has_same_subject = first and (first.kind, first.camera) == (span.kind, span.camera)
        if has_same_subject and span.start_s <= end_s + MERGE_INTERVAL_S:
            groups[-1].append(span)
            end_s = max(end_s, span.end_s)
        else:
            groups.append([span])
            end_s = span.end_s
    return groups
