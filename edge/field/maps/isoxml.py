"""Writes prescriptions as ISO 11783-10 task data, for a sprayer with no camera."""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np

from edge.field.geodata.task_data import UNITS_PER_L_HA, VOLUME_PER_AREA_DDI
from edge.field.maps.prescription import Prescription

DIRECTORY_NAME = "TASKDATA"
MAX_DESIGNATOR_LENGTH = 32
_GRID_ZONE = "0"
_BASE_ZONE = "1"
_CUSTOMER_ID = "CTR1"
_FARM_ID = "FRM1"


def write_isoxml(prescriptions: Iterable[Prescription], output_directory: Path) -> Path | None:
    """Write a task for each of `prescriptions`. Return the XML file, or None without any."""
    directory = output_directory / DIRECTORY_NAME
    root = Element(
        "ISO11783_TaskData",
        VersionMajor="3",
        VersionMinor="3",
        ManagementSoftwareManufacturer="edge",
        ManagementSoftwareVersion=version("edge-sprayer"),
        DataTransferOrigin="1",
    )
    SubElement(root, "VPN", A="VPN1", B="0", C=f"{1 / UNITS_PER_L_HA:.4f}", D="0", E="L/ha")
    # Some terminals list a task only under a customer and a farm.
    SubElement(root, "CTR", A=_CUSTOMER_ID, B="edge")
    SubElement(root, "FRM", A=_FARM_ID, B="edge", I=_CUSTOMER_ID)
    for number, prescription in enumerate(prescriptions, 1):
        directory.mkdir(exist_ok=True)
        _add_task(root, number, prescription, directory)
    if root.find("TSK") is None:
        return None
    indent(root)
    ElementTree(root).write(directory / "TASKDATA.XML", "UTF-8", xml_declaration=True)
    return directory / "TASKDATA.XML"


def _add_task(root: Element, number: int, prescription: Prescription, directory: Path) -> None:
    grid_name = f"GRD{number:05d}"
    grid = np.rint(UNITS_PER_L_HA * prescription.rates_l_ha.astype(float).round(2)).astype("<i4")
    grid.tofile(directory / f"{grid_name}.BIN")

    name = _format_designator(prescription.name)
    product_id = f"PDT{number}"
    field_id = f"PFD{number}"
    SubElement(root, "PDT", A=product_id, B=_format_designator(prescription.product_name))
    area_m2 = str(round(prescription.area_m2))
    SubElement(root, "PFD", A=field_id, C=name, D=area_m2, E=_CUSTOMER_ID, F=_FARM_ID)
    # H, I and J name the default, position-lost and out-of-field zones.
    zones = dict.fromkeys("HIJ", _BASE_ZONE)
    task = SubElement(
        root, "TSK", zones, A=f"TSK{number}", B=name, C=_CUSTOMER_ID, D=_FARM_ID, E=field_id, G="1"
    )
    for zone_code, rate_l_ha in ((_GRID_ZONE, 0), (_BASE_ZONE, prescription.base_l_ha)):
        zone = SubElement(task, "TZN", A=zone_code)
        value = str(round(UNITS_PER_L_HA * rate_l_ha))
        SubElement(zone, "PDV", A=f"{VOLUME_PER_AREA_DDI:04X}", B=value, C=product_id, E="VPN1")
    raster = prescription.raster
    SubElement(
        task,
        "GRD",
        A=f"{raster.origin[1]:.9f}",
        B=f"{raster.origin[0]:.9f}",
        C=f"{raster.cell_size[1]:.14f}",
        D=f"{raster.cell_size[0]:.14f}",
        E=str(raster.shape[1]),
        F=str(raster.shape[0]),
        G=grid_name,
        H=str(grid.nbytes),
        I="2",
        J=_GRID_ZONE,
    )


def _format_designator(text: str) -> str:
    """Replace the characters that XML cannot hold, and cut `text` to a designator's length."""
    return re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", text)[:MAX_DESIGNATOR_LENGTH]
