import json
import re
import subprocess

import numpy as np
import pytest
import shapefile
from support.map_files import MM3_PER_M2_IN_L_HA, TaskData, read_stretches
from support.mapped_season import DATES, NAME, write_season
from support.processes import parse_json_lines, require_program, run_edge
from support.synthetic_logs import PLANE

UNIFORM_L_PER_M = 300 * 1.25 / 10_000


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    directory = tmp_path_factory.mktemp("maps")
    write_season(directory)
    options = ["--json", "--operator", "unused", "--weather", f"{DATES[1]}=18 °C, calm"]
    result = run_edge(
        "map", directory, directory / "1.sqlite", "--out", directory / "out", *options
    )
    assert result.returncode == 0, result.stderr
    return directory / "out", parse_json_lines(result.stdout)


def test_record_totals_match_the_drive(mapped):
    directory, (first, _) = mapped
    assert first["area_ha"] == pytest.approx(60 * 1.25 / 10_000, rel=0.02)
    assert first["uniform_litres"] == pytest.approx(60 * UNIFORM_L_PER_M, rel=0.02)
    amount, unit = first["product_used"].split()
    assert float(amount) == pytest.approx(first["litres"] * 2 / 300, abs=0.001)
    assert unit == "kg"
    rows = [row for row in read_stretches(directory) if row["date"] == DATES[0]]
    assert sum(float(row["litres"]) for row in rows) == pytest.approx(first["litres"], abs=0.01)


def test_record_names_machine_operator_times_registration_and_weather(mapped):
    first, second = mapped[1]
    expected = {
        "date": DATES[0],
        "basis": "commanded",
        "machine": "example",
        "operator": "op-7",
        "start_time": "2026-06-01T08:00:00+02:00",
        "end_time": "2026-06-01T08:00:39+02:00",
        "registration_number": "W-1234",
        "weather": None,
    }
    assert {key: first[key] for key in expected} == expected
    assert second["weather"] == "18 °C, calm"


def test_csv_has_rate_grade_and_row_of_each_stretch(mapped):
    rows = [row for row in read_stretches(mapped[0]) if row["date"] == DATES[0]]
    by_start = {float(row["from_m"]): row for row in rows if row["section"] == "top"}
    rates_l_ha = [float(by_start[start_m]["rate_l_ha"]) for start_m in (6, 12, 46)]
    assert rates_l_ha == pytest.approx([200, 380, 300], abs=21)
    assert [by_start[start_m]["seen"] + by_start[start_m]["grade"] for start_m in (6, 12, 46)] == [
        "10",
        "13",
        "0",
    ]
    assert [by_start[start_m]["row"] for start_m in (12, 52)] == ["1", "2"]


def test_csv_escapes_a_formula(mapped):
    assert read_stretches(mapped[0])[0]["job"] == f"'{NAME}"


@pytest.mark.parametrize("name", ["stretches.geojson", "stretches.shp", "stretches.csv"])
def test_gdal_finds_the_mildew_at_the_canopy(mapped, name):
    where = "CAST(run AS integer) = 1 AND CAST(grade AS integer) = 3"
    command = [require_program("ogrinfo"), "-ro", "-al", "-q", "-where", where, mapped[0] / name]
    if name.endswith("csv"):
        command += ["-oo", "X_POSSIBLE_NAMES=lon", "-oo", "Y_POSSIBLE_NAMES=lat"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    lon, lat = np.array(re.findall(r"(6\.\d+) (46\.\d+)", result.stdout), float).T
    east_m, north_m = PLANE.to_metres(lat, lon)
    assert result.stdout.count(NAME) == 2 * 3
    assert result.stderr == ""
    assert (east_m.min() + east_m.max()) / 2 == pytest.approx(-1.25, abs=0.05)
    assert (north_m.min() + north_m.max()) / 2 == pytest.approx(13, abs=0.2)


def test_shapefile_equals_geojson_with_opposite_winding(mapped):
    features = json.loads((mapped[0] / "stretches.geojson").read_bytes())["features"]
    with shapefile.Reader(mapped[0] / "stretches.shp") as reader:
        assert len(reader) == len(features) > 100
        for index, feature in enumerate(features):
            [ring] = feature["geometry"]["coordinates"]
            assert list(reader.record(index)) == list(feature["properties"].values())
            assert [list(point) for point in reader.shape(index).points] == ring[::-1]
        assert shapefile.is_cw(reader.shape(0).points)
        points = np.array([feature["geometry"]["coordinates"] for feature in features])
        assert list(reader.bbox) == [*points.min(axis=(0, 1, 2)), *points.max(axis=(0, 1, 2))]


def test_isoxml_reader_finds_litres_per_hectare_in_each_cell(mapped):
    prescription = TaskData(mapped[0])
    assert (prescription.task.designator, prescription.ddi.ddi) == (NAME, 1)
    diseased_l_ha = [prescription.get_rate_l_ha(east_m, 20) for east_m in (-1.25, -0.1)]
    assert diseased_l_ha == pytest.approx([390, 390], abs=10.1)
    clean_l_ha = [prescription.get_rate_l_ha(-1.25, 5), prescription.get_rate_l_ha(3.7, 20)]
    assert [*clean_l_ha, prescription.rates_l_ha.min()] == pytest.approx([300] * 3)


def test_isoxml_fallback_zones_hold_and_display_the_base_rate(mapped):
    prescription = TaskData(mapped[0])
    task = prescription.task
    zones = {zone.code: zone for zone in task.treatment_zones}
    assert task.position_lost_treatment_zone_code == task.default_treatment_zone_code
    assert task.out_of_field_treatment_zone_code == task.default_treatment_zone_code
    value = zones[task.default_treatment_zone_code].process_data_variables[0].process_data_value
    assert value * prescription.ddi.bit_resolution / MM3_PER_M2_IN_L_HA == pytest.approx(300)
    [presentation] = prescription.data.value_presentations
    assert value * presentation.scale == 300
    assert presentation.unit_designator == "L/ha"
