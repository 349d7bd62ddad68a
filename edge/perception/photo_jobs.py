"""Build the runner of `grade` or `diagnose` from the options that the API and commands share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from edge.bundle.manifest import Method
from edge.errors import EdgeError
from edge.inference.model import Model
from edge.perception import jobs
from edge.perception.classification.diagnosis import diagnose_photo, resolve_treats
from edge.perception.runner import JobRunner
from edge.perception.segmentation.areas import parse_area_reference
from edge.perception.segmentation.scale import SeverityScale, get_bundle_scale, load_scale

MAX_SECTIONS = 10


def create_grading_runner(
    model: Model,
    canopy: bool = False,
    scale: str | os.PathLike[str] | SeverityScale | None = None,
    method: Method | None = None,
    dpi: float | str | None = None,
    marker_cm2: float | None = None,
) -> JobRunner:
    if method not in (None, *get_args(Method)):
        raise EdgeError(f"method is {method!r}; expected network or paper")
    area_reference = parse_area_reference(dpi, marker_cm2)
    if canopy:
        if method or area_reference or scale not in (None, "gbt"):
            raise EdgeError("method, scale, dpi and marker_cm2 are for single leaves, not a canopy")
        return JobRunner(jobs.GRADE_CANOPY_WITH_LABELS, model, get_bundle_scale(model.manifest))
    grade_scale = get_bundle_scale(model.manifest) if scale is None else load_scale(scale)
    job = jobs.create_leaf_grading_job(grade_scale, method)
    return JobRunner(job, model, grade_scale, area_reference)


def create_diagnosis_runner(
    model: Model, canopy: bool = False, sections: int = 1, treats: Sequence[str] | None = None
) -> JobRunner:
    if not 1 <= sections <= MAX_SECTIONS:
        raise EdgeError(f"sections is {sections}; expected 1 to {MAX_SECTIONS}")
    if canopy:
        if treats is not None:
            raise EdgeError("treats is for single leaves, not a canopy")
        return JobRunner(jobs.create_canopy_diagnosis_job(sections), model)
    jobs.DIAGNOSE_LEAF.check_model(model)
    diagnose_image = partial(diagnose_photo, treats=resolve_treats(model, treats))
    return JobRunner(replace(jobs.DIAGNOSE_LEAF, predict=diagnose_image), model)
