"""Config tables of the machine: speed source, valves, sections and control margins."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from edge.config.constants import GAP_COVER
from edge.config.field_types import ANY_CASE, Name, get_config_directory
from edge.files.toml import StrictModel


class Speed(StrictModel):
    """The source of speed and position."""

    source: Annotated[Literal["fixed", "nmea", "gpsd", "can", "mqtt"], ANY_CASE] = Field(
        description="`nmea` reads RMC, VTG, GGA, PANDA and PAOGI sentences. `mqtt` reads the "
        "topic `in/speed`."
    )
    address: str | None = Field(
        None,
        description="A serial port, `tcp://HOST:PORT`, an NMEA file or a CAN channel. By default "
        "`tcp://127.0.0.1:2947` for `gpsd`, and `can0` for `can`.",
    )
    baud: int = Field(9600, gt=0, description="The serial port's baud rate.")
    can_interface: str = Field("socketcan", description="An interface name of python-can.")
    can_signal: Literal["wheel", "ground", "j1939"] = Field(
        "wheel",
        description="ISOBUS wheel speed (PGN 65096), ISOBUS ground speed (65097) or J1939 vehicle "
        "speed (65265).",
    )
    kmh: float = Field(
        5.4,
        ge=0,
        le=40,
        description="The working speed, assumed until the first reading. Required if `source` is "
        "`fixed`.",
    )
    antenna_ahead_of_nozzles_m: float = Field(
        0.0,
        ge=-30,
        le=30,
        description="Negative if the antenna is behind the nozzles. Used for maps and field "
        "boundaries.",
    )
    max_kmh: float = Field(
        7.5,
        gt=0,
        le=40,
        description="The highest spraying speed. 10% more raises a `too_fast` alert.",
    )

    @field_validator("address")
    @classmethod
    def _resolve_file(cls, address: str | None, info: ValidationInfo) -> str | None:
        if address is None or info.data.get("source") != "nmea":
            return address
        path = get_config_directory(info) / Path(address).expanduser()
        return str(path) if path.is_file() else address

    @model_validator(mode="after")
    def _check_source_keys(self) -> Speed:
        if self.source == "fixed" and "kmh" not in self.model_fields_set:
            raise ValueError('source = "fixed" needs kmh')
        if self.source == "nmea" and self.address is None:
            raise ValueError('source = "nmea" needs address, a serial port or tcp://HOST:PORT')
        return self

    @cached_property
    def is_recording(self) -> bool:
        """Whether the fixes come from a regular file, as against a device or a socket."""
        return self.source == "nmea" and Path(self.effective_address).is_file()

    @property
    def effective_address(self) -> str:
        return self.address or ("can0" if self.source == "can" else "tcp://127.0.0.1:2947")

    @property
    def top_kmh(self) -> float:
        return self.kmh if self.source == "fixed" else self.max_kmh


class Machine(StrictModel):
    """The sprayer's valves and tank."""

    kind: Annotated[Literal["pwm", "regulator"], ANY_CASE] = Field(
        "pwm",
        description="`pwm` has a rate for each section. `regulator` has one rate, and on/off "
        "sections.",
    )
    regulator_lag_s: float = Field(
        1.5, ge=0, le=10, description="The time that a regulator takes to reach a new rate."
    )
    min_duty: float = Field(
        0.2, ge=0, lt=1, description="The lowest duty cycle at which the PWM nozzles spray evenly."
    )
    tank_l: float | None = Field(
        None,
        gt=0,
        le=100_000,
        description="The tank's capacity. With it, the cab page shows the remaining volume.",
    )


class Control(StrictModel):
    """Margins and thresholds. Margins are rounded up to whole cells of 10 cm."""

    gap_margin_m: float | None = Field(
        None,
        ge=0.2,
        le=5,
        description="The length sprayed beyond foliage. By default 5% of `ahead_of_nozzles_m` "
        "plus 60 ms at the highest speed, and at least 0.2.",
    )
    disease_margin_m: float = Field(
        0.3, ge=0, le=5, description="The length at the raised rate before and after disease."
    )
    min_dwell_s: float = Field(
        0.2, ge=0, le=5, description="The time before a rate may fall again."
    )
    gap_cover: float = Field(
        GAP_COVER,
        gt=0,
        le=0.5,
        description="A band with less foliage cover than this fraction may be a gap.",
    )
    disease_pct: float | None = Field(
        None,
        gt=0,
        le=100,
        description="The severity from which the rate rises. By default the bundle's value at "
        "start-up.",
    )
    max_rate_pct: float | None = Field(
        None,
        gt=0,
        le=100,
        description="The severity at which the rate reaches `max_l_ha`. By default the bundle's "
        "value at start-up.",
    )


class Section(StrictModel):
    """A group of nozzles with one set point. Give either `share` or `width_m`."""

    name: Name = Field(description="Used in commands and on the cab page.")
    camera: str | None = Field(
        None,
        description="The name of its camera. A section with no camera always gets the base rate.",
    )
    band: tuple[float, float] = Field(
        (0.0, 1.0),
        description="Its part of the frame, across the direction of travel; 0 is the top or left. "
        "Bands may not overlap.",
    )
    share: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The fraction of `row_spacing_m` that it serves. All shares sum to at most 1.",
    )
    width_m: float | None = Field(
        None, gt=0, le=50, description="The width that it serves on a boom."
    )
    lag_s: float = Field(0.05, ge=0, le=10, description="The time from a command to the spray.")
    offset_m: float | None = Field(
        None,
        ge=-50,
        le=50,
        description="From the antenna to what it sprays, positive to the right. By default half "
        "the row spacing on its camera's side; a boom's sections lie left to right.",
    )
    nozzle_l_min: float | None = Field(
        None,
        gt=0,
        description="The flow of all its nozzles when fully open. With it, commands carry `duty`, "
        "and an unreachable rate raises a `nozzle_limit` alert.",
    )

    @model_validator(mode="after")
    def _check_geometry(self) -> Section:
        if not 0 <= self.band[0] < self.band[1] <= 1:
            raise ValueError(f"band {list(self.band)} must rise, from 0 to 1 at most")
        if (self.share is None) == (self.width_m is None):
            raise ValueError("give one of share and width_m")
        return self
