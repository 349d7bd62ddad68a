"""The whole config, and the checks that span its tables."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from edge.bundle.agronomy import RATE_THRESHOLDS_BY_TASK
from edge.bundle.manifest import STARTER_CROP_BY_TASK, CropName, Manifest
from edge.config.application import FieldFiles, Job, Product, Rates
from edge.config.cameras import Camera, is_live
from edge.config.constants import (
    CELL_M,
    DETECTION_TIME_S,
    FALLBACK_LATENCY_S,
    SPEED_TOLERANCE,
    count_cells,
)
from edge.config.field_types import BundlePath, ConfigPath, Name
from edge.config.machine import Control, Machine, Section, Speed
from edge.config.services import Inference, Log, Mqtt, Web
from edge.errors import EdgeError
from edge.files.toml import StrictModel, read_toml

JOB_OVERRIDE_KEYS = ("row_spacing_m", "rates", "product", "operator", "field")
RATE_THRESHOLD_KEYS = ("disease_pct", "max_rate_pct")


class Config(StrictModel):
    version: Literal[1] = Field(description="The version of the config format.")
    device: Name = Field(description="The machine's name, which is part of every MQTT topic.")
    crop: CropName = Field(
        description="Must match the bundle's crop. Any crop but `grape` and `tomato` needs "
        "`bundle`."
    )
    operator: str | None = Field(
        None, max_length=64, description="The operator's name, for the spray record."
    )
    row_spacing_m: float | None = Field(
        None, gt=0, le=20, description="Required if a section has a `share`."
    )
    max_gap_m: float = Field(
        5.0,
        ge=0.5,
        le=1000,
        description="A longer gap is sprayed, and raises a `no_foliage` alert.",
    )
    log_dir: ConfigPath = Field(
        Path("logs"),
        validate_default=True,
        description="The directory for field logs, and for the saved mode and job.",
    )
    bundle: BundlePath | None = Field(
        None,
        description="A path or a starter's name, watched for replacement. By default the bundle "
        "that `edge deploy` put beside the config, or else the crop's nano starter.",
    )
    bench_test: bool = Field(
        False, description="Allows commands with a simulated speed or a recorded video."
    )
    mqtt: Mqtt = Mqtt()
    speed: Speed
    rates: Rates | None = None
    product: Product = Product()
    field: FieldFiles | None = None
    machine: Machine = Machine()
    control: Control = Control()
    inference: Inference = Inference()
    web: Web = Web()
    log: Log = Log()
    jobs: list[Job] = Field([], max_length=200)
    cameras: list[Camera] = Field(min_length=1, max_length=4)
    sections: list[Section] = Field(min_length=1, max_length=64)

    @model_validator(mode="after")
    def _check_feasibility(self) -> Config:
        self._check_names()
        for name in (None, *(job.name for job in self.jobs)):
            try:
                self.apply_job(name)._check_machine()
            except ValueError as error:
                raise ValueError(f"job {name!r}: {error}" if name else str(error)) from None
        return self

    def _check_machine(self) -> None:
        self._check_widths()
        for camera in self.cameras:
            self._check_camera(camera)
        self._check_dose()
        if self.field and self.speed.source not in ("nmea", "gpsd"):
            raise ValueError(
                f'[field] needs positions: speed.source is "{self.speed.source}", '
                'and must be "nmea" or "gpsd"'
            )

    def get_job(self, name: str | None) -> Job | None:
        return next((job for job in self.jobs if job.name == name), None)

    def check_job(self, name: str | None) -> None:
        """Raise EdgeError if `name` is given, and no job has it."""
        if name is not None and not self.get_job(name):
            job_names = ", ".join(repr(job.name) for job in self.jobs) or "none"
            raise EdgeError(f"the config has no job {name!r}; its jobs: {job_names}")

    def apply_job(self, name: str | None) -> Config:
        job = self.get_job(name)
        overrides = {key: getattr(job, key, None) for key in JOB_OVERRIDE_KEYS}
        if self.field and job and job.field:
            overrides["field"] = self.field.merge_job_field(job.field)
        return self.model_copy(update={key: value for key, value in overrides.items() if value})

    def get_camera_sections(self, camera: Camera) -> list[Section]:
        return [section for section in self.sections if section.camera == camera.name]

    def get_served_width_m(self, section: Section) -> float:
        return section.width_m or (section.share or 0) * (self.row_spacing_m or 0)

    def compute_gap_margin_m(self, camera: Camera) -> float:
        """Return a margin that keeps foliage wet despite a speed error or a killed daemon."""
        required_m = (
            SPEED_TOLERANCE * camera.ahead_of_nozzles_m
            + FALLBACK_LATENCY_S * self.speed.top_kmh / 3.6
        )
        return count_cells(self.control.gap_margin_m or max(0.2, required_m)) * CELL_M

    def get_max_lag_s(self, sections: list[Section]) -> float:
        """Return the lag of the slowest valve that `sections` depend on."""
        regulator_s = self.machine.regulator_lag_s if self.machine.kind == "regulator" else 0.0
        return max([regulator_s, *(section.lag_s for section in sections)])

    def compute_max_kmh(self, camera: Camera, detection_time_s: float = DETECTION_TIME_S) -> float:
        """Return the highest speed at which a cell is confirmed before its command is due."""
        margin_m = max(self.compute_gap_margin_m(camera), self.control.disease_margin_m) + CELL_M
        lead_m = camera.ahead_of_nozzles_m + camera.view_length_m / 2 - margin_m
        wait_s = camera.delay_s + detection_time_s + self.control.min_dwell_s
        return (
            3.6 * max(lead_m, 0) / (wait_s + self.get_max_lag_s(self.get_camera_sections(camera)))
        )

    def get_treats(self, manifest: Manifest) -> list[str]:
        """Return the diseases that raise the rate."""
        return manifest.default_treats if self.product.treats is None else self.product.treats

    def apply_rate_thresholds(self, defaults: Mapping[str, float]) -> Config:
        """Return a copy whose unset RATE_THRESHOLD_KEYS take a bundle's values from `defaults`."""
        values = {key: getattr(self.control, key) or defaults[key] for key in RATE_THRESHOLD_KEYS}
        return self.model_copy(update={"control": self.control.model_copy(update=values)})

    @property
    def disease_pct(self) -> float:
        """The severity from which the rate rises."""
        return self.control.disease_pct or self.get_starter_thresholds()["disease_pct"]

    @property
    def max_rate_pct(self) -> float:
        """The severity at which the rate is highest."""
        return self.control.max_rate_pct or self.get_starter_thresholds()["max_rate_pct"]

    def get_starter_thresholds(self) -> Mapping[str, float]:
        """Return the defaults where no bundle is loaded: in the simulator, or for an old log."""
        is_classified = self.crop == STARTER_CROP_BY_TASK["classification"]
        return RATE_THRESHOLDS_BY_TASK["classification" if is_classified else "segmentation"]

    @property
    def observe_only_reason(self) -> str | None:
        """Why the daemon must not spray, or None. Simulated inputs never drive a machine."""
        is_live_by_camera = [is_live(camera.source) for camera in self.cameras]
        if self.rates is None:
            return "no job with rates is chosen" if self.jobs else "the config has no [rates]"
        if self.bench_test:
            return None
        if any(is_live_by_camera) and (self.speed.source == "fixed" or self.speed.is_recording):
            return "a live camera needs a measured speed, or bench_test = true"
        if not all(is_live_by_camera) and not self.mqtt.on_loopback:
            return "a recording commands only a broker on loopback, unless bench_test = true"
        return None

    def _check_names(self) -> None:
        cameras = [camera.name for camera in self.cameras]
        sections = [section.name for section in self.sections]
        jobs = [job.name for job in self.jobs]
        for kind, names in (("cameras", cameras), ("sections", sections), ("jobs", jobs)):
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two {kind} are named {repeated[0]!r}")
        for section in self.sections:
            if section.camera is not None and section.camera not in cameras:
                raise ValueError(
                    f"section {section.name!r} names the camera {section.camera!r}, "
                    f"but the cameras are {', '.join(cameras)}"
                )

    def _check_widths(self) -> None:
        shares = sum(section.share or 0 for section in self.sections)
        if shares and self.row_spacing_m is None:
            raise ValueError("sections with a share need row_spacing_m")
        if shares > 1 + 1e-9:
            raise ValueError(f"the sections' shares sum to {shares:g}, which is over 1")

    def _check_camera(self, camera: Camera) -> None:
        sections = self.get_camera_sections(camera)
        for first, second in combinations(sections, 2):
            if max(first.band[0], second.band[0]) < min(first.band[1], second.band[1]):
                raise ValueError(
                    f"the bands of {first.name!r} {list(first.band)} and "
                    f"{second.name!r} {list(second.band)} overlap"
                )
        if sections and self.rates and self.compute_max_kmh(camera) < self.speed.top_kmh:
            raise ValueError(
                f"camera {camera.name!r} is too close to the nozzles for {self.speed.top_kmh:g} "
                f"km/h: ahead_of_nozzles_m = {camera.ahead_of_nozzles_m:g}, with a lag of "
                f"{self.get_max_lag_s(sections):g} s and a delay of {camera.delay_s:g} s, "
                f"allows {self.compute_max_kmh(camera):.1f} km/h"
            )

    def _check_dose(self) -> None:
        product = self.product
        rates = self.rates
        if rates is None or product.dose_per_ha is None:
            return
        for rate_l_ha in (rates.lowest_l_ha, rates.highest_l_ha):
            dose = round(product.dose_per_ha * rate_l_ha / rates.base_l_ha, 9)
            description = f"{rate_l_ha:g} L/ha gives {dose:.3g} {product.unit}/ha of {product.name}"
            if product.min_dose_per_ha and dose < product.min_dose_per_ha:
                raise ValueError(f"{description}, below the label's {product.min_dose_per_ha:g}")
            if product.max_dose_per_ha and dose > product.max_dose_per_ha:
                raise ValueError(f"{description}, above the label's {product.max_dose_per_ha:g}")


def get_default_bundle_path(config_path: Path) -> Path:
    """Return where `edge deploy` installs for a config that has no `bundle` key."""
    return config_path.absolute().with_suffix(".bundle.zip")


def read_config(path: Path) -> Config:
    """Read and check a config file. Without a `bundle` key, a deployed bundle is used if any."""
    config = read_toml(path, Config)
    deployed_path = get_default_bundle_path(path)
    if config.bundle is None and deployed_path.exists():
        return config.model_copy(update={"bundle": deployed_path})
    return config
