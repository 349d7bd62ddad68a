"""`edge train`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edge.cli.output import show_progress
from edge.errors import EdgeError

if TYPE_CHECKING:
    from edge_training.recipe import Recipe

Sets = Annotated[
    str | None, typer.Option(help="Several sets under DATA, whose classes are pooled: a,b.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", help="Replace a key of the recipe, in TOML: 'sides=[96]'. Repeatable."),
]


def train(
    data: Annotated[
        Path,
        typer.Argument(
            help="Class directories, a CSV of files and labels, images/ and masks/, "
            "or a directory that `edge label` worked on."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The run directory. An unfinished run is resumed.")],
    recipe: Annotated[
        str | None,
        typer.Option(help="A TOML file, or a built-in name such as 'tomato-nano'."),
    ] = None,
    unlabelled: Annotated[
        Path | None, typer.Option(help="A directory of photos with no labels, to learn from too.")
    ] = None,
    sets: Sets = None,
    start: Annotated[
        Path | None, typer.Option(help="Fine-tune this starter, bundle or run.")
    ] = None,
    all_layers: Annotated[
        bool,
        typer.Option(
            "--all-layers",
            help="With --start, train the whole network instead of a site adapter or a head. "
            "It then gets worse on the sites and classes that DATA lacks.",
        ),
    ] = False,
    teacher: Annotated[
        str | None, typer.Option(help="A run, bundle or timm model, instead of the recipe's.")
    ] = None,
    crop: Annotated[str | None, typer.Option(help="The crop that the bundle will name.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Instead of the recipe's.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Instead of the recipe's.")] = None,
    settings: Settings = None,
) -> None:
    """Train a model on labelled photos, or fine-tune one."""
    from edge_training import loop
    from edge_training.default_recipes import create_pooled_sets

    final_recipe = _choose_recipe(data, recipe, start, crop, unlabelled is not None, all_layers)
    final_recipe = final_recipe.copy_with_overrides(**parse_settings(settings)).copy_with_overrides(
        steps=steps, seed=seed, start=start, crop=crop, sets=create_pooled_sets(data, sets)
    )
    if teacher:
        final_recipe = _replace_teacher(final_recipe, teacher)
    if unlabelled:
        final_recipe = _add_unlabelled_set(final_recipe, unlabelled)
    with show_progress("Training", final_recipe.steps) as advance:
        loop.train(
            final_recipe,
            data,
            out,
            lambda progress: advance(progress.step, f"loss {progress.loss:.3f}"),
        )
    typer.echo(f"Trained. Next: edge export {out} --out BUNDLE")


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads("\n".join(settings or []))
    except tomli.TOMLDecodeError as error:
        raise EdgeError(
            f"--set takes TOML, such as 'sides=[96]' or 'network=\"x\"': {error}"
        ) from error


def _choose_recipe(
    data: Path,
    name: str | None,
    start: Path | None,
    crop: str | None,
    has_unlabelled: bool,
    all_layers: bool,
) -> Recipe:
    from edge_training.default_recipes import create_default_recipe, create_fine_tuning_recipe
    from edge_training.models.loading import load_trained_network
    from edge_training.recipe import find_recipe

    if name:
        return find_recipe(name)
    if start:
        return create_fine_tuning_recipe(data, start, load_trained_network(start), crop, all_layers)
    return find_recipe("few-labels") if has_unlabelled else create_default_recipe(data)


def _replace_teacher(recipe: Recipe, model: str) -> Recipe:
    from edge_training.recipe import TeacherSettings

    settings = recipe.teacher or TeacherSettings(online=True, side=recipe.sides[-1])
    return recipe.copy_with_overrides(teacher=settings.model_copy(update={"model": model}))


def _add_unlabelled_set(recipe: Recipe, directory: Path) -> Recipe:
    """Add `directory` as FixMatch's pool, or as frames for a teacher or the parent to label."""
    from edge_training.recipe import ImageSet

    path = str(directory.resolve())
    if recipe.fixmatch:
        image_set = ImageSet(kind="unlabelled", path=path)
    elif recipe.site_count or (recipe.teacher and recipe.teacher.online):
        share = sum(image_set.share for image_set in recipe.sets) / 4
        image_set = ImageSet(kind="frames", path=path, share=share)
    else:
        raise EdgeError(
            "--unlabelled needs --start, or a recipe with [fixmatch] or an online teacher"
        )
    return recipe.copy_with_overrides(sets=[*recipe.sets, image_set])
