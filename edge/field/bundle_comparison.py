"""Replay one recorded drive with two bundles, and compare what each would have sprayed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge.arrays import Array
from edge.bundle.reader import open_bundle
from edge.config import GAP_COVER, Config, is_diseased
from edge.control.commands import Command
from edge.control.events import AppliedReport, FrameEvidence
from edge.field.recorded import FieldLogReader
from edge.field.replay import WhatIf, replay
from edge.field.video_inference import is_logged_bundle
from edge.files.tables import Row

# What a section does at one time, and what a bundle sees in one slice of a frame.
SPRAYING, DRY, RAISED = range(3)
FOLIAGE, GAP, TREATED, UNTREATED = range(4)
SLICE_STATE_NAMES = ("foliage", "gap", "treated disease", "other disease")
MIN_DIFFERING_FRACTION = 0.2  # of one section's slices, for a frame to be listed
FrameKey = tuple[float, str]  # the capture time and the camera


@dataclass(frozen=True)
class SectionComparison:
    """Metres of one section. Dry is closed for a gap or clean foliage; raised is for disease."""

    name: str
    old_dry_m: float
    new_dry_m: float
    newly_dry_m: float  # which the old bundle sprays
    old_raised_m: float
    new_raised_m: float
    newly_raised_m: float

    def serialize(self) -> Row:
        return {
            "section": self.name,
            "old_dry_m": self.old_dry_m,
            "new_dry_m": self.new_dry_m,
            "newly_dry_m": self.newly_dry_m,
            "old_raised_m": self.old_raised_m,
            "new_raised_m": self.new_raised_m,
            "newly_raised_m": self.newly_raised_m,
        }


@dataclass(frozen=True)
class FrameDisagreement:
    """The section of a frame with the most differing slices, and their commonest states."""

    captured_s: float
    camera: str
    section: str
    differing_pct: float
    old: str
    new: str

    def serialize(self) -> Row:
        return {
            "captured_s": self.captured_s,
            "camera": self.camera,
            "section": self.section,
            "differing_pct": self.differing_pct,
            "old": self.old,
            "new": self.new,
        }


@dataclass(frozen=True)
class DriveComparison:
    old_l: float
    new_l: float
    distance_m: float
    differing_m: float  # over which any section's rate differs
    sections: Sequence[SectionComparison]
    frame_count: int
    frames_missing: int  # from the video, and so dropped for both bundles
    first_stages_only: bool  # a bundle has a second stage whose verdicts are not in the log
    disagreements: Sequence[FrameDisagreement]  # in the order of capture

    def serialize(self) -> Row:
        return {
            "verdict": "different" if self.differing_m else "same",
            "old_l": self.old_l,
            "new_l": self.new_l,
            "distance_m": self.distance_m,
            "differing_m": self.differing_m,
            "sections": [section.serialize() for section in self.sections],
            "frames": self.frame_count,
            "frames_missing": self.frames_missing,
            "first_stages_only": self.first_stages_only,
            "disagreements": [frame.serialize() for frame in self.disagreements],
        }


class ReplayTrace:
    """One replay's commands as step functions of time, and its frames' slice states."""

    def __init__(self, disease_pct: float) -> None:
        self._disease_pct = disease_pct
        self.times_s: list[float] = []
        self.speeds_m_s: list[float] = []
        self.rates_l_ha: list[tuple[float, ...]] = []
        self.section_states: list[tuple[int, ...]] = []
        self.slice_states: dict[FrameKey, Array] = {}

    def add_command(self, command: Command) -> None:
        is_working = command.fallback != "closed"
        self.times_s.append(command.sent_ms / 1000)
        self.speeds_m_s.append((command.kmh or 0) / 3.6 if is_working else 0)
        self.rates_l_ha.append(
            tuple(section.rate_l_ha if section.on else 0 for section in command.sections)
        )
        self.section_states.append(
            tuple(_classify_set_point(section.on, section.reason) for section in command.sections)
        )

    def add_frame(self, frame: FrameEvidence) -> None:
        cover, _, treated, untreated = np.moveaxis(frame.evidence, -1, 0)
        conditions = [
            cover < GAP_COVER,
            is_diseased(treated, cover, self._disease_pct),
            is_diseased(untreated, cover, self._disease_pct),
        ]
        states = np.select(conditions, [GAP, TREATED, UNTREATED], FOLIAGE)
        self.slice_states[frame.captured_s, frame.camera] = states.astype(np.int8)

    def find_command_indices(self, times_s: Array) -> Array:
        """Find the command that is in force at each of `times_s`."""
        return np.asarray(np.searchsorted(self.times_s, times_s, "right") - 1).clip(min=0)


def compare_on_log(
    old_bundle: Path,
    new_bundle: Path,
    log: FieldLogReader,
    rates: Mapping[str, float] | None = None,
) -> DriveComparison:
    """Run both bundles on `log`'s video, through control. `rates` replace the logged ones.

    The bundle that drove gets its logged verdicts. If another bundle has a second stage, which
    the video is too small for, both run without theirs, so that the comparison stays paired.
    """
    first_stages_only = log.config.inference.second_stage and any(
        bundle.manifest.second_stage is not None and not is_logged_bundle(log, bundle)
        for bundle in map(open_bundle, (old_bundle, new_bundle))
    )
    what_if = WhatIf(rates=rates or {}, first_stage_only=first_stages_only)
    config = log.config.apply_rate_thresholds(log.default_rate_thresholds)
    old = ReplayTrace(config.disease_pct)
    new = ReplayTrace(config.disease_pct)
    old_result, new_result = (
        replay(log, replace(what_if, bundle=bundle), trace.add_command, trace.add_frame)
        for bundle, trace in ((old_bundle, old), (new_bundle, new))
    )
    master_states = [
        (at_s, entry.master)
        for at_s, entry in log.iter_entries("AppliedReport")
        if isinstance(entry, AppliedReport)
    ]
    section_names = [section.name for section in config.sections]
    distance_m, differing_m, sections = compare_traces(old, new, section_names, master_states)
    return DriveComparison(
        old_l=old_result.replayed_l,
        new_l=new_result.replayed_l,
        distance_m=distance_m,
        differing_m=differing_m,
        sections=sections,
        frame_count=len(old.slice_states),
        frames_missing=old_result.frames_missing,
        first_stages_only=first_stages_only,
        disagreements=_list_disagreements(old, new, config),
    )


def compare_traces(
    old: ReplayTrace,
    new: ReplayTrace,
    section_names: Sequence[str],
    master_states: Sequence[tuple[float, bool]] = (),
) -> tuple[float, float, list[SectionComparison]]:
    """Return the metres worked, the metres on which rates differ, and each section's metres.

    `master_states` holds the time and state of each report of the master switch.
    """
    if not (old.times_s and new.times_s):
        return 0.0, 0.0, []
    switch_times_s = [at_s for at_s, _ in master_states]
    edges_s = np.unique([*old.times_s, *new.times_s, *switch_times_s])
    starts_s = edges_s[:-1]
    is_master_on = np.array([True, *(is_on for _, is_on in master_states)])
    is_counted = is_master_on[np.searchsorted(switch_times_s, starts_s, "right")]
    old_indices = old.find_command_indices(starts_s)
    new_indices = new.find_command_indices(starts_s)
    lengths_m = np.diff(edges_s) * np.array(old.speeds_m_s)[old_indices] * is_counted
    old_states = np.array(old.section_states)[old_indices]
    new_states = np.array(new.section_states)[new_indices]
    rates_differ = np.array(old.rates_l_ha)[old_indices] != np.array(new.rates_l_ha)[new_indices]

    def sum_metres(is_selected: Array) -> float:
        return round(float(lengths_m @ is_selected), 2)

    sections = [
        SectionComparison(
            name,
            old_dry_m=sum_metres(before == DRY),
            new_dry_m=sum_metres(after == DRY),
            newly_dry_m=sum_metres((after == DRY) & (before != DRY)),
            old_raised_m=sum_metres(before == RAISED),
            new_raised_m=sum_metres(after == RAISED),
            newly_raised_m=sum_metres((after == RAISED) & (before != RAISED)),
        )
        for name, before, after in zip(section_names, old_states.T, new_states.T, strict=True)
    ]
    return round(float(lengths_m.sum()), 2), sum_metres(rates_differ.any(axis=1)), sections


def _classify_set_point(is_on: bool, reason: str) -> int:
    if not is_on and reason in ("no_canopy", "clean"):
        return DRY
    return RAISED if is_on and reason == "disease" else SPRAYING


def _list_disagreements(
    old: ReplayTrace, new: ReplayTrace, config: Config
) -> list[FrameDisagreement]:
    disagreements = []
    for key in sorted(old.slice_states.keys() & new.slice_states.keys()):
        captured_s, camera = key
        differs = old.slice_states[key] != new.slice_states[key]
        band = int(differs.mean(axis=1).argmax())
        if (fraction := float(differs[band].mean())) < MIN_DIFFERING_FRACTION:
            continue
        pairs = np.column_stack([old.slice_states[key][band], new.slice_states[key][band]])
        distinct_pairs, counts = np.unique(pairs[differs[band]], axis=0, return_counts=True)
        old_state, new_state = distinct_pairs[counts.argmax()]
        section_names = [section.name for section in config.sections if section.camera == camera]
        disagreements.append(
            FrameDisagreement(
                round(captured_s, 3),
                camera,
                section_names[band],
                round(100 * fraction, 1),
                SLICE_STATE_NAMES[old_state],
                SLICE_STATE_NAMES[new_state],
            )
        )
    return disagreements
