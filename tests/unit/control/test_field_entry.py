from support.field_drives import (
    ANTENNA_AHEAD_M,
    KMH,
    create_field_config,
    create_ring,
    to_lon_lat,
    write_geojson,
)

from edge.control.controller import Controller
from edge.control.events import SpeedReading
from edge.control.field_monitor import TICK_LEAD_S
from edge.field.geodata.loading import load_field_maps


def test_noisy_fix_does_not_close_a_section_that_has_just_entered(tmp_path):
    boundary = write_geojson(tmp_path / "boundary.geojson", [create_ring(0, -20, 40, 20)])
    config = create_field_config({"boundary": boundary})
    controller = Controller(config, "run", "uniform", None, load_field_maps(config))
    lead_m = (config.sections[0].lag_s + TICK_LEAD_S) * KMH / 3.6

    def is_open_at(at_s, spray_m):
        [(lon, lat)] = to_lon_lat([(spray_m - lead_m + ANTENNA_AHEAD_M, 0)])
        controller.handle_event(SpeedReading(at_s, KMH, 90.0, lat, lon, True))
        return controller.tick(at_s, force=True).command.sections[0].on

    assert not is_open_at(0.0, -2.0)
    assert is_open_at(1.0, 0.02)
    assert is_open_at(1.01, -0.04)
    assert not is_open_at(1.02, -0.25)
