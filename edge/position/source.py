"""Read the configured speed source on a thread, and reconnect indefinitely."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from edge.config import Speed
from edge.position.track import Fix, FixFilter

RETRY_S = 0.5
log = logging.getLogger(__name__)


class SpeedSource:
    """Does nothing for a fixed speed, or for one that comes over MQTT.

    Args:
        start: If given, an NMEA file plays only once this is set, to keep step with a video.
    """

    def __init__(self, speed: Speed, start: threading.Event | None = None) -> None:
        self._start = start
        self._speed = speed
        self._fixes: deque[tuple[float, Fix]] = deque(maxlen=16)
        self._stop = threading.Event()
        self.last_error: str | None = None
        if speed.source not in ("fixed", "mqtt"):
            threading.Thread(target=self._run_reader, daemon=True).start()

    def drain_fixes(self) -> list[tuple[float, Fix]]:
        """Return the new fixes as pairs of monotonic arrival time and fix."""
        return [self._fixes.popleft() for _ in range(len(self._fixes))]

    def close(self) -> None:
        self._stop.set()

    def _run_reader(self) -> None:
        fix_filter = FixFilter()
        while not self._stop.is_set():
            try:
                for raw_fix in self._open_source():
                    at_s = time.monotonic()
                    self.last_error = None
                    is_signed = self._speed.source == "can"
                    if fix := raw_fix if is_signed else fix_filter.filter_fix(at_s, raw_fix):
                        self._fixes.append((at_s, fix))
                    if self._stop.is_set():
                        return
            except Exception as error:  # whatever a driver raises, speed must come back
                if str(error) != self.last_error:
                    log.warning(
                        "Speed from %s: %s. Trying again.", self._speed.effective_address, error
                    )
                self.last_error = str(error)
                self._stop.wait(RETRY_S)

    def _open_source(self) -> Iterator[Fix]:
        # Imported late, so that only the source in use takes time and memory.
        if self._speed.source == "can":
            from edge.position.canbus import read_can_fixes

            return read_can_fixes(self._speed)
        if self._speed.is_recording:
            from edge.position.nmea_file import play_nmea_file

            if self._start:
                self._start.wait()
            return play_nmea_file(Path(self._speed.effective_address), self._stop)
        from edge.position import gnss

        parse = gnss.read_nmea_fixes if self._speed.source == "nmea" else gnss.read_gpsd_fixes
        return parse(gnss.iter_lines(self._speed))
