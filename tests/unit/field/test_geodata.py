"""Field files as GDAL and the `isoxml` package write them."""

import json
import subprocess
from decimal import Decimal

import isoxml.models.base.v4 as iso
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from isoxml.converter.np_grid import from_numpy_array_to_type_2
from isoxml.models.ddi_entities import DDEntity
from isoxml.util.isoxml_io import isoxml_to_dir
from pydantic import ValidationError
from support.field_drives import create_field_config, create_ring, to_lon_lat, write_geojson
from support.processes import require_program

from edge.config import FieldFiles
from edge.errors import EdgeError
from edge.field.geodata.loading import load_field_map
from edge.field.geodata.storage import deserialize_field_maps, serialize_field_maps

POLYGONS = [[create_ring(0, 0, 50, 40), create_ring(10, 10, 20, 20)], [create_ring(60, 0, 90, 40)]]
PROBES_M = [(0.05, 5), (-0.05, 5), (15, 15), (20.05, 15), (55, 5), (89.95, 5), (90.05, 5)]
EXPECTED_SPRAYABLE = [True, False, False, True, False, True, False]
GDAL_FORMATS = {
    "wgs84.shp": [],
    "utm.shp": ["-t_srs", "EPSG:32632"],
    "feet.shp": ["-t_srs", "+proj=utm +zone=32 +datum=WGS84 +units=us-ft"],
    "3d.shp": ["-dim", "XYZ"],
    "utm.geojson": ["-t_srs", "EPSG:32632"],
    "field.kml": ["-f", "KML"],
    "field.kmz": ["-f", "LIBKML"],
    "field.shp.zip": ["-t_srs", "EPSG:32632"],
}


def load_files(block=None, **files):
    return load_field_map(FieldFiles(**files), block, 300)


def project_points(field_map, points_m):
    lon, lat = np.array(to_lon_lat(points_m)).T
    return np.column_stack(field_map.plane.to_metres(lat, lon))


def probe_sprayable(field_map, points_m=PROBES_M):
    return field_map.is_sprayable(project_points(field_map, points_m)).tolist()


def probe_rates(field_map, points_m):
    return np.nan_to_num(field_map.get_rates_l_ha(project_points(field_map, points_m))).tolist()


def convert_with_gdal(directory, name):
    properties = [{"Tgt_Rate": 250.5, "id": 1}, {"Tgt_Rate": 340, "id": 2}]
    source = write_geojson(directory / "source.json", *POLYGONS, properties=properties)
    command = [require_program("ogr2ogr"), *GDAL_FORMATS[name], directory / name, source]
    subprocess.run(command, check=True, capture_output=True)
    return directory / name


@pytest.mark.parametrize("name", GDAL_FORMATS)
def test_boundary_with_a_hole_and_two_polygons_is_read_to_5_cm(tmp_path, name):
    assert (
        probe_sprayable(load_files(boundary=convert_with_gdal(tmp_path, name)))
        == EXPECTED_SPRAYABLE
    )


@pytest.mark.parametrize("name", ["utm.shp", "utm.geojson"])
def test_prescription_zones_are_read(tmp_path, name):
    field_map = load_files(prescription=convert_with_gdal(tmp_path, name))
    assert probe_rates(field_map, [(5, 5), (15, 15), (70, 5)]) == [250.5, 0, 340]


def test_projected_shapefile_without_its_prj_is_rejected(tmp_path):
    path = convert_with_gdal(tmp_path, "utm.shp")
    path.with_suffix(".prj").unlink()
    with pytest.raises(EdgeError, match=r"not longitude and latitude.*\.prj"):
        load_files(boundary=path)


def create_iso_polygon(rings, polygon_type=iso.PolygonType.PartfieldBoundary):
    line_strings = [
        iso.LineString(
            type=iso.LineStringType.PolygonInterior
            if index
            else iso.LineStringType.PolygonExterior,
            points=[
                iso.Point(
                    type=iso.PointType.Other, east=round(Decimal(x), 9), north=round(Decimal(y), 9)
                )
                for x, y in ring
            ],
        )
        for index, ring in enumerate(rings)
    ]
    return iso.Polygon(type=polygon_type, line_strings=line_strings)


