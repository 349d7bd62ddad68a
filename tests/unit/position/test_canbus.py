import itertools

import can
import pytest

from edge.config import Speed
from edge.position import canbus
from edge.position.canbus import decode_speed_kmh, read_can_fixes

WHEEL_SPEED_ID = 0x0CFE48F0


@pytest.mark.parametrize(
    ("signal", "data", "expected_kmh"),
    [
        ("wheel", "dc05 00000000 ff fd", 5.4),
        ("ground", "dc05 00000000 ff fc", -5.4),
        ("wheel", "dc05 00000000 ff ff", 5.4),
        ("wheel", "ffff 00000000 ff fd", None),
        ("wheel", "dc05", None),
        ("j1939", "ff 8005 ffffffffff", 5.5),
    ],
)
def test_speed_is_decoded(signal, data, expected_kmh):
    assert decode_speed_kmh(signal, bytes.fromhex(data)) == pytest.approx(expected_kmh)


def open_bus(monkeypatch, messages):
    """Stand in for SocketCAN, whose kernel filter passes error frames."""

    class KernelFilteredBus(can.BusABC):
        def __init__(self, channel):
            super().__init__(channel)

        def _recv_internal(self, timeout):
            return next(messages, None), True

        def send(self, message, timeout=None):
            raise AssertionError("edge must not transmit")

    monkeypatch.setattr(can, "Bus", lambda channel, *_, **__: KernelFilteredBus(channel))
    monkeypatch.setattr(canbus, "READ_TIMEOUT_S", 0.2)
    return read_can_fixes(Speed(source="can"))


def create_error_frame(data):
    return can.Message(arbitration_id=4, is_error_frame=True, data=bytes.fromhex(data))


def test_error_frames_are_not_decoded(monkeypatch):
    errors = [create_error_frame(f"{data}000000000000") for data in ("0000", "0004", "0010")]
    speed = can.Message(arbitration_id=WHEEL_SPEED_ID, data=bytes.fromhex("dc0500000000fffd"))
    assert next(open_bus(monkeypatch, iter([*errors, speed]))).kmh == pytest.approx(5.4)


def test_bus_with_only_error_frames_times_out(monkeypatch):
    fixes = open_bus(monkeypatch, itertools.repeat(create_error_frame("00" * 8)))
    with pytest.raises(TimeoutError, match="only error frames"):
        next(fixes)
