"""Convert a network's outputs to evidence by class. There is one reader for each task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from edge.arrays import Array, Grid
from edge.bundle.manifest import Manifest
from edge.inference.backend import ModelOutputs
from edge.inference.model import Model
from edge.perception.band_weights import BandLayout
from edge.perception.classification import classify
from edge.perception.results import Status
from edge.perception.segmentation import grading
from edge.perception.segmentation.scale import SeverityScale
from edge.perception.symptoms import DiseaseClasses, Symptoms, create_symptoms

MIN_SYMPTOM_AREA = 1e-5  # of a slice
MAX_SYMPTOM_COUNT = 256  # a classifier with a finer grid is sampled, which bounds the log
MIN_SUSPECT_PROBABILITY = 0.008  # of a lesion; a spot of a few pixels gets little more
UNCERTAIN_SUSPICION = 0.3  # of a classifier's uncertain cell; a likely disease has 1


@dataclass(frozen=True)
class BandFinding:
    """What the feed reports about one band of a frame."""

    status: Status
    cover: float | None = None
    severity_pct: float | None = None
    grade: int | None = None
    label: str | None = None
    confidence: float | None = None
    shares: dict[str, float] | None = None


class FrameMaps(NamedTuple):
    """Grids in image orientation, for overlays and the second stage.

    Attributes:
        foliage: The fraction of each cell, like `symptoms`.
        suspicion: From 0 to 1, how much a cell would gain from the second stage.
        class_indices: The likeliest of `DiseaseClasses.names`.
    """

    foliage: Grid
    symptoms: Grid
    suspicion: Grid
    class_indices: Grid


class BandAverages(NamedTuple):
    """`canopy` is sections × slices × the fractions of foliage and of uncertain foliage."""

    canopy: Array
    symptoms: Symptoms | None


def list_symptom_names(manifest: Manifest) -> tuple[str, ...]:
    """Return the `DiseaseClasses.names` of a bundle."""
    other_names = [grading.OTHER] if manifest.task == "segmentation" else []
    return (*manifest.diseases, *other_names)


def create_cell_reader(model: Model) -> CellReader:
    is_segmenter = model.manifest.task == "segmentation"
    return _SegmenterReader(model) if is_segmenter else _ClassifierReader(model)


class CellReader(ABC):
    """Its `cells` are planes × height × width: foliage first, then the task's own planes."""

    classes: DiseaseClasses

    def __init__(self, model: Model) -> None:
        self._model = model

    def read_cells(self, outputs: ModelOutputs) -> Grid:
        """Raise FloatingPointError if `outputs` are not finite."""
        cells = self._compute_cells(outputs)
        if not np.isfinite(outputs["mask"].sum() + cells.sum()):
            raise FloatingPointError("the network gave NaN")
        return cells

    def get_diseased_areas(self, maps: FrameMaps) -> Grid:
        """Return `maps.symptoms` without a segmenter's symptoms of no known disease."""
        return np.asarray(maps.symptoms * (maps.class_indices < len(self._model.manifest.diseases)))

    @abstractmethod
    def select_layout(self, layout: BandLayout, cells: Grid) -> BandLayout:
        """Return the layout to pass to the other methods."""

    @abstractmethod
    def average_cells(self, cells: Grid, layout: BandLayout) -> BandAverages: ...

    @abstractmethod
    def summarize_bands(self, cells: Grid, layout: BandLayout) -> tuple[BandFinding, ...]: ...

    @abstractmethod
    def compute_maps(self, cells: Grid) -> FrameMaps: ...

    @abstractmethod
    def _compute_cells(self, outputs: ModelOutputs) -> Grid: ...


