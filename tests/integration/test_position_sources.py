import os
import socket
import threading
import time
from contextlib import closing

import can
import pytest
from support.position_cases import format_rmc_sentence
from support.processes import is_listening, require_program, start_process, wait_until

from edge.config import Speed
from edge.daemon.broker_process import find_free_port
from edge.position.source import SpeedSource
from edge.position.track import Fix, FixFilter


def filter_fixes(*fixes):
    fix_filter = FixFilter()
    return [fix_filter.filter_fix(0.5 * index, fix) for index, fix in enumerate(fixes)]


def test_course_flip_is_reversing_and_headland_turn_is_not():
    fixes = filter_fixes(
        *(Fix(*pair) for pair in [(4, 90), (0.2, 300), (2, 271), (0.1, 10), (3, 88)])
    )
    assert [fix.kmh for fix in fixes] == [4, 0.2, -2, 0.1, 3]
    assert all(
        fix.kmh == 4 for fix in filter_fixes(*(Fix(4, degrees) for degrees in range(0, 200, 20)))
    )
    assert filter_fixes(Fix(3, 270), *[Fix(5, 90)] * 30)[-1].kmh == 5


def test_speed_or_position_jump_is_dropped_unless_it_persists():
    origin = Fix(5, 90, 46.5, 6.5)
    distant = Fix(5, 90, 46.501, 6.5)
    assert filter_fixes(origin, Fix(30, 90), origin) == [origin, None, origin]
    assert [fix.lat for fix in filter_fixes(origin, *[distant] * 7)] == [46.5, *[None] * 6, 46.501]


def read_first_kmh(send, **speed):
    with closing(SpeedSource(Speed(**speed))) as source:
        return wait_until(lambda: send() or time.sleep(0.05) or source.drain_fixes())[0][1].kmh


def test_only_the_chosen_can_signal_is_read():
    with can.Bus("tractor", "virtual") as bus:

        def send():
            for identifier, data in ((0x0CFE48F0, "e803"), (0x0CFE49F0, "dc05")):
                bus.send(
                    can.Message(
                        arbitration_id=identifier, data=bytes.fromhex(data + "00" * 5 + "01")
                    )
                )

        speed = {"address": "tractor", "can_interface": "virtual", "can_signal": "ground"}
        assert read_first_kmh(send, source="can", **speed) == pytest.approx(5.4)


@pytest.mark.parametrize("ending", [b"\r\n", b" \r"])
def test_nmea_over_tcp_retries_until_the_server_listens(ending):
    port = find_free_port()

    def serve_sentences():
        time.sleep(0.7)
        with socket.create_server(("127.0.0.1", port)) as server, server.accept()[0] as client:
            time.sleep(0.3)  # pyserial discards what arrives while it opens the port
            client.sendall(format_rmc_sentence(5.4).rstrip() + ending)
            client.recv(1)

    threading.Thread(target=serve_sentences, daemon=True).start()
    speed_kmh = read_first_kmh(lambda: None, source="nmea", address=f"tcp://127.0.0.1:{port}")
    assert speed_kmh == pytest.approx(5.4, abs=0.01)


def test_speed_is_read_from_gpsd(tmp_path):
    port = find_free_port()
    gpsd = require_program("gpsd")
    (tmp_path / "drive.nmea").write_bytes(
        b"".join(format_rmc_sentence(5.4, second) for second in range(100))
    )
    command = [
        "/usr/bin/python3",
        require_program("gpsfake"),
        "-q",
        "-n",
        "-1",
        "-c",
        0.1,
        "-P",
        port,
        "drive.nmea",
    ]
    environment = os.environ | {"GPSD_HOME": gpsd.removesuffix("/gpsd")}
    with start_process(command, cwd=tmp_path, env=environment):
        wait_until(lambda: is_listening(port))
        speed_kmh = read_first_kmh(lambda: None, source="gpsd", address=f"tcp://127.0.0.1:{port}")
    assert speed_kmh == pytest.approx(5.4, abs=0.01)
