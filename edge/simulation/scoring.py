"""Score a simulated drive against the ground truth of its row and its field."""

from __future__ import annotations

import cv2
import numpy as np

from edge.arrays import Array
from edge.control.dosing import compute_disease_rate
from edge.simulation.drive import DriveResult
from edge.simulation.route import FieldTruth
from edge.simulation.world import SEVERITY, STEP_M

LINE_TOLERANCE_M = 0.3  # errors this close to a line count only in `line_max_cm`
RATE_ROUNDING_L_HA = 0.1
Metrics = dict[str, float | None]


def score_drive(drive: DriveResult) -> Metrics:
    """Return the drive's metrics. Across a field, savings and doses count only inside it."""
    config = drive.config
    assert config.rates is not None
    rates_l_ha = drive.rates_l_ha
    widths_m = np.array([config.get_served_width_m(section) for section in config.sections])
    is_sprayable = np.ones(rates_l_ha.shape, bool)

    is_dry = (rates_l_ha == 0) & drive.row.foliage
    is_underdosed = (rates_l_ha < config.rates.base_l_ha) & drive.row.disease
    ideal_l_ha: Array | None = _compute_ideal_rates(drive)
    field_metrics: Metrics = {}
    if drive.route:
        truth = FieldTruth(config, drive.route, len(drive.row.foliage))
        is_sprayable = truth.is_sprayable
        is_dry &= is_sprayable
        is_dry = truth.measure_line_distances_m(is_dry) > LINE_TOLERANCE_M
        min_l_ha = -_dilate_steps(-truth.base_l_ha, LINE_TOLERANCE_M) - RATE_ROUNDING_L_HA
        is_underdosed = (rates_l_ha < min_l_ha) & drive.row.disease & is_sprayable
        is_underdosed = truth.measure_line_distances_m(is_underdosed) > LINE_TOLERANCE_M
        ideal_l_ha = None if drive.route.field_map.rate_map else ideal_l_ha
        field_metrics = _score_lines(drive, truth)
    uniform_volume = config.rates.base_l_ha * (is_sprayable.sum(axis=1) @ widths_m)

    def compute_saved_pct(applied_l_ha: Array | None) -> float | None:
        if applied_l_ha is None or not uniform_volume:
            return None
        return float(
            100 * (1 - (applied_l_ha * is_sprayable).sum(axis=1) @ widths_m / uniform_volume)
        )

    diseased_count = int(np.count_nonzero(is_sprayable & drive.row.disease))
    metrics = {
        "used_l": rates_l_ha.sum(axis=1) @ widths_m * STEP_M / 10_000,
        "saved_pct": compute_saved_pct(rates_l_ha),
        "ideal_saved_pct": compute_saved_pct(ideal_l_ha),
        "dry_foliage_m": is_dry.any(axis=0).sum() * STEP_M,
        "underdosed_disease_pct": 100 * is_underdosed.sum() / max(diseased_count, 1),
        **_score_canopy_edges(drive, is_sprayable),
        **field_metrics,
    }
    return {
        key: None if value is None else round(float(value), 2) for key, value in metrics.items()
    }


def _score_lines(drive: DriveResult, truth: FieldTruth) -> Metrics:
    outside_m = truth.measure_line_distances_m((drive.rates_l_ha > 0) & ~truth.is_sprayable)
    is_closed_inside = (drive.reasons == "outside_field") & truth.is_sprayable
    inside_m = truth.measure_line_distances_m(is_closed_inside)
    line_max_cm = 100 * max(outside_m.max(), inside_m.max())
    return {
        "line_max_cm": None if drive.conditions.fault else line_max_cm,
        "sprayed_outside_m": (outside_m > LINE_TOLERANCE_M).any(axis=0).sum() * STEP_M,
    }


