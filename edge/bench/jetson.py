"""Read a Jetson's power mode and power draw. On other machines both are None."""

from __future__ import annotations

import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

HWMON_DIRECTORY = Path("/sys/class/hwmon")
# The first set whose rails are all present sums to the total power.
TOTAL_POWER_RAILS = (
    ("VDD_IN",),  # Orin NX and Orin Nano
    ("VIN",),  # Thor, where the carrier board has an INA238
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),  # Thor's module
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
)


def read_power_mode() -> str | None:
    if shutil.which("nvpmodel") is None:
        return None
    result = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, check=False)
    match = re.search(r"NV Power Mode: *(.+)", result.stdout)
    return match[1].strip() if match else None


def read_power_w() -> float | None:
    """Return the total power, or None if the rails are not those of a known board."""
    power_w_by_rail = _read_rails()
    for rails in TOTAL_POWER_RAILS:
        if all(rail in power_w_by_rail for rail in rails):
            return round(sum(power_w_by_rail[rail] for rail in rails), 2)
    return None


def _read_rails() -> dict[str, float]:
    power_w_by_rail = {}
    for label_path in HWMON_DIRECTORY.glob("*/in?_label"):  # an INA3221's channels
        channel = label_path.name[2]
        with suppress(OSError, ValueError):  # not every channel measures a current
            voltage_mv = int(label_path.with_name(f"in{channel}_input").read_text())
            current_ma = int(label_path.with_name(f"curr{channel}_input").read_text())
            power_w_by_rail[label_path.read_text().strip()] = voltage_mv * current_ma / 1e6
    for label_path in HWMON_DIRECTORY.glob("*/label"):  # an INA238 has one channel
        with suppress(OSError, ValueError):
            power_uw = int(label_path.with_name("power1_input").read_text())
            power_w_by_rail[label_path.read_text().strip()] = power_uw / 1e6
    return power_w_by_rail
