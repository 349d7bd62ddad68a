"""The UDP messages of the AgOpenGPS rate controller's modules (SK21/AOG_RC).

PGN 32500 sets the flow and PGN 32501 the section relays. Numbers are little-endian, and the last
byte is the sum of the others.
"""

from __future__ import annotations

import logging
import socket
from dataclasses import dataclass
from typing import Literal

from edge.errors import EdgeError
from edge.feed.receiver import SprayerState

PORT = 28888
RELAY_COUNT = 16
RATE_PGN = 32500
RELAY_PGN = 32501
MASTER_ON = 16
AUTO_ON = 64
NO_MASTER_VALVE = 255  # 0 to 15 would make that relay the flow master valve
Valve = Literal["standard", "combo_close", "motor"]
_CONTROL_TYPES = {"standard": 0, "combo_close": 1, "motor": 2}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RateModule:
    host: str
    pulses_per_l: float  # the flow meter's calibration
    port: int = PORT
    module: int = 0
    sensor: int = 0
    valve: Valve = "standard"

    def encode_datagrams(self, spraying: SprayerState) -> list[bytes]:
        """Encode the rate and relay messages. Sections take the relays in the config's order.

        The relay message is sent in both of its layouts: current firmware drops one of under 11
        bytes, and older firmware reads the tenth byte as the checksum.
        """
        if len(spraying.sections) > RELAY_COUNT:
            raise EdgeError(f"a rate module has {RELAY_COUNT} relays, not {len(spraying.sections)}")
        open_sections = {
            index: section
            for index, section in enumerate(spraying.sections)
            if section.on and spraying.master
        }
        if len({section.rate_l_ha for section in open_sections.values()}) > 1:
            raise EdgeError('a rate module has one rate for all: set machine.kind = "regulator"')
        flow_l_min = sum(section.flow_l_min for section in open_sections.values())
        flags = _CONTROL_TYPES[self.valve] << 1 | AUTO_ON | (MASTER_ON if spraying.master else 0)
        rate_body = (
            bytes([self.module << 4 | self.sensor])
            + _encode_thousandths(flow_l_min)
            + _encode_thousandths(self.pulses_per_l)
            + bytes([flags, 0, 0, 0])
        )
        relay_bits = sum(1 << index for index in open_sections)
        # The last four bytes list the power relays and the inverted relays: none.
        relay_body = bytes([self.module << 4]) + relay_bits.to_bytes(2, "little") + bytes(4)
        return [
            _encode_message(RATE_PGN, rate_body),
            _encode_message(RELAY_PGN, relay_body + bytes([NO_MASTER_VALVE])),
            _encode_message(RELAY_PGN, relay_body),
        ]


class AgOpenGps:
    """An output for `Sprayer`. The module shuts off after 4 s without a message."""

    def __init__(self, module: RateModule) -> None:
        self._module = module
        self._is_failing = False
        try:
            self._address = (socket.gethostbyname(module.host), module.port)
        except OSError as error:
            raise EdgeError(f"rate module {module.host}: {error.strerror}") from error

    def __call__(self, spraying: SprayerState) -> None:
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
                for datagram in self._module.encode_datagrams(spraying):
                    udp.sendto(datagram, self._address)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.warning("Cannot send to the rate module: %s. Retrying.", error.strerror)
            self._is_failing = True


def _encode_thousandths(value: float) -> bytes:
    if not 0 <= 1000 * value < 2**24 - 1:
        raise EdgeError(f"{value:g} is outside a rate module's range of 0 to 16777")
    return round(1000 * value).to_bytes(3, "little")


def _encode_message(pgn: int, body: bytes) -> bytes:
    message = pgn.to_bytes(2, "little") + body
    return message + bytes([sum(message) % 256])
