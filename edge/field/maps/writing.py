"""Write the outputs of `edge map`: the report, the GIS files and the prescription."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from edge.config import Rates
from edge.errors import EdgeError
from edge.field.maps import gis, isoxml
from edge.field.maps.blocks import group_into_blocks
from edge.field.maps.passes import Pass
from edge.field.maps.prescription import compute_prescription
from edge.field.maps.record import build_spray_record
from edge.field.maps.report import write_report
from edge.field.maps.runs import read_passes
from edge.files.atomic import rename_durably
from edge.files.tables import Row

REPORT_NAME = "report.html"
log = logging.getLogger(__name__)


def write_maps(
    logs: list[Path],
    out: Path,
    cell_m: float = 2.0,
    rates: Rates | None = None,
    *,
    operator: str | None = None,
    weather: str | Mapping[str, str] | None = None,
) -> tuple[list[Row], list[Path]]:
    """Map `logs` into the directory `out`. Return the spray record and the files written.

    `rates` replace the runs' own in the prescription. `operator` is recorded for runs that name
    none. `weather` is text by ISO date, or one text if the logs have one date.
    """
    for pattern in (REPORT_NAME, f"{gis.FILE_STEM}.*", isoxml.DIRECTORY_NAME):
        if existing_path := next(out.glob(pattern), None):
            raise EdgeError(f"{existing_path}: exists already; choose another --out, or remove it")
    passes, warnings = read_passes(logs, cell_m)
    for warning in warnings:
        log.warning("Warning: %s.", warning)
    if not passes:
        raise EdgeError("the machine did not move in these logs, so there is nothing to map")
    record = build_spray_record(passes, operator, _assign_weather(weather or {}, passes))
    blocks = group_into_blocks(passes)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".edge-map-", dir=out) as temporary_name:
        staging = Path(temporary_name)
        write_report(blocks, record, warnings, staging / REPORT_NAME)
        paths = [staging / REPORT_NAME, gis.write_csv(passes, staging)]
        if any(pass_.stretches.has_position.any() for pass_ in passes):
            paths += [gis.write_geojson(passes, staging), gis.write_shapefile(passes, staging)]
        prescriptions = (compute_prescription(block, cell_m, rates) for block in blocks)
        if task_data_path := isoxml.write_isoxml(filter(None, prescriptions), staging):
            paths.append(task_data_path)
        for path in list(staging.iterdir()):
            rename_durably(path, out / path.name)
    return record, [out / path.relative_to(staging) for path in paths]


def _assign_weather(weather: str | Mapping[str, str], passes: Sequence[Pass]) -> Mapping[str, str]:
    dates = sorted({pass_.date for pass_ in passes})
    if isinstance(weather, str):
        if len(dates) > 1:
            raise EdgeError(f"the logs cover {', '.join(dates)}; give --weather as DATE=TEXT")
        return {dates[0]: weather}
    if unknown_dates := sorted(set(weather) - set(dates)):
        raise EdgeError(f"--weather names {unknown_dates[0]}; the logs cover {', '.join(dates)}")
    return weather
