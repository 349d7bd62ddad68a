"""Run a job over image sources in order. A failure affects only its own image."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import cv2

from edge.arrays import Image
from edge.imaging.reader import ImageReadError
from edge.imaging.sources import ImageSource
from edge.inference.model import Model
from edge.perception.jobs import PredictionJob, map_in_parallel
from edge.perception.overlay import draw_overlay
from edge.perception.provenance import get_provenance
from edge.perception.results import LeafGrade, Prediction
from edge.perception.segmentation.areas import AreaReference, add_areas
from edge.perception.segmentation.scale import SeverityScale

SHEET_SIZE_PX = 3000  # a sheet's small leaves can need this much


@dataclass(frozen=True)
class ImageResult:
    source: ImageSource
    predictions: list[Prediction[Any]]  # empty for a source that was skipped
    overlay_bgr: Image | None = None


@dataclass(frozen=True)
class JobRunner:
    job: PredictionJob[Any]
    model: Model
    scale: SeverityScale | None = None
    area_reference: AreaReference | None = None
    draws_overlays: bool = False

    def __post_init__(self) -> None:
        self.job.check_model(self.model)

    def get_provenance(self) -> dict[str, Any]:
        return get_provenance(self.model, self.scale)

    def process_all(
        self,
        sources: Iterable[ImageSource],
        should_skip: Callable[[ImageSource], bool] = lambda _: False,
    ) -> Iterator[ImageResult]:
        def decode_source(source: ImageSource) -> tuple[ImageSource, Image | Exception | None]:
            return source, None if should_skip(source) else self._read_image(source)

        if self.model.runtime == "onnxruntime":  # an image for each core beats splitting each layer
            return map_in_parallel(
                lambda source: self._process_image(*decode_source(source)), sources
            )
        return (
            self._process_image(*decoded) for decoded in map_in_parallel(decode_source, sources)
        )

    def process_source(self, source: ImageSource) -> ImageResult:
        """Process one source on the calling thread."""
        return self._process_image(source, self._read_image(source))

    def _read_image(self, source: ImageSource) -> Image | Exception:
        try:
            return source.read(self.job.get_decode_size(self.model))
        except (ImageReadError, cv2.error) as error:
            return error

    def _process_image(self, source: ImageSource, image: Image | Exception | None) -> ImageResult:
        if image is None:
            return ImageResult(source, [])
        if isinstance(image, Exception):
            return self._report_failure(source, image)
        try:
            predictions = [
                _add_source_fields(item, source)
                for item in self._compute_predictions(source, image)
            ]
            overlay_bgr = draw_overlay(image, predictions) if self.draws_overlays else None
        except (ImageReadError, MemoryError, cv2.error) as error:
            return self._report_failure(source, error)
        return ImageResult(source, predictions, overlay_bgr)

    def _compute_predictions(self, source: ImageSource, image_bgr: Image) -> list[Prediction[Any]]:
        predictions = self.job.predict_image(self.model, image_bgr)
        if _has_ungraded_sheet_leaf(predictions) and min(image_bgr.shape[:2]) < SHEET_SIZE_PX:
            larger_bgr = source.read(SHEET_SIZE_PX)
            if larger_bgr.size > image_bgr.size:
                predictions = self.job.predict_image(self.model, larger_bgr)
        # A label belongs to a file's first page.
        if self.job.apply_labels and source.path and source.is_photo_file and not source.page_index:
            predictions = self.job.apply_labels(self.model, source.path, image_bgr, predictions)
        if self.area_reference:
            predictions = add_areas(predictions, source, self.area_reference)
        return predictions

    def _report_failure(self, source: ImageSource, error: Exception) -> ImageResult:
        message = " ".join(str(error).removeprefix(f"{source.path}: ").split())
        if isinstance(error, MemoryError):
            message = "not enough memory to process it"
        prediction = Prediction(self.job.finding(status="error", message=message))
        return ImageResult(source, [_add_source_fields(prediction, source)])


def _has_ungraded_sheet_leaf(predictions: list[Prediction[Any]]) -> bool:
    return len(predictions) > 1 and any(
        isinstance(item.finding, LeafGrade) and item.finding.severity_pct is None
        for item in predictions
    )


def _add_source_fields(prediction: Prediction[Any], source: ImageSource) -> Prediction[Any]:
    """Return `prediction` with the position and any warning of `source` in its finding."""
    finding = replace(
        prediction.finding,
        path=None if source.path is None else str(source.path),
        page=source.page,
        frame=source.frame,
        time_s=source.time_s,
        camera=source.camera,
    )
    if source.warning:
        status = "unsure" if finding.status == "ok" else finding.status
        finding = replace(finding, status=status, message=source.warning)
    return replace(prediction, finding=finding)