def write_task_data(directory, binaries=None, **elements):
    data = iso.Iso11783TaskData(
        management_software_manufacturer="test",
        management_software_version="1",
        data_transfer_origin=iso.Iso11783TaskDataDataTransferOrigin.FMIS,
        **elements,
    )
    isoxml_to_dir(directory, data, binaries)
    return directory


def test_isoxml_partfields_are_read_and_chosen_by_block(tmp_path):
    obstacle = create_iso_polygon([create_ring(30, 0, 35, 9)], iso.PolygonType.Obstacle)
    partfields = [
        iso.Partfield(id=f"PFD{index}", designator=name, area=1, polygons=polygons)
        for index, (name, polygons) in enumerate(
            [
                ("West", [create_iso_polygon(POLYGONS[0]), obstacle]),
                ("East", [create_iso_polygon(POLYGONS[1])]),
            ]
        )
    ]
    directory = write_task_data(tmp_path, partfields=partfields)
    assert probe_sprayable(load_files(boundary=directory)) == EXPECTED_SPRAYABLE
    west = load_files("West", boundary=directory / "TASKDATA.XML")
    assert probe_sprayable(west, [(5, 5), (32, 5), (70, 5)]) == [True, False, False]


def create_iso_zone(code, l_ha, ddi=1, **extra):
    value = round(100 * l_ha / DDEntity.from_id(1).bit_resolution)  # 1 L/ha is 100 mm³/m²
    variable = iso.ProcessDataVariable(
        process_data_ddi=ddi.to_bytes(2, "big"), process_data_value=value
    )
    return iso.TreatmentZone(code=code, process_data_variables=[variable], **extra)


def write_iso_grid(directory, rates_l_ha, grid_type=2, ddi=1):
    """Write cells of 10 m, the southern row first."""
    (west, south), (east, north) = to_lon_lat([(0, 0), (10, 10)])
    grid = iso.Grid(
        minimum_north_position=round(Decimal(south), 9),
        minimum_east_position=round(Decimal(west), 9),
        cell_north_size=north - south,
        cell_east_size=east - west,
        maximum_column=2,
        maximum_row=2,
        filename="GRD00001",
        type=iso.GridType(str(grid_type)),
        treatment_zone_code=0,
    )
    zones = [create_iso_zone(code, l_ha, ddi) for code, l_ha in enumerate(rates_l_ha)]
    content = bytes(range(4))
    if grid_type == 2:
        mm3_per_m2 = 100.0 * np.reshape(rates_l_ha, (2, 2))
        content = from_numpy_array_to_type_2(mm3_per_m2, grid, [DDEntity.from_id(1)])
    task = iso.Task(id="TSK1", status=iso.TaskStatus.Planned, grids=[grid], treatment_zones=zones)
    return write_task_data(directory, {"GRD00001": content}, tasks=[task])


@pytest.mark.parametrize("grid_type", [1, 2])
def test_isoxml_grid_is_read_in_litres_per_hectare(tmp_path, grid_type):
    field_map = load_files(prescription=write_iso_grid(tmp_path, [200, 250, 300, 350], grid_type))
    points_m = [(5, 5), (15, 5), (5, 15), (15, 15), (25, 5)]
    assert probe_rates(field_map, points_m) == [200, 250, 300, 350, 0]


def test_isoxml_polygon_zones_are_read(tmp_path):
    polygon = create_iso_polygon(POLYGONS[0], iso.PolygonType.TreatmentZone)
    zones = [create_iso_zone(1, 260, polygons=[polygon])]
    task = iso.Task(id="TSK1", status=iso.TaskStatus.Planned, treatment_zones=zones)
    field_map = load_files(prescription=write_task_data(tmp_path, tasks=[task]))
    assert probe_rates(field_map, [(5, 5), (15, 15)]) == [260, 0]


