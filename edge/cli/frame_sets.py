"""What `edge review` and `edge select` share: their models, and filling a set with frames."""

from __future__ import annotations

import tempfile
from pathlib import Path

import typer

from edge.bundle.manifest import STARTER_CROP_BY_TASK
from edge.bundle.reader import Bundle
from edge.bundle.starters import STARTER_NAMES
from edge.cli.output import escape_unprintable
from edge.errors import EdgeError
from edge.field import frame_proposals, recordings
from edge.field.drive_timeline import DriveTimeline
from edge.field.frame_proposals import FrameSet
from edge.field.recorded import FieldLogReader, open_log
from edge.inference.model import Model, find_bundle, load_model


def load_models(bundle_path: Path | None, crop: str) -> tuple[Model, Model | None]:
    """Load the model for frames, and its second stage, or else its crop's large starter."""
    bundle = find_bundle(bundle_path, crop)
    # On the CPU, because a CUDA context belongs to one thread and a page's requests use several.
    model = load_model(bundle, "onnxruntime")
    large_bundle = bundle.second_stage or _find_large_starter(bundle)
    return model, load_model(large_bundle, "onnxruntime") if large_bundle else None


def _find_large_starter(bundle: Bundle) -> Bundle | None:
    """Return the large starter that does the task of `bundle` for its crop, if that is another."""
    if bundle.manifest.crop != STARTER_CROP_BY_TASK[bundle.manifest.task]:
        return None
    starter = find_bundle(None, bundle.manifest.crop, "photos")
    return None if starter.sha256 == bundle.sha256 else starter


def load_drive_models(log: FieldLogReader, bundle_path: Path | None) -> tuple[Model, Model | None]:
    """By default load the bundle of the log's config, if this computer has it."""
    if bundle_path:
        return load_models(bundle_path, log.config.crop)
    logged_paths = [log.config.bundle, Path(log.config.bundle.name)] if log.config.bundle else []
    available_paths = [path for path in logged_paths if path.exists() or str(path) in STARTER_NAMES]
    model, large_model = load_models(next(iter(available_paths), None), log.config.crop)
    if model.bundle and model.bundle.sha256 != log.metadata.get("bundle_sha256"):
        message = (
            f"edge: using {model.manifest.name}, which is not the bundle that this drive started "
            "with; give that one with --bundle"
        )
        typer.echo(escape_unprintable(message), err=True)
    return model, large_model


def add_proposed_frames(
    recording_path: Path, output_directory: Path, count: int, bundle_path: Path | None, crop: str
) -> None:
    """Add the `count` frames of a video or log that are most worth labelling to a set."""
    with tempfile.TemporaryDirectory() as sample_directory:
        if recordings.is_log(recording_path):
            with open_log(recording_path) as log:
                timeline = DriveTimeline(log)
            recordings.require_images(log, timeline.images)
            model, large_model = load_drive_models(log, bundle_path)
            positions = timeline.compute_view_positions()
        else:
            model, large_model = load_models(bundle_path, crop)
            positions = frame_proposals.sample_video(recording_path, Path(sample_directory), count)
        frame_set = FrameSet(output_directory, large_model or model)
        names = frame_set.list_names()
        reasons = frame_proposals.propose_frames(positions, model, large_model, count, names)
        if not reasons:
            raise EdgeError(f"{recording_path}: no usable frame that {output_directory} lacks")
        for image, reason in reasons.items():
            frame_set.add_image(image)
            typer.echo(escape_unprintable(f"{output_directory / image.name}.jpg: {reason}"))
    print_next_step(frame_set, model)


def print_next_step(frame_set: FrameSet, model: Model) -> None:
    if frame_count := len(frame_set.list_names()):
        command = f"edge label {frame_set.directory}"
        if model.manifest.task == "classification":
            command += f" --classes {','.join(model.manifest.classes)}"
        typer.echo(
            escape_unprintable(f"{frame_set.directory} has {frame_count} frames. Next: {command}")
        )
