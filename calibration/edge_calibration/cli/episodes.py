"""`edge episodes`."""

from __future__ import annotations

from collections.abc import Collection
from itertools import product
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from edge.cli import options
from edge.cli.output import print_rows
from edge.errors import EdgeError

MAX_IMAGE_COUNT = 999
TRANSDUCTIVE = "queries"


def episodes(
    sets: Annotated[
        list[Path], typer.Argument(help="Sets with one directory per class; all splits are used.")
    ],
    bundle: Annotated[Path, typer.Option(help="A backbone that has seen none of the classes.")],
    classes: Annotated[
        str | None, typer.Option(help="Comma-separated class names. By default the paper's ten.")
    ] = None,
    learners: Annotated[
        str, typer.Option(help="Comma-separated: default, ici, confidence.")
    ] = "default,ici,confidence",
    classifiers: Annotated[
        str, typer.Option(help="Comma-separated: svm, knn, forest, logistic.")
    ] = "svm",
    shots: Annotated[str, typer.Option(help="Labelled photos per class.")] = "1,5,10",
    unlabelled: Annotated[
        str, typer.Option(help="Unlabelled photos per class. 'queries' is the transductive form.")
    ] = "0,15,30,50",
    ways: Annotated[int, typer.Option(min=2)] = 10,
    episode_count: Annotated[int, typer.Option("--episodes", min=2)] = 500,
    dimensions: Annotated[
        int, typer.Option(min=1, max=100, help="PCA components. The paper keeps 5.")
    ] = 5,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    seed_count: Annotated[
        int, typer.Option("--seeds", min=1, help="Repeat with this many seeds, from --seed.")
    ] = 1,
    cache_path: Annotated[
        Path | None, typer.Option("--cache", help="An .npz file that keeps the embeddings.")
    ] = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Run the few-shot paper's protocol, with 95% intervals."""
    from edge.api import load
    from edge_calibration.research import ici
    from edge_calibration.research.class_features import load_class_features
    from edge_calibration.research.episodes import TARGET_CLASSES, EpisodeProtocol, Learner

    counts = [str(count) for count in range(MAX_IMAGE_COUNT + 1)]
    protocols = dict.fromkeys(
        EpisodeProtocol(
            learner=learner,
            classifier="svm" if learner == "default" else classifier,
            ways=ways,
            shots=int(shot_count),
            unlabelled=0 if pool == TRANSDUCTIVE else int(pool),
            transductive=pool == TRANSDUCTIVE,
            dimensions=dimensions,
        )
        for learner, classifier, shot_count, pool in product(
            _parse_choices("--learners", learners, get_args(Learner)),
            _parse_choices("--classifiers", classifiers, get_args(ici.ClassifierName)),
            _parse_choices("--shots", shots, counts[1:]),
            _parse_choices("--unlabelled", unlabelled, [*counts, TRANSDUCTIVE]),
        )
    )
    model = load(bundle, threads=1)
    class_names = classes.split(",") if classes else TARGET_CLASSES
    if trained := [name for name in class_names if name in model.manifest.classes]:
        raise EdgeError(
            f"{bundle}: was trained on {', '.join(trained)}, so it cannot be tested on that"
        )
    features = load_class_features(model, sets, class_names, cache_path)
    rows = (
        protocol.run(features, episode_count, run_seed)
        for protocol, run_seed in product(protocols, range(seed, seed + seed_count))
    )
    print_rows(rows, as_json, as_csv)


def _parse_choices(option: str, text: str, allowed: Collection[str]) -> list[Any]:
    choices = [choice.strip() for choice in text.split(",")]
    if invalid := [choice for choice in choices if choice not in allowed]:
        raise EdgeError(f"{option} {text}: {invalid[0]!r} is not allowed here; see --help")
    return choices
