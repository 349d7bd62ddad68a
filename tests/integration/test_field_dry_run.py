"""A video and an NMEA file through the daemon, with a boundary."""

from support.colour_model import write_daemon_config
from support.field_drives import create_ring, to_lon_lat, write_geojson
from support.position_cases import format_nmea_sentence
from support.processes import parse_json_lines, run_edge

SPEED_M_S = 1.5


def write_nmea(path, duration_s):
    lines = []
    for time_s in (tenth / 10 for tenth in range(10 * duration_s)):
        [(lon, lat)] = to_lon_lat([(0, SPEED_M_S * time_s)])
        position = f"46{60 * (lat - 46):010.7f},N,006{60 * (lon - 6):010.7f},E"
        knots = SPEED_M_S * 3.6 / 1.852
        lines.append(
            format_nmea_sentence(
                f"GNRMC,1200{time_s:05.2f},A,{position},{knots:.3f},0.0,010626,,,R"
            )
        )
    path.write_bytes(b"".join(lines))


def test_dry_run_keeps_to_the_boundary_and_replays_without_its_files(tmp_path, row, mosquitto):
    row.write_video(tmp_path / "row.avi", SPEED_M_S)
    write_nmea(tmp_path / "row.nmea", 12)
    boundary = write_geojson(tmp_path / "field.geojson", [create_ring(-9, 1, 9, 3)])
    config = write_daemon_config(
        tmp_path,
        "row.avi",
        mosquitto.url,
        top='field = { boundary = "field.geojson" }',
        speed='source = "nmea"\naddress = "row.nmea"',
        rates="[rates]\nbase_l_ha = 300\ngap_shutoff = false",
    )
    assert run_edge("run", "--config", config).returncode == 0
    boundary.unlink()
    result = run_edge("replay", tmp_path / "logs/000001.sqlite", "--json")
    assert result.returncode == 0, result.stderr
    commands = parse_json_lines(result.stdout)
    open_m = [
        SPEED_M_S * (command["sent_ms"] / 1000 + 0.05)
        for command in commands
        if command["sections"][0]["on"]
    ]
    assert 0.7 < min(open_m) < 1.3
    assert 2.7 < max(open_m) < 3.3
    assert commands[-1]["fallback"] == "closed"
    assert commands[-1]["sections"][0]["reason"] == "outside_field"
