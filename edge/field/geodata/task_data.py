"""Reads ISO 11783-10 task data (ISOXML), versions 3 and 4: partfields and prescriptions."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from edge.field.geodata.features import GeoFeature, read_with_size_limit
from edge.position.rate_map import RateGrid

FILE_NAME = "TASKDATA.XML"
VOLUME_PER_AREA_DDI = 1
UNITS_PER_L_HA = 10_000  # DDI 1 counts 0.01 mm³/m², and 1 L/ha is 100 mm³/m²
RATE_PROPERTY = "rate_l_ha"
_BOUNDARY_TYPE = "1"
_EXCLUSION_TYPES = ("3", "4", "5", "6", "11")  # water, building, road, obstacle, buffer zone
_EXTERIOR_RING = "1"
_INTERIOR_RING = "2"


class TaskData:
    def __init__(self, path: Path) -> None:
        """`path` is the XML file, or its directory."""
        if path.is_dir():
            path = _find_file(path, FILE_NAME)
        self._directory = path.parent
        self._root = ElementTree.fromstring(read_with_size_limit(path))
        if self._root.tag != "ISO11783_TaskData":
            raise ValueError(f"the root element is {self._root.tag}, not ISO11783_TaskData")
        for reference in self._root.findall("XFR"):
            external_path = _find_file(self._directory, f"{reference.attrib['A']}.XML")
            self._root.extend(ElementTree.fromstring(read_with_size_limit(external_path)))

    def read_boundaries(self, block: str | None) -> list[GeoFeature]:
        """Return the boundary of the partfield named `block`, or else those of all partfields."""
        partfields = _select_by_name(self._root.findall("PFD"), "C", block)
        return _read_polygons(partfields, (_BOUNDARY_TYPE,))

    def read_exclusions(self) -> list[GeoFeature]:
        return _read_polygons(self._root.findall("PFD"), _EXCLUSION_TYPES)

    def read_rates(self, block: str | None) -> tuple[list[RateGrid], list[GeoFeature]]:
        """Return the grids and zones of the task named `block`, or else those of all tasks."""
        grids = []
        zones = []
        for task in _select_by_name(self._root.findall("TSK"), "B", block):
            grids += [self._read_grid(task, grid) for grid in task.findall("GRD")]
            for zone in task.findall("TZN[PLN]"):
                properties = {RATE_PROPERTY: _read_zone_rate_l_ha(zone)}
                for element in zone.findall("PLN"):
                    zones += [
                        GeoFeature(polygon, properties) for polygon in _parse_polygons(element)
                    ]
        return grids, zones

    def _read_grid(self, task: Element, grid: Element) -> RateGrid:
        shape = int(grid.attrib["F"]), int(grid.attrib["E"])
        content = read_with_size_limit(_find_file(self._directory, f"{grid.attrib['G']}.BIN"))
        zones = {int(zone.attrib["A"]): zone for zone in task.findall("TZN")}
        if grid.attrib["I"] == "1":  # a byte for each cell names its zone
            _check_length(grid, content, shape[0] * shape[1])
            codes = np.frombuffer(content, np.uint8).reshape(shape)
            lookup_l_ha = np.full(256, np.nan)
            for code in set(np.unique(codes).tolist()) & set(zones):
                lookup_l_ha[code] = _read_zone_rate_l_ha(zones[code])
            rates_l_ha = lookup_l_ha[codes]
        else:  # a cell holds a value for each variable of the grid's zone
            zone = zones[int(grid.attrib["J"])]
            layer_count = len(zone.findall("PDV"))
            _check_length(grid, content, 4 * shape[0] * shape[1] * layer_count)
            values = np.frombuffer(content, "<i4").reshape(*shape, layer_count)
            rates_l_ha = values[..., _find_volume_index(zone)] / UNITS_PER_L_HA
        return RateGrid(
            south_deg=float(grid.attrib["A"]),
            west_deg=float(grid.attrib["B"]),
            cell_height_deg=float(grid.attrib["C"]),
            cell_width_deg=float(grid.attrib["D"]),
            rates_l_ha=rates_l_ha.astype(np.float32),
        )


def _find_file(directory: Path, name: str) -> Path:
    """Find `name` in any letter case, as on the FAT drives that terminals use."""
    for path in directory.iterdir():
        if path.name.upper() == name.upper():
            return path
    raise ValueError(f"{name} is missing from {directory}")


def _select_by_name(elements: list[Element], attribute: str, name: str | None) -> list[Element]:
    return [element for element in elements if name and element.get(attribute) == name] or elements


def _check_length(grid: Element, content: bytes, expected_bytes: int) -> None:
    if len(content) != expected_bytes:
        raise ValueError(f"{grid.attrib['G']} has {len(content)} bytes, expected {expected_bytes}")


def _find_volume_index(zone: Element) -> int:
    ddis = [int(variable.attrib["A"], 16) for variable in zone.findall("PDV")]
    if ddis.count(VOLUME_PER_AREA_DDI) != 1:
        raise ValueError(
            f"zone {zone.get('A')} has the DDIs {ddis}, and needs exactly one volume per area (1)"
        )
    return ddis.index(VOLUME_PER_AREA_DDI)


def _read_zone_rate_l_ha(zone: Element) -> float:
    return int(zone.findall("PDV")[_find_volume_index(zone)].attrib["B"]) / UNITS_PER_L_HA


def _read_polygons(partfields: list[Element], types: tuple[str, ...]) -> list[GeoFeature]:
    return [
        GeoFeature(polygon)
        for partfield in partfields
        for element in partfield.findall("PLN")
        if element.get("A") in types
        for polygon in _parse_polygons(element)
    ]


def _parse_polygons(element: Element) -> Iterator[Any]:
    """Yield a polygon for each exterior ring, of which version 3 allows several."""

    def parse_rings(ring_type: str) -> list[Any]:
        return [
            shapely.LinearRing(
                [(float(point.attrib["D"]), float(point.attrib["C"])) for point in ring.iter("PNT")]
            )
            for ring in element.findall(f"LSG[@A='{ring_type}']")
        ]

    holes = parse_rings(_INTERIOR_RING)
    for shell in parse_rings(_EXTERIOR_RING):
        area = shapely.Polygon(shell)
        yield shapely.Polygon(shell, [hole for hole in holes if area.intersects(hole)])
