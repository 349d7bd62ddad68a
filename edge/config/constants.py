"""Constants and helpers that the config's checks share with control."""

from __future__ import annotations

import math
from typing import Any

CELL_M = 0.1  # resolution of the row map
DETECTION_TIME_S = 0.3  # time allowed to process a frame and confirm it with a second one
SPEED_TOLERANCE = 0.05  # relative error allowed to a speed sensor
FALLBACK_LATENCY_S = 0.06  # from a missed command to the fallback, without the valve's lag
STANDSTILL_KMH = 0.5
GAP_COVER = 0.02
THIN_COVER = 0.15  # severity is relative to at least this cover, so one speck cannot dominate


def is_diseased(symptoms: Any, cover: Any, threshold_pct: float) -> Any:
    """Return whether severity reaches `threshold_pct`, for area fractions as scalars or arrays."""
    return 100 * symptoms >= threshold_pct * (cover + (THIN_COVER - cover) * (cover < THIN_COVER))


def count_cells(length_m: float) -> int:
    """Return the number of row map cells that cover `length_m`."""
    return math.ceil(length_m / CELL_M - 1e-6)
