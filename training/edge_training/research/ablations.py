"""Reproduce the papers' tables: train variants of a recipe, and measure them on the test split."""

from __future__ import annotations

import logging
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from edge.arrays import Array
from edge.datasets.indexing import write_listing
from edge.errors import EdgeError
from edge.evaluation.plots import save_figures
from edge.evaluation.report import Report
from edge.files.tables import Row, write_table
from edge_calibration.few_shot.selection import select_images
from edge_training import loop
from edge_training.data.splits import split_set
from edge_training.export_sources import load_run
from edge_training.recipe import FixMatch, ImageSet, Recipe, TeacherSettings
from edge_training.teachers import EmbeddingTeacher
from edge_training.validation import measure_test_split

LABELLED_FRACTION = 0.1
PAPER_FOCAL_GAMMA = 2
RESAMPLE_COUNT = 2000
# "centres" has one K-means cluster for each class, as in the paper; "varied" one for each label.
Selection = Literal["all", "random", "centres", "varied"]
log = logging.getLogger("edge.ablate")


@dataclass(frozen=True)
class AblationVariant:
    """One row of a table.

    Attributes:
        selection: Which training images keep their labels.
        embedder: The model whose embeddings `selection` clusters.
    """

    name: str
    recipe: Recipe
    selection: Selection = "all"
    embedder: TeacherSettings | None = None


@dataclass(frozen=True)
class AblationStudy:
    list_variants: Callable[[Recipe], list[AblationVariant]]
    default_recipe_name: str
    metric_names: tuple[str, ...]


def list_fixmatch_variants(recipe: Recipe) -> list[AblationVariant]:
    """List Yan et al.'s three changes, alone and together, with a tenth of the labels."""
    if not (recipe.fixmatch and recipe.teacher):
        raise EdgeError("this study needs a recipe with [fixmatch] and [teacher]")
    adaptive = recipe.fixmatch.model_copy(update={"adaptive": True})
    gamma = recipe.focal_gamma or PAPER_FOCAL_GAMMA
    plain = recipe.copy_with_overrides(
        focal_gamma=0, fixmatch=FixMatch(batch=adaptive.batch, adaptive=False)
    )
    improved = plain.copy_with_overrides(fixmatch=adaptive, focal_gamma=gamma)
    return [
        AblationVariant("labels alone", _drop_unlabelled(plain), "random"),
        AblationVariant("FixMatch", plain, "random"),
        AblationVariant("with selection", plain, "centres", recipe.teacher),
        AblationVariant(
            "with adaptive thresholds", plain.copy_with_overrides(fixmatch=adaptive), "random"
        ),
        AblationVariant("with focal loss", plain.copy_with_overrides(focal_gamma=gamma), "random"),
        AblationVariant("with all three", improved, "centres", recipe.teacher),
        # The paper's supervised baseline trains on the selected images, not on random ones.
        AblationVariant(
            "selected labels alone", _drop_unlabelled(plain), "centres", recipe.teacher
        ),
    ]


def list_few_label_variants(recipe: Recipe) -> list[AblationVariant]:
    """List the recipe after `edge select`, and the same labels alone."""
    return [
        AblationVariant("labels alone", _drop_unlabelled(recipe), "varied", recipe.teacher),
        AblationVariant("with the unlabelled", recipe, "varied", recipe.teacher),
    ]


def list_sresnet_variants(recipe: Recipe) -> list[AblationVariant]:
    variants = []
    for network in ("sresnet", "resnet50"):
        with_penalty = recipe.copy_with_overrides(network=network)
        variants.append(AblationVariant(network, with_penalty.copy_with_overrides(separation=0)))
        variants.append(AblationVariant(f"{network} with the penalty", with_penalty))
    return variants


STUDIES = {
    "fixmatch": AblationStudy(
        list_fixmatch_variants,
        "fixmatch-paper",
        ("accuracy_pct", "worst_recall", "healthy_recognised_pct", "diseased_recognised_pct"),
    ),
    "few-labels": AblationStudy(
        list_few_label_variants, "few-labels", ("accuracy_pct", "worst_recall")
    ),
    "seeds": AblationStudy(
        lambda recipe: [AblationVariant("the recipe", recipe)],
        "leaves-large",
        ("accuracy_pct", "mean_precision", "mean_recall", "mean_f1"),
    ),
    "sresnet": AblationStudy(
        list_sresnet_variants,
        "sresnet-paper",
        ("accuracy_pct", "mean_precision", "mean_recall", "mean_f1"),
    ),
}


