"""Measure a model on any labelled set, through the same steps as `edge grade` and `diagnose`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from edge.bundle.manifest import Method
from edge.bundle.starters import get_default_starter
from edge.datasets import indexing
from edge.errors import EdgeError
from edge.evaluation.classification import check_labels_known, measure_classes
from edge.evaluation.mask_samples import MaskSet, read_mask_set
from edge.evaluation.report import Report
from edge.evaluation.scores import has_scores, read_scores
from edge.evaluation.segmentation import measure_masks, measure_scores
from edge.inference.model import Model
from edge.perception.jobs import DIAGNOSE_LEAF

__all__ = [
    "EvaluationSet",
    "Report",
    "find_split_directory",
    "infer_crop",
    "measure_classes",
    "measure_model",
]


def find_split_directory(data: Path, split: str | None) -> Path:
    """Return the directory of `split`, by default `test`, or `data` if it has no splits."""
    splits = indexing.find_splits(data)
    if not splits and (split is None or indexing.is_table(data)):
        return data
    if (split or "test") not in splits:
        available = ", ".join(splits) or "none"
        raise EdgeError(f"{data}: has no {split or 'test'} split (it has {available}); see --split")
    return splits[split or "test"]


def infer_crop(source: Path) -> str:
    """Return the crop whose starter suits the labels in `source`."""
    return "grape" if indexing.has_masks(source) or has_scores(source) else "tomato"


@dataclass(frozen=True)
class EvaluationSet:
    """The labelled set at `source`. Its masks are listed once, however many models are measured.

    Attributes:
        split: Selects the rows of a CSV with that column.
        canopy: Masks with lesions show whole frames, not leaves.
    """

    source: Path
    split: str | None = None
    canopy: bool = False

    @cached_property
    def mask_set(self) -> MaskSet | None:
        return read_mask_set(self.source, self.canopy) if indexing.has_masks(self.source) else None

    @property
    def crop(self) -> str:
        return infer_crop(self.source)

    @property
    def default_bundle(self) -> Path | None:
        """The nano starter for canopy masks, since it alone finds gaps on the machine.

        None, which means the starter for photos, for any other set.
        """
        is_canopy = self.mask_set is not None and self.mask_set.is_canopy
        return get_default_starter(self.crop) if is_canopy else None

    def measure_model(
        self, model: Model, method: Method | None = None, extra_classes: Sequence[str] = ()
    ) -> Report:
        """Measure accuracy on classes, severity on scores, and severity and IoU on masks.

        A label outside the model's classes is an error, unless it is among `extra_classes`.
        """
        source = self.source
        if has_scores(source):
            return measure_scores(model, read_scores(source, self.split), method)
        if self.mask_set:
            return measure_masks(model, self.mask_set, method)
        if self.canopy:
            raise EdgeError(f"{source}: --canopy needs frames with masks, and this set has none")
        DIAGNOSE_LEAF.check_model(model)
        images = indexing.select_split_rows(source, indexing.list_class_images(source), self.split)
        classes = list(dict.fromkeys([*model.manifest.classes, *extra_classes]))
        check_labels_known(source, images, classes)
        return measure_classes(model, images)


def measure_model(model: Model, source: Path) -> Report:
    """Measure one model on the EvaluationSet at `source`."""
    return EvaluationSet(source).measure_model(model)
