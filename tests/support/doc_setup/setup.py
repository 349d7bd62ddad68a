import re
from pathlib import Path

import tomlkit

from edge.daemon.broker_process import find_free_port

PAGE = Path(__file__).parents[3] / "docs/setup.md"


def write_drive_video(directory, row):
    row.write_video(directory / "drive.avi", speed_m_s=1.5, fps=6)
    (directory / "drive.avi").rename(directory / "drive.mp4")


def assign_free_ports(config_path):
    config = tomlkit.parse(config_path.read_text())
    config["mqtt"]["embedded_port"] = find_free_port()
    config["web"] = {"port": 0}
    config_path.write_text(tomlkit.dumps(config))


def prepare_command(command, directory, row):
    config_path = directory / "sprayer.toml"
    if command.startswith("init"):
        write_drive_video(directory, row)
    if command == "run":
        if (directory / "logs").exists():  # the second run follows the step that adds rates
            rates = re.search(r"(?s)```toml\n(.*?)```", PAGE.read_text())[1]
            config_path.write_text(f"{config_path.read_text()}\n{rates}")
        assign_free_ports(config_path)
