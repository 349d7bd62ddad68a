"""One pass over a field log, into arrays by time. No log row is kept in memory."""

from __future__ import annotations

import sqlite3
from array import array
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec
import numpy as np

from edge.arrays import Array
from edge.control.events import AppliedReport, JobChanged, SpeedReading, VisualMotion
from edge.control.meter import VolumeMeter
from edge.control.odometer import Odometer
from edge.errors import EdgeError
from edge.field.entries import BundleSwap, PhotoEntry, WallClockEntry, from_row
from edge.field.recorded import FieldLogReader

# What a missing page, or a row cut short, raises.
DAMAGE_ERRORS = (sqlite3.DatabaseError, msgspec.DecodeError, EdgeError, ValueError, TypeError)
_ENTRY_KINDS = (
    "Command",
    "SpeedReading",
    "PictureMotion",
    "AppliedReport",
    "JobChoice",
    "Clock",
    "Photo",
    "BundleSwap",
)


@dataclass(frozen=True)
class TimeSeries:
    """Linear between samples. `values` is (T,), or (channels, T)."""

    times_s: Array
    values: Array

    def interpolate_values(self, at_s: Any) -> Array:
        """Return the values of a one-channel series at `at_s`."""
        return np.asarray(np.interp(at_s, self.times_s, self.values))

    def get_channel(self, index: int) -> TimeSeries:
        return TimeSeries(self.times_s, self.values[index])


@dataclass(frozen=True)
class Timeline:
    """Where the machine was, and what it applied. Volumes and durations are cumulative."""

    end_s: float
    is_damaged: bool  # the log is unreadable after end_s
    start_time: datetime | None  # local time at 0 s, by the last clock entry
    distance_m: TimeSeries
    fixes: TimeSeries  # latitude, longitude
    turn_times_s: list[float]
    uniform_l: TimeSeries
    working_s: TimeSeries
    reported_s: TimeSeries
    used_l: TimeSeries  # by section
    commanded_l_ha: TimeSeries  # by section; a value holds until the next sample
    job_changes: list[tuple[float, str | None]]
    bundle_hashes: list[str]
    photos: list[PhotoEntry]


class _SetPoint(msgspec.Struct, gc=False):
    rate_l_ha: float
    flow_l_min: float
    reason: str


class _Command(msgspec.Struct, gc=False):
    """The keys of a command that decide the volume. Others are skipped while parsing."""

    sections: list[_SetPoint]
    kmh: float = 0.0


class _SampleBuffer:
    """Rows of a time and `channel_count` values, packed as doubles."""

    def __init__(self, channel_count: int) -> None:
        self._values = array("d")
        self._row_length = 1 + channel_count
        self.append_row = self._values.fromlist

    def to_series(self) -> TimeSeries:
        columns = np.frombuffer(self._values).reshape(-1, self._row_length).T
        return TimeSeries(columns[0], columns[1:])


def read_timeline(log: FieldLogReader) -> Timeline:
    """Read `log` to its end, or to the first row that is damaged."""
    builder = _TimelineBuilder(log)
    try:
        for at_s, kind, text in log.select_columns("at_s, kind, fields", *_ENTRY_KINDS):
            if kind == "Command":
                builder.add_command(at_s, text)
            else:
                builder.add_entry(from_row(at_s, kind, text, None))
        return builder.build_timeline(log.get_end_s(), is_damaged=False)
    except DAMAGE_ERRORS:
        return builder.build_timeline(_find_readable_end_s(log), is_damaged=True)


def _find_readable_end_s(log: FieldLogReader) -> float:
    end_s = 0.0
    with suppress(*DAMAGE_ERRORS):
        for at_s, text in log.select_columns(
            "at_s, fields", "Sighting", "ClassEvidence", "Command", "SpeedReading"
        ):
            msgspec.json.decode(text)
            end_s = max(end_s, at_s)
    return end_s


