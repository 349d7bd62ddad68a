"""Runs a log's events through control again: unchanged, or with other rates or another bundle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from edge.config import Config, read_config
from edge.control.commands import Command
from edge.control.controller import Controller
from edge.control.events import (
    AppliedReport,
    ClassEvidence,
    Event,
    FrameEvidence,
    Mode,
    SecondStageVerdict,
)
from edge.control.meter import VolumeMeter
from edge.control.product import apply_product
from edge.errors import EdgeError, format_validation_error
from edge.field.control_changes import NO_TICKS, find_control_changes
from edge.field.entries import Entry, IdleTick, Shutdown
from edge.field.geodata.storage import deserialize_field_maps
from edge.field.recorded import FieldLogReader
from edge.field.video_inference import VideoInference

WHAT_IF_KEYS = {"rates", "product", "control", "machine", "max_gap_m"}


@dataclass(frozen=True)
class WhatIf:
    config: Path | None = None
    rates: Mapping[str, float] = field(default_factory=dict)
    bundle: Path | None = None
    first_stage_only: bool = False  # ignore the logged verdicts, even if they are `bundle`'s

    def __bool__(self) -> bool:
        return bool(self.config or self.rates or self.bundle)

    def apply_to(self, logged_config: Config) -> Config:
        """Return `logged_config` with these changes."""
        fields: dict[str, Any] = logged_config.model_dump()
        if self.config:
            fields |= read_config(self.config).model_dump(include=WHAT_IF_KEYS)
            fields["jobs"] = [job | {"rates": None, "product": None} for job in fields["jobs"]]
        for table in (fields, *fields["jobs"]) if self.rates else ():
            if table["rates"] or (table is fields and "base_l_ha" in self.rates):
                table["rates"] = {**(table["rates"] or {}), **self.rates}
        try:
            return Config.model_validate(fields)
        except ValidationError as error:
            raise EdgeError(format_validation_error(error)) from error


@dataclass
class ReplayComparison:
    """The logged commands against the replayed ones.

    Attributes:
        logged_l: As commanded, less any time with the master switch off; likewise `replayed_l`.
        frames_missing: Frames that are not in the video, and so count as dropped.
        explanations: The changes of control since the log's release that show in the differences.
    """

    logged: int = 0
    replayed: int = 0
    differing: int = 0
    first_difference_s: float | None = None
    logged_l: float = 0.0
    replayed_l: float = 0.0
    frames_missing: int = 0
    explanations: list[str] = field(default_factory=list)


class _CommandComparator:
    def __init__(self, config: Config, log_version: int) -> None:
        self.comparison = ReplayComparison()
        self.meters = (VolumeMeter(config), VolumeMeter(config))  # logged and replayed
        self._log_version = log_version
        self._last_logged: Command | None = None
        self._last_replayed: Command | None = None

    def add_tick(self, at_s: float, logged: Command | None, replayed: Command | None) -> None:
        comparison = self.comparison
        logged_meter, replayed_meter = self.meters
        if logged:
            comparison.logged += 1
            logged_meter.record_command(at_s, logged)
            self._last_logged = logged
        if replayed:
            comparison.replayed += 1
            replayed_meter.record_command(at_s, replayed)
            self._last_replayed = replayed
        if logged == replayed:
            return
        comparison.differing += 1
        if comparison.first_difference_s is None:
            comparison.first_difference_s = round(at_s, 3)
        for change in find_control_changes(
            self._log_version, self._last_logged, self._last_replayed
        ):
            if change not in comparison.explanations:
                comparison.explanations.append(change)

    def finish(self) -> ReplayComparison:
        comparison = self.comparison
        comparison.logged_l, comparison.replayed_l = (
            round(sum(meter.used_l), 3) for meter in self.meters
        )
        if comparison.differing and self._log_version == 1:
            comparison.explanations.append(NO_TICKS)
        return comparison


def replay(
    log: FieldLogReader,
    what_if: WhatIf,
    send: Callable[[Command], None] = lambda _: None,
    on_evidence: Callable[[FrameEvidence], None] = lambda _: None,
) -> ReplayComparison:
    """Replay `log` with the changes in `what_if`.

    Args:
        send: Called with each replayed command.
        on_evidence: Called with each frame's evidence, just before control gets it.
    """
    config = what_if.apply_to(log.config).apply_rate_thresholds(log.default_rate_thresholds)
    has_commands = next(log.select_columns("1", "Command"), None) is not None
    jobs = [None, *(job.name for job in config.jobs)]
    if not (has_commands or (what_if and any(config.apply_job(job).rates for job in jobs))):
        raise EdgeError(
            f"{log.path}: that run only observed; give --base-l-ha to see what it would do"
        )
    has_other_product = any(_has_other_treats(log, config, job) for job in jobs)
    is_split_for_product = next(log.select_columns("1", "Sighting"), None) is not None
    video = None
    if what_if.bundle or (has_other_product and is_split_for_product):
        video = VideoInference(log, what_if.bundle or config.bundle, config)
    elif has_other_product:
        _check_treats_known(log, config)
    field_maps = (
        deserialize_field_maps(log.metadata["fields"]) if "fields" in log.metadata else None
    )
    mode = cast(Mode, log.metadata["mode"])
    controller = Controller(config, log.metadata["run"], mode, log.job, field_maps)
    comparator = _CommandComparator(config, log.version)
    is_shutting_down = False
    for at_s, entry in _iter_entries_with_ticks(log, has_commands):
        if isinstance(entry, ClassEvidence | FrameEvidence):
            frame = video.infer_again(entry) if video else entry
            if frame is None:
                comparator.comparison.frames_missing += 1
                continue
            if isinstance(frame, ClassEvidence):
                frame = apply_product(frame, controller.config.product)
            on_evidence(frame)
            controller.handle_event(frame)
        elif isinstance(entry, SecondStageVerdict):
            if not what_if.first_stage_only and (video is None or video.is_verdict_valid(entry)):
                controller.handle_event(entry)
        elif isinstance(entry, Event):
            controller.handle_event(entry)
        if isinstance(entry, AppliedReport):
            for meter in comparator.meters:
                meter.set_master_switch(at_s, entry.master)
        is_shutting_down |= isinstance(entry, Shutdown)
        if isinstance(entry, Command | IdleTick):
            logged = entry if isinstance(entry, Command) else None
            if is_shutting_down:
                command = controller.build_shutdown_command(at_s)
            else:  # version 1 logs no idle ticks, so its commands are compared at their own times
                command = controller.tick(at_s, force=log.version == 1 and bool(logged)).command
            comparator.add_tick(at_s, logged, command)
            if command:
                send(command)
    return comparator.finish()


def _has_other_treats(log: FieldLogReader, config: Config, job: str | None) -> bool:
    """Return whether the product of `job` treats other diseases in `config` than in `log`."""
    logged, changed = (
        compared_config.apply_job(job).product.treats for compared_config in (log.config, config)
    )
    if logged == changed:
        return False
    default_treats = log.get_default_treats()
    logged_treats = default_treats if logged is None else logged
    changed_treats = default_treats if changed is None else changed
    return set(logged_treats) != set(changed_treats)


def _check_treats_known(log: FieldLogReader, config: Config) -> None:
    known_names = log.get_class_names()
    if unknown_names := [name for name in config.product.treats or () if name not in known_names]:
        raise EdgeError(
            f"product.treats names {', '.join(unknown_names)}, "
            f"but the bundle of {log.path} knew {', '.join(known_names)}"
        )


def _iter_entries_with_ticks(
    log: FieldLogReader, has_commands: bool
) -> Iterator[tuple[float, Entry]]:
    for at_s, entry in log.iter_entries():
        yield at_s, entry
        if log.version == 1 and not has_commands and isinstance(entry, FrameEvidence):
            yield at_s, IdleTick(at_s)
