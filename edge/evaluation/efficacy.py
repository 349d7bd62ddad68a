"""Abbott's efficacy with Fieller's interval, and the area under a disease progress curve."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import integrate, stats


def compute_efficacy_pct(treated: Sequence[float], control: Sequence[float]) -> float | None:
    """Return 100 × (1 − treated mean / control mean), or None if the control has no disease."""
    control_mean = float(np.mean(control))
    return 100 * (1 - float(np.mean(treated)) / control_mean) if control_mean > 0 else None


def compute_efficacy_interval_pct(
    treated: Sequence[float], control: Sequence[float], is_paired: bool, alpha: float = 0.05
) -> tuple[float, float] | None:
    """Return the 1 − `alpha` interval of the efficacy, from each treatment's own plot variance.

    With `is_paired`, equal indices are plots of one block. The result is None where the interval
    has no bounds: when a treatment has one plot, or the control does not differ from zero.
    """
    treated_count = len(treated)
    control_count = len(control)
    treated_mean = float(np.mean(treated))
    control_mean = float(np.mean(control))
    if min(treated_count, control_count) < 2 or control_mean <= 0:
        return None
    treated_variance = float(np.var(treated, ddof=1)) / treated_count
    control_variance = float(np.var(control, ddof=1)) / control_count
    covariance = float(np.cov(treated, control)[0, 1]) / treated_count if is_paired else 0.0
    degrees_of_freedom = float(min(treated_count, control_count) - 1)
    scaled_variance = (treated_mean / control_mean) ** 2 * control_variance
    if not is_paired and treated_variance + scaled_variance > 0:  # Satterthwaite's approximation
        degrees_of_freedom = (treated_variance + scaled_variance) ** 2 / (
            treated_variance**2 / (treated_count - 1) + scaled_variance**2 / (control_count - 1)
        )
    t_squared = float(stats.t.isf(alpha / 2, degrees_of_freedom)) ** 2
    # The ratios r at which (treated − r × control)² equals t² times its variance.
    quadratic = control_mean**2 - t_squared * control_variance
    linear = treated_mean * control_mean - t_squared * covariance
    constant = treated_mean**2 - t_squared * treated_variance
    if quadratic <= 0:
        return None
    half_width = max(linear**2 - quadratic * constant, 0) ** 0.5 / quadratic
    centre = linear / quadratic
    return 100 * (1 - centre - half_width), min(100 * (1 - centre + half_width), 100)


def compute_audpc(severities_pct: Sequence[float], days: Sequence[float]) -> float:
    """Return the trapezoidal area under `severities_pct`, in percent-days."""
    return float(integrate.trapezoid(severities_pct, days))
