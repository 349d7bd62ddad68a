import pytest
from support.processes import parse_json_lines, run_edge

from edge.bench import jetson
from edge.bench.trials import compute_top_speed_kmh
from edge.daemon import telemetry
from edge.simulation.example import create_example_config


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    return tmp_path_factory.mktemp("bench") / "before.jsonl"


@pytest.fixture(scope="module")
def results(saved_path):
    return parse_json_lines(
        run_edge("bench", "--seconds", 0.2, "--no-daemon", "--json", "--save", saved_path).stdout
    )


def test_bench_reports_each_variant(results):
    variants = [(result["task"], result["precision"]) for result in results]
    assert variants == [
        ("grape", "int8"),
        ("grape", "fp32"),
        ("tomato", "int8"),
        ("tomato", "fp32"),
    ]
    for result in results:
        assert 0 < result["model_p50_ms"] < result["p50_ms"] <= result["p95_ms"] <= result["p99_ms"]
        assert list(result["stages_ms"]) == ["prepare", "model", "read", "control", "publish"]


def test_bench_compares_with_saved_results(results, saved_path):
    options = ["--crop", "tomato", "--precision", "int8", "--seconds", 0.2, "--no-daemon"]
    output = run_edge("bench", *options, "--compare", saved_path).stdout
    assert "change_pct.p50_ms" in output
    assert "camera(s) at 15 frames a second" in output.splitlines()[-1]


def test_bench_rejects_a_baseline_that_it_did_not_save(tmp_path):
    path = tmp_path / "other.json"
    path.write_text("{}")
    assert "not saved by `edge bench`" in run_edge("bench", "--compare", path).stderr


def test_top_speed_is_limited_by_geometry_on_a_fast_device():
    # 2.1 m of lead in 0.55 s.
    assert compute_top_speed_kmh(create_example_config(), fps=100, p99_s=0.01) == 13.7


def test_top_speed_is_limited_by_frame_rate_on_a_slow_device():
    # A 1 m view in three frames, at 2 frames a second.
    top_speed_kmh = compute_top_speed_kmh(create_example_config(), fps=2, p99_s=0.5)
    assert top_speed_kmh == pytest.approx(2.4, abs=0.11)


def write_files(directory, text_by_name):
    for name, text in text_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{text}\n")


def describe_ina3221(**power_w_by_rail):
    """Return an INA3221's hwmon files, in millivolts and milliamperes."""
    files = {"hwmon1/in7_label": "sum of shunt voltages", "hwmon1/in7_input": 2000}
    for channel, (rail, power_w) in enumerate(power_w_by_rail.items(), 1):
        files[f"hwmon1/in{channel}_label"] = rail
        files[f"hwmon1/in{channel}_input"] = 5000
        files[f"hwmon1/curr{channel}_input"] = round(200 * power_w)
    return files


THOR_MODULE = describe_ina3221(VDD_GPU=30, VDD_CPU_SOC_MSS=15, VIN_SYS_5V0=6)


@pytest.mark.parametrize(
    ("files", "expected_w"),
    [
        (describe_ina3221(VDD_IN=7.5, VDD_CPU_GPU_CV=3, VDD_SOC=2), 7.5),
        (describe_ina3221(VDD_GPU_SOC=20, VDD_CPU_CV=8, VIN_SYS_5V0=5), 33),
        (THOR_MODULE, 51),
        (THOR_MODULE | {"hwmon2/label": "VIN", "hwmon2/power1_input": 58_250_000}, 58.25),
        (describe_ina3221(VDD_OTHER=30, VIN_SYS_5V0=6), None),
        ({}, None),
    ],
    ids=["orin_nano", "agx_orin", "thor_module", "thor_kit", "unknown_board", "no_sensors"],
)
def test_power_is_the_boards_total(tmp_path, monkeypatch, files, expected_w):
    write_files(tmp_path, files)
    monkeypatch.setattr(jetson, "HWMON_DIRECTORY", tmp_path)
    assert jetson.read_power_w() == expected_w


def test_temperature_ignores_unreadable_zones(tmp_path, monkeypatch):
    monkeypatch.setattr(telemetry, "THERMAL_DIRECTORY", tmp_path)
    assert telemetry.read_temperature_c() is None
    write_files(tmp_path, {"thermal_zone0/temp": 48500, "thermal_zone1/temp": ""})
    assert telemetry.read_temperature_c() == 48.5
