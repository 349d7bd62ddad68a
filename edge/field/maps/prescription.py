"""A block's prescription: a grid of rates from the latest observation of each cell."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.arrays import Array
from edge.config import Rates
from edge.control.dosing import compute_disease_rate
from edge.field.maps.blocks import Block, compute_bounds
from edge.field.maps.passes import Pass
from edge.field.maps.raster import Raster
from edge.position.plane import TangentPlane

MAX_CELLS = 4_000_000


@dataclass(frozen=True)
class Prescription:
    name: str
    product_name: str
    base_l_ha: float
    raster: Raster  # in degrees
    rates_l_ha: Array
    area_m2: float  # of the grid


def compute_prescription(block: Block, cell_m: float, rates: Rates | None) -> Prescription | None:
    """Return None if `block` has no GNSS fixes, or neither its passes nor `rates` give rates.

    Without `rates`, those of the block's latest date that had any apply to every cell.
    """
    rated_passes = [pass_ for pass_ in block.passes if rates or pass_.config.rates]
    if not rated_passes or not any(pass_.stretches.has_position.any() for pass_ in block.passes):
        return None
    latest = max(
        (pass_ for pass_ in rated_passes if pass_.date == rated_passes[-1].date),
        key=lambda pass_: pass_.config.rates.base_l_ha if pass_.config.rates else 0,
    )
    block_rates = rates or latest.config.rates
    assert block_rates is not None
    bounds = compute_bounds(map(_widen_to_alleys, block.passes))
    plane = TangentPlane(*bounds.mean(axis=0)[::-1])
    raster = Raster.from_bounds(bounds, cell_m / np.array([plane.lon_m, plane.lat_m]), MAX_CELLS)
    rates_l_ha = np.full(raster.shape, np.nan, np.float32)
    for passes in block.passes_by_date.values():
        # One date's passes see both sides of a row, so the highest of them counts.
        observed_l_ha = raster.compute_max(
            (_widen_to_alleys(pass_), _compute_rates(pass_, block_rates)) for pass_ in passes
        )
        np.copyto(rates_l_ha, observed_l_ha, where=np.isfinite(observed_l_ha))
    return Prescription(
        name=block.name or latest.machine,
        product_name=latest.config.product.name,
        base_l_ha=block_rates.base_l_ha,
        raster=raster,
        rates_l_ha=np.fmax(rates_l_ha, block_rates.base_l_ha),
        area_m2=rates_l_ha.size * (raster.cell_size[1] * plane.lat_m) ** 2,
    )


def _widen_to_alleys(pass_: Pass) -> Array:
    """Return corners that reach the alleys beside a canopy, where a sprayer's antenna drives."""
    corners = pass_.stretches.corners
    factors = np.array([1 / (section.share or 1) for section in pass_.config.sections])
    centres = (corners + corners[:, :, [1, 0, 3, 2]]) / 2
    return np.asarray(centres + (corners - centres) * factors[:, None, None, None])


def _compute_rates(pass_: Pass, rates: Rates) -> Array:
    """Return the (S, N) rates that the severities ask for, or NaN where unseen."""
    config = pass_.config
    stretches = pass_.stretches
    treatable_pct = np.nan_to_num(stretches.treatable_pct.astype(float)).round(1)
    severities_pct, indices = np.unique(treatable_pct.ravel(), return_inverse=True)
    lookup_l_ha = [
        compute_disease_rate(config, rates, severity_pct)
        if severity_pct >= config.disease_pct
        else 0
        for severity_pct in severities_pct
    ]
    rates_l_ha = np.array(lookup_l_ha)[indices].reshape(treatable_pct.shape)
    # A lesion shorter than a stretch shows only in the rate that was commanded. Under a
    # prescription that rate holds the old map's too, and would ratchet up from map to map.
    if config.rates == rates and not (config.field and config.field.prescription):
        rates_l_ha = np.maximum(rates_l_ha, stretches.peak_l_ha)
    return np.where(np.isfinite(stretches.cover), rates_l_ha, np.nan)