@pytest.mark.parametrize(
    ("rates_l_ha", "ddi", "cause"),
    [
        ([3, 3, 3.8, 3], 1, r"3 to 3.8 L/ha, are far from base_l_ha = 300.*0\.2\.0"),
        ([30_000] * 4, 1, "check its unit"),
        ([300] * 4, 6, "needs exactly one volume per area"),
    ],
    ids=["release-0.2.0", "too-high", "mass-per-area"],
)
def test_prescription_in_a_wrong_unit_is_rejected(tmp_path, rates_l_ha, ddi, cause):
    with pytest.raises(EdgeError, match=cause):
        load_files(prescription=write_iso_grid(tmp_path, rates_l_ha, ddi=ddi))


@pytest.mark.parametrize(
    ("properties", "cause"),
    [
        ({"rate_a": 300, "rate_b": 200}, "set field.rate_property"),
        ({"rate": "1,250"}, "must be a number in L/ha"),
        ({"rate": -5}, "negative"),
        ({"rate_l_ha": 300, "basis": "reported", "litres": 1, "seen": 1}, "use the TASKDATA"),
    ],
)
def test_ambiguous_rates_are_rejected(tmp_path, properties, cause):
    path = write_geojson(tmp_path / "a.geojson", POLYGONS[1], properties=[properties])
    with pytest.raises(EdgeError, match=cause):
        load_files(prescription=path)


@pytest.mark.parametrize(
    ("ring", "cause"),
    [
        (to_lon_lat([(0, 0), (9, 9), (9, 0), (0, 9), (0, 0)]), r"crosses itself.*\[6\.6"),
        ([(0, 0), (80, 0), (80, 40), (0, 0)], "must be degrees, not metres"),
    ],
)
def test_impossible_polygon_is_rejected_with_its_cause(tmp_path, ring, cause):
    with pytest.raises(EdgeError, match=cause):
        load_files(boundary=write_geojson(tmp_path / "a.geojson", [ring]))


def test_stream_drawn_as_a_line_needs_a_buffer(tmp_path):
    path = tmp_path / "stream.geojson"
    line = {"type": "LineString", "coordinates": to_lon_lat([(0, 0), (0, 50)])}
    path.write_text(json.dumps(line), encoding="utf-8-sig")
    with pytest.raises(EdgeError, match=r"set field\.buffer_m"):
        load_files(exclusions=path)
    assert probe_sprayable(load_files(exclusions=path, buffer_m=5), [(4.9, 9), (5.1, 9)]) == [
        False,
        True,
    ]


def test_field_needs_a_source_of_positions():
    with pytest.raises(ValidationError, match="needs positions"):
        create_field_config({"boundary": "a.kml"}, speed={"source": "can"})


def test_stored_field_gives_the_same_answers(tmp_path):
    boundary = write_geojson(tmp_path / "a.geojson", *POLYGONS)
    original = load_files(
        boundary=boundary, prescription=write_iso_grid(tmp_path, [200, 250, 300, 350])
    )
    stored = deserialize_field_maps(serialize_field_maps({None: original, "a": original}))
    assert list(stored) == [None, "a"]
    assert stored["a"].allowed.equals_exact(original.allowed, 0)
    assert probe_rates(stored["a"], PROBES_M) == probe_rates(original, PROBES_M)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    names = ["utm.shp", "utm.geojson", "field.kml", "field.kmz"]
    write_iso_grid(directory, [200, 250, 300, 350])
    return [*(convert_with_gdal(directory, name) for name in names), directory / "TASKDATA.XML"]


@given(st.integers(0, 4), st.floats(0, 1), st.binary(max_size=4), st.booleans())
def test_damaged_file_loads_or_gives_an_error_that_names_it(
    samples, index, position, noise, is_cut
):
    path = samples[index]
    content = path.read_bytes()
    start = int(position * len(content))
    path.write_bytes(content[:start] + noise + (b"" if is_cut else content[start + len(noise) :]))
    try:
        load_files(**{"prescription" if path.suffix == ".XML" else "boundary": path})
    except EdgeError as error:
        assert str(error).startswith(str(path))
    finally:
        path.write_bytes(content)
