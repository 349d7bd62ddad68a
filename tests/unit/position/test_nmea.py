import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.position_cases import format_nmea_sentence, format_rmc_sentence

from edge.position.gnss import read_gpsd_fixes, read_nmea_fixes
from edge.position.track import Fix

# A minute of latitude at 46.5° N on WGS 84, from pyproj.Geod.
METRES_PER_MINUTE = 1852.69


def format_position(time_s, north_m, quality=4, decimals=7):
    minutes, seconds = divmod(time_s % 86_400, 60)
    clock = f"{minutes // 60:02.0f}{minutes % 60:02.0f}{seconds:05.2f}"
    latitude = f"{4630 + north_m / METRES_PER_MINUTE:.{decimals}f}"
    return f"{clock},{latitude},N,00630.0000000,W,{quality},12,0.9,545.4"


def create_gga(*position, **options):
    return format_nmea_sentence(f"GNGGA,{format_position(*position, **options)},M,46.9,M,,")


def test_rmc_gives_speed_course_and_position_among_noise():
    wrong_checksum = format_rmc_sentence(9).replace(b"90.0", b"91.0")
    lines = [
        b"\xff\x00junk" + format_rmc_sentence(5.4),
        format_rmc_sentence(7, status="V"),
        wrong_checksum,
        b"$GPRMC,12",
        b"\n",
    ]
    [fix] = read_nmea_fixes([*lines, format_nmea_sentence("GPVTG,90.0,T,,M,2.9,N,5.4,K,A")])
    assert round(fix.kmh, 2) == 5.4
    assert fix.heading_deg == 90
    assert fix.lat == 46.5
    assert fix.lon == -6.5


def test_vtg_takes_the_position_of_the_last_gga():
    gga = format_nmea_sentence("GPGGA,120000,4630.000,S,00630.000,E,1,08,0.9,545.4,M,46.9,M,,")
    vtgs = [format_nmea_sentence(f"GPVTG,90.0,T,,M,2.9,N,5.4,K,{mode}") for mode in "AN"]
    assert list(read_nmea_fixes([gga, *vtgs])) == [Fix(5.4, 90, -46.5, 6.5)]


@pytest.mark.parametrize("ending", [b"  \r\n", b"\t\n", b"\r", b"\0\r\n", b",1717232400\n", b""])
def test_line_ending_loses_no_fix(ending):
    content = b"".join(format_rmc_sentence(5.4, second).rstrip() + ending for second in range(5))
    assert len(list(read_nmea_fixes(content.split(b"\n")))) == 5


@pytest.mark.parametrize(("rate_hz", "quality"), [(1, 1), (5, 2), (10, 4)])
def test_gga_alone_gives_speed_and_course_across_midnight(rate_hz, quality):
    times_s = [index / rate_hz for index in range(6 * rate_hz)]
    lines = [create_gga(86_397 + time_s, -1.5 * time_s, quality) for time_s in times_s]
    fixes = list(read_nmea_fixes(lines))
    assert len(fixes) >= 5 * rate_hz
    assert [fix.kmh for fix in fixes] == pytest.approx([5.4] * len(fixes), abs=0.01)
    assert {(round(fix.heading_deg), fix.lon) for fix in fixes} == {(180, -6.5)}


def test_gga_alone_at_a_standstill_has_no_course():
    [fix] = read_nmea_fixes([create_gga(0, 0), create_gga(1, 0.02)])
    assert (fix.kmh, fix.heading_deg) == (pytest.approx(0.072, abs=0.002), None)


@pytest.mark.parametrize("options", [{"quality": 0}, {"quality": 7}, {"decimals": 3}])
def test_gga_without_a_usable_position_gives_no_speed(options):
    assert not list(
        read_nmea_fixes(create_gga(time_s, 0.8 * time_s, **options) for time_s in range(10))
    )


def test_gga_adds_no_fixes_to_a_slower_rmc():
    lines = []
    for tenth in range(50):
        lines.append(create_gga(tenth / 10, tenth / 10))
        if tenth % 10 == 0:
            lines.append(format_rmc_sentence(5.4, tenth / 10))
    assert [round(fix.kmh, 1) for fix in read_nmea_fixes(lines)] == [5.4] * 5


@pytest.mark.parametrize("name", ["PANDA", "PAOGI"])
@pytest.mark.parametrize(("knots", "expected_kmh"), [("3.0", 5.556), ("", 5.4)])
def test_agopengps_sentence_gives_knots_and_ignores_the_imu_heading(name, knots, expected_kmh):
    lines = [
        format_nmea_sentence(
            f"{name},{format_position(tenth / 10, 0.15 * tenth)},1.2,{knots},2715,3,-2,0"
        )
        for tenth in range(10)
    ]
    fix = list(read_nmea_fixes(lines))[-1]
    assert (fix.kmh, fix.heading_deg) == pytest.approx((expected_kmh, 0), abs=0.01)
    assert (fix.lat, fix.lon) == pytest.approx(
        (46.5 + 1.35 / 60 / METRES_PER_MINUTE, -6.5), abs=1e-8
    )


@pytest.mark.parametrize(("quality", "is_rtk"), [(4, True), (5, False), (1, False)])
def test_only_an_rtk_fixed_gga_marks_the_next_rmc_as_rtk(quality, is_rtk):
    [fix] = read_nmea_fixes([create_gga(43_200, 0, quality), format_rmc_sentence(5.4)])
    assert fix.is_rtk == is_rtk


def test_panda_without_a_fix_is_skipped():
    line = format_nmea_sentence(f"PANDA,{format_position(0, 0, quality=0)},,3.0,65535,0,0,0")
    assert not list(read_nmea_fixes([line]))


@given(
    st.sampled_from(
        [
            format_rmc_sentence(5),
            create_gga(1, 1),
            format_nmea_sentence(f"PANDA,{format_position(1, 1)},,3,0,0"),
        ]
    ),
    st.integers(1, 12),
    st.text("0123456789.-,eEnaif NSV", max_size=8),
    st.binary(max_size=40),
)
def test_malformed_line_does_not_stop_a_parser(line, index, text, noise):
    fields = line[1:-5].decode().split(",")
    fields[index] = text
    lines = [
        create_gga(0, 0),
        format_nmea_sentence(",".join(fields)),
        noise,
        b"$" + noise,
        format_rmc_sentence(3.6),
    ]
    assert list(read_nmea_fixes(lines))[-1].kmh == pytest.approx(3.6, abs=0.01)
    assert list(read_gpsd_fixes([*lines, b'{"class":"TPV","mode":1,"speed":2}'])) == []
