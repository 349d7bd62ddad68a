"""Builds the state that the cab page shows."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from edge.config import Config, Product
from edge.control.commands import Alert, Command
from edge.control.events import AppliedReport, JobChanged, SpeedReading
from edge.control.meter import VolumeMeter
from edge.control.odometer import SPEED_TIMEOUT_S
from edge.control.state import ControlState
from edge.daemon.cab_alerts import AlertList, FaultKey, is_finding
from edge.daemon.snapshots import SnapshotSelector

MIN_REPORTED_FRACTION = 0.95  # of the working time, for the litres to count as measured


class CabStateBuilder:
    """Follows the log's entries, for what control's state does not hold.

    Args:
        diseases: Those of the bundle. A segmenter's findings carry no label of their own.
    """

    def __init__(self, config: Config, run: str, job: str | None, diseases: Sequence[str]) -> None:
        self._config = config
        self.run = run
        self._job = job
        self._default_label = diseases[0] if len(diseases) == 1 else "disease"
        self._meter = VolumeMeter(config.apply_job(job))
        self._alerts = AlertList()
        self._command: Command | None = None
        self._fix: SpeedReading | None = None
        self._treating_cameras: set[str] = set()
        self._balance_l = 0.0  # uniform less used, at the last state
        self._saved_l: float | None = None

    def record_entry(self, at_s: float, entry: object) -> None:
        match entry:
            case Command():
                self._command = entry
                self._meter.record_command(at_s, entry)
            case AppliedReport():
                self._meter.record_reported_flows(at_s, entry.master, entry.flows_l_min)
            case JobChanged() if entry.job != self._job:
                self._job = entry.job
                self._meter.record_commanded_flows(at_s, [0.0] * len(self._config.sections), 0)
                self._meter.set_config(self._config.apply_job(entry.job))
                self._command = None
            case SpeedReading() if entry.lat is not None:
                self._fix = entry

    def add_alert(self, alert: Alert, photo: str | None) -> None:
        key = alert.kind, alert.subject
        self._alerts.add_alert(alert.at_ms / 1000, key, alert.message, photo)

    def build_state(
        self, control: ControlState, faults: Mapping[FaultKey, str], snapshots: SnapshotSelector
    ) -> dict[str, Any]:
        now_s = control.at_s
        config = control.config
        meter = self._meter
        meter.integrate_until(now_s)
        self._update_saving()
        self._alerts.update_states(
            now_s, {**faults, **self._describe_treatment(control, snapshots)}
        )
        fix = self._fix if self._fix and now_s - self._fix.at_s <= SPEED_TIMEOUT_S else None
        is_reported = meter.reported_s >= MIN_REPORTED_FRACTION * meter.working_s
        return {
            "run": self.run,
            "published_s": time.monotonic(),
            "mode": control.mode,
            "job": control.job,
            "details": _describe_job(config, control.job),
            "base_l_ha": config.rates.base_l_ha if config.rates else None,
            "observing": config.observe_only_reason,
            "may_pulse": control.may_pulse,
            "may_override": control.may_override_field,
            "has_overlap_control": bool(config.field and config.field.overlap_control),
            "receiver": self._get_receiver_state(),
            "faults": [text for (kind, _), text in faults.items() if not is_finding(kind)],
            "kmh": control.kmh,
            "distance_m": control.distance_m,
            "fix": [fix.lat, fix.lon] if fix else None,
            "used_l": sum(meter.used_l),
            "uniform_l": meter.uniform_l,
            "saved_l": self._saved_l,
            "reported": meter.master is not None and is_reported,
            "sections": [
                {"rate_l_ha": set_point.rate_l_ha, "reason": set_point.reason}
                for set_point in (self._command.sections if self._command else [])
            ],
            "alerts": self._alerts.serialize_entries(now_s),
            "cameras": [
                {
                    "name": name,
                    "fault": cause,
                    "frame": asdict(snapshots.latest[name]) if name in snapshots.latest else None,
                }
                for name, cause in control.camera_outages.items()
            ],
        }

    def _get_receiver_state(self) -> str:
        if self._meter.master is False:  # the meter, too, keeps the last switch position
            return "master_off"
        return "reporting" if self._meter.is_reporting else "absent"

    def _update_saving(self) -> None:
        """Count a saving only while a receiver confirms that the machine sprays."""
        balance_l = self._meter.uniform_l - sum(self._meter.used_l)
        if self._meter.is_reporting:
            self._saved_l = (self._saved_l or 0.0) + balance_l - self._balance_l
        self._balance_l = balance_l

    def _describe_treatment(
        self, control: ControlState, snapshots: SnapshotSelector
    ) -> dict[FaultKey, str]:
        """Return an entry for each camera whose sections are at a disease rate."""
        set_points = self._command.sections if self._command else []
        cameras = {
            section.camera
            for section, set_point in zip(self._config.sections, set_points, strict=False)
            if section.camera and set_point.reason == "disease"
        }
        messages = {}
        for camera in sorted(cameras):
            photo = snapshots.find_evidence_photo(camera, control.distance_m)
            label = (photo.label if photo else None) or self._default_label
            key = "treated_disease", camera
            messages[key] = f"{camera} sees {label}"
            if camera not in self._treating_cameras:
                self._alerts.add_alert(
                    control.at_s, key, messages[key], photo.file if photo else None
                )
        self._treating_cameras = cameras
        return messages


def _describe_job(config: Config, job_name: str | None) -> str:
    job = config.get_job(job_name)
    parts = []
    if config.rates:
        parts.append(f"{config.rates.base_l_ha:g} to {config.rates.highest_l_ha:g} L/ha")
    if config.product.name != Product().name:
        parts.append(config.product.name)
    if job and job.block:
        parts.append(f"block {job.block}")
    if config.row_spacing_m:
        parts.append(f"rows {config.row_spacing_m:g} m")
    return "; ".join(parts)