class _TimelineBuilder:
    """Feeds entries to the odometer and the meter that the daemon uses, and samples both."""

    def __init__(self, log: FieldLogReader) -> None:
        self._config = log.config
        section_count = len(log.config.sections)
        self._odometer = Odometer(log.config.speed)
        self._meter = VolumeMeter(log.config.apply_job(log.job))
        self._decode_command = msgspec.json.Decoder(_Command).decode
        self._no_flows = [0.0] * section_count
        self._command: _Command | None = None
        self._rates_l_ha = self._no_flows
        self._clock: WallClockEntry | None = None
        self._distances = _SampleBuffer(1)
        self._fixes = _SampleBuffer(2)
        self._totals = _SampleBuffer(3 + section_count)
        self._rates = _SampleBuffer(section_count)
        self._sampled_s = -1.0
        self._turn_times_s: list[float] = []
        self._job_changes = [(0.0, log.job)]
        self._bundle_hashes = [log.metadata["bundle_sha256"]]
        self._photos: list[PhotoEntry] = []
        self._distances.append_row([0.0, 0.0])
        self._rates.append_row([0.0, *self._rates_l_ha])
        self._sample_meter(0.0)

    def add_command(self, at_s: float, text: str) -> None:
        command = self._decode_command(text)
        if command == self._command:
            return
        self._command = command
        reasons = [set_point.reason for set_point in command.sections]
        working_kmh = self._meter.compute_working_kmh(command.kmh, reasons)
        self._meter.record_commanded_flows(
            at_s, [set_point.flow_l_min for set_point in command.sections], working_kmh
        )
        self._sample_meter(at_s)
        rates_l_ha = [set_point.rate_l_ha for set_point in command.sections]
        if rates_l_ha != self._rates_l_ha:
            self._rates_l_ha = rates_l_ha
            self._rates.append_row([at_s, *rates_l_ha])

    def add_entry(self, entry: object) -> None:
        if isinstance(entry, VisualMotion):
            self._odometer.check_camera_motion(entry)
        elif isinstance(entry, SpeedReading):
            self._add_speed(entry)
        elif isinstance(entry, AppliedReport):
            self._meter.record_reported_flows(entry.at_s, entry.master, entry.flows_l_min)
            self._sample_meter(entry.at_s)
        elif isinstance(entry, JobChanged) and entry.job != self._job_changes[-1][1]:
            self._stop_flow(entry.at_s)
            self._meter.set_config(self._config.apply_job(entry.job))
            self._job_changes.append((entry.at_s, entry.job))
        elif isinstance(entry, PhotoEntry):
            self._photos.append(entry)
        elif isinstance(entry, WallClockEntry):
            self._clock = entry
        elif isinstance(entry, BundleSwap):
            self._bundle_hashes.append(entry.sha256)

    def build_timeline(self, end_s: float, is_damaged: bool) -> Timeline:
        self._stop_flow(end_s)
        self._distances.append_row([end_s, self._odometer.get_distance_m(end_s)])
        distances = self._distances.to_series()
        totals = self._totals.to_series()
        start_time = None
        if self._clock:
            clock_time = datetime.fromisoformat(self._clock.local_time)
            start_time = clock_time - timedelta(seconds=self._clock.at_s)
        return Timeline(
            end_s=end_s,
            is_damaged=is_damaged,
            start_time=start_time,
            # A late reading may step a little back.
            distance_m=TimeSeries(
                np.maximum.accumulate(distances.times_s), np.maximum.accumulate(distances.values[0])
            ),
            fixes=self._fixes.to_series(),
            turn_times_s=self._turn_times_s,
            uniform_l=totals.get_channel(0),
            working_s=totals.get_channel(1),
            reported_s=totals.get_channel(2),
            used_l=TimeSeries(totals.times_s, totals.values[3:]),
            commanded_l_ha=self._rates.to_series(),
            job_changes=self._job_changes,
            bundle_hashes=self._bundle_hashes,
            photos=self._photos,
        )

    def _add_speed(self, reading: SpeedReading) -> None:
        at_s = reading.at_s
        was_lost = self._odometer.is_speed_lost(at_s)
        if self._odometer.integrate_reading(reading) and not was_lost:
            self._turn_times_s.append(at_s)
        self._distances.append_row([at_s, self._odometer.get_distance_m(at_s)])
        if reading.lat is not None and reading.lon is not None:
            self._fixes.append_row([at_s, reading.lat, reading.lon])

    def _stop_flow(self, at_s: float) -> None:
        self._command = None
        self._meter.record_commanded_flows(at_s, self._no_flows, 0)
        self._sample_meter(at_s)

    def _sample_meter(self, at_s: float) -> None:
        if at_s > self._sampled_s:
            self._sampled_s = at_s
            meter = self._meter
            self._totals.append_row(
                [at_s, meter.uniform_l, meter.working_s, meter.reported_s, *meter.used_l]
            )
