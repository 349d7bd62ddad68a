"""The recipe for a user's own data, when none is named."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from edge.datasets import indexing
from edge.datasets.label_files import list_labelled_images
from edge.errors import EdgeError
from edge.files.tables import normalize_name
from edge_training.models.loading import TrainedNetwork
from edge_training.objectives.replay import read_network_statistics
from edge_training.recipe import ImageSet, Recipe, TeacherSettings, find_recipe

FINE_TUNING_KEYS = {
    "steps": 600,
    "batch": 8,
    "learning_rate": 3e-4,
    "pretrained_learning_rate": 2e-4,
    "weight_decay": 0.0,
    "freeze_batch_norm": True,
    "ema_decay": 0.99,
    "smoothing": 0.0,
    "checks": 1,
}
TRANSFORMER_FINE_TUNING_KEYS = {
    "steps": 100,
    "batch": 4,
    "pretrained_learning_rate": 3e-5,
    "layer_decay": 0.8,
}
SITE_ADAPTER_KEYS = {"steps": 1400, "learning_rate": 3e-3, "ema_decay": 0.0}
TRANSFORMER_SITE_ADAPTER_KEYS = {"steps": 150, "learning_rate": 1e-3}
REPLAY_KEYS = {"replay": 30.0, "learning_rate": 1.5e-3, "ema_decay": 0.0}


def create_default_recipe(data_directory: Path) -> Recipe:
    """Return the recipe for one labelled set: masks train a segmenter, classes a classifier."""
    image_set = detect_image_set(data_directory)
    fields: dict[str, Any] = {"task": "segmentation", "batch": 16, "sides": [320]}
    if image_set.kind == "leaves":
        if _has_unlabelled_rows(data_directory):
            return find_recipe("few-labels")
        fields = {"task": "classification", "batch": 32, "sides": [160, 224]}
    return Recipe.model_validate(fields | {"sets": [image_set]})


def create_fine_tuning_recipe(
    data_directory: Path,
    start: Path,
    parent: TrainedNetwork,
    crop: str | None = None,
    all_layers: bool = False,
) -> Recipe:
    """Return the recipe that adapts `parent`, the network of `start`, to a small set.

    Unless `crop` is another than the parent's, the parent is also the teacher wherever the set
    has no label, which preserves its other channels. Its features then stay frozen, unless
    `all_layers`: a segmenter gains a site adapter, and a classifier's heads train with replay.
    """
    settings = parent.settings
    image_set = detect_image_set(data_directory)
    task = "classification" if image_set.kind == "leaves" else "segmentation"
    if task != settings.task:
        raise EdgeError(f"{start} does {settings.task}, but {data_directory} has labels for {task}")
    fields: dict[str, Any] = dict(settings) | FINE_TUNING_KEYS
    fields |= TRANSFORMER_FINE_TUNING_KEYS if settings.backbone else {}
    fields |= {"sides": settings.sides[-1:], "start": start, "sets": [image_set]}
    fields |= {"crop": crop or settings.crop, "site_count": 0}
    if not settings.is_dense:
        return Recipe.model_validate(fields | {"augment": "plain"})
    if fields["crop"] != settings.crop:
        return Recipe.model_validate(fields)
    if task == "segmentation" and not all_layers:
        fields |= SITE_ADAPTER_KEYS | {"site_count": settings.site_count + 1}
        fields |= TRANSFORMER_SITE_ADAPTER_KEYS if settings.backbone else {}
    else:
        fields["teacher"] = TeacherSettings(
            model=str(start), side=settings.sides[-1], online=True, weight=0, on_labels=False
        )
    if task == "classification" and not all_layers:
        if read_network_statistics(start, parent.classes):
            fields |= REPLAY_KEYS
        else:
            _check_classes_present(image_set.find_training_directory(data_directory), start, parent)
    if task == "segmentation" and settings.crop == "grape":
        # Drawn rows keep gaps and mildew in every run, which a site's frames may not show.
        fields["sets"].append(ImageSet(kind="drawn", share=0.15))
    return Recipe.model_validate(fields)


def detect_image_set(data_directory: Path) -> ImageSet:
    directory = ImageSet(kind="masked").find_training_directory(data_directory)
    if directory.is_dir() and list_labelled_images(directory):
        return ImageSet(kind="labelled")
    return ImageSet(kind="masked" if indexing.has_masks(directory) else "leaves")


def create_pooled_sets(data_directory: Path, names: str | None) -> list[ImageSet] | None:
    """Return the sets in the comma-separated `names`, each drawn in proportion to its size."""
    if not names:
        return None
    pooled_sets = []
    for name in names.split(","):
        image_set = ImageSet(kind="leaves", path=name.strip())
        images = indexing.list_class_images(image_set.find_training_directory(data_directory))
        pooled_sets.append(image_set.model_copy(update={"share": float(len(images))}))
    return pooled_sets


def _check_classes_present(directory: Path, start: Path, parent: TrainedNetwork) -> None:
    """Without replay, training erases each class of `parent` that `directory` has no photo of."""
    labels = {normalize_name(image.label) for image in indexing.list_class_images(directory)}
    if missing := [name for name in parent.classes if normalize_name(name) not in labels]:
        raise EdgeError(
            f"{start} has no class statistics and {directory} has no photo of "
            f"{', '.join(missing)}, so training would erase those classes; start from a bundle "
            "that `edge export` wrote, or give --all-layers to accept that"
        )


def _has_unlabelled_rows(source: Path) -> bool:
    return indexing.is_table(source) and not all(
        image.label for image in indexing.read_image_table(source)
    )
