"""`edge deploy` and `edge rollback`: check a bundle on the device, and install it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from edge.bundle.installation import BundleSlot
from edge.bundle.reader import Bundle, open_bundle
from edge.bundle.starters import STARTERS
from edge.config import DETECTION_TIME_S, Config, get_default_bundle_path, read_config
from edge.daemon import bundle_checks
from edge.daemon.bundle_checks import CellVerdicts, FrameSample
from edge.daemon.bundle_compatibility import check_frame_size_preserved, check_treats_preserved
from edge.errors import EdgeError
from edge.inference.model import Model, find_bundle
from edge.perception.bands import check_bundle_compatibility
from edge.perception.refinement import load_second_stage

MAX_LOST_FOLIAGE_PCT = 5.0  # of the current bundle's foliage cells, now called a gap
MAX_DISEASED_RISE_PTS = 25.0  # a fall has no limit: fewer false alarms is what retraining is for
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    bundle: Bundle
    path: Path  # where it is installed
    restart_reason: str | None  # why a running daemon cannot switch to it

    def describe(self) -> str:
        summary = f"{self.path} is now {self.bundle.manifest.name} ({self.bundle.sha256[:12]})."
        if self.restart_reason:
            return f"{summary} A running daemon refuses it: {self.restart_reason}."
        return f"{summary} A running daemon switches to it within seconds."


def deploy_bundle(
    bundle_path: Path, config_path: Path, drive_path: Path | None = None, force: bool = False
) -> Deployment:
    """Install the bundle at `bundle_path` for the config, if it passes every check.

    `drive_path` is a field log, by default the newest in `log_dir`. `force` overrides the checks
    of the bundle's behaviour, but never installs one that cannot run.
    """
    config = read_config(config_path)
    slot = _find_slot(config, config_path)
    bundle = open_bundle(bundle_path)
    model = _load_checked_model(bundle, config)
    second_model = load_second_stage(bundle, config.inference)
    current_bundle = _open_current_bundle(config)
    if current_bundle and current_bundle.sha256 == bundle.sha256:
        return Deployment(bundle, slot.path, None)  # so that a rollback still has its target
    current_model = _load_current_model(current_bundle, config)
    drive = bundle_checks.read_drive_sample(drive_path or config.log_dir)
    if drive_path and drive is None:
        raise EdgeError(f"{drive_path}: not a field log with video or photos")
    failures = list(_find_failures(model, second_model, current_model, config, drive))
    if failures and not force:
        raise EdgeError(
            f"{bundle_path} is not deployed: {'; '.join(failures)}. --force deploys it anyway"
        )
    for failure in failures:
        log.warning("Overridden by --force: %s.", failure)
    slot.install(bundle, current_bundle)
    return Deployment(bundle, slot.path, _find_restart_reason(model, current_model, config))


def roll_back_bundle(config_path: Path) -> Deployment:
    """Reinstall the bundle that the last `deploy_bundle` replaced."""
    config = read_config(config_path)
    slot = _find_slot(config, config_path)
    bundle = slot.open_predecessor()
    model = _load_checked_model(bundle, config)
    load_second_stage(bundle, config.inference)
    current_model = _load_current_model(_open_current_bundle(config), config)
    slot.roll_back(bundle)
    return Deployment(bundle, slot.path, _find_restart_reason(model, current_model, config))


def _find_slot(config: Config, config_path: Path) -> BundleSlot:
    path = config.bundle or get_default_bundle_path(config_path)
    if path.resolve().is_relative_to(STARTERS.resolve()):
        raise EdgeError(
            f"{config_path}: `bundle` names the starter {path.name}, which cannot be replaced; "
            "remove that key, or set it to a path"
        )
    return BundleSlot(path)


def _load_checked_model(bundle: Bundle, config: Config) -> Model:
    """Load `bundle` as the daemon will. This runs its probes, and caches its TensorRT engine."""
    model = bundle_checks.load_configured_model(bundle, config)
    check_bundle_compatibility(model, config)
    model.network(model.manifest.inputs.frame)
    return model


def _open_current_bundle(config: Config) -> Bundle | None:
    try:
        return find_bundle(config.bundle, config.crop)
    except EdgeError as error:
        log.warning("There is no current bundle to compare with or to keep: %s.", error)
        return None


def _load_current_model(bundle: Bundle | None, config: Config) -> Model | None:
    try:
        return _load_checked_model(bundle, config) if bundle else None
    except EdgeError as error:
        log.warning("The current bundle cannot run, so it is not compared: %s.", error)
        return None


def _find_failures(
    model: Model,
    second_model: Model | None,
    current_model: Model | None,
    config: Config,
    drive: FrameSample | None,
) -> Iterator[str]:
    synthetic = bundle_checks.draw_healthy_sample()
    samples = [synthetic, drive] if drive else [synthetic]
    percentages = bundle_checks.measure_diseased_foliage(model, config, samples)
    if bundle_checks.is_all_foliage_diseased(percentages):
        yield f"it {bundle_checks.describe_diseased_foliage(percentages)}"
    if second_model:
        yield from bundle_checks.find_second_stage_faults(model, second_model, config, samples)
    if drive is None:
        log.warning("No field log in %s has images, so a drawn row stands in.", config.log_dir)
    verdicts = bundle_checks.compute_verdicts(model, config, drive or synthetic)
    if verdicts.frame_time_s * len(config.cameras) > DETECTION_TIME_S:
        yield (
            f"it takes {verdicts.frame_time_s:.2f} s a frame for each of {len(config.cameras)} "
            f"cameras, and control allows {DETECTION_TIME_S} s for all"
        )
    if current_model:
        current_verdicts = bundle_checks.compute_verdicts(current_model, config, drive or synthetic)
        yield from _compare_verdicts(verdicts, current_verdicts, (drive or synthetic).description)
        if bundle_checks.is_drawn_disease_missed(model, current_model, config):
            yield "it finds no disease on a drawn mildewed row, where the current bundle does"
        try:
            check_treats_preserved(current_model.manifest, model.manifest, config)
        except EdgeError as error:
            yield str(error)


def _compare_verdicts(new: CellVerdicts, current: CellVerdicts, description: str) -> Iterator[str]:
    """Log both bundles' metrics, and yield a message for each change beyond its limit."""
    lost_pct = 100 * (current.is_foliage & new.is_gap).sum() / max(current.is_foliage.sum(), 1)
    current_pct = current.diseased_pct or 0.0
    new_pct = new.diseased_pct or 0.0
    log.info(
        "On %s, current to new: gaps %.0f%% to %.0f%%; diseased foliage %.0f%% to %.0f%%; "
        "foliage now called a gap %.1f%%.",
        description,
        100 * current.is_gap.mean(),
        100 * new.is_gap.mean(),
        current_pct,
        new_pct,
        lost_pct,
    )
    if lost_pct > MAX_LOST_FOLIAGE_PCT:
        yield (
            f"on {description} it would leave dry {lost_pct:.0f}% of the foliage that the current "
            f"bundle sees (limit {MAX_LOST_FOLIAGE_PCT:g}%)"
        )
    if new_pct - current_pct > MAX_DISEASED_RISE_PTS:
        yield (
            f"on {description} the diseased foliage goes from {current_pct:.0f}% to {new_pct:.0f}% "
            f"(limit {MAX_DISEASED_RISE_PTS:g} points)"
        )


def _find_restart_reason(model: Model, current_model: Model | None, config: Config) -> str | None:
    if current_model is None:
        return None
    try:
        check_treats_preserved(current_model.manifest, model.manifest, config)
        check_frame_size_preserved(current_model.manifest, model.manifest)
    except EdgeError as error:
        return str(error)
    return None
