"""Cuts a run into passes at each job change and midnight, and each pass into stretches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice, pairwise

import numpy as np

from edge.arrays import Array
from edge.config import Config
from edge.field.maps.evidence import CanopyMeasurements, measure_canopy
from edge.field.maps.passes import UNDATED, ApplicationTotals, EvidencePhoto, Pass, StretchArrays
from edge.field.maps.route import Route
from edge.field.maps.timeline import Timeline, TimeSeries
from edge.field.recorded import FieldLogReader
from edge.position.offsets import compute_section_offset_m

MIN_ROW_M = 8.0  # a shorter distance between two turns is part of a turn
MIN_PASS_M = 0.01
MIN_STRETCH_FRACTION = 0.25  # a shorter remainder joins its neighbour
MIN_REPORTED_FRACTION = 0.95  # of a stretch's working time
MAX_PHOTOS_PER_PASS = 50
M2_PER_HA = 10_000


@dataclass(frozen=True)
class _Interval:
    """The stretch edges of one pass, in distance and in time."""

    job: str | None
    edges_m: Array
    edges_s: Array


def find_passes(log: FieldLogReader, timeline: Timeline, stretch_m: float) -> list[Pass]:
    """Return the passes of `log` in which the machine moved."""
    intervals = list(_split_run(timeline, stretch_m))
    if not intervals:
        return []
    run_edges_m = np.concatenate([[0], *(interval.edges_m[1:] for interval in intervals)])
    canopy = measure_canopy(log, timeline.distance_m, run_edges_m)
    route = Route(timeline, log.config.speed.antenna_ahead_of_nozzles_m)
    passes = []
    first_index = 0
    for interval in intervals:
        config = log.config.apply_job(interval.job)
        job = log.config.get_job(interval.job)
        columns = slice(first_index, first_index + len(interval.edges_m) - 1)
        first_index = columns.stop
        stretches = _build_stretches(config, timeline, route, interval, canopy, columns)
        middle_time = _get_local_time(timeline, float(interval.edges_s[[0, -1]].mean()))
        passes.append(
            Pass(
                machine=config.device,
                run=log.path.stem,
                date=middle_time.date().isoformat() if middle_time else UNDATED,
                job=interval.job or "",
                block=(job.block or job.name) if job else "",
                config=config,
                stretches=stretches,
                application=_sum_application(config, timeline, interval, stretches.is_reported),
                bundle_hashes=timeline.bundle_hashes,
                photos=list(islice(_find_photos(log, timeline, interval), MAX_PHOTOS_PER_PASS)),
            )
        )
    return passes


def _split_run(timeline: Timeline, stretch_m: float) -> Iterator[_Interval]:
    distance = timeline.distance_m
    job_times_s = [at_s for at_s, _ in timeline.job_changes]
    cuts_s = np.unique(np.clip([*job_times_s, *_find_midnights_s(timeline)], 0, timeline.end_s))
    start_m = 0.0
    for start_s, end_s in pairwise([*cuts_s, timeline.end_s]):
        end_m = float(distance.interpolate_values(end_s))
        if end_m - start_m < MIN_PASS_M:
            continue
        first = math.ceil(start_m / stretch_m + MIN_STRETCH_FRACTION)
        last = math.floor(end_m / stretch_m - MIN_STRETCH_FRACTION)
        inner_m = stretch_m * np.arange(first, last + 1)
        inner_s = np.interp(inner_m, distance.values, distance.times_s)
        _, job = timeline.job_changes[np.searchsorted(job_times_s, start_s, "right") - 1]
        yield _Interval(job, np.r_[start_m, inner_m, end_m], np.r_[start_s, inner_s, end_s])
        start_m = end_m


def _find_midnights_s(timeline: Timeline) -> Array:
    if timeline.start_time is None:
        return np.empty(0)
    midnight = timeline.start_time.replace(hour=0, minute=0, second=0, microsecond=0)
    first_s = (midnight + timedelta(days=1) - timeline.start_time).total_seconds()
    return np.arange(first_s, timeline.end_s, timedelta(days=1).total_seconds())


def _get_local_time(timeline: Timeline, at_s: float) -> datetime | None:
    return timeline.start_time and timeline.start_time + timedelta(seconds=at_s)


def _build_stretches(
    config: Config,
    timeline: Timeline,
    route: Route,
    interval: _Interval,
    canopy: CanopyMeasurements,
    columns: slice,
) -> StretchArrays:
    edges_m = interval.edges_m
    working_s = np.diff(timeline.working_s.interpolate_values(interval.edges_s))
    reported_s = np.diff(timeline.reported_s.interpolate_values(interval.edges_s))
    is_reported = reported_s >= MIN_REPORTED_FRACTION * working_s.clip(min=1e-9)
    litres = []
    peaks_l_ha = []
    corners = []
    for index, section in enumerate(config.sections):
        commanded_s = (interval.edges_s - section.lag_s).clip(min=0)
        litres.append(np.diff(timeline.used_l.get_channel(index).interpolate_values(commanded_s)))
        peaks_l_ha.append(_find_peaks(timeline.commanded_l_ha.get_channel(index), commanded_s))
        offset_m = compute_section_offset_m(config, section)
        corners.append(route.compute_corners(edges_m, offset_m, config.get_served_width_m(section)))
    widths_m = [config.get_served_width_m(section) for section in config.sections]
    rate_l_ha = np.array(litres) * M2_PER_HA / np.outer(widths_m, np.diff(edges_m))
    # Without a report, an error in the distance must not show as a rate that nobody commanded.
    rate_l_ha = np.where(reported_s > 0, rate_l_ha, np.minimum(rate_l_ha, peaks_l_ha))
    row, row_start_m = _assign_row_numbers(timeline, edges_m)
    return StretchArrays(
        edges_m=edges_m,
        row=row,
        row_start_m=row_start_m,
        is_reported=is_reported,
        cover=canopy.cover[:, columns],
        severity_pct=canopy.severity_pct[:, columns],
        treatable_pct=canopy.treatable_pct[:, columns],
        litres=np.array(litres, np.float32),
        rate_l_ha=rate_l_ha.astype(np.float32),
        peak_l_ha=np.array(peaks_l_ha, np.float32),
        corners=np.array(corners),
    )


def _find_peaks(steps: TimeSeries, edges_s: Array) -> Array:
    """Return the maximum of the step function `steps` between each two `edges_s`."""
    peaks = steps.values[np.searchsorted(steps.times_s, edges_s[:-1], "right") - 1]
    is_inside = (edges_s[0] <= steps.times_s) & (steps.times_s < edges_s[-1])
    indices = np.searchsorted(edges_s, steps.times_s[is_inside], "right") - 1
    np.maximum.at(peaks, indices, steps.values[is_inside])
    return np.asarray(peaks)


def _assign_row_numbers(timeline: Timeline, edges_m: Array) -> tuple[Array, Array]:
    """Return each stretch's row number, and the distance at which that row starts."""
    total_m = timeline.distance_m.values[-1]
    breaks_m = np.unique(
        [0, *timeline.distance_m.interpolate_values(timeline.turn_times_s), total_m]
    )
    is_row = np.diff(breaks_m) >= min(MIN_ROW_M, total_m)
    parts = np.searchsorted(breaks_m, (edges_m[:-1] + edges_m[1:]) / 2, "right") - 1
    return np.where(is_row, np.cumsum(is_row), 0)[parts], breaks_m[parts]


