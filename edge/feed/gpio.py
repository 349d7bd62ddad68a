"""Valves and the master switch on Linux GPIO lines, through libgpiod.

A pin is a line's name as `gpioinfo` lists it ("PG.06" on a Jetson), a Raspberry Pi's BCM number
(12, the line "GPIO12"), or a chip and an offset ("gpiochip1:7").
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from edge.errors import EdgeError, create_missing_extra_error
from edge.feed.receiver import SprayerState

try:
    import gpiod
    from gpiod.line import Bias, Direction, Value
except ImportError as error:
    raise create_missing_extra_error("GPIO", "gpio") from error

DEVICE_DIRECTORY = Path("/dev")
Pin = int | str


class GpioLine:
    """One line, reserved for this process until `close`."""

    def __init__(self, pin: Pin, settings: gpiod.LineSettings) -> None:
        try:
            chip_path, self._offset = find_line(pin)
            self._request = gpiod.request_lines(
                str(chip_path), {self._offset: settings}, consumer="edge"
            )
        except PermissionError as error:
            raise EdgeError(
                f"GPIO pin {pin}: {error.strerror}; add this user to the group gpio"
            ) from error
        except (OSError, ValueError) as error:
            raise EdgeError(f"GPIO pin {pin}: {error}") from error

    def is_active(self) -> bool:
        return self._request.get_value(self._offset) == Value.ACTIVE

    def set_active(self, active: bool) -> None:
        self._request.set_value(self._offset, Value.ACTIVE if active else Value.INACTIVE)

    def close(self) -> None:
        self._request.release()


def find_line(pin: Pin) -> tuple[Path, int]:
    """Return the path of the chip that has `pin`, and the line's offset on that chip."""
    if match := re.fullmatch(r"(gpiochip\d+):(\d+)", str(pin)):
        return DEVICE_DIRECTORY / match[1], int(match[2])
    # libgpiod would read a bare number as an offset, which on a Jetson is an unrelated line.
    name = f"GPIO{int(pin)}" if re.fullmatch(r"\s*[+-]?\d+\s*", str(pin)) else str(pin)
    for chip_path in sorted(DEVICE_DIRECTORY.glob("gpiochip*")):
        with gpiod.Chip(str(chip_path)) as chip, suppress(FileNotFoundError):
            return chip_path, chip.line_offset_from_id(name)
    raise EdgeError(
        f"GPIO pin {pin}: no line is named {name}; give a name that `gpioinfo` lists, such as "
        "PG.06 on a Jetson, or CHIP:OFFSET, such as gpiochip0:41"
    )


def open_master_switch(pin: Pin) -> GpioLine:
    """Return a line that is active while a switch connects it to ground, so a cut wire is off."""
    return GpioLine(pin, gpiod.LineSettings(Direction.INPUT, bias=Bias.PULL_UP, active_low=True))


class PwmValves:
    """A receiver output that drives the pin of each section in `pins` with software PWM.

    The period runs freely, so a new duty cycle takes effect at once and never restarts it.
    """

    def __init__(self, pins: Mapping[str, Pin], frequency_hz: int = 10) -> None:
        settings = gpiod.LineSettings(Direction.OUTPUT, output_value=Value.INACTIVE)
        with ExitStack() as stack:
            self._lines = {
                name: stack.enter_context(closing(GpioLine(pin, settings)))
                for name, pin in pins.items()
            }
            self._release_lines = stack.pop_all().close
        self._frequency_hz = frequency_hz
        self._duties = dict.fromkeys(pins, 0.0)
        self._levels = dict.fromkeys(pins, False)
        self._changed = threading.Condition()
        self._closed = False
        self._write_error: EdgeError | None = None
        self._thread = threading.Thread(target=self._generate_pulses, daemon=True)
        self._thread.start()

    def __call__(self, state: SprayerState) -> None:
        duties = self._compute_duties(state)
        with self._changed:
            self._duties = duties
            self._write_levels()
            self._changed.notify()
        if self._write_error:
            raise self._write_error

    def close(self) -> None:
        """Shut every valve and release its line."""
        with self._changed:
            self._closed = True
            self._duties = dict.fromkeys(self._lines, 0.0)
            self._write_levels()
            self._changed.notify()
        self._thread.join()
        self._release_lines()

    def _compute_duties(self, state: SprayerState) -> dict[str, float]:
        set_points = {set_point.name: set_point for set_point in state.sections}
        if set_points and (unknown_names := self._lines.keys() - set_points.keys()):
            raise EdgeError(
                f"there is a pin for {', '.join(sorted(unknown_names))}, "
                f"but the daemon's sections are {', '.join(set_points)}"
            )
        duties = dict.fromkeys(self._lines, 0.0)
        for name in self._lines.keys() & set_points.keys():
            set_point = set_points[name]
            if set_point.on and state.master:
                if set_point.duty is None:
                    raise EdgeError(f"PWM needs nozzle_l_min for the section {name} in the config")
                duties[name] = set_point.duty
        return duties

    def _generate_pulses(self) -> None:
        with self._changed:
            while not self._closed:
                self._changed.wait(self._write_levels())

    def _write_levels(self) -> float:
        """Set each line for the current phase. Return the seconds until the next transition."""
        phase = time.monotonic() * self._frequency_hz % 1
        for name, duty in self._duties.items():
            level = phase < duty
            if level != self._levels[name]:
                try:
                    self._lines[name].set_active(level)
                    self._levels[name] = level
                except OSError as error:  # the other valves must still be set
                    self._write_error = EdgeError(f"cannot set the pin of {name}: {error}")
        next_phase = min([1.0, *(duty for duty in self._duties.values() if duty > phase)])
        return (next_phase - phase) / self._frequency_hz
