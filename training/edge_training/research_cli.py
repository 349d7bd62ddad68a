"""`edge search` and `edge ablate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from edge.cli import options
from edge.cli.output import print_rows, show_progress
from edge.errors import EdgeError
from edge_training.train_cli import Sets, Settings, parse_settings

OVERRIDES_BY_EXPERIMENT: dict[str, dict[str, object]] = {
    "raw": {},
    "balanced": {"balance": 1},
    "grey": {"grey": True},
}
Data = Annotated[
    Path, typer.Argument(help="Class directories, or the parent of the recipe's sets.")
]


def search(
    data: Data,
    out: Annotated[Path, typer.Option(help="The run directory. An unfinished search is resumed.")],
    minutes: Annotated[
        float, typer.Option(min=0.05, help="The time budget of the whole search.")
    ] = 60,
    max_latency_ms: Annotated[
        float | None, typer.Option(min=0, help="Of the exported FP32 model, on one core here.")
    ] = None,
    strategy: Annotated[
        Literal["bayes", "random", "seed"],
        typer.Option(help="The paper's search; random morphs; or the seed network alone."),
    ] = "bayes",
    experiment: Annotated[
        Literal["raw", "balanced", "grey"],
        typer.Option(help="One of the paper's three experiments."),
    ] = "raw",
    default: Annotated[bool, typer.Option(help="Also train the pretrained default.")] = True,
    recipe: Annotated[str, typer.Option(help="A TOML file, or 'search-paper'.")] = "search",
    sets: Sets = None,
    settings: Settings = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Search for a classifier's architecture by network morphism, within a time budget."""
    from edge_training.default_recipes import create_pooled_sets
    from edge_training.recipe import find_recipe
    from edge_training.research.search.history import SearchSettings
    from edge_training.research.search.runner import ArchitectureSearch

    selected_recipe = (
        find_recipe(recipe)
        .copy_with_overrides(**parse_settings(settings))
        .copy_with_overrides(**OVERRIDES_BY_EXPERIMENT[experiment])
    )
    if selected_recipe.network != "searched":
        raise EdgeError(f'{recipe}: a search needs network = "searched"')
    search_settings = SearchSettings(
        recipe=selected_recipe.copy_with_overrides(sets=create_pooled_sets(data, sets)),
        data=data.resolve(),
        strategy=strategy,
        max_latency_ms=max_latency_ms,
        with_default=default,
    )
    with show_progress("Searching, seconds", round(60 * minutes)) as update_progress:
        architecture_search = ArchitectureSearch(
            search_settings,
            out,
            minutes,
            lambda spent_s, description: update_progress(round(spent_s), description),
        )
        architecture_search.run()
    print_rows(architecture_search.history.to_rows(), as_json, as_csv)
    typer.echo(f"Picture: {out / 'search.png'}. Next: edge export {out} --out BUNDLE", err=True)


def ablate(
    study: Annotated[
        Literal["fixmatch", "few-labels", "sresnet", "seeds"],
        typer.Argument(help="Which table. 'seeds' repeats one classifier's recipe unchanged."),
    ],
    data: Data,
    out: Annotated[Path, typer.Option(help="The directory of the runs. Finished runs are reused.")],
    recipe: Annotated[
        str | None, typer.Option(help="A recipe to use instead of the paper's.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each variant.")] = 1,
    sets: Sets = None,
    settings: Settings = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Repeat a paper's table: train each variant, and measure it on the test split."""
    from edge_training.default_recipes import create_pooled_sets
    from edge_training.recipe import find_recipe
    from edge_training.research import ablations

    selected_recipe = find_recipe(
        recipe or ablations.STUDIES[study].default_recipe_name
    ).copy_with_overrides(**parse_settings(settings))
    if sets and study not in ("sresnet", "seeds"):
        raise EdgeError(f"--sets is for the studies sresnet and seeds, got {study!r}")
    selected_recipe = selected_recipe.copy_with_overrides(sets=create_pooled_sets(data, sets))
    print_rows(ablations.run_ablation(study, selected_recipe, data, out, seeds), as_json, as_csv)
