"""Grading and diagnosis of photos, singly or in parallel."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from edge.arrays import Image
from edge.bundle.manifest import STARTER_CROP_BY_TASK, Method
from edge.imaging.reader import ImageReadError, read_image
from edge.inference.backend import MAX_THREADS, count_usable_cores
from edge.inference.model import Model
from edge.perception import results
from edge.perception.classification import classify
from edge.perception.results import Prediction, ResultT
from edge.perception.segmentation import corrections, grading, leaves
from edge.perception.segmentation.scale import GBT, SeverityScale
from edge.perception.tta import PredictionError

Item = TypeVar("Item")
Result = TypeVar("Result")
Predictions = list[Prediction[Any]]
PredictionCallback = Callable[[Path, Image, Predictions], None]


@dataclass(frozen=True)
class PredictionJob(Generic[ResultT]):
    """One kind of prediction on an image.

    Attributes:
        name: A verb phrase, for error messages.
        crop: The crop whose starter is the default model.
        finding: The type of the result.
        predict: Predicts on a decoded image.
        get_required_channels: Returns the mask channels that the model must have.
        get_decode_size: Returns the length to which a large JPEG may be decoded down, with
            the same result, or None if it may not.
        apply_labels: Applies the labels that a user has stored for the image.
    """

    name: str
    crop: str
    finding: type[ResultT]
    predict: Callable[[Model, Image], list[Prediction[ResultT]]]
    get_required_channels: Callable[[Model], tuple[str, ...]]
    get_decode_size: Callable[[Model], int | None]
    apply_labels: Callable[[Model, Path, Image, Predictions], Predictions] | None = None

    def check_model(self, model: Model) -> None:
        """Raise BundleError if `model` cannot do this job."""
        needs_classes = self.crop == STARTER_CROP_BY_TASK["classification"]
        model.check_capabilities(
            self.name, *self.get_required_channels(model), classes=needs_classes
        )

    def read_image(self, model: Model, path: Path) -> Image:
        return read_image(path, self.get_decode_size(model))

    def predict_image(self, model: Model, image_bgr: Image) -> list[Prediction[ResultT]]:
        try:
            return self.predict(model, image_bgr)
        except PredictionError as error:
            return [Prediction(self.finding(status=error.status, message=error.message))]

    def predict_paths(
        self, model: Model, paths: Iterable[Path], callback: PredictionCallback | None = None
    ) -> Iterator[list[Prediction[ResultT]]]:
        """Yield the predictions of each path, in order. An unreadable photo has status `error`."""

        def read_image(path: Path) -> tuple[Path, Image | ImageReadError]:
            try:
                return path, self.read_image(model, path)
            except ImageReadError as error:
                return path, error

        def predict_image(
            path: Path, image_bgr: Image | ImageReadError
        ) -> list[Prediction[ResultT]]:
            if isinstance(image_bgr, ImageReadError):
                message = str(image_bgr).removeprefix(f"{path}: ")
                return [Prediction(self.finding(path=str(path), status="error", message=message))]
            predictions = self.predict_image(model, image_bgr)
            if self.apply_labels:
                predictions = self.apply_labels(model, path, image_bgr, predictions)
            if callback:
                callback(path, image_bgr, predictions)
            return [
                replace(prediction, finding=replace(prediction.finding, path=str(path)))
                for prediction in predictions
            ]

        if model.runtime != "tensorrt":  # whose backend is not thread-safe
            return map_in_parallel(lambda path: predict_image(*read_image(path)), paths)
        return (predict_image(*decoded) for decoded in map_in_parallel(read_image, paths))


def map_in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int | None = None
) -> Iterator[Result]:
    """Yield the results in order. Few items are in flight, so memory stays constant."""
    worker_count = worker_count or min(count_usable_cores(), 2 * MAX_THREADS)
    with ThreadPoolExecutor(worker_count) as executor:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def create_leaf_grading_job(
    scale: SeverityScale = GBT, method: Method | None = None, corrected: bool = True
) -> PredictionJob[results.LeafGrade]:
    """Without `method`, use the bundle's. With `corrected`, apply the labels of `edge label`."""

    def uses_forest(model: Model) -> bool:
        return (method or model.manifest.method) == "paper"

    return PredictionJob(
        "grade a leaf",
        "grape",
        results.LeafGrade,
        lambda model, image_bgr: leaves.grade_leaves(model, image_bgr, scale, uses_forest(model)),
        lambda model: ("subject_leaf", "forest" if uses_forest(model) else "lesion"),
        lambda model: None if uses_forest(model) else leaves.MIN_DECODE_SIDE_PX,
        partial(corrections.apply_leaf_label, scale=scale) if corrected else None,
    )


def create_canopy_diagnosis_job(sections: int = 1) -> PredictionJob[results.CanopyDiagnosis]:
    predict = partial(classify.diagnose_canopy, sections=sections)
    return PredictionJob(
        "diagnose a canopy",
        "tomato",
        results.CanopyDiagnosis,
        predict,
        _get_foliage_channel,
        _get_frame_decode_size,
    )


def _get_foliage_channel(_: Model) -> tuple[str, ...]:
    return ("foliage",)


def _get_frame_decode_size(model: Model) -> int:
    return 2 * max(model.manifest.inputs.frame)


GRADE_CANOPY = PredictionJob(
    "grade a canopy",
    "grape",
    results.CanopyGrade,
    grading.grade_canopy,
    lambda _: ("foliage", "lesion"),
    _get_frame_decode_size,
)
GRADE_CANOPY_WITH_LABELS = replace(GRADE_CANOPY, apply_labels=corrections.apply_canopy_label)
DIAGNOSE_LEAF = PredictionJob(
    "diagnose a leaf",
    "tomato",
    results.Diagnosis,
    classify.diagnose_leaf,
    lambda _: (),
    lambda model: 2 * max(model.manifest.inputs.photo),
)
