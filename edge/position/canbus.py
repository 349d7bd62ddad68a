"""Speed from an ISOBUS (ISO 11783-7) or J1939 bus. edge only listens."""

from __future__ import annotations

import time
from collections.abc import Iterator

import can

from edge.config import Speed
from edge.position.track import Fix

PGNS = {"wheel": 0xFE48, "ground": 0xFE49, "j1939": 0xFEF1}
MAX_VALID_VALUE = 0xFAFF  # higher values mean "error" and "not available"
READ_TIMEOUT_S = 3.0


def read_can_fixes(speed: Speed) -> Iterator[Fix]:
    """Yield each speed on the bus. Raise OSError after READ_TIMEOUT_S without a speed frame."""
    filters: can.typechecking.CanFilters = [
        {"can_id": PGNS[speed.can_signal] << 8, "can_mask": 0x3FFFF << 8, "extended": True}
    ]
    error_frame_count = 0
    try:
        with can.Bus(speed.effective_address, speed.can_interface, can_filters=filters) as bus:
            deadline_s = time.monotonic() + READ_TIMEOUT_S
            while (timeout_s := deadline_s - time.monotonic()) > 0:
                if (message := bus.recv(timeout_s)) is None:
                    break
                # SocketCAN delivers error frames whatever the ID filter. They carry 8 data bytes.
                if message.is_error_frame:
                    error_frame_count += 1
                    continue
                error_frame_count = 0
                deadline_s = time.monotonic() + READ_TIMEOUT_S
                kmh = decode_speed_kmh(speed.can_signal, bytes(message.data))
                if kmh is not None:
                    yield Fix(kmh)
    except can.CanError as error:
        raise OSError(str(error)) from error
    advice = ", only error frames: check the bit rate and termination" if error_frame_count else ""
    raise TimeoutError(f"no {speed.can_signal} speed for {READ_TIMEOUT_S:g} s{advice}")


def decode_speed_kmh(signal: str, data: bytes) -> float | None:
    """Decode the `data` of a `signal` frame. Negative is reverse; None is not available."""
    value = int.from_bytes(data[1:3] if signal == "j1939" else data[:2], "little")
    if len(data) != 8 or value > MAX_VALID_VALUE:
        return None
    if signal == "j1939":  # in 1/256 km/h, with no direction
        return value / 256
    is_reversing = data[7] & 0b11 == 0
    return value * 0.0036 * (-1 if is_reversing else 1)  # from mm/s
