"""Read the outputs of `edge map` with third-party readers."""

import csv

from isoxml.converter.np_grid import to_numpy_array
from isoxml.models.ddi_entities import DDEntity
from isoxml.util.isoxml_io import isoxml_from_path
from support.synthetic_logs import PLANE

MM3_PER_M2_IN_L_HA = 1e6 / 1e4  # mm³ in a litre, over m² in a hectare


def read_stretches(directory):
    with (directory / "stretches.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class TaskData:
    """One task of a prescription. The `isoxml` package scales it by its own data dictionary."""

    def __init__(self, directory, task_index=0):
        self.data, binaries = isoxml_from_path(directory / "TASKDATA")
        self.task = self.data.tasks[task_index]
        [self.grid] = self.task.grids
        [variable] = self.task.treatment_zones[0].process_data_variables
        self.ddi = DDEntity.from_id(int.from_bytes(variable.process_data_ddi, "big"))
        assert self.ddi.unit == "mm³/m²"
        values = to_numpy_array(binaries[self.grid.filename], self.grid, [self.ddi])
        self.rates_l_ha = values[..., 0] / MM3_PER_M2_IN_L_HA

    def get_rate_l_ha(self, east_m, north_m):
        lat, lon = PLANE.to_degrees(east_m, north_m)
        row = (lat - float(self.grid.minimum_north_position)) // self.grid.cell_north_size
        column = (lon - float(self.grid.minimum_east_position)) // self.grid.cell_east_size
        assert min(row, column) >= 0
        return self.rates_l_ha[int(row), int(column)]
