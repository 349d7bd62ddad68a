"""The connection to a GNSS receiver or to gpsd, and the fixes that each sends."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing

import serial
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from edge.config import Speed
from edge.position.nmea import read_nmea_fixes
from edge.position.track import Fix

__all__ = ["iter_lines", "read_gpsd_fixes", "read_nmea_fixes"]

MAX_LINE_BYTES = 8192
READ_TIMEOUT_S = 3.0
GPSD_RTK_FIXED = 3


class _GpsdReport(BaseModel):
    """gpsd's TPV object."""

    model_config = ConfigDict(allow_inf_nan=False)
    mode: int = Field(ge=2)  # 0 and 1 are no fix
    speed: float = Field(ge=0)  # m/s
    track: float | None = None
    lat: float | None = None
    lon: float | None = None
    status: int = 1


def read_gpsd_fixes(lines: Iterable[bytes]) -> Iterator[Fix]:
    """Yield the fix of each TPV report in `lines`, skipping all other lines."""
    for line in lines:
        try:
            report = _GpsdReport.model_validate_json(line)
        except ValidationError:
            continue
        yield Fix(
            3.6 * report.speed,
            report.track,
            report.lat,
            report.lon,
            report.status == GPSD_RTK_FIXED,
        )


def iter_lines(speed: Speed) -> Iterator[bytes]:
    """Yield lines ending in CR, LF or both from a serial port or `tcp://HOST:PORT`.

    Raise OSError when the connection is lost, or after READ_TIMEOUT_S without data.
    """
    url = speed.effective_address.replace("tcp://", "socket://", 1)
    with closing(serial.serial_for_url(url, speed.baud, timeout=READ_TIMEOUT_S)) as port:
        if speed.source == "gpsd":
            port.write(b'?WATCH={"enable":true,"json":true}\n')
        pending = b""
        while chunk := port.read(port.in_waiting or 1):
            *lines, pending = (pending + chunk.replace(b"\r", b"\n")).split(b"\n")
            pending = pending[-MAX_LINE_BYTES:]
            yield from filter(None, lines)
    raise TimeoutError(f"no data for {READ_TIMEOUT_S:g} s")
