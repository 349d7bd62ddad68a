"""The commands for photos and trials, for Python. Bad input raises `edge.errors.EdgeError`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

import numpy as np
from PIL import Image as Pillow

from edge.arrays import Image
from edge.bundle.manifest import Method, Precision, Runtime
from edge.errors import EdgeError as EdgeError
from edge.evaluation.measure import (
    EvaluationSet,
    Report,
    find_split_directory,
)
from edge.field.media import (
    find_media_files,
    load_model_for_media,
    read_media,
)
from edge.imaging.sources import ChannelOrder, ImageSource, create_memory_sources
from edge.inference.model import Model, load_photo_model
from edge.perception.overlay import MAX_SIZE_PX, shrink_for_overlay
from edge.perception.overlay_writer import OverlayWriter
from edge.perception.photo_jobs import create_diagnosis_runner, create_grading_runner
from edge.perception.result_stream import PredictionDetails, ResultStream
from edge.perception.result_stream import to_dataframe as to_dataframe
from edge.perception.results import CanopyDiagnosis as CanopyDiagnosis
from edge.perception.results import CanopyGrade as CanopyGrade
from edge.perception.results import Diagnosis as Diagnosis
from edge.perception.results import LeafGrade as LeafGrade
from edge.perception.runner import ImageResult, JobRunner
from edge.perception.segmentation.scale import SeverityScale, load_scale

if TYPE_CHECKING:
    from edge.evaluation.trial_analysis import Design, Transform

PathLike = str | os.PathLike[str]
Photo = PathLike | Image | Pillow.Image  # a path may be a directory, a video or a field log
Photos = Photo | Iterable[Photo]
BundleLike = PathLike | Model | None
ScaleLike = PathLike | SeverityScale | None
_MEMORY_IMAGE_TYPES = (np.ndarray, Pillow.Image)


def load(
    bundle: PathLike | None = None,
    *,
    crop: str = "grape",
    runtime: Runtime | None = None,
    precision: Precision | None = None,
    threads: int | None = None,
) -> Model:
    """Load `bundle`, or else the large starter of `crop`. Pass the model as `bundle` to reuse it.

    Of a two-stage bundle, load the second stage, or the first if only that has `precision`.
    """
    return load_photo_model(Path(bundle) if bundle else None, crop, runtime, precision, threads)


@overload
def grade(
    photos: Photos,
    *,
    bundle: BundleLike = None,
    canopy: Literal[False] = False,
    scale: ScaleLike = None,
    method: Method | None = None,
    dpi: float | Literal["file"] | None = None,
    marker_cm2: float | None = None,
    channel_order: ChannelOrder | None = None,
    every_s: float = 0.0,
    overlay: PathLike | None = None,
) -> ResultStream[LeafGrade]: ...
@overload
def grade(
    photos: Photos,
    *,
    bundle: BundleLike = None,
    canopy: Literal[True],
    channel_order: ChannelOrder | None = None,
    every_s: float = 0.0,
    overlay: PathLike | None = None,
) -> ResultStream[CanopyGrade]: ...
def grade(
    photos: Photos,
    *,
    bundle: BundleLike = None,
    canopy: bool = False,
    scale: ScaleLike = None,
    method: Method | None = None,
    dpi: float | Literal["file"] | None = None,
    marker_cm2: float | None = None,
    channel_order: ChannelOrder | None = None,
    every_s: float = 0.0,
    overlay: PathLike | None = None,
) -> ResultStream[Any]:
    """Grade the disease severity of each subject leaf or, with `canopy`, of all foliage.

    Args:
        photos: A path, a uint8 array, a Pillow image, or an iterable of those.
        bundle: A bundle's path, a starter's name, or a model from `load`.
        scale: "gbt", "eppo", "horsfall-barratt" or a TOML file. By default the bundle's.
        dpi: A scan's resolution, or "file" for the one that it records. Gives areas in cm².
        marker_cm2: The area of a solid square or disc beside the leaves. Gives areas in cm².
        channel_order: Of arrays. By default BGR, with a warning if an array looks like RGB.
        every_s: The minimum time between the frames taken from a video or a field log.
        overlay: A directory for images and videos with the results drawn on them.
    """
    model = _resolve_model(bundle, "grape", photos, canopy)
    runner = create_grading_runner(model, canopy, scale, method, dpi, marker_cm2)
    return _process_photos(runner, photos, channel_order, every_s, overlay)


@overload
def diagnose(
    photos: Photos,
    *,
    bundle: BundleLike = None,
    canopy: Literal[False] = False,
    treats: Sequence[str] | None = None,
    channel_order: ChannelOrder | None = None,
    every_s: float = 0.0,
    overlay: PathLike | None = None,
) -> ResultStream[Diagnosis]: ...
@overload
def diagnose(
    photos: Photos,
    *,
    bundle: BundleLike = None,
    canopy: Literal[True],
    sections: int = 1,
    channel_order: ChannelOrder | None = None,
    every_s: float = 0.0,
    overlay: PathLike | None = None,
) -> ResultStream[CanopyDiagnosis]: ...
def diagnose(
    photos: Photos,
    *,
    bundle: BundleLike = None,
    canopy: bool = False,
    sections: int = 1,
    treats: Sequence[str] | None = None,
    channel_order: ChannelOrder | None = None,
    every_s: float = 0.0,
    overlay: PathLike | None = None,
) -> ResultStream[Any]:
    """Diagnose each photo or, with `canopy`, each of `sections` bands of a whole frame.

    `treats` is the diseases that count as treatable, by default the bundle's own list. The other
    arguments are those of `grade`.
    """
    model = _resolve_model(bundle, "tomato", photos, canopy)
    runner = create_diagnosis_runner(
        model, canopy, sections, [treats] if isinstance(treats, str) else treats
    )
    return _process_photos(runner, photos, channel_order, every_s, overlay)


def evaluate(
    data: PathLike,
    *,
    split: str | None = None,
    bundle: BundleLike = None,
    method: Method | None = None,
    canopy: bool = False,
) -> Report:
    """Measure `bundle` on a labelled set: on its `test` split by default, if it has splits."""
    labelled_set = EvaluationSet(find_split_directory(Path(data), split), split, canopy)
    model = _resolve_model(bundle or labelled_set.default_bundle, labelled_set.crop, data)
    return labelled_set.measure_model(model, method)


def analyse_trial(
    scores: PathLike,
    *,
    control: str,
    design: Design | None = None,
    transform: Transform = "none",
    alpha: float = 0.05,
    scale: ScaleLike = None,
    date_format: str | None = None,
) -> list[dict[str, Any]]:
    """Analyse the CSV `scores`, and return the rows of `edge trial --json`, one a treatment."""
    from edge.evaluation import trial_analysis, trial_data, trial_tables

    data = trial_data.read_trial(Path(scores), load_scale(scale) if scale else None, date_format)
    options = trial_analysis.TrialOptions(control, design, transform, alpha)
    analysis = trial_analysis.analyse_trial(data, options)
    for message in analysis.warnings:
        warnings.warn(message, stacklevel=2)
    return trial_tables.serialize_treatments(analysis)


def _resolve_model(bundle: BundleLike, crop: str, photos: Photos, canopy: bool = False) -> Model:
    if isinstance(bundle, Model):
        return bundle
    bundle_path = Path(bundle) if bundle else None
    items = photos if isinstance(photos, list | tuple) else [photos]
    paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    if paths and len(paths) == len(items):
        return load_model_for_media(paths, bundle_path, crop, canopy)
    return load_photo_model(bundle_path, crop, threads=None if _is_single_image(photos) else 1)


def _is_single_image(photos: object) -> bool:
    return isinstance(photos, Pillow.Image) or (isinstance(photos, np.ndarray) and photos.ndim != 4)


def _process_photos(
    runner: JobRunner,
    photos: Photos,
    channel_order: ChannelOrder | None,
    every_s: float,
    overlay: PathLike | None,
) -> ResultStream[Any]:
    if channel_order not in (None, *get_args(ChannelOrder)):
        raise EdgeError(f"channel_order is {channel_order!r}; expected 'bgr' or 'rgb'")
    if isinstance(photos, np.ndarray) and photos.dtype.kind in "OU":  # a DataFrame's paths
        photos = photos.ravel().tolist()
    is_one_item = isinstance(photos, (str, bytes, os.PathLike, *_MEMORY_IMAGE_TYPES))
    items = photos if isinstance(photos, Iterable) and not is_one_item else [photos]
    if overlay or isinstance(items, Sequence):  # other iterables may be endless
        items = list(map(_check_photo, items))
    sources = _expand_photos(map(_check_photo, items), channel_order, every_s)
    if overlay and items:
        paths = [item for item in items if isinstance(item, Path)]
        if len(paths) < len(list(items)):
            raise EdgeError("overlay names its files after the photos' paths; use result.plot()")
        writer = OverlayWriter(Path(overlay), paths)
        image_results = writer.write_overlays(
            replace(runner, draws_overlays=True).process_all(sources)
        )
    elif _is_single_image(photos):
        image_results = iter([runner.process_source(source) for source in sources])
    else:
        image_results = runner.process_all(sources)
    return ResultStream(_attach_details(runner, image_results))


def _check_photo(photo: object) -> Path | Image | Pillow.Image:
    if isinstance(photo, _MEMORY_IMAGE_TYPES):
        return photo
    if isinstance(photo, str | os.PathLike):
        return Path(photo)
    raise EdgeError(
        f"a photo is of type {type(photo).__name__}; "
        "expected a path, a uint8 NumPy array or a Pillow image"
    )


def _expand_photos(
    photos: Iterable[Path | Image | Pillow.Image],
    channel_order: ChannelOrder | None,
    every_s: float,
) -> Iterator[ImageSource]:
    for photo in photos:
        if isinstance(photo, Path):
            for path in find_media_files([photo]):
                yield from read_media(path, every_s)
            continue
        for source in create_memory_sources(photo, channel_order):
            if source.warning:
                warnings.warn(source.warning, stacklevel=1)
            yield source


def _attach_details(runner: JobRunner, image_results: Iterable[ImageResult]) -> Iterator[Any]:
    classes = runner.model.manifest.classes
    provenance = runner.get_provenance()
    for image_result in image_results:
        get_size, read_preview = _create_image_accessors(image_result.source)
        for prediction in image_result.predictions:
            # The details hold their own copy of the finding, so that there is no reference cycle.
            finding = replace(prediction.finding)
            details = PredictionDetails(prediction, classes, provenance, get_size, read_preview)
            finding.attach_details(details)
            yield finding


def _create_image_accessors(
    source: ImageSource,
) -> tuple[Callable[[], tuple[int, int]], Callable[[], Image]]:
    """Return functions for the image's size and pixels. Only a preview is kept in memory."""
    if not isinstance(source.content, np.ndarray):
        return source.read_size, partial(source.read, MAX_SIZE_PX)
    size = source.read_size()
    is_large = max(size) > MAX_SIZE_PX
    preview_bgr = shrink_for_overlay(source.content) if is_large else source.content
    return lambda: size, lambda: preview_bgr