def run_ablation(
    study_name: str, recipe: Recipe, data_directory: Path, output_directory: Path, seed_count: int
) -> list[Row]:
    """Train and measure each variant, and rewrite `table.csv` after each seed.

    Finished runs are kept, so the same call resumes.
    """
    study = STUDIES[study_name]
    reports_by_variant: dict[str, list[Report]] = {}
    rows: list[Row] = []
    for seed in range(seed_count):
        for variant in study.list_variants(recipe.copy_with_overrides(seed=seed)):
            log.info("Training: %s, seed %d.", variant.name, seed)
            run_directory = output_directory / f"{variant.name.replace(' ', '-')}-{seed}"
            source = prepare_labels(variant, data_directory, output_directory)
            loop.train(variant.recipe, source, run_directory, save_figures=False)
            settings, network = load_run(run_directory)
            settings = settings.model_copy(update={"data": data_directory})
            report = measure_test_split(settings, network)
            if report is None:
                raise EdgeError(f"{data_directory}: has no test split to report on")
            save_figures([report], run_directory / "test")
            reports_by_variant.setdefault(variant.name, []).append(report)
        rows = [
            {"variant": name, **_summarize_seeds(reports, study.metric_names)}
            for name, reports in reports_by_variant.items()
        ]
        write_table(output_directory / "table.csv", rows)
    return rows


def compute_accuracy_interval(is_correct: Array) -> tuple[float, float]:
    """Return the 95% bootstrap interval, in percent, of a seeds × images matrix's mean.

    Seeds and images are both resampled, since the seeds share their test images.
    """
    rng = np.random.default_rng(0)
    means = [
        is_correct[np.ix_(*(rng.integers(size, size=size) for size in is_correct.shape))].mean()
        for _ in range(RESAMPLE_COUNT)
    ]
    low_pct, high_pct = 100 * np.quantile(means, [0.025, 0.975])
    return float(low_pct), float(high_pct)


def prepare_labels(variant: AblationVariant, data_directory: Path, output_directory: Path) -> Path:
    """Return the data that `variant` trains on.

    That is `data_directory` for the selection "all". Otherwise it is a new CSV of `val` and of the
    training images, of which LABELLED_FRACTION keep their labels.
    """
    if variant.selection == "all":
        return data_directory
    split = split_set(ImageSet(kind="leaves"), data_directory)
    images = split.train
    seed = variant.recipe.seed
    label_count = max(round(LABELLED_FRACTION * len(images)), 2)
    indices = np.random.default_rng(seed).permutation(len(images))[:label_count]
    if variant.embedder:
        teacher = EmbeddingTeacher(variant.embedder.model, variant.embedder.side)
        embeddings = teacher.embed_images([image.path for image in images])
        class_count = len({image.label for image in images})
        cluster_count = class_count if variant.selection == "centres" else label_count
        indices = select_images(embeddings, label_count, cluster_count, seed)[0]
    labelled_indices = set(indices.tolist())
    rows = [
        image if index in labelled_indices else replace(image, label="")
        for index, image in enumerate(images)
    ]
    trained_classes = {image.label for image in rows}
    rows += [image for image in split.val if image.label in trained_classes]
    path = output_directory / f"labels-{variant.selection}-{seed}.csv"
    write_listing(path, rows, splits=True)
    return path


def _summarize_seeds(reports: list[Report], metric_names: tuple[str, ...]) -> Row:
    names = [name for name in metric_names if name in reports[0].figures]
    means = {name: statistics.fmean(report.figures[name] for report in reports) for name in names}
    accuracies_pct = [report.figures["accuracy_pct"] for report in reports]
    is_correct = [report.outcomes["found"] == report.outcomes["truth"] for report in reports]
    low_pct, high_pct = compute_accuracy_interval(np.array(is_correct))
    return {
        **means,
        "accuracy_sd": statistics.stdev(accuracies_pct) if len(reports) > 1 else None,
        "accuracy_low_pct": low_pct,
        "accuracy_high_pct": high_pct,
    }


def _drop_unlabelled(recipe: Recipe) -> Recipe:
    return recipe.model_copy(update={"fixmatch": None, "teacher": None})
