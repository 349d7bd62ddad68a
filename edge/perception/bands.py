"""The evidence of one frame, by each section's band and by slices along the travel."""

from __future__ import annotations

from dataclasses import dataclass

from edge.arrays import Array
from edge.config import Config
from edge.errors import EdgeError
from edge.inference.model import Model
from edge.perception import jobs
from edge.perception.cell_readers import BandFinding
from edge.perception.symptoms import Symptoms


@dataclass(frozen=True)
class BandEvidence:
    """`findings` are for the feed. `edge.control.events.ClassEvidence` describes the rest."""

    canopy: Array
    symptoms: Symptoms | None
    findings: tuple[BandFinding, ...]
    view_faults: tuple[str | None, ...] = ()
    is_scene_cut: bool = False


def check_frame_support(model: Model) -> None:
    """Raise BundleError if `model` lacks an output that its task needs for whole frames."""
    is_segmenter = model.manifest.task == "segmentation"
    job = jobs.GRADE_CANOPY if is_segmenter else jobs.create_canopy_diagnosis_job()
    job.check_model(model)


def check_bundle_compatibility(model: Model, config: Config) -> None:
    """Raise EdgeError if `model` cannot serve the crop and every product of `config`."""
    manifest = model.manifest
    if not manifest.supports_crop(config.crop):
        raise EdgeError(
            f"{model.name}: the bundle is for {manifest.crop}, but crop is {config.crop!r}"
        )
    check_frame_support(model)
    known_names = ", ".join(manifest.diseases)
    for job_name in (None, *(job.name for job in config.jobs)):
        job_config = config.apply_job(job_name)
        treats = job_config.get_treats(manifest)
        allowed_names = (*manifest.diseases, *manifest.healthy_classes)
        if unknown_names := [name for name in treats if name not in allowed_names]:
            raise EdgeError(
                f"product.treats names {', '.join(unknown_names)}, "
                f"but the bundle knows {known_names}"
            )
        if job_config.rates and job_config.product.treats is None and not treats:
            raise EdgeError(
                f"{model.name}: the bundle knows no disease that a product treats by default; "
                f"set product.treats to some of {known_names}"
            )