class _SegmenterReader(CellReader):
    """Its planes are the area of each of `classes.names`, then the raw lesion probability."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        manifest = model.manifest
        names = list_symptom_names(manifest)
        self.classes = DiseaseClasses(names, tuple(manifest.default_treats), len(names), 1.0)
        self._one_hot = np.eye(len(names), dtype=np.float32)
        scale = SeverityScale(manifest.grade_scale.grades, manifest.grade_scale.edges_pct)
        self._get_grade = cache(scale.grade)  # severities are rounded, so there are 1,001 at most

    def select_layout(self, layout: BandLayout, cells: Grid) -> BandLayout:
        return layout

    def average_cells(self, cells: Grid, layout: BandLayout) -> BandAverages:
        means = layout.average_planes(cells[:-1])
        canopy = np.zeros((*means.shape[1:], 2), np.float32)
        canopy[..., 0] = means[0]
        areas = means[1:].reshape(len(means) - 1, -1)
        class_indices, slice_indices = is_present = (areas >= MIN_SYMPTOM_AREA).nonzero()
        if not len(slice_indices):
            return BandAverages(canopy, None)
        probabilities = self._one_hot[class_indices]
        symptoms = create_symptoms(self.classes, slice_indices, areas[is_present], probabilities)
        return BandAverages(canopy, symptoms)

    def summarize_bands(self, cells: Grid, layout: BandLayout) -> tuple[BandFinding, ...]:
        means = layout.average_bands(cells[:-1])
        return tuple(
            self._grade_band(cover, sum(lesions), other)
            for cover, *lesions, other in means.T.tolist()
        )

    def compute_maps(self, cells: Grid) -> FrameMaps:
        foliage = cells[0]
        areas = cells[1:-1]
        probabilities = cells[-1]
        symptoms = areas.max(axis=0)
        class_indices = np.zeros(foliage.shape, np.uint8)
        for index in range(len(areas) - 1, 0, -1):  # several times faster than argmax
            class_indices[areas[index] > areas[:index].max(axis=0)] = index
        weak_lesions = foliage * probabilities * (probabilities >= MIN_SUSPECT_PROBABILITY)
        return FrameMaps(foliage, symptoms, np.maximum(symptoms, weak_lesions), class_indices)

    def _compute_cells(self, outputs: ModelOutputs) -> Grid:
        model = self._model
        foliage = grading.compute_leaf_area(model, outputs, "foliage")
        diseases = grading.compute_disease_areas(model, outputs, foliage)
        other = foliage * grading.compute_symptom_area(model, outputs, grading.OTHER)
        channels = model.manifest.lesion_channels
        lesions = (grading.get_mask_channel(model, outputs, channel) for channel in channels)
        return np.array([foliage, *diseases.values(), other, reduce(np.maximum, lesions)])

    def _grade_band(self, cover: float, lesions: float, other: float) -> BandFinding:
        thresholds = self._model.manifest.thresholds
        if cover < thresholds.least_leaf:
            return BandFinding("no_leaf", cover=round(cover, 3))
        severity_pct, status, _ = grading.grade_symptom_fractions(
            thresholds, lesions / cover, other / cover
        )
        grade = self._get_grade(severity_pct, thresholds.healthy_pct)
        return BandFinding(status, round(min(cover, 1), 3), severity_pct, grade)


class _ClassifierReader(CellReader):
    """Its planes are the probability of each of the manifest's classes."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert model.head is not None
        manifest = model.manifest
        names = list_symptom_names(manifest)
        self.classes = DiseaseClasses(
            names=names,
            default_treats=tuple(manifest.default_treats),
            class_count=len(manifest.classes),
            min_confidence=round(float(model.head.unsure_below), 6),
        )
        self._disease_planes = np.array([1 + manifest.classes.index(name) for name in names], int)
        healthy_count = len(manifest.classes) - len(names)
        self._healthy_threshold = self.classes.compute_threshold(healthy_count)
        self._group_thresholds = self.classes.compute_threshold(np.arange(1, len(names) + 1))

    def select_layout(self, layout: BandLayout, cells: Grid) -> BandLayout:
        return layout.limit_slices(cells.shape[1:])

    def average_cells(self, cells: Grid, layout: BandLayout) -> BandAverages:
        probabilities, symptoms, uncertain = self._split_foliage(cells)
        canopy = layout.average_planes(np.array([cells[0], uncertain])).transpose(1, 2, 0)
        if not symptoms.any():
            return BandAverages(canopy, None)
        placement = layout.place_cells(symptoms.shape)
        areas = symptoms.ravel()[placement.cell_indices] * placement.weights
        entries = np.flatnonzero(areas)
        samples, areas = _sample_symptoms(placement.slice_indices[entries], areas[entries])
        entries = entries[samples]
        return BandAverages(
            canopy,
            create_symptoms(
                self.classes,
                placement.slice_indices[entries],
                areas,
                probabilities[placement.cell_indices[entries]],
            ),
        )

    def summarize_bands(self, cells: Grid, layout: BandLayout) -> tuple[BandFinding, ...]:
        oriented = layout.orient_planes(cells).transpose(1, 2, 0)
        findings = []
        for rows in layout.list_band_rows(cells.shape[1:]):
            band = oriented[rows]
            diagnosis = classify.summarize_cells(self._model, band[..., 0], band[..., 1:])
            findings.append(
                BandFinding(
                    status=diagnosis.status,
                    cover=diagnosis.canopy_cover or 0.0,
                    severity_pct=diagnosis.severity_pct,
                    label=diagnosis.label,
                    confidence=diagnosis.confidence,
                    shares=diagnosis.shares,
                )
            )
        return tuple(findings)

    def compute_maps(self, cells: Grid) -> FrameMaps:
        probabilities, symptoms, uncertain = self._split_foliage(cells)
        class_indices = np.zeros(symptoms.shape, np.uint8)
        if symptoms.any():
            class_indices.flat = probabilities.argmax(axis=1)
        return FrameMaps(
            cells[0], symptoms, symptoms + UNCERTAIN_SUSPICION * uncertain, class_indices
        )

    def _compute_cells(self, outputs: ModelOutputs) -> Grid:
        foliage, probabilities = classify.classify_cells(self._model, outputs)
        return np.concatenate([foliage[None], probabilities.transpose(2, 0, 1)])

    def _split_foliage(self, cells: Grid) -> tuple[Array, Grid, Grid]:
        """Return cells × disease probabilities, and the grids of symptoms and of uncertain foliage.

        A symptom is foliage for which some group of diseases is certain. Other foliage is uncertain
        unless it is certainly healthy.
        """
        foliage = cells[0].ravel()
        probabilities = cells.reshape(len(cells), -1)[self._disease_planes].T
        suspect_foliage = foliage * (1 - probabilities.sum(axis=1) < self._healthy_threshold)
        symptoms = np.zeros_like(foliage)
        if len(indices := np.flatnonzero(suspect_foliage)):
            group_sums = np.sort(probabilities[indices], axis=1)[:, ::-1].cumsum(axis=1)
            indices = indices[(group_sums >= self._group_thresholds).any(axis=1)]
            symptoms[indices] = foliage[indices]
        shape = cells.shape[1:]
        return probabilities, symptoms.reshape(shape), (suspect_foliage - symptoms).reshape(shape)


def _sample_symptoms(slice_indices: Array, areas: Array) -> tuple[Array | slice, Array]:
    """Keep about MAX_SYMPTOM_COUNT entries, with at least one in each slice and its total area.

    Args:
        slice_indices: In ascending order.

    Returns:
        The indices of the entries that are kept, and their new areas.
    """
    if len(areas) <= MAX_SYMPTOM_COUNT:
        return slice(None), areas
    stride = -(-len(areas) // MAX_SYMPTOM_COUNT)
    ranks = np.arange(len(areas)) - np.searchsorted(slice_indices, slice_indices)
    samples = np.flatnonzero(ranks % stride == 0)
    return samples, np.add.reduceat(areas, samples)
