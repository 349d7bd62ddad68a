"""The simulator's standard scenarios and their figure."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from typing import get_args

import numpy as np
import shapely
from matplotlib.figure import Figure

from edge.config import Config
from edge.errors import EdgeError
from edge.inference.backend import count_usable_cores
from edge.position.field_map import FieldMap
from edge.position.plane import TangentPlane
from edge.simulation.drive import DriveConditions, DriveResult, Fault, simulate_drive
from edge.simulation.example import create_example_config
from edge.simulation.plots import BarStrip, plot_strips
from edge.simulation.route import plan_route
from edge.simulation.world import STEP_M, PerceptionErrorRates, create_random_row

# Measured on the grape starter; docs/simulator.md gives the method.
MEASURED_ERROR_RATES = PerceptionErrorRates(
    missed_foliage=0.011, false_foliage=0.63, false_disease=0.007, missed_disease=0.1
)
PLOTTED_LENGTH_M = 40.0
MIN_PARALLEL_M = 50.0  # a shorter row takes less time than starting a worker process
FIELD_LINE_KMH = 7.5
FIX_LATENCY_S = 0.05


def create_example_machine() -> Config:
    return create_example_config(speed={"source": "mqtt", "kmh": 3.0, "max_kmh": 12.0})


def create_example_field() -> FieldMap:
    """Return a field of 300 × 60 m with oblique ends, less a pond and a road that crosses it."""
    boundary = shapely.Polygon([(-150, -30), (130, -30), (150, 30), (-120, 30)])
    pond = shapely.Point(-50, 0).buffer(12)
    road = shapely.LineString([(40, -40), (60, 40)]).buffer(3)
    return FieldMap(TangentPlane(46.5, 6.6), boundary - pond - road, None, None)


def build_conditions(config: Config, has_field: bool = False) -> dict[str, DriveConditions]:
    top_kmh = config.speed.top_kmh
    exact = DriveConditions(
        kmh=(top_kmh if config.speed.source == "fixed" else min(3, top_kmh), top_kmh)
    )
    noisy = replace(
        exact,
        network_s=(0.001, 0.015),
        frame_jitter_s=0.01,
        dropped_fraction=0.1,
        error_rates=MEASURED_ERROR_RATES,
    )
    reads_fast = replace(noisy, speed_error=0.05, view_error=0.4)
    reads_slow = replace(noisy, speed_error=-0.05, view_error=-0.4)
    # A far row keeps valves open, which would hide what a fault does to a shut one.
    no_far_row = replace(reads_slow, error_rates=replace(MEASURED_ERROR_RATES, false_foliage=0))
    faults = {str(fault): replace(no_far_row, fault=fault) for fault in get_args(Fault)}
    scenarios = {
        "exact": exact,
        "reads_fast": reads_fast,
        "reads_slow": reads_slow,
        "no_far_row": no_far_row,
    }
    if has_field:  # in UNIFORM, no gap hides a switch at a line
        kmh = min(FIELD_LINE_KMH, top_kmh)
        field_line = replace(noisy, kmh=(kmh, kmh), fix_latency_s=FIX_LATENCY_S, mode="uniform")
        scenarios["field_line"] = field_line
    return scenarios | faults


def simulate_scenarios(
    config: Config, length_m: float, seed: int, field_map: FieldMap | None = None
) -> dict[str, DriveResult]:
    """Drive one row under each set of conditions. Across a field, `length_m` is the maximum."""
    if config.rates is None or not any(section.camera for section in config.sections):
        raise EdgeError("the simulator needs [rates] or a --job, and a section with a camera")
    if config.speed.top_kmh < 1:
        raise EdgeError("the simulator needs a speed of 1 km/h or more")
    config = config.model_copy(update={"bench_test": True, "jobs": []})
    route = plan_route(field_map, length_m) if field_map else None
    row = create_random_row(np.random.default_rng(seed), route.length_m if route else length_m)
    scenarios = build_conditions(config, has_field=route is not None)
    simulate = partial(simulate_drive, config, row, route=route)
    generators = [np.random.default_rng([seed, 1]) for _ in scenarios]
    worker_count = min(count_usable_cores(), len(scenarios))
    if worker_count == 1 or row.length_m < MIN_PARALLEL_M:
        return dict(zip(scenarios, map(simulate, scenarios.values(), generators), strict=True))
    with ProcessPoolExecutor(worker_count, get_context("spawn")) as pool:
        return dict(zip(scenarios, pool.map(simulate, scenarios.values(), generators), strict=True))


def plot_drives(drives: Mapping[str, DriveResult]) -> Figure:
    """Plot the start of the row, and the first section's rate in each of `drives`."""
    first_drive = next(iter(drives.values()))
    assert first_drive.config.rates is not None
    steps = slice(round(min(PLOTTED_LENGTH_M, first_drive.row.length_m) / STEP_M))
    foliage = first_drive.row.foliage[steps]
    disease = first_drive.row.disease[steps]
    true_reasons = np.where(disease, "disease", np.where(foliage, "clean", "no_canopy"))
    strips = [BarStrip("truth", foliage.astype(float), true_reasons.tolist())]
    for name, drive in drives.items():
        heights = drive.rates_l_ha[0, steps] / first_drive.config.rates.highest_l_ha
        strips.append(BarStrip(name, heights, drive.reasons[0, steps].tolist()))
    title = "The row, and the first section's rate in each scenario"
    return plot_strips({title: strips}, len(foliage) * STEP_M)
