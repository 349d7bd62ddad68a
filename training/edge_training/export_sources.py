"""A finished run, in the form that `edge_export` takes."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from edge.arrays import Box
from edge.bundle.manifest import InputSpec, Manifest, TrainingSet
from edge.bundle.reader import Bundle, open_bundle
from edge.errors import EdgeError
from edge.evaluation.training_overlap import read_training_fingerprints
from edge_export.from_torch import export_onnx, wrap_torch_module
from edge_export.source import ExportSource
from edge_training.data.boxes import find_boxes
from edge_training.models.export_wrapper import ExportWrapper
from edge_training.models.factory import create_model
from edge_training.models.mobile import MobileClassifier
from edge_training.models.pretrained import PretrainedExtractor
from edge_training.recipe import Recipe
from edge_training.run import RunDirectory, RunSettings
from edge_training.validation import find_validation_sets, get_labelled_kinds, wrap_network

log = logging.getLogger("edge.export")


def load_run(run_directory: Path) -> tuple[RunSettings, Any]:
    """Return a run's settings, and its network with the best weights."""
    run = RunDirectory(run_directory)
    settings = run.read_settings()
    network = create_model(settings.recipe, len(settings.classes), pretrained=False)
    run.load_best_weights(network)
    completed_steps = run.load_checkpoint({})
    if 0 < completed_steps < settings.recipe.steps:
        log.warning(
            "This run has done only %d of its %d steps.", completed_steps, settings.recipe.steps
        )
    return settings, network


def load_run_source(run_directory: Path) -> ExportSource:
    settings, network = load_run(run_directory)
    recipe = settings.recipe
    run = RunDirectory(run_directory)
    model = wrap_network(settings, network)
    existing_sets = {
        index: image_set
        for index, image_set in enumerate(recipe.sets)
        if (settings.data / image_set.path).exists()
    }
    directories = [
        (image_set, image_set.find_training_directory(settings.data))
        for image_set in existing_sets.values()
        if image_set.kind != "drawn" and not image_set.frames
    ]
    training_sets = {
        f"{settings.get_set_name(image_set)}/train": directory
        for image_set, directory in directories
        if image_set.kind in get_labelled_kinds(recipe) and image_set.measured
    }
    listing_paths = [
        run.get_listing_path(index)
        for index, image_set in existing_sets.items()
        if image_set.kind == "leaves"
    ]
    credits = [
        TrainingSet(
            name=settings.get_set_name(image_set),
            credit=image_set.credit,
            licence=image_set.licence,
        )
        for image_set in recipe.sets
    ]
    has_leafless_set = any(image_set.kind == "no_leaf" for image_set in recipe.sets)
    parent = _open_parent_bundle(recipe)
    manifest = model.manifest.copy_with(training_data=list(dict.fromkeys(credits)))
    manifest = _inherit_from_parent(manifest, parent) if parent else manifest
    return ExportSource(
        manifest=manifest,
        graph=export_onnx(
            ExportWrapper(network), list(manifest.outputs), _get_fixed_size(manifest)
        ),
        original=model.network,
        weight=model.head.weight if model.head else None,
        bias=model.head.bias if model.head else None,
        calibration=list(dict.fromkeys(directory for _, directory in directories)),
        validation=find_validation_sets(run, settings) or training_sets,
        training_sets=list(training_sets.values()),
        negative_sets=[path for path in listing_paths if path.exists()],
        needs_prototypes=not (recipe.start or has_leafless_set),
        companion_feature_count=MobileClassifier.feature_size if recipe.companion else 0,
        # A mobilenet's cells are too coarse to tell neighbouring leaves apart.
        leaf_boxes=_find_scene_boxes(settings) if recipe.backbone else None,
        frozen_parent=parent if recipe.site_count or recipe.replay else None,
        state_dict=network.state_dict(),
        inherited_fingerprints=read_training_fingerprints(parent) if parent else (),
    )


def _find_scene_boxes(settings: RunSettings) -> dict[Path, list[Box]]:
    """Return the boxes of each training image of the sets of kind `scenes`."""
    return {
        path: boxes
        for image_set in settings.recipe.sets
        if image_set.kind == "scenes"
        for directory in [image_set.find_training_directory(settings.data).resolve()]
        for path, boxes in find_boxes(settings.data / image_set.path).items()
        if path.resolve().is_relative_to(directory)
    }


def _open_parent_bundle(recipe: Recipe) -> Bundle | None:
    if recipe.start is None or RunDirectory(recipe.start).settings_path.exists():
        return None
    try:
        return open_bundle(recipe.start)
    except EdgeError as error:
        log.warning("The parent's thresholds and credits are not inherited: %s.", error)
        return None


def _inherit_from_parent(manifest: Manifest, parent: Bundle) -> Manifest:
    """A fine-tuned bundle keeps its parent's credits and, for the same crop, its thresholds."""
    credits = [*parent.manifest.training_data, *manifest.training_data]
    changes: dict[str, Any] = {
        "parent_sha256": parent.sha256,
        "training_data": list(dict.fromkeys(credits)),
    }
    if parent.manifest.crop == manifest.crop:
        changes |= {
            "thresholds": parent.manifest.thresholds,
            "grade_scale": parent.manifest.grade_scale,
            "inputs": manifest.inputs.model_copy(
                update=parent.manifest.inputs.model_dump(include={"poses", "leaf_passes"})
            ),
        }
    return manifest.copy_with(**changes)


def load_backbone_source(name: str, side: int) -> ExportSource:
    """Export a pretrained model as a bundle with features and no classes, for `edge adapt`."""
    deployed = ExportWrapper(PretrainedExtractor(name, side))
    size = (side, side)
    manifest = Manifest(
        task="classification",
        crop="tomato",
        classes=[],
        inputs=InputSpec(photo=size, frame=size, portrait_frame=size),
        outputs={"features": []},
        training_data=[TrainingSet(name=name, credit="timm", licence="see its model card")],
    )
    return ExportSource(
        manifest, export_onnx(deployed, ["features"], size), lambda _: wrap_torch_module(deployed)
    )


def _get_fixed_size(manifest: Manifest) -> tuple[int, int] | None:
    return manifest.inputs.photo if len(manifest.inputs.sizes) == 1 else None
