import os
import subprocess
from pathlib import Path

import pytest
from support.processes import require_program

from edge.config import Speed
from edge.daemon import can_link
from edge.errors import EdgeError

SYSTEMD_DIRECTORY = Path(__file__).parents[3] / "systemd"


@pytest.fixture
def install_program(tmp_path, monkeypatch):
    """Return a function that puts a shell script first on PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install_script(name, body='printf "%s\\n" "$@"'):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    return install_script


def test_can_unit_is_valid(tmp_path):
    unit = (SYSTEMD_DIRECTORY / "edge-can.service").read_text()
    unit_path = tmp_path / "edge-can.service"
    unit_path.write_text(unit.replace("/opt/edge/bin/python", "/bin/true"))
    command = [require_program("systemd-analyze"), "verify", "--recursive-errors=no", unit_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_edge_service_runs_a_command_with_the_units_settings(install_program):
    drop_in = r"# override.conf\n[Service]\nEnvironment=A=b c\n"
    install_program("systemctl", f'cat "{SYSTEMD_DIRECTORY}/edge.service"; printf "{drop_in}"')
    install_program("systemd-run")
    command = [SYSTEMD_DIRECTORY / "edge-service", "doctor", "--config", "a $b.toml"]
    arguments = subprocess.check_output(command, text=True).splitlines()
    properties = {
        argument.removeprefix("--property=")
        for argument in arguments
        if argument.startswith("--property=")
    }
    assert arguments[-5:] == ["--", "/opt/edge/bin/edge", "doctor", "--config", "a $$b.toml"]
    assert properties >= {
        "User=edge",
        "EnvironmentFile=-/etc/edge/secrets",
        "Environment=XDG_CACHE_HOME=/var/cache HOME=/var/lib/edge",
        "Environment=A=b c",
        "WorkingDirectory=/var/lib/edge",
        "ProtectHome=yes",
    }
    keys = {text.partition("=")[0] for text in properties}
    assert not keys & {"Type", "ExecStart", "Restart", "WatchdogSec", "After", "WantedBy"}


@pytest.mark.parametrize(
    ("speed", "flags", "expected"),
    [
        ({"source": "can"}, "0x80", "link set dev can0 up type can bitrate 250000 listen-only on"),
        ({"source": "can"}, "0x81", ""),
        ({"source": "can", "can_interface": "slcan"}, "0x80", ""),
        ({"source": "gpsd"}, "0x80", ""),
    ],
    ids=["down", "already_up", "not_socketcan", "not_can"],
)
def test_can_link_is_set_only_when_configured_and_down(
    install_program, tmp_path, monkeypatch, capfd, speed, flags, expected
):
    install_program("ip")
    (tmp_path / "can0").mkdir()
    (tmp_path / "can0/flags").write_text(f"{flags}\n")
    monkeypatch.setattr(can_link, "NETWORK_DIRECTORY", tmp_path)
    can_link.enable_can_interface(Speed(**speed), 250_000)
    assert capfd.readouterr().out.split() == expected.split()


def test_absent_can_interface_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(can_link, "NETWORK_DIRECTORY", tmp_path)
    with pytest.raises(EdgeError, match="no network interface can1"):
        can_link.enable_can_interface(Speed(source="can", address="can1"), 250_000)
