"""Boundaries, outages, prescriptions and overlap, at 7.5 km/h with an RTK fix."""

import pytest
from support.field_drives import (
    KMH,
    create_field_config,
    create_ring,
    drive_path,
    find_switches_m,
    get_tick,
    to_lon_lat,
    write_geojson,
)

from edge.control.events import FieldOverride, JobChanged, ModeChanged, NewApplication
from edge.control.meter import VolumeMeter

NORTH = [(0, 0), (0, 60)]
FIELD = create_ring(-30, 10, 30, 50)
ONE_SECOND_M = KMH / 3.6


@pytest.fixture
def config(tmp_path):
    return create_field_config({"boundary": write_geojson(tmp_path / "field.geojson", [FIELD])})


def get_rates_l_ha(ticks, distance_m):
    return [point.rate_l_ha for point in get_tick(ticks, distance_m).command.sections]


def get_reasons(ticks, distance_m):
    return [point.reason for point in get_tick(ticks, distance_m).command.sections]


@pytest.mark.parametrize("mode", ["auto", "uniform"])
def test_sections_switch_at_the_boundary_and_a_hole_by_their_own_lag(tmp_path, mode):
    path = write_geojson(tmp_path / "field.geojson", [FIELD, create_ring(-9, 30, 9, 33)])
    config = create_field_config({"boundary": path})
    ticks = drive_path(config, NORTH, mode)
    for index in (0, 1):
        assert find_switches_m(config, ticks, index) == pytest.approx([10, 30, 33, 50], abs=0.15)
    assert get_reasons(ticks, 5) == get_reasons(ticks, 31) == ["outside_field"] * 2


def test_sections_cross_an_oblique_line_at_their_own_offset(tmp_path):
    ring = to_lon_lat([(-20, -10), (20, 30), (20, 90), (-20, 90), (-20, -10)])
    config = create_field_config({"boundary": write_geojson(tmp_path / "a.geojson", [ring])})
    ticks = drive_path(config, NORTH)
    switches_m = [*find_switches_m(config, ticks, 0), *find_switches_m(config, ticks, 1)]
    assert switches_m == pytest.approx([9, 11], abs=0.15)


def test_buffer_shrinks_the_boundary_and_widens_an_exclusion(tmp_path):
    field = {
        "boundary": write_geojson(tmp_path / "field.geojson", [FIELD]),
        "exclusions": write_geojson(tmp_path / "pond.geojson", [create_ring(-9, 30, 9, 33)]),
        "buffer_m": 2,
    }
    config = create_field_config(field)
    switches_m = find_switches_m(config, drive_path(config, NORTH), 0)
    assert switches_m == pytest.approx([12, 28, 35, 48], abs=0.15)


def test_exclusion_holds_without_a_boundary(tmp_path):
    config = create_field_config({"exclusions": write_geojson(tmp_path / "a.geojson", [FIELD])})
    assert find_switches_m(config, drive_path(config, NORTH), 0) == pytest.approx(
        [10, 50], abs=0.15
    )


def test_fallback_is_closed_outside_and_within_a_second_of_the_line(config):
    ticks = drive_path(config, NORTH)
    uniform_m = [tick.nozzles_m for tick in ticks if tick.command.fallback == "uniform"]
    assert 10 + ONE_SECOND_M <= min(uniform_m) < 14
    assert 46 < max(uniform_m) <= 50 - ONE_SECOND_M


def test_area_counts_up_to_the_line_although_the_fallback_is_closed(config):
    meter = VolumeMeter(config)
    for tick in drive_path(config, NORTH):
        meter.record_command(tick.command.sent_ms / 1000, tick.command)
    assert meter.uniform_l == pytest.approx(300 * 40 * 4 / 10_000, rel=0.01)


def test_off_keeps_its_reason_outside_the_field(config):
    ticks = drive_path(config, NORTH, events_by_m={1: lambda at_s: ModeChanged(at_s, "off")})
    assert get_reasons(ticks, 5) == ["off"] * 2


def test_job_sets_its_boundary_and_keeps_the_exclusions_of_the_config(tmp_path):
    stream = write_geojson(tmp_path / "stream.geojson", [create_ring(-9, 30, 9, 33)])
    job = {"name": "a", "field": {"boundary": write_geojson(tmp_path / "a.geojson", [FIELD])}}
    config = create_field_config({"exclusions": stream}, jobs=[job])
    ticks = drive_path(config, NORTH, events_by_m={20: lambda at_s: JobChanged(at_s, "a")})
    assert find_switches_m(config, ticks, 0) == pytest.approx([30, 33, 50], abs=0.15)


def test_short_outage_far_from_a_line_changes_nothing(config):
    ticks = drive_path(config, NORTH, outage_m=(26, 32))
    assert find_switches_m(config, ticks, 0) == pytest.approx([10, 50], abs=0.15)
    assert not any(("position_lost", "") in tick.faults for tick in ticks)


def test_long_outage_closes_before_a_line_is_within_reach(config):
    ticks = drive_path(config, NORTH, outage_m=(30, 99))
    _, closing_m = find_switches_m(config, ticks, 1)
    assert 44 < closing_m < 50
    assert "all sections are closed" in ticks[-1].faults["position_lost", ""]
    assert all(tick.command.fallback == "closed" for tick in ticks if tick.nozzles_m > 44)


