"""A prescription: a rate in L/ha by longitude and latitude. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from edge.arrays import Array


@dataclass(frozen=True)
class RateGrid:
    south_deg: float
    west_deg: float
    cell_height_deg: float
    cell_width_deg: float
    rates_l_ha: Array  # the southern row first; NaN where there is no rate

    def __post_init__(self) -> None:
        if not (self.cell_height_deg > 0 and self.cell_width_deg > 0 and self.rates_l_ha.size):
            raise ValueError("a grid needs at least one cell, with a size above 0")

    def get_rate_l_ha(self, lon: float, lat: float) -> float:
        """Return NaN outside the grid."""
        row = (lat - self.south_deg) // self.cell_height_deg
        column = (lon - self.west_deg) // self.cell_width_deg
        height, width = self.rates_l_ha.shape
        if 0 <= row < height and 0 <= column < width:
            return float(self.rates_l_ha[int(row), int(column)])
        return np.nan

    def create_outline(self) -> shapely.Polygon:
        height, width = self.rates_l_ha.shape
        east_deg = self.west_deg + width * self.cell_width_deg
        north_deg = self.south_deg + height * self.cell_height_deg
        return shapely.box(self.west_deg, self.south_deg, east_deg, north_deg)


class RateMap:
    """Grids and polygon zones. Where several cover a point, the highest rate counts."""

    def __init__(self, grids: Sequence[RateGrid], zones: Array, zone_rates_l_ha: Array) -> None:
        self.grids = grids
        self.zones = zones
        self.zone_rates_l_ha = zone_rates_l_ha
        shapely.prepare(zones)
        self._zone_index = shapely.STRtree(zones)
        self.bounds = shapely.total_bounds([*zones, *(grid.create_outline() for grid in grids)])

    def get_rates_l_ha(self, lon: Array, lat: Array) -> Array:
        """Return the rate at each point, or NaN where the map has none."""
        rates_l_ha = np.full(len(lon), np.nan)
        for grid in self.grids:
            grid_l_ha = list(map(grid.get_rate_l_ha, lon.tolist(), lat.tolist()))
            rates_l_ha = np.fmax(rates_l_ha, grid_l_ha)
        if len(self.zones):
            point_indices, zone_indices = self._zone_index.query(shapely.points(lon, lat))
            is_inside = shapely.intersects_xy(
                self.zones[zone_indices], lon[point_indices], lat[point_indices]
            )
            np.fmax.at(
                rates_l_ha, point_indices[is_inside], self.zone_rates_l_ha[zone_indices[is_inside]]
            )
        return rates_l_ha

    def get_all_rates_l_ha(self) -> Array:
        return np.concatenate(
            [self.zone_rates_l_ha, *(grid.rates_l_ha.ravel() for grid in self.grids)]
        )