def _score_canopy_edges(drive: DriveResult, is_sprayable: Array) -> Metrics:
    """Locate the first section's switches at gaps. Only a drive without errors has a true plan."""
    conditions = drive.conditions
    planned_m = drive.planned_m
    switches_m = drive.switches_m
    if conditions.speed_error or conditions.fault or conditions.mode != "auto":
        planned_m = switches_m = np.empty(0)
    is_near_outside = _dilate_steps(~is_sprayable, 2 * LINE_TOLERANCE_M).any(axis=0)
    switches_m = switches_m[~is_near_outside[(switches_m / STEP_M).astype(int)]]
    canopy_m = (np.flatnonzero(np.diff(drive.row.foliage)) + 1) * STEP_M
    return {
        "edge_p99_cm": _measure_edge_error_cm(switches_m, planned_m, 99),
        "fixed_delay_p99_cm": _measure_fixed_delay_error_cm(drive, planned_m),
        "past_canopy_min_cm": _measure_edge_error_cm(switches_m, canopy_m, 0),
        "past_canopy_p99_cm": _measure_edge_error_cm(switches_m, canopy_m, 99),
    }


def _compute_ideal_rates(drive: DriveResult) -> Array:
    """Return the rates of a controller that knows the truth and keeps the same margins."""
    config = drive.config
    rates = config.rates
    assert rates is not None
    clean_l_ha = 0 if rates.spot_spraying else rates.clean_l_ha or rates.base_l_ha
    gap_l_ha = 0 if rates.gap_shutoff else rates.base_l_ha
    disease_l_ha = compute_disease_rate(config, rates, 100 * SEVERITY)
    is_near_disease = _dilate_steps(drive.row.disease, config.control.disease_margin_m) > 0
    ideal_l_ha = np.full(drive.rates_l_ha.shape, rates.base_l_ha)
    for camera in config.cameras:
        is_near_foliage = _dilate_steps(drive.row.foliage, config.compute_gap_margin_m(camera)) > 0
        healthy_l_ha = np.where(is_near_foliage, clean_l_ha, gap_l_ha)
        is_served = [section.camera == camera.name for section in config.sections]
        ideal_l_ha[is_served] = np.where(is_near_disease, disease_l_ha, healthy_l_ha)
    return ideal_l_ha


def _dilate_steps(values: Array, margin_m: float) -> Array:
    """Return the maximum of `values` within `margin_m` of each step, along the last axis."""
    kernel = np.ones((1, 2 * round(margin_m / STEP_M) + 1), np.uint8)
    return cv2.dilate(np.atleast_2d(values).astype(float), kernel).reshape(values.shape)


def _measure_edge_error_cm(actual_m: Array, expected_m: Array, percentile: float) -> float | None:
    """Return `percentile` of the distances from each of `actual_m` to the nearest `expected_m`."""
    if not actual_m.size or not expected_m.size:
        return None
    errors_m = np.abs(actual_m[:, None] - expected_m).min(axis=1)
    return float(100 * np.percentile(errors_m, percentile))


def _measure_fixed_delay_error_cm(drive: DriveResult, planned_m: Array) -> float | None:
    """Return the p99 error of a baseline that starts a timer once an edge's frame is processed.

    Its delay is the distance over the current speed, minus the mean processing latency.
    """
    if not planned_m.size:
        return None
    motion = drive.motion
    camera = next(
        camera for camera in drive.config.cameras if camera.name == drive.frames[0].camera
    )
    frames = sorted(drive.frames, key=lambda frame: frame.captured_s)
    captured_s, processed_s = np.array([(frame.captured_s, frame.at_s) for frame in frames]).T
    nozzles_m = motion.get_distance_m(captured_s)
    indices = np.searchsorted(nozzles_m + camera.ahead_of_nozzles_m, planned_m)
    indices = indices.clip(max=len(frames) - 1)
    delay_s = (planned_m - nozzles_m[indices]) / motion.get_speed_m_s(processed_s[indices])
    switch_s = processed_s[indices] + delay_s - np.mean(processed_s - captured_s)
    return float(100 * np.percentile(np.abs(motion.get_distance_m(switch_s) - planned_m), 99))
