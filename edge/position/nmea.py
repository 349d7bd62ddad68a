"""Fixes from NMEA 0183 sentences: RMC, VTG, GGA, and AgOpenGPS's PANDA and PAOGI."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pynmeagps import NMEAMessageError, NMEAParseError, NMEAReader, NMEATypeError, dmm2ddd

from edge.position.plane import TangentPlane
from edge.position.track import Fix

KMH_PER_KNOT = 1.852
SECONDS_PER_DAY = 86_400
RTK_QUALITY = "4"
VALID_QUALITIES = frozenset("12345689")  # 0 is no fix, and 7 is manual input
# Speed and course from positions are differences over this interval.
BASELINE_S = 0.95
RTK_BASELINE_S = 0.35
MAX_BASELINE_S = 3.0
MIN_COURSE_DISTANCE_M = 0.1
# With 3 decimals of a minute, a step is 1.85 m, and driving would read as a standstill.
MIN_MINUTE_DECIMALS = 4
SPEED_SENTENCE_TIMEOUT_S = 2.5  # without RMC, VTG or PANDA, before GGA alone gives the speed
_SENTENCE = re.compile(rb"\$[^$*\r\n]+\*[0-9A-Fa-f]{2}")
_TIME_OF_DAY = re.compile(r"(\d\d)(\d\d)(\d\d(?:\.\d*)?)")
_AGOPENGPS_TYPES = ("ANDA", "AOGI")  # pynmeagps takes the leading P as the talker
_AGOPENGPS_KNOTS_INDEX = 10


@dataclass(frozen=True)
class _Position:
    lat: float
    lon: float
    is_rtk: bool
    minute_decimals: int


def read_nmea_fixes(lines: Iterable[bytes]) -> Iterator[Fix]:
    """Yield the fixes in `lines`, skipping noise and sentences with a wrong checksum."""
    return filter(None, map(NmeaDecoder().decode_sentence, parse_sentences(lines)))


def parse_sentences(lines: Iterable[bytes]) -> Iterator[Any]:
    """Yield each valid sentence in `lines` as a pynmeagps message."""
    for line in lines:
        for text in _SENTENCE.findall(line):
            try:
                sentence = NMEAReader.parse(text)
            except (NMEAMessageError, NMEAParseError, NMEATypeError, ValueError, IndexError):
                continue
            if sentence is not None:
                yield sentence


class NmeaDecoder:
    """Takes the speed from RMC, else from VTG or PANDA, else from successive GGA positions."""

    def __init__(self) -> None:
        self._has_rmc = False
        self._position: _Position | None = None
        self._history: deque[tuple[float, _Position]] = deque(maxlen=256)  # elapsed_s, position
        self.elapsed_s = 0.0  # since the first timestamp, by the receiver's clock
        self._time_of_day_s: float | None = None
        self._speed_sentence_s = -math.inf

    def decode_sentence(self, sentence: Any) -> Fix | None:
        """Return the fix that a pynmeagps `sentence` completes, if any."""
        fix = self._decode_fix(sentence)
        # RMC has a mode for RTK only from NMEA 4.1, so the last GGA's quality counts too.
        is_rtk = getattr(sentence, "posMode", "") == "R" or (
            self._position and self._position.is_rtk
        )
        return replace(fix, is_rtk=True) if fix and is_rtk else fix

    def _advance_clock(self, time_text: str) -> bool:
        """Set `elapsed_s` from a time of day. Return False if `time_text` is not one."""
        if not (clock := _TIME_OF_DAY.fullmatch(time_text)):
            return False
        time_of_day_s = 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
        if self._time_of_day_s is not None:
            half_day_s = SECONDS_PER_DAY / 2
            step_s = time_of_day_s - self._time_of_day_s
            self.elapsed_s += (step_s + half_day_s) % SECONDS_PER_DAY - half_day_s
        self._time_of_day_s = time_of_day_s
        return True

    def _decode_fix(self, sentence: Any) -> Fix | None:
        if sentence.msgID == "GGA":
            velocity_fix = self._update_position(sentence.payload)
            has_speed = self.elapsed_s - self._speed_sentence_s <= SPEED_SENTENCE_TIMEOUT_S
            return None if has_speed else velocity_fix
        if sentence.msgID == "RMC":
            self._has_rmc = True
            self._advance_clock(next(iter(sentence.payload), ""))
            fix = _decode_rmc(sentence)
        elif sentence.msgID == "VTG":
            fix = None if self._has_rmc else self._decode_vtg(sentence)
        elif sentence.talker == "P" and sentence.msgID in _AGOPENGPS_TYPES:
            fix = None if self._has_rmc else self._decode_agopengps(sentence.payload)
        else:
            return None
        self._speed_sentence_s = self.elapsed_s
        return fix

    def _decode_vtg(self, sentence: Any) -> Fix | None:
        kmh = _get_number(sentence, "sogk")
        if kmh is None or not _has_valid_mode(sentence):
            return None
        fix = Fix(kmh, _get_number(sentence, "cogt"))
        position = self._position
        return replace(fix, lat=position.lat, lon=position.lon) if position else fix

    def _decode_agopengps(self, fields: list[str]) -> Fix | None:
        """The heading field is unused: it is an IMU's yaw, whose zero and scale vary."""
        velocity_fix = self._update_position(fields)
        try:
            knots = float(fields[_AGOPENGPS_KNOTS_INDEX])
        except (IndexError, ValueError):  # empty when the receiver sends the board no VTG
            return velocity_fix
        if self._position is None or not 0 <= knots < math.inf:
            return None
        course_deg = velocity_fix.heading_deg if velocity_fix else None
        return Fix(knots * KMH_PER_KNOT, course_deg, self._position.lat, self._position.lon)

    def _update_position(self, fields: list[str]) -> Fix | None:
        """Store the position in `fields`, and derive a fix from the distance to an earlier one."""
        self._position = position = _parse_position(fields)
        has_time = self._advance_clock(next(iter(fields), ""))
        if position is None or not has_time or position.minute_decimals < MIN_MINUTE_DECIMALS:
            return None
        if self._history and self._history[-1][0] == self.elapsed_s:  # from a second talker
            return None
        self._history.append((self.elapsed_s, position))
        for earlier_s, earlier in reversed(self._history):
            interval_s = self.elapsed_s - earlier_s
            baseline_s = RTK_BASELINE_S if position.is_rtk and earlier.is_rtk else BASELINE_S
            if baseline_s <= interval_s <= MAX_BASELINE_S:
                return _derive_fix(earlier, position, interval_s)
        return None


