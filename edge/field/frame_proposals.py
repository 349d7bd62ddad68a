"""Proposes the frames of a drive that are most worth labelling, and copies frames into a set."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from edge.datasets import label_files
from edge.datasets.image_identity import read_image_identity
from edge.datasets.label_format import serialize_label
from edge.errors import EdgeError
from edge.field.log_images import FLAG_REASON, LogImage
from edge.field.recordings import read_recording
from edge.files.atomic import write_atomically
from edge.files.locking import lock_directory
from edge.imaging.reader import ImageReadError
from edge.inference.model import Model
from edge.perception.frame_selection import (
    FrameCandidate,
    SelectionReason,
    compute_disagreement,
    score_frame,
    select_frames,
)
from edge.perception.segmentation.prelabelling import propose_label
from edge.perception.tta import PredictionError

# For each frame to propose, how many frames of each source are scored, and by the large model.
SCORED_PER_PROPOSAL = 8
COMPARED_PER_PROPOSAL = 3
SAMPLES_PER_VIEW = 3
VIDEO_VIEW_DURATION_S = 1.0  # a video has no speed, so closer frames count as overlapping

Item = TypeVar("Item")


class FrameSet:
    """A directory of frames to label. Each gets a draft canopy label from `model`."""

    def __init__(self, directory: Path, model: Model) -> None:
        if directory.exists() and not directory.is_dir():
            raise EdgeError(f"{directory}: expected a directory for the frames, not a file")
        self.directory = directory
        self._model = model
        self._draft_contents: dict[str, bytes] = {}

    def list_names(self) -> set[str]:
        return {path.stem for path in self.directory.glob("[!.]*.jpg")}

    def add_image(self, image: LogImage) -> None:
        image_path = self.directory / f"{image.name}.jpg"
        if image_path.exists():
            return
        image.read_image()  # raises if it is damaged
        write_atomically(image_path, image.read_jpeg())
        label = propose_label(self._model, image_path, "canopy")
        content = serialize_label(label, read_image_identity(image_path))
        with lock_directory(self.directory):
            label_path = label_files.get_default_label_path(image_path)
            if not label_path.exists():
                write_atomically(label_path, content)
                self._draft_contents[image.name] = content

    def remove_image(self, image: LogImage) -> None:
        """Undo `add_image`, unless the frame's label was changed since."""
        image_path = self.directory / f"{image.name}.jpg"
        label_path = label_files.get_default_label_path(image_path)
        if not image_path.exists():
            return
        with lock_directory(self.directory):
            content = label_path.read_bytes() if label_path.exists() else None
            if content is None or content != self._draft_contents.get(image.name):
                raise EdgeError(
                    f"{image_path} may be labelled, so it stays; set it aside in `edge label`"
                )
            label_path.unlink()
            image_path.unlink()


def propose_frames(
    positions: Mapping[LogImage, float],
    model: Model,
    large_model: Model | None,
    count: int,
    labelled_names: set[str],
    report_progress: Callable[[float], None] = lambda _fraction: None,
) -> dict[LogImage, SelectionReason]:
    """Select up to `count` frames whose views overlap neither each other nor `labelled_names`.

    `positions` has each image in order of time, with its position along the drive in lengths of
    its camera's view. The number of frames that the models see depends on `count` alone.
    """
    # Video frames and each kind of photo are sampled apart, so that a rare kind is not missed.
    sources: dict[str | None, dict[tuple[str, int], LogImage]] = {}
    for image, position in positions.items():
        source = sources.setdefault(image.photo_reason, {})
        source.setdefault((image.camera, int(SAMPLES_PER_VIEW * position)), image)
    sampled = [image for image in positions if image.name in labelled_names]
    for source in sources.values():
        sampled += _sample_evenly(list(source.values()), SCORED_PER_PROPOSAL * count)
    sampled = list(dict.fromkeys(sampled))
    compared = set(_sample_evenly(sampled, COMPARED_PER_PROPOSAL * count))

    candidates: dict[LogImage, FrameCandidate] = {}
    for index, image in enumerate(sampled):
        report_progress(index / len(sampled))
        with suppress(ImageReadError, PredictionError):
            image_bgr = image.read_image()
            candidate = FrameCandidate(
                score_frame(model, image_bgr), image.photo_reason == FLAG_REASON
            )
            candidates[image] = candidate
            if large_model and image in compared:
                large_score = score_frame(large_model, image_bgr)
                disagreement = compute_disagreement(candidate.score, large_score)
                candidates[image] = replace(candidate, disagreement=disagreement)

    images = list(candidates)

    def is_overlapping(first: int, second: int) -> bool:
        is_near = abs(positions[images[first]] - positions[images[second]]) < 1
        return is_near and images[first].camera == images[second].camera

    labelled_indices = [index for index, image in enumerate(images) if image.name in labelled_names]
    reasons = select_frames(list(candidates.values()), count, is_overlapping, labelled_indices)
    return {images[index]: reason for index, reason in reasons.items()}


def sample_video(video_path: Path, directory: Path, count: int) -> dict[LogImage, float]:
    """Write enough frames for `count` proposals into `directory`, and return their positions.

    The interval doubles whenever there are too many, since a video's length may be unknown.
    """
    samples: list[LogImage] = []
    interval_s = VIDEO_VIEW_DURATION_S / SAMPLES_PER_VIEW
    for frame in read_recording(video_path):
        if samples and frame.time_s < samples[-1].captured_s + interval_s:
            continue
        name = f"{video_path.stem.lstrip('.')}_{round(1000 * frame.time_s):08d}"
        image = LogImage(name, "", frame.time_s, None, directory / f"{name}.jpg")
        image.path.write_bytes(cv2.imencode(".jpg", frame.image_bgr)[1].tobytes())
        samples.append(image)
        if len(samples) > 2 * SCORED_PER_PROPOSAL * count:
            for dropped in samples[1::2]:
                dropped.path.unlink()
            samples = samples[::2]
            interval_s *= 2
    return {image: image.captured_s / VIDEO_VIEW_DURATION_S for image in samples}


def _sample_evenly(items: Sequence[Item], count: int) -> list[Item]:
    indices = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[index] for index in indices]
