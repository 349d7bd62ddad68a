"""Plays a recorded NMEA file at the pace of its own timestamps, for a dry run."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from pathlib import Path

from edge.position.nmea import NmeaDecoder, parse_sentences
from edge.position.track import Fix


def play_nmea_file(path: Path, stop: threading.Event) -> Iterator[Fix]:
    """Yield each fix when it is due, counting from the first timestamp, then wait for `stop`."""
    start_s = time.monotonic()
    decoder = NmeaDecoder()
    fix_count = 0
    with path.open("rb") as file:
        for sentence in parse_sentences(file):
            if fix := decoder.decode_sentence(sentence):
                if stop.wait(start_s + decoder.elapsed_s - time.monotonic()):
                    return
                fix_count += 1
                yield fix
    if not fix_count:
        raise OSError("the file holds no RMC, VTG, GGA or PANDA sentence with a fix")
    stop.wait()
