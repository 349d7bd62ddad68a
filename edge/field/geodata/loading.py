"""Loads and checks the files that `[field]` names."""

from __future__ import annotations

import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
import shapefile
import shapely
from shapely.errors import ShapelyError

from edge.config import Config, FieldFiles
from edge.errors import EdgeError
from edge.field.geodata.features import GeoFeature, read_geojson, read_kml, read_shapefile
from edge.field.geodata.task_data import TaskData
from edge.position.field_map import FieldMap
from edge.position.plane import TangentPlane
from edge.position.rate_map import RateGrid, RateMap

MAX_EXTENT_M = 200_000  # a file in metres whose numbers pass for degrees is far larger
MAX_MEDIAN_RATIO = 3.0  # between a prescription's median rate and the base rate, either way
MAX_PEAK_RATIO = 10.0
# In lower case, without separators. A name that merely holds "rate" is tried after these.
RATE_PROPERTIES = ("ratelha", "lha", "rate", "tgtrate", "targetrate", "dose")
_READERS = {
    ".geojson": read_geojson,
    ".json": read_geojson,
    ".shp": read_shapefile,
    ".zip": read_shapefile,
    ".kml": read_kml,
    ".kmz": read_kml,
}
_FORMAT_ERRORS = (
    ValueError,
    TypeError,
    AttributeError,
    IndexError,
    RuntimeError,  # includes pyproj's errors
    EOFError,
    zlib.error,
    ParseError,
    ShapelyError,
    struct.error,
    zipfile.BadZipFile,
    shapefile.ShapefileException,
)


def load_field_maps(config: Config) -> dict[str | None, FieldMap]:
    """Return the field of each job that has one. The key None is the config's own."""
    field_maps = {}
    cache: dict[tuple[Any, ...], FieldMap] = {}
    for job in (None, *config.jobs):
        name = job.name if job else None
        job_config = config.apply_job(name)
        if job_config.field is None:
            continue
        block = (job.block or job.name) if job else None
        base_l_ha = job_config.rates.base_l_ha if job_config.rates else None
        key = job_config.field.model_dump_json(), block, base_l_ha
        if key not in cache:
            cache[key] = load_field_map(job_config.field, block, base_l_ha)
        field_maps[name] = cache[key]
    return field_maps


def load_field_map(files: FieldFiles, block: str | None, base_l_ha: float | None) -> FieldMap:
    """Read `files`. `block` picks among ISOXML partfields and tasks, if one has that name."""
    boundaries: list[Any] = []
    exclusions: list[Any] = []
    rate_map = None
    if files.boundary:
        with _wrap_file_errors(files.boundary):
            boundaries, exclusions = _read_boundary(files.boundary, block)
    for path in files.exclusions:
        with _wrap_file_errors(path):
            exclusions += _read_exclusions(path, files.buffer_m)
    if files.prescription:
        with _wrap_file_errors(files.prescription):
            rate_map = _read_prescription(files.prescription, block, files.rate_property)
            if base_l_ha:
                _check_rates(rate_map.get_all_rates_l_ha(), base_l_ha)
    outlines = boundaries or exclusions or ([shapely.box(*rate_map.bounds)] if rate_map else [])
    if not outlines:
        return FieldMap(None, None, None, None)
    west, south, east, north = shapely.total_bounds(outlines)
    plane = TangentPlane(float(south + north) / 2, float(west + east) / 2)

    def project_geometries(geometries: Sequence[Any]) -> Any:
        return shapely.transform(
            shapely.union_all(geometries),
            lambda points: np.column_stack(plane.to_metres(points[:, 1], points[:, 0])),
        )

    excluded = project_geometries(exclusions).buffer(files.buffer_m) if exclusions else None
    if not boundaries:
        return FieldMap(plane, None, excluded, rate_map)
    allowed = project_geometries(boundaries).buffer(-files.buffer_m)
    if excluded is not None:
        allowed = allowed.difference(excluded)
    if allowed.is_empty:
        raise EdgeError(
            f"{files.boundary}: nothing is left to spray after the exclusions "
            f"and field.buffer_m = {files.buffer_m:g}"
        )
    return FieldMap(plane, allowed, None, rate_map)


@contextmanager
def _wrap_file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EdgeError(f"{path}: {error.strerror}") from error
    except KeyError as error:
        raise EdgeError(f"{path}: {error} is missing") from error
    except _FORMAT_ERRORS as error:
        raise EdgeError(f"{path}: {error}") from error


