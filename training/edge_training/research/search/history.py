"""Store the trials of a search in `search.json`, which is saved at each trial's start and end."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from matplotlib.figure import Figure
from pydantic import ValidationError

from edge.errors import EdgeError, format_validation_error
from edge.files.atomic import write_atomically
from edge.files.tables import Row, write_table
from edge.files.toml import StrictModel
from edge_training.recipe import Recipe
from edge_training.research.search.architecture import Architecture

Strategy = Literal["bayes", "random", "seed"]
Status = Literal["running", "ok", "too_slow", "diverged", "out_of_memory", "interrupted"]


class SearchSettings(StrictModel):
    recipe: Recipe
    data: Path
    strategy: Strategy
    max_latency_ms: float | None
    with_default: bool


class SearchTrial(StrictModel):
    role: Literal["default", "trial", "final"] = "trial"
    architecture: Architecture | None = None
    parent: int | None = None
    morphs: str = ""
    status: Status = "running"
    steps: int = 0
    seconds: float = 0
    latency_ms: float | None = None
    accuracy_pct: float | None = None  # on the validation photos
    test_accuracy_pct: float | None = None  # for the roles final and default; never used to select


class SearchHistory(StrictModel):
    version: Literal[1] = 1
    plan: SearchSettings
    trials: list[SearchTrial] = []

    @classmethod
    def load_or_create(cls, directory: Path, settings: SearchSettings) -> SearchHistory:
        try:
            history = cls.model_validate_json((directory / "search.json").read_bytes())
        except FileNotFoundError:
            if directory.exists() and any(directory.iterdir()):
                raise EdgeError(f"{directory}: is not empty, and holds no search") from None
            return cls(plan=settings)
        except ValidationError as error:
            raise EdgeError(
                f"{directory / 'search.json'}: {format_validation_error(error)}"
            ) from error
        if history.plan != settings:
            raise EdgeError(f"{directory}: holds a search with other settings; choose a new --out")
        return history

    def save_files(self, directory: Path) -> None:
        write_atomically(directory / "search.json", self.model_dump_json(indent=1))
        write_table(directory / "history.csv", self.to_rows())

    def to_rows(self) -> list[Row]:
        return [
            {"trial": number, **dict(trial), "architecture": str(trial.architecture or "mobilenet")}
            for number, trial in enumerate(self.trials)
        ]

    def plot(self) -> Figure:
        figure = Figure((7, 5), layout="constrained")
        axes = figure.subplots()
        styles = {
            "trial": ("o", "trials"),
            "final": ("*", "the best, trained further"),
            "default": ("s", "pretrained default"),
        }
        for role, (marker, label) in styles.items():
            points = {
                number: (trial.latency_ms or 0, trial.accuracy_pct or 0)
                for number, trial in enumerate(self.trials)
                if (trial.role, trial.status) == (role, "ok")
            }
            if points:
                axes.plot(*zip(*points.values(), strict=True), marker, markersize=9, label=label)
            for number, point in points.items():
                axes.annotate(str(number), point, (6, 3), textcoords="offset points")
        if self.plan.max_latency_ms:
            axes.axvline(self.plan.max_latency_ms, color="grey", linestyle=":", label="limit")
        axes.set(xlabel="latency, ms (FP32, one core)", ylabel="validation accuracy, %")
        axes.legend()
        return figure