def _derive_fix(earlier: _Position, position: _Position, interval_s: float) -> Fix:
    east_m, north_m = TangentPlane(earlier.lat, earlier.lon).to_metres(position.lat, position.lon)
    distance_m = math.hypot(east_m, north_m)
    course_deg = math.degrees(math.atan2(east_m, north_m)) % 360
    return Fix(
        3.6 * distance_m / interval_s,
        course_deg if distance_m >= MIN_COURSE_DISTANCE_M else None,
        position.lat,
        position.lon,
    )


def _decode_rmc(sentence: Any) -> Fix | None:
    knots = _get_number(sentence, "spd")
    if knots is None or getattr(sentence, "status", None) != "A" or not _has_valid_mode(sentence):
        return None
    course_deg, lat, lon = (_get_number(sentence, key) for key in ("cog", "lat", "lon"))
    return Fix(knots * KMH_PER_KNOT, course_deg, lat, lon)


def _parse_position(fields: list[str]) -> _Position | None:
    """Parse the six leading fields that GGA and PANDA share. None if there is no fix."""
    if len(fields) < 6:
        return None
    lat_text, north_south, lon_text, east_west, quality = fields[1:6]
    lat = dmm2ddd(lat_text)
    lon = dmm2ddd(lon_text)
    if quality not in VALID_QUALITIES or isinstance(lat, str) or isinstance(lon, str):
        return None
    if not (lat <= 90 and lon <= 180 and north_south in ("N", "S") and east_west in ("E", "W")):
        return None
    minute_decimals = len(lat_text.partition(".")[2])
    return _Position(
        lat=-lat if north_south == "S" else lat,
        lon=-lon if east_west == "W" else lon,
        is_rtk=quality == RTK_QUALITY and minute_decimals > MIN_MINUTE_DECIMALS,
        minute_decimals=minute_decimals,
    )


def _has_valid_mode(sentence: object) -> bool:
    return getattr(sentence, "posMode", "A") not in ("N", "M")  # no fix, or manual input


def _get_number(sentence: object, field: str) -> float | None:
    value = getattr(sentence, field, None)  # an empty field is ""
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