def _is_task_data(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".xml"


def _read_features(path: Path) -> list[GeoFeature]:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        path.stat()  # a mistyped directory name is a missing file, not an unknown format
        raise ValueError(f"unknown format; use {', '.join(_READERS)} or ISOXML's TASKDATA")
    return reader(path)


def _read_boundary(path: Path, block: str | None) -> tuple[list[Any], list[Any]]:
    """Return the boundary's polygons, and the obstacles that the same file marks."""
    obstacles = []
    if _is_task_data(path):
        task_data = TaskData(path)
        features = task_data.read_boundaries(block)
        obstacles = task_data.read_exclusions()
    else:
        features = _read_features(path)
    polygons = [part for part in _extract_parts(features) if part.geom_type == "Polygon"]
    if not polygons:
        raise ValueError("holds no polygon; a boundary cannot be a line or a point")
    return polygons, _extract_parts(obstacles)


def _read_exclusions(path: Path, buffer_m: float) -> list[Any]:
    if _is_task_data(path):
        task_data = TaskData(path)
        features = task_data.read_exclusions() or task_data.read_boundaries(None)
    else:
        features = _read_features(path)
    if not (parts := _extract_parts(features)):
        raise ValueError("holds no geometry")
    if not buffer_m and (shapeless := [part for part in parts if part.geom_type != "Polygon"]):
        raise ValueError(f"a {shapeless[0].geom_type} excludes no area; set field.buffer_m")
    return parts


def _extract_parts(features: Sequence[GeoFeature]) -> list[Any]:
    """Return the single, two-dimensional geometries of `features`, each checked."""
    parts = shapely.force_2d(np.array([feature.geometry for feature in features], object))
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts = shapely.get_parts(parts)
    parts = parts[~shapely.is_empty(parts)]
    _check_geometries(parts)
    return parts.tolist()


def _check_geometries(geometries: Any) -> None:
    if not len(geometries):
        return
    west, south, east, north = shapely.total_bounds(geometries)
    if not (west >= -180 and east <= 180 and south >= -90 and north <= 90):
        raise ValueError(
            f"x = {west:.8g}, y = {north:.8g} is not longitude and latitude in degrees; "
            "export it in WGS 84, or as a shapefile with its .prj"
        )
    plane = TangentPlane((south + north) / 2, west)
    extent_m = max((east - west) * plane.lon_m, (north - south) * plane.lat_m)
    if extent_m > MAX_EXTENT_M:
        raise ValueError(
            f"is {extent_m / 1000:.0f} km across; its coordinates must be degrees, not metres"
        )
    for geometry in geometries[~shapely.is_valid(geometries)]:
        reason, _, location = shapely.is_valid_reason(geometry).partition("[")
        if "self-intersection" in reason.lower():
            reason = "it crosses itself (self-intersection)"
        raise ValueError(f"a polygon is invalid: {reason} at longitude, latitude [{location}")


def _read_prescription(path: Path, block: str | None, rate_property: str | None) -> RateMap:
    grids: list[RateGrid] = []
    if _is_task_data(path):
        grids, zones = TaskData(path).read_rates(block)
        rate_property = None
    else:
        zones = _read_features(path)
    zones = [zone for zone in zones if shapely.get_dimensions(zone.geometry) == 2]
    if not (grids or zones):
        raise ValueError("holds no grid and no polygon with a rate")
    geometries = np.array([zone.geometry for zone in zones], object)
    rates_l_ha = []
    if zones:
        properties = [
            {key.lower(): zone.properties[key] for key in zone.properties} for zone in zones
        ]
        name = _find_rate_property(properties, rate_property)
        _check_geometries(geometries)
        rates_l_ha = [_parse_rate(values.get(name), name) for values in properties]
    return RateMap(grids, shapely.force_2d(geometries), np.array(rates_l_ha, np.float32))


def _find_rate_property(properties: Sequence[dict[str, Any]], configured_name: str | None) -> str:
    names = list(dict.fromkeys(name for values in properties for name in values))
    if {"basis", "litres", "seen"} <= set(names):
        raise ValueError("is a record of what was applied; use the TASKDATA directory beside it")
    keys = {name: re.sub(r"[\W_]", "", name) for name in names}
    if configured_name:
        candidates = [name for name in names if name == configured_name.lower()]
    else:
        candidates = [name for name in names if keys[name] in RATE_PROPERTIES]
        candidates = candidates or [name for name in names if "rate" in keys[name]]
    if len(candidates) != 1:
        raise ValueError(
            f"set field.rate_property to the attribute that holds L/ha; there are {names}"
        )
    return candidates[0]


def _parse_rate(value: Any, name: str) -> float:
    """Return NaN for an empty value, which leaves the base rate."""
    if value in (None, ""):
        return np.nan
    if isinstance(value, str) and not re.fullmatch(r"\s*-?\d+(\.\d*)?\s*", value):
        raise ValueError(f"{name} is {value!r}, and must be a number in L/ha")
    return float(value)


def _check_rates(rates_l_ha: Any, base_l_ha: float) -> None:
    if (rates_l_ha < 0).any():
        raise ValueError(f"holds the negative rate {np.nanmin(rates_l_ha):g}")
    if not len(positive_l_ha := rates_l_ha[rates_l_ha > 0]):
        raise ValueError("holds no rate above 0")
    median_l_ha = float(np.median(positive_l_ha))
    ratio = max(median_l_ha / base_l_ha, base_l_ha / median_l_ha)
    if ratio > MAX_MEDIAN_RATIO or positive_l_ha.max() > MAX_PEAK_RATIO * base_l_ha:
        raise ValueError(
            f"its rates, {positive_l_ha.min():g} to {positive_l_ha.max():g} L/ha, are far from "
            f"base_l_ha = {base_l_ha:g}; check its unit, and remake any map from edge 0.2.0"
        )
