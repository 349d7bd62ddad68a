"""Stretches as CSV, GeoJSON and a shapefile."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge.arrays import Array
from edge.field.maps.passes import Pass
from edge.field.maps.shapefile_writer import DbfField, open_quad_shapefile
from edge.files.tables import escape_formula

FILE_STEM = "stretches"
CHUNK_SIZE = 5000
COORDINATE_DECIMALS = 8
MAX_DBF_TEXT_BYTES = 254
# A shapefile's names have ten letters at most. Text widths are fitted to the data.
FIELDS = {
    "run": DbfField("run"),
    "date": DbfField("date"),
    "job": DbfField("job"),
    "block": DbfField("block"),
    "section": DbfField("section"),
    "basis": DbfField("basis"),
    "row": DbfField("row", 6, 0),
    "from_m": DbfField("from_m", 10, 1),
    "to_m": DbfField("to_m", 10, 1),
    "seen": DbfField("seen", 1, 0),
    "cover": DbfField("cover", 5, 3),
    "severity_pct": DbfField("sever_pct", 5, 1),
    "grade": DbfField("grade", 1, 0),
    "rate_l_ha": DbfField("rate_l_ha", 9, 1),
    "litres": DbfField("litres", 10, 4),
    "machine": DbfField("machine"),
}
_CSV_HEADER = [*(key for key in FIELDS if key != "machine"), "lon", "lat", "machine"]
_Properties: Any = msgspec.defstruct("_Properties", list(FIELDS), gc=False)


def write_csv(passes: Sequence[Pass], output_directory: Path) -> Path:
    path = output_directory / f"{FILE_STEM}.csv"
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_CSV_HEADER)
        for columns, corners in _iter_chunks(passes, positioned_only=False):
            cells = _convert_columns(columns, len(corners))
            for key, value in columns.items():
                if isinstance(value, str):
                    cells[key] = [escape_formula(value)] * len(corners)
            for key, degrees in zip(("lon", "lat"), corners.mean(axis=1).T, strict=True):
                cells[key] = _convert_numbers(degrees, COORDINATE_DECIMALS)
            writer.writerows(zip(*(cells[key] for key in _CSV_HEADER), strict=True))
    return path


def write_geojson(passes: Sequence[Pass], output_directory: Path) -> Path:
    path = output_directory / f"{FILE_STEM}.geojson"
    with path.open("wb") as file:
        file.write(b'{"type": "FeatureCollection", "features": [')
        separator = b"\n"
        for columns, corners in _iter_chunks(passes, positioned_only=True):
            cells = _convert_columns(columns, len(corners))
            polygons = corners[:, None, [0, 1, 2, 3, 0]].round(COORDINATE_DECIMALS).tolist()
            features = [
                {
                    "type": "Feature",
                    "properties": properties,
                    "geometry": {"type": "Polygon", "coordinates": polygon},
                }
                for properties, polygon in zip(
                    map(_Properties, *(cells[key] for key in FIELDS)), polygons, strict=True
                )
            ]
            file.write(separator + b",\n".join(map(msgspec.json.encode, features)))
            separator = b",\n"
        file.write(b"\n]}\n")
    return path


def write_shapefile(passes: Sequence[Pass], output_directory: Path) -> Path:
    text_widths = {"basis": len("commanded")}
    for pass_ in passes:
        for section in pass_.config.sections:
            for key, text in _get_text_columns(pass_, section.name).items():
                text_widths[key] = max(text_widths.get(key, 1), len(text.encode()))
    fields = [
        field._replace(width=min(text_widths[key], MAX_DBF_TEXT_BYTES))
        if key in text_widths
        else field
        for key, field in FIELDS.items()
    ]
    path = output_directory / f"{FILE_STEM}.shp"
    with open_quad_shapefile(path, fields) as writer:
        for columns, corners in _iter_chunks(passes, positioned_only=True):
            writer.write_records(
                corners.round(COORDINATE_DECIMALS), [columns[key] for key in FIELDS]
            )
    return path


def _get_text_columns(pass_: Pass, section_name: str) -> dict[str, str]:
    return {
        "machine": pass_.machine,
        "run": pass_.run.encode(errors="replace").decode(),  # a file name need not be UTF-8
        "date": pass_.date,
        "job": pass_.job,
        "block": pass_.block,
        "section": section_name,
    }


def _iter_chunks(
    passes: Sequence[Pass], positioned_only: bool
) -> Iterator[tuple[dict[str, str | Array], Array]]:
    """Yield the FIELDS and the corners of up to CHUNK_SIZE stretches. A string holds for all."""
    for pass_ in passes:
        stretches = pass_.stretches
        grades = pass_.compute_grades()
        indices = np.flatnonzero(stretches.has_position | (not positioned_only))
        for section_index, section in enumerate(pass_.config.sections):
            for start in range(0, len(indices), CHUNK_SIZE):
                chunk = indices[start : start + CHUNK_SIZE]
                columns: dict[str, str | Array] = {
                    **_get_text_columns(pass_, section.name),
                    "basis": np.where(stretches.is_reported[chunk], "reported", "commanded"),
                    "row": stretches.row[chunk],
                    "from_m": stretches.edges_m[chunk],
                    "to_m": stretches.edges_m[chunk + 1],
                    "seen": np.isfinite(stretches.cover[section_index, chunk]),
                    "cover": stretches.cover[section_index, chunk],
                    "severity_pct": stretches.severity_pct[section_index, chunk],
                    "grade": grades[section_index, chunk],
                    "rate_l_ha": stretches.rate_l_ha[section_index, chunk],
                    "litres": stretches.litres[section_index, chunk],
                }
                yield columns, stretches.corners[section_index, chunk]


def _convert_columns(columns: dict[str, str | Array], row_count: int) -> dict[str, list[Any]]:
    """Convert each column to a list of `row_count` Python values."""
    cells = {}
    for key, column in columns.items():
        decimals = FIELDS[key].decimals
        if isinstance(column, str):
            cells[key] = [column] * row_count
        elif decimals is None:
            cells[key] = column.tolist()
        else:
            cells[key] = _convert_numbers(column, decimals)
    return cells


def _convert_numbers(values: Array, decimals: int) -> list[Any]:
    """Round `values`, to int if `decimals` is 0, with None for NaN."""
    values = values.astype(float)
    rounded = np.nan_to_num(values).round(decimals)
    cells = (rounded if decimals else rounded.astype(int)).astype(object)
    cells[np.isnan(values)] = None
    return cells.tolist()
