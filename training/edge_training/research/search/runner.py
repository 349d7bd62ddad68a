"""Search within a time budget. Each trial is a run, and the best one is trained further."""

from __future__ import annotations

import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edge.errors import EdgeError
from edge.inference.onnx_runtime import open_onnx
from edge_export.from_torch import export_onnx
from edge_training import loop, tasks
from edge_training.data.dataset import MixedDataset
from edge_training.export_sources import load_run
from edge_training.models.export_wrapper import ExportWrapper
from edge_training.models.factory import create_model
from edge_training.recipe import Recipe
from edge_training.research.search import acquisition
from edge_training.research.search.architecture import Architecture
from edge_training.research.search.history import SearchHistory, SearchSettings, SearchTrial
from edge_training.research.search.network import MorphableNetwork, morph_network
from edge_training.run import RunDirectory
from edge_training.validation import measure_test_split, read_best_score

# Fractions of the time budget.
DEFAULT_FRACTION = 0.2
TRIAL_FRACTION = 0.08
FINAL_FRACTION = 0.3
MAX_GROWTH = 2.0  # a child's multiplications over its parent's
FINAL_PATIENCE_RATIO = 6  # to a trial's `patience`; the paper has 30 epochs against 5
log = logging.getLogger("edge.search")


class ArchitectureSearch:
    def __init__(
        self,
        settings: SearchSettings,
        output_directory: Path,
        minutes: float,
        report_progress: Callable[[float, str], None],
    ) -> None:
        self._settings = settings
        self._output_directory = output_directory
        self._budget_s = 60 * minutes
        self._report_progress = report_progress
        self.history = SearchHistory.load_or_create(output_directory, settings)
        self._trials = self.history.trials
        self._dataset = tasks.create_dataset(settings.recipe, settings.data)
        if not any(split.val for _, split in self._dataset.splits):
            raise EdgeError(
                f"{settings.data}: too few photos to hold any out, and a search needs some"
            )

    def run(self) -> None:
        self._resolve_interrupted_trial()
        if self._settings.with_default and not self._get_completed_trials("default"):
            self._train_default()
        while not self._get_completed_trials("final") and (
            self._get_remaining_s() > (FINAL_FRACTION + TRIAL_FRACTION / 2) * self._budget_s
            or not self._get_completed_trials("trial")
        ):
            if not self._run_next_trial():
                break
        if not self._get_completed_trials("trial"):
            raise EdgeError(f"no trial succeeded; see {self._output_directory / 'history.csv'}")
        if not self._get_completed_trials("final"):
            self._train_final()
        self.history.plot().savefig(self._output_directory / "search.png")

    def _resolve_interrupted_trial(self) -> None:
        """Skip a trial that was killed, since it may have exhausted the memory."""
        if self._trials and self._trials[-1].status == "running":
            self._trials[-1] = self._trials[-1].model_copy(update={"status": "interrupted"})

    def _get_completed_trials(self, role: str) -> dict[int, SearchTrial]:
        return {
            number: trial
            for number, trial in enumerate(self._trials)
            if (trial.role, trial.status) == (role, "ok")
        }

    def _get_remaining_s(self) -> float:
        return self._budget_s - sum(trial.seconds for trial in self._trials)

    def _get_trial_directory(self, number: int) -> Path:
        return self._output_directory / "trials" / str(number)

    def _run_next_trial(self) -> bool:
        started_s = time.monotonic()
        recipe = self._settings.recipe
        completed_trials = self._get_completed_trials("trial")
        torch.manual_seed(recipe.seed + len(self._trials))
        if not completed_trials:
            if any(
                previous.role == "trial" and previous.status != "interrupted"
                for previous in self._trials
            ):
                return False  # the seed itself fails, and every child is larger
            seed = recipe.architecture or Architecture.create_seed(round(64 * recipe.width))
            network = MorphableNetwork(seed, len(self._dataset.classes), recipe.grey)
            trial = SearchTrial(architecture=seed)
        elif (child := self._propose_child(completed_trials)) is None:
            return False
        else:
            parent = list(completed_trials)[child.parent]
            network = load_run(self._get_trial_directory(parent))[1]
            for morph in child.morphs:
                network = morph_network(network, morph, self._dataset.create_batch(0).images)
            morphs = " ".join(map(str, child.morphs))
            trial = SearchTrial(architecture=child.architecture, parent=parent, morphs=morphs)
        recipe = recipe.copy_with_overrides(architecture=trial.architecture)
        self._run_trial(
            trial,
            recipe,
            network,
            self._dataset,
            started_s + TRIAL_FRACTION * self._budget_s,
            started_s,
        )
        return True

    def _propose_child(
        self, completed_trials: dict[int, SearchTrial]
    ) -> acquisition.SearchCandidate | None:
        parents = list(completed_trials.values())
        limit_ms = self._settings.max_latency_ms
        architectures = [trial.architecture for trial in parents if trial.architecture]
        scores = np.array([trial.accuracy_pct for trial in parents]) / 100
        if self._settings.strategy == "seed":
            return acquisition.SearchCandidate(len(architectures) - 1, (), architectures[-1])
        evaluated = {trial.architecture for trial in self._trials}

        def is_allowed(child: acquisition.SearchCandidate) -> bool:
            growth = (
                child.architecture.count_multiplications()
                / architectures[child.parent].count_multiplications()
            )
            estimated_ms = growth * (parents[child.parent].latency_ms or 0)  # measured later
            is_within_latency = limit_ms is None or estimated_ms <= 1.2 * limit_ms
            return (
                is_within_latency and growth <= MAX_GROWTH and child.architecture not in evaluated
            )

        propose = (
            acquisition.propose_candidate
            if self._settings.strategy == "bayes"
            else acquisition.propose_random_candidate
        )
        rng = np.random.default_rng([self._settings.recipe.seed, len(self._trials)])
        return propose(architectures, scores, is_allowed, rng)

    def _train_default(self) -> None:
        started_s = time.monotonic()
        image_size = max(32 * (self._settings.recipe.sides[-1] // 32), 128)
        recipe = Recipe(
            task="classification",
            crop=self._settings.recipe.crop,
            batch=32,
            sides=[image_size],
            steps=20_000,
            augment="plain",
            checks=1,
            sets=self._settings.recipe.sets,
        )
        dataset = tasks.create_dataset(recipe, self._settings.data)
        network = create_model(recipe, len(dataset.classes), pretrained=True, freeze_stem=True)
        deadline_s = started_s + DEFAULT_FRACTION * self._budget_s
        self._run_trial(
            SearchTrial(role="default"), recipe, network, dataset, deadline_s, started_s
        )

    def _train_final(self) -> None:
        started_s = time.monotonic()
        completed_trials = self._get_completed_trials("trial")
        best = max(completed_trials, key=lambda number: completed_trials[number].accuracy_pct or 0)
        settings, network = load_run(self._get_trial_directory(best))
        recipe = self._settings.recipe.copy_with_overrides(
            architecture=settings.recipe.architecture
        )
        recipe = recipe.copy_with_overrides(
            patience=recipe.patience and FINAL_PATIENCE_RATIO * recipe.patience
        )
        RunDirectory(self._output_directory).delete_weights()
        deadline_s = started_s + max(self._get_remaining_s(), FINAL_FRACTION * self._budget_s / 2)
        trial = SearchTrial(role="final", architecture=recipe.architecture, parent=best)
        self._run_trial(trial, recipe, network, self._dataset, deadline_s, started_s)
        if not self._get_completed_trials("final"):
            raise EdgeError(
                f"the last training failed; the best trial is {self._get_trial_directory(best)}"
            )

    def _run_trial(
        self,
        trial: SearchTrial,
        recipe: Recipe,
        network: Any,
        dataset: MixedDataset,
        deadline_s: float,
        started_s: float,
    ) -> None:
        number = len(self._trials)
        spent_s = self._budget_s - self._get_remaining_s()
        directory = (
            self._output_directory if trial.role == "final" else self._get_trial_directory(number)
        )
        self._trials.append(trial)
        self.history.save_files(self._output_directory)

        def report_progress(progress: loop.TrainingProgress) -> None:
            self._report_progress(
                spent_s + time.monotonic() - started_s, f"trial {number}, loss {progress.loss:.2f}"
            )

        results: dict[str, Any] = {"status": "ok"}
        try:
            results["latency_ms"] = measure_latency_ms(network, recipe.sides[-1])
            max_latency_ms = self._settings.max_latency_ms or np.inf
            if trial.role == "trial" and results["latency_ms"] > max_latency_ms:
                results["status"] = "too_slow"
            else:
                recipe = _fit_recipe_to_deadline(recipe, network, dataset, deadline_s)
                recipe = recipe.copy_with_overrides(seed=recipe.seed + number)
                shutil.rmtree(self._get_trial_directory(number), ignore_errors=True)
                run = loop.train(
                    recipe,
                    self._settings.data,
                    directory,
                    report_progress,
                    dataset=dataset,
                    network=network,
                    save_figures=trial.role == "final",
                )
                results |= {"steps": recipe.steps, "accuracy_pct": round(read_best_score(run), 2)}
        except loop.DivergenceError:
            results["status"] = "diverged"
        except (MemoryError, RuntimeError) as error:
            is_memory_error = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if not is_memory_error and "alloc" not in str(error):
                raise
            results["status"] = "out_of_memory"
        results["seconds"] = round(time.monotonic() - started_s, 1)
        needs_test = trial.role != "trial" and results["status"] == "ok"
        if needs_test and (report := measure_test_split(*load_run(directory))):
            results["test_accuracy_pct"] = round(report.figures["accuracy_pct"], 2)
        self._trials[number] = trial.model_copy(update=results)
        self.history.save_files(self._output_directory)
        log.info("Trial %d, %s: %s.", number, trial.architecture or "the default", results)


def measure_latency_ms(network: Any, image_size: int) -> float:
    """Time the exported FP32 graph on one core. The minimum of 15 runs excludes other load."""
    graph = export_onnx(
        ExportWrapper(network),
        list(ExportWrapper(network.cpu()).eval()(torch.zeros(1, image_size, image_size, 3))),
        (image_size, image_size),
    )
    session = open_onnx(graph.SerializeToString(), (image_size, image_size), 1)
    image_bgr = np.zeros((image_size, image_size, 3), np.uint8)
    times_s = []
    for _ in range(15):
        started_s = time.perf_counter()
        session.run(image_bgr)
        times_s.append(time.perf_counter() - started_s)
    return round(1000 * min(times_s), 3)


def _fit_recipe_to_deadline(
    recipe: Recipe, network: Any, dataset: MixedDataset, deadline_s: float
) -> Recipe:
    """Reduce `recipe.steps` to what fits before `deadline_s`, from the time of one step."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # eval mode keeps the statistics unchanged
    network.to(device, memory_format=torch.channels_last).eval()
    for _ in range(2):
        started_s = time.monotonic()
        network(dataset.create_batch(0).images.to(device))["features"].sum().backward()
        next(network.head.parameters()).sum().item()  # waits for a GPU
        step_s = 1.15 * (time.monotonic() - started_s)
    steps = int(
        np.clip((deadline_s - time.monotonic()) / step_s, min(5, recipe.steps), recipe.steps)
    )
    return recipe.copy_with_overrides(
        steps=steps, checks=max(recipe.checks * steps // recipe.steps, 1)
    )
