"""Valves and the master switch, on a fake of the kernel's GPIO character devices."""

import errno
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest.mock import create_autospec

import gpiod
import pytest
from gpiod.line import Bias, Direction, Value
from support.processes import wait_until

from edge.control.commands import SetPoint
from edge.errors import EdgeError
from edge.feed import gpio
from edge.feed.receiver import SprayerState

# The two chips of a Jetson Orin, and a Raspberry Pi's.
OFFSETS_BY_CHIP = {
    "gpiochip0": {"PG.06": 41, "PH.00": 43},
    "gpiochip1": {"PBB.00": 8},
    "gpiochip2": {"GPIO5": 5, "GPIO12": 12},
}


class FakeLine:
    def __init__(self, settings):
        self.settings = settings
        self.writes = []  # (monotonic time in seconds, level)
        self.request = create_autospec(gpiod.LineRequest, instance=True)
        self.request.set_value.side_effect = self.record_write

    def record_write(self, line, value):
        self.writes.append((time.monotonic(), value == Value.ACTIVE))

    @property
    def level(self):
        return bool(self.writes) and self.writes[-1][1]


@pytest.fixture
def lines(tmp_path, monkeypatch):
    """Return a dict that receives each requested FakeLine, by chip name and offset."""
    requested = {}
    real_chip_class = gpiod.Chip

    def open_chip(path):
        def find_offset(name):
            if name not in OFFSETS_BY_CHIP[Path(path).name]:
                raise OSError(errno.ENOENT, "No such file or directory")
            return OFFSETS_BY_CHIP[Path(path).name][name]

        chip = create_autospec(real_chip_class, instance=True)
        chip.__enter__.return_value = chip
        chip.line_offset_from_id.side_effect = find_offset
        return chip

    def request_lines(path, config, consumer):
        [(offset, settings)] = config.items()
        key = (Path(path).name, offset)
        if key in requested:
            raise OSError(errno.EBUSY, "Device or resource busy")
        requested[key] = FakeLine(settings)
        return requested[key].request

    for chip_name in OFFSETS_BY_CHIP:
        (tmp_path / chip_name).touch()
    monkeypatch.setattr(gpio, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(gpiod, "Chip", open_chip)
    fake_request_lines = create_autospec(gpiod.request_lines, side_effect=request_lines)
    monkeypatch.setattr(gpiod, "request_lines", fake_request_lines)
    return requested


@pytest.fixture
def valves(lines):
    with closing(gpio.PwmValves({"a": "PG.06", "b": "PH.00"})) as output:
        yield output


def create_state(master=True, **duties):
    set_points = [
        SetPoint(name=name, on=duty != 0, rate_l_ha=300, flow_l_min=1, reason="clean", duty=duty)
        for name, duty in duties.items()
    ]
    return SprayerState("following", set_points, master)


@pytest.mark.parametrize(
    ("pin", "expected"),
    [
        ("PG.06", ("gpiochip0", 41)),
        ("PBB.00", ("gpiochip1", 8)),
        (12, ("gpiochip2", 12)),
        ("12", ("gpiochip2", 12)),
        ("gpiochip1:3", ("gpiochip1", 3)),
    ],
)
def test_pin_resolves_to_a_low_output_line(lines, pin, expected):
    gpio.PwmValves({"a": pin}).close()
    assert list(lines) == [expected]
    settings = lines[expected].settings
    assert (settings.direction, settings.output_value) == (Direction.OUTPUT, Value.INACTIVE)


def test_bare_number_is_never_taken_for_an_offset(lines):
    with pytest.raises(EdgeError, match=r"no line is named GPIO41.*gpioinfo"):
        gpio.PwmValves({"a": 41})


def test_busy_pin_is_refused_and_earlier_pins_are_released(lines):
    with pytest.raises(EdgeError, match=r"PG\.06.*busy"):
        gpio.PwmValves({"a": "PG.06", "b": "PG.06"})
    lines["gpiochip0", 41].request.release.assert_called_once()


def test_absent_chip_is_refused_by_libgpiod(tmp_path, monkeypatch):
    monkeypatch.setattr(gpio, "DEVICE_DIRECTORY", tmp_path)
    with pytest.raises(EdgeError, match=r"gpiochip0:1: .*No such file"):
        gpio.open_master_switch("gpiochip0:1")


def test_master_switch_is_active_low_with_a_pull_up(lines):
    switch = gpio.open_master_switch(5)
    line = lines["gpiochip2", 5]
    assert line.settings == gpiod.LineSettings(Direction.INPUT, bias=Bias.PULL_UP, active_low=True)
    line.request.get_value.side_effect = [Value.ACTIVE, Value.INACTIVE]
    assert [switch.is_active(), switch.is_active()] == [True, False]


def test_frequent_updates_keep_the_period_and_the_duty(lines, valves):
    writes = lines["gpiochip0", 41].writes
    for _ in range(120):
        valves(create_state(a=0.337, b=0))
        time.sleep(0.013)
    rising_s = [time_s for time_s, _ in writes[2:22:2]]
    falling_s = [time_s for time_s, _ in writes[3:22:2]]
    period_s = median(later - earlier for earlier, later in pairwise(rising_s))
    pulse_s = median(end - start for start, end in zip(rising_s, falling_s, strict=True))
    assert period_s == pytest.approx(0.1, abs=0.005)
    assert pulse_s == pytest.approx(0.0337, abs=0.005)
    assert lines["gpiochip0", 43].writes == []


@pytest.mark.parametrize(
    "state", [create_state(a=0, b=0), create_state(False, a=1, b=1), SprayerState()]
)
def test_valve_shuts_before_the_call_returns(lines, valves, state):
    valves(create_state(a=1, b=1))
    assert [line.level for line in lines.values()] == [True, True]
    valves(state)
    assert [line.level for line in lines.values()] == [False, False]


def test_close_shuts_and_releases_every_valve(lines):
    with closing(gpio.PwmValves({"a": "PG.06"})) as valves:
        valves(create_state(a=1))
    [line] = lines.values()
    assert [level for _, level in line.writes] == [True, False]
    line.request.release.assert_called_once()


def test_write_error_is_raised_and_other_valves_still_shut(lines, valves):
    valves(create_state(a=0.5, b=1))
    failing_write = lines["gpiochip0", 41].request.set_value
    failing_write.side_effect = OSError(errno.ENODEV, "No such device")
    call_count = failing_write.call_count
    wait_until(lambda: failing_write.call_count > call_count)
    with pytest.raises(EdgeError, match=r"pin of a: .*No such device"):
        valves(create_state(a=0, b=0))
    assert not lines["gpiochip0", 43].level


@pytest.mark.parametrize(
    ("duties", "message"), [({"a": None, "b": 0}, "nozzle_l_min"), ({"b": 0.5}, "a pin for a")]
)
def test_state_that_does_not_fit_the_pins_is_refused(valves, duties, message):
    with pytest.raises(EdgeError, match=message):
        valves(create_state(**duties))