def test_without_any_fix_it_stays_closed_until_the_driver_overrides(config):
    ticks = drive_path(config, NORTH, outage_m=(0, 55), events_by_m={20: FieldOverride})
    assert [get_tick(ticks, distance_m).may_override for distance_m in (15, 25)] == [True, False]
    assert find_switches_m(config, ticks, 0) == pytest.approx([20, 55], abs=0.4)


def test_override_ends_when_a_fix_returns(config):
    ticks = drive_path(config, NORTH, outage_m=(40, 99), events_by_m={5: FieldOverride})
    assert get_rates_l_ha(ticks, 58) == [0, 0]


def test_distant_field_is_named(tmp_path):
    swapped = [[lat, lon] for lon, lat in FIELD]
    config = create_field_config({"boundary": write_geojson(tmp_path / "a.geojson", [swapped])})
    message = drive_path(config, [(0, 0), (0, 2)])[-1].faults["field_far", ""]
    assert "km from the machine" in message
    assert "longitude before latitude" in message


def create_zoned_config(tmp_path, rates_l_ha, **changes):
    zones = [
        [create_ring(-9, 10 * index, 9, 10 * index + 10)] for index in range(1, len(rates_l_ha) + 1)
    ]
    properties = [{"Rate": rate_l_ha} for rate_l_ha in rates_l_ha]
    path = write_geojson(tmp_path / "rates.geojson", *zones, properties=properties)
    return create_field_config({"prescription": path}, **changes)


def test_prescription_sets_the_base_rate_within_the_limits(tmp_path):
    product = {"dose_per_ha": 3, "min_dose_per_ha": 1.5}
    config = create_zoned_config(tmp_path, [250, 900, 100, 0], product=product)
    ticks = drive_path(config, NORTH)
    rates_l_ha = [get_rates_l_ha(ticks, distance_m)[0] for distance_m in (5, 15, 25, 35, 45, 55)]
    assert rates_l_ha == [300, 250, 400, 150, 0, 300]


def test_prescription_falls_back_to_the_base_rate_in_a_long_outage(tmp_path):
    ticks = drive_path(create_zoned_config(tmp_path, [250] * 4), NORTH, outage_m=(15, 99))
    assert [get_rates_l_ha(ticks, distance_m)[0] for distance_m in (22, 30)] == [250, 300]
    assert ("prescription_lost", "") in ticks[-1].faults


def test_regulator_rises_one_lag_before_a_higher_zone(tmp_path):
    machine = {"kind": "regulator", "regulator_lag_s": 1.5}
    ticks = drive_path(create_zoned_config(tmp_path, [250, 380], machine=machine), NORTH)
    rising_m = next(tick.nozzles_m for tick in ticks if tick.command.regulator.rate_l_ha == 380)
    assert rising_m == pytest.approx(20 - 1.5 * ONE_SECOND_M, abs=0.2)


CANOPY = [
    {"name": "left", "share": 0.5, "offset_m": -1.25},
    {"name": "right", "share": 0.5, "offset_m": 1.25},
]
OVERLAP = {"overlap_control": True}
ROUND_TRIP = [(0, 0), (0, 30), (0, 0)]


def test_second_pass_of_the_same_side_closes_except_where_nothing_flowed():
    config = create_field_config(OVERLAP, sections=CANOPY)
    ticks = drive_path(config, ROUND_TRIP, reports=lambda distance_m: not 10 < distance_m < 15)
    assert get_reasons(ticks, 40) == get_reasons(ticks, 55) == ["already_sprayed"] * 2
    opening_m, closing_m = find_switches_m(config, ticks, 0)[1:3]
    assert 44.4 < opening_m <= 45.15
    assert 49.85 <= closing_m < 50.6


def test_other_side_of_a_row_is_sprayed():
    config = create_field_config(OVERLAP, sections=CANOPY)
    ticks = drive_path(config, [(0, 0), (0, 30), (2.5, 30), (2.5, 0)], reports=lambda _: True)
    assert find_switches_m(config, ticks, 0) == find_switches_m(config, ticks, 1) == []


def test_boom_closes_only_a_section_that_is_wholly_over_sprayed_ground():
    path = [(0, 0), (0, 30), (1, 30), (1, 0)]
    ticks = drive_path(create_field_config(OVERLAP), path, reports=lambda _: True)
    assert get_reasons(ticks, 45) == ["uniform", "already_sprayed"]


def test_new_application_clears_the_coverage():
    config = create_field_config(OVERLAP, sections=CANOPY)
    events = {45: NewApplication}
    ticks = drive_path(config, ROUND_TRIP, events_by_m=events, reports=lambda _: True)
    assert [get_rates_l_ha(ticks, distance_m) for distance_m in (40, 50)] == [[0, 0], [300, 300]]


def test_old_dose_never_closes_a_section(monkeypatch):
    monkeypatch.setattr("edge.control.overlap.MAX_AGE_S", 10)
    ticks = drive_path(create_field_config(OVERLAP), ROUND_TRIP, reports=lambda _: True)
    assert [get_rates_l_ha(ticks, distance_m) for distance_m in (37, 50)] == [[0, 0], [300, 300]]


@pytest.mark.parametrize(
    ("receiver", "cause"),
    [({"is_rtk": False, "reports": lambda _: True}, "no RTK fix"), ({}, "no flow is reported")],
)
def test_overlap_control_needs_rtk_and_reported_flow(receiver, cause):
    config = create_field_config(OVERLAP)
    ticks = drive_path(config, ROUND_TRIP, **receiver)
    assert find_switches_m(config, ticks, 0) == []
    assert cause in ticks[-1].faults["overlap_unavailable", ""]
