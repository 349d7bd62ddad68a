"""Bring up the SocketCAN interface that a config names. edge-can.service runs this module."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from edge.config import Speed, read_config
from edge.errors import EdgeError

NETWORK_DIRECTORY = Path("/sys/class/net")
IFF_UP = 0x1


def enable_can_interface(speed: Speed, bitrate: int) -> None:
    """Do nothing unless `speed` comes from a SocketCAN interface that is down.

    The interface only listens, so that a wrong `bitrate` cannot disturb the tractor's bus.
    """
    if speed.source != "can" or speed.can_interface != "socketcan":
        return
    flags_path = NETWORK_DIRECTORY / speed.effective_address / "flags"
    if not flags_path.exists():
        raise EdgeError(f"there is no network interface {speed.effective_address}")
    if not int(flags_path.read_text(), 16) & IFF_UP:
        settings = ["type", "can", "bitrate", str(bitrate), "listen-only", "on"]
        subprocess.run(
            ["ip", "link", "set", "dev", speed.effective_address, "up", *settings], check=True
        )


if __name__ == "__main__":
    try:
        enable_can_interface(
            read_config(Path(sys.argv[1])).speed, int(os.environ["EDGE_CAN_BITRATE"])
        )
    except (EdgeError, subprocess.CalledProcessError) as error:
        sys.exit(f"edge: {error}")
