import socket

import pytest

from edge.control.commands import SetPoint
from edge.errors import EdgeError
from edge.feed.agopengps import AgOpenGps, RateModule
from edge.feed.receiver import SprayerState


def create_set_point(name, rate_l_ha=300, flow_l_min=1.5):
    return SetPoint(
        name=name, on=rate_l_ha > 0, rate_l_ha=rate_l_ha, flow_l_min=flow_l_min, reason="clean"
    )


def select_accepted(datagrams, pgn, length):
    """Filter as the firmware does: `length` bytes or more, with the checksum at `length` - 1."""
    return [
        data
        for data in datagrams
        if data[0] + 256 * data[1] == pgn
        and len(data) >= length
        and sum(data[: length - 1]) % 256 == data[length - 1]
    ]


def send_to_module(state):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as module:
        module.bind(("127.0.0.1", 0))
        module.settimeout(5)
        AgOpenGps(RateModule("127.0.0.1", 600, module.getsockname()[1], module=2))(state)
        return [list(module.recv(100)) for _ in range(3)]


SET_POINTS = [
    create_set_point("a", flow_l_min=40),
    create_set_point("b", 0, 0),
    create_set_point("c", flow_l_min=30.5),
]


def test_rate_message_holds_total_flow_and_meter_calibration():
    [message] = select_accepted(send_to_module(SprayerState("following", SET_POINTS)), 32500, 14)
    # 70500 is 0x011364 and 600000 is 0x0927C0; 80 is "master on" and "auto on".
    assert message == [244, 126, 0x20, 0x64, 0x13, 0x01, 0xC0, 0x27, 0x09, 80, 0, 0, 0, 74]


def test_current_firmware_accepts_relays_with_no_master_valve():
    [message] = select_accepted(send_to_module(SprayerState("following", SET_POINTS)), 32501, 11)
    assert message == [245, 126, 0x20, 0b101, 0, 0, 0, 0, 0, 255, 151]


@pytest.mark.parametrize("length", [10, 11])
def test_each_firmware_accepts_every_pattern_of_eight_relays(length):
    for pattern in range(256):
        set_points = [create_set_point(str(bit), 300 * (pattern >> bit & 1)) for bit in range(8)]
        datagrams = RateModule("127.0.0.1", 600).encode_datagrams(
            SprayerState("following", set_points)
        )
        accepted = select_accepted(datagrams, 32501, length)
        assert {data[3:9] for data in accepted} == {bytes([pattern, 0, 0, 0, 0, 0])}


def test_master_off_clears_flow_and_relays():
    rate, *relays = send_to_module(SprayerState("following", SET_POINTS, master=False))
    assert (rate[3:6], rate[9]) == ([0, 0, 0], 64)
    assert [message[3:5] for message in relays] == [[0, 0], [0, 0]]


def test_two_rates_at_once_are_rejected():
    state = SprayerState("following", [create_set_point("a"), create_set_point("b", 200)])
    with pytest.raises(EdgeError, match="regulator"):
        RateModule("127.0.0.1", 600).encode_datagrams(state)