def _sum_application(
    config: Config, timeline: Timeline, interval: _Interval, is_reported: Array
) -> ApplicationTotals:
    total_l = TimeSeries(timeline.used_l.times_s, timeline.used_l.values.sum(axis=0))
    litres = np.diff(total_l.interpolate_values(interval.edges_s))
    uniform_l = np.diff(timeline.uniform_l.interpolate_values(interval.edges_s))
    driven_ha = (
        np.diff(interval.edges_m) * sum(map(config.get_served_width_m, config.sections)) / M2_PER_HA
    )
    worked_ha = np.minimum(uniform_l / config.rates.base_l_ha, driven_ha) if config.rates else 0
    start_s, end_s = _find_active_span(total_l if litres.any() else timeline.distance_m, interval)
    return ApplicationTotals(
        start_time=_get_local_time(timeline, start_s),
        end_time=_get_local_time(timeline, end_s),
        area_ha=float(np.sum(worked_ha)),
        used_l=float(litres.sum()),
        unreported_l=float(litres[~is_reported].sum()),
        uniform_l=float(uniform_l.sum()),
    )


def _find_active_span(cumulative: TimeSeries, interval: _Interval) -> tuple[float, float]:
    """Return the first and the last time within `interval` at which `cumulative` rises."""
    start_s, end_s = interval.edges_s[[0, -1]]
    times_s = cumulative.times_s
    is_rising = (np.diff(cumulative.values) > 0) & (times_s[1:] > start_s) & (times_s[:-1] < end_s)
    indices = np.flatnonzero(is_rising)
    return max(times_s[indices[0]], start_s), min(times_s[indices[-1] + 1], end_s)


def _find_photos(
    log: FieldLogReader, timeline: Timeline, interval: _Interval
) -> Iterator[EvidencePhoto]:
    start_s, end_s = interval.edges_s[[0, -1]]
    for photo in sorted(timeline.photos, key=lambda photo: -(photo.severity_pct or 0)):
        is_evidence = photo.reason == "evidence" and start_s <= photo.at_s < end_s
        if is_evidence and (path := log.find_file(photo.file)):
            yield EvidencePhoto(photo, path)
