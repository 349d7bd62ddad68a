"""Features from GeoJSON, shapefiles and KML, in WGS 84 longitude and latitude."""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import shapefile
import shapely
from shapely.geometry import shape

MAX_FILE_BYTES = 100_000_000
WGS84 = "OGC:CRS84"


@dataclass(frozen=True)
class GeoFeature:
    geometry: Any
    properties: Mapping[str, Any] = field(default_factory=dict)


def read_with_size_limit(path: Path | zipfile.Path) -> bytes:
    """Return the content of `path`. Raise ValueError if it is over MAX_FILE_BYTES."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path.name} is larger than {MAX_FILE_BYTES // 10**6} MB")
    return content


def read_geojson(path: Path) -> list[GeoFeature]:
    document = json.loads(read_with_size_limit(path))
    items = document["features"] if document["type"] == "FeatureCollection" else [document]
    features = []
    for item in items:
        if item["type"] != "Feature":
            features.append(GeoFeature(shape(item)))
        elif item["geometry"]:
            features.append(GeoFeature(shape(item["geometry"]), item.get("properties") or {}))
    # RFC 7946 dropped `crs`, but QGIS and GDAL still write it for a projected layer.
    if crs := document.get("crs"):
        return _reproject_features(features, crs["properties"]["name"])
    return features


def read_shapefile(path: Path) -> list[GeoFeature]:
    """Read a .shp file, or a zip that holds one, and reproject it by its .prj."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            if len(shp_names := _list_members(archive, ".shp")) != 1:
                raise ValueError(f"holds {len(shp_names)} .shp files, and must hold one")
            stem = shp_names[0][:-4]
            names = [name for name in archive.namelist() if name[:-4] == stem]
            parts = {
                name[-3:].lower(): read_with_size_limit(zipfile.Path(archive, name))
                for name in names
            }
    else:
        path.stat()  # names a missing file
        siblings = [other for other in path.parent.iterdir() if other.stem == path.stem]
        parts = {
            sibling.suffix[1:].lower(): read_with_size_limit(sibling)
            for sibling in siblings
            if sibling.suffix.lower() in (".shp", ".shx", ".dbf", ".prj")
        }
    files: Any = {key: io.BytesIO(parts[key]) for key in ("shp", "shx", "dbf") if key in parts}
    with shapefile.Reader(**files, encodingErrors="replace") as reader:
        features = []
        for index, outline in enumerate(reader.iterShapes()):
            record = reader.record(index) if "dbf" in parts else None
            is_deleted = "dbf" in parts and record is None
            if outline.shapeType != shapefile.NULL and not is_deleted:
                features.append(GeoFeature(shape(outline), record.as_dict() if record else {}))
    if "prj" in parts:
        return _reproject_features(features, parts["prj"].decode("utf-8-sig", errors="replace"))
    return features


def read_kml(path: Path) -> list[GeoFeature]:
    """Read the polygons and lines of a .kml or .kmz file. Pins are only labels, and are skipped."""
    if path.suffix.lower() == ".kmz":
        with zipfile.ZipFile(path) as archive:
            names = _list_members(archive, ".kml")
            contents = [read_with_size_limit(zipfile.Path(archive, name)) for name in names]
    else:
        contents = [read_with_size_limit(path)]
    roots = map(ElementTree.fromstring, contents)
    return [GeoFeature(geometry) for root in roots for geometry in _parse_kml_geometries(root)]


def _parse_kml_geometries(root: ElementTree.Element) -> Iterator[Any]:
    for polygon in root.iterfind(".//{*}Polygon"):
        [shell] = map(_parse_kml_points, polygon.iterfind("{*}outerBoundaryIs//{*}coordinates"))
        holes = map(_parse_kml_points, polygon.iterfind("{*}innerBoundaryIs//{*}coordinates"))
        yield shapely.Polygon(shell, list(holes))
    for coordinates in root.iterfind(".//{*}LineString/{*}coordinates"):
        yield shapely.LineString(_parse_kml_points(coordinates))


def _parse_kml_points(coordinates: ElementTree.Element) -> list[list[float]]:
    tuples = re.sub(r"\s*,\s*", ",", coordinates.text or "").split()
    return [[float(number) for number in text.split(",")[:2]] for text in tuples]


def _list_members(archive: zipfile.ZipFile, suffix: str) -> list[str]:
    """Return the names that end in `suffix`, without the metadata files that macOS adds."""
    if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
        raise ValueError(f"it unpacks to more than {MAX_FILE_BYTES // 10**6} MB")
    return [
        name
        for name in archive.namelist()
        if name.lower().endswith(suffix) and not name.startswith("__MACOSX/")
    ]


def _reproject_features(features: list[GeoFeature], crs: str) -> list[GeoFeature]:
    from pyproj import Transformer  # slow to import, and most daemons never need it

    transformer = Transformer.from_crs(crs, WGS84, always_xy=True)
    geometries = shapely.transform(
        np.array([feature.geometry for feature in features], object),
        lambda points: np.column_stack(transformer.transform(*points.T)),
    )
    return [
        GeoFeature(geometry, feature.properties)
        for geometry, feature in zip(geometries, features, strict=True)
    ]
