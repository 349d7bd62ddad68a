"""The one training loop."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from edge.datasets.indexing import write_listing
from edge.errors import EdgeError
from edge_training import tasks
from edge_training.data.classes import ClassDataset
from edge_training.data.dataset import MixedDataset
from edge_training.data.loader import load_batches
from edge_training.data.segmentation import SegmentationDataset
from edge_training.head_refit import refit_head
from edge_training.models.backbones import TransformerBackbone
from edge_training.models.ensemble import EnsembleClassifier
from edge_training.models.factory import create_model
from edge_training.models.loading import load_parent_weights, load_trained_network
from edge_training.models.site_adapter import SiteSegmenter
from edge_training.objectives.base import Objective
from edge_training.objectives.classification import ClassificationLoss
from edge_training.optimization import create_optimizer, set_learning_rates
from edge_training.recipe import Recipe
from edge_training.run import RunDirectory, RunSettings, load_weights
from edge_training.site_adaptation import initialize_site_adapter
from edge_training.validation import Validator

CHECKPOINT_INTERVAL_STEPS = 100
GPU_CHECKPOINT_INTERVAL_STEPS = 1000
GPU_LOSS_READ_INTERVAL_STEPS = 20  # reading a loss blocks until the GPU is idle
LOSS_READ_INTERVAL_STEPS = 1
MAX_GRADIENT_NORM = 5.0
log = logging.getLogger("edge.train")


class DivergenceError(EdgeError):
    """The loss is NaN or infinite."""


@dataclass(frozen=True)
class TrainingProgress:
    step: int
    steps: int
    loss: float


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Dead channels leave denormals, which are slow on a CPU. The mode affects NumPy too."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_flush_denormals()
def train(
    recipe: Recipe,
    data: Path,
    out: Path,
    report: Callable[[TrainingProgress], None] = lambda _: None,
    *,
    dataset: MixedDataset | None = None,
    network: nn.Module | None = None,
    save_figures: bool = True,
) -> RunDirectory:
    """Train into the directory `out`. The same call resumes from the last checkpoint.

    A caller with many runs can pass the `dataset` that it has loaded, or an initial `network`.
    """
    uses_gpu = torch.cuda.is_available()
    accelerator = Accelerator(cpu=not uses_gpu, mixed_precision=_choose_mixed_precision(uses_gpu))
    with accelerator.main_process_first():  # which fills the teacher's cache for the others
        dataset = dataset or tasks.create_dataset(recipe, data)
    dataset.recipe = recipe
    torch.manual_seed(recipe.seed)
    objective = tasks.create_objective(network or _create_network(recipe, dataset), dataset)
    run = RunDirectory(out)
    settings = RunSettings(recipe=recipe, data=data.resolve(), classes=dataset.classes)
    if accelerator.is_main_process and run.write_settings(settings):
        for image_set, split in dataset.splits:
            if split.val:
                listing_path = run.get_listing_path(recipe.sets.index(image_set))
                write_listing(listing_path, split.val, absolute=True)
    accelerator.wait_for_everyone()

    objective.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = create_optimizer(objective, recipe)
    completed_steps = run.load_checkpoint(objective.get_checkpoint_parts(), optimizer)
    validator = Validator(run, settings, objective.deployed_network, completed_steps)
    distributed_objective, distributed_optimizer = accelerator.prepare(objective, optimizer)
    interval_steps = GPU_CHECKPOINT_INTERVAL_STEPS if uses_gpu else CHECKPOINT_INTERVAL_STEPS
    read_interval_steps = GPU_LOSS_READ_INTERVAL_STEPS if uses_gpu else LOSS_READ_INTERVAL_STEPS
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    unread_losses: list[Tensor] = []
    steps = range(completed_steps, recipe.steps)
    batches = load_batches(dataset, steps, accelerator.process_index, uses_gpu)
    distributed_objective.train()

    for step, batch in zip(steps, batches, strict=False):
        torch.manual_seed(hash((recipe.seed, step, accelerator.process_index)))
        set_learning_rates(optimizer, recipe, step)
        loss = distributed_objective(batch.to(accelerator.device), step)
        distributed_optimizer.zero_grad()
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        distributed_optimizer.step()
        if objective.ema:
            objective.ema.update(objective.network, step)
        unread_losses.append(loss.detach())
        completed_steps = step + 1
        is_check_due = validator.is_check_due(completed_steps)
        is_checkpoint_due = (
            is_check_due
            or validator.is_check_due(completed_steps + 1)  # which can take minutes
            or completed_steps % interval_steps == 0
        )
        if is_checkpoint_due or completed_steps % read_interval_steps == 0:
            for progress in _read_losses(unread_losses, completed_steps, recipe.steps):
                if accelerator.is_main_process:
                    validator.record_loss(progress.step, progress.loss)
                    report(progress)
            unread_losses.clear()
        if is_check_due:
            if accelerator.is_main_process:
                with _use_final_head(objective, dataset):
                    if validator.run_check(completed_steps):
                        accelerator.set_trigger()
            distributed_objective.train()
            if accelerator.check_trigger():
                log.info("No gain in %d checks; stopping at step %d.", recipe.patience, step + 1)
                completed_steps = recipe.steps
        if accelerator.is_main_process and is_checkpoint_due:
            run.save_checkpoint(completed_steps, objective.get_checkpoint_parts(), optimizer)
        if completed_steps == recipe.steps:
            break
    if accelerator.is_main_process and save_figures:
        validator.save_figures()
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    return run


def _read_losses(
    losses: list[Tensor], completed_steps: int, steps: int
) -> Iterator[TrainingProgress]:
    """Yield the progress of the last `len(losses)` steps. NaN or inf raises DivergenceError."""
    for step, loss in enumerate(torch.stack(losses).tolist(), completed_steps - len(losses)):
        if not math.isfinite(loss):
            raise DivergenceError(f"training diverged at step {step}; lower the learning_rate")
        yield TrainingProgress(step + 1, steps, loss)


def _create_network(recipe: Recipe, dataset: MixedDataset) -> nn.Module:
    freeze_stem = recipe.freeze_stem and recipe.pretrained
    pretrained = recipe.pretrained and not recipe.start
    network: nn.Module = create_model(recipe, len(dataset.classes), pretrained, freeze_stem)
    if isinstance(network, SiteSegmenter):
        assert isinstance(dataset, SegmentationDataset)
        initialize_site_adapter(network, dataset)
        return network
    if recipe.frozen_blocks:
        backbone = getattr(network, "backbone", None)
        if not isinstance(backbone, TransformerBackbone):
            raise EdgeError(f"frozen_blocks needs a ViT backbone, got {recipe.backbone!r}")
        backbone.freeze_blocks(recipe.frozen_blocks)
    if recipe.start:
        load_parent_weights(network, dataset.classes, recipe.start)
    # A head that is refitted while joined relies on the companion, which has fitted those photos.
    if isinstance(network, EnsembleClassifier) and (recipe.refit_head or not recipe.start):
        _load_companion(network, recipe, dataset.classes)
    return network


def _load_companion(network: EnsembleClassifier, recipe: Recipe, classes: list[str]) -> None:
    """Load `recipe.companion` into `network`, and leave it unjoined."""
    assert recipe.companion
    companion = load_trained_network(Path(recipe.companion))
    if companion.classes != classes:
        raise EdgeError(
            f"the companion {recipe.companion} has the classes {companion.classes}, "
            f"expected {classes}"
        )
    if network.companion_gain:
        network.separate_companion()
    load_weights(network.companion, companion.network.state_dict(), recipe.companion)


@contextmanager
def _use_final_head(objective: Objective, dataset: MixedDataset) -> Iterator[None]:
    """Apply `refit_head` and `companion` for one check, since any check may be the exported one.

    Training continues from the weights without them.
    """
    network = objective.deployed_network
    training_state = copy.deepcopy(network.state_dict())
    if dataset.recipe.refit_head:
        assert isinstance(objective, ClassificationLoss) and isinstance(dataset, ClassDataset)
        refit_head(objective, dataset)
    if isinstance(network, EnsembleClassifier) and not network.companion_gain:
        network.join_companion()
    yield
    network.load_state_dict(training_state)


def _choose_mixed_precision(uses_gpu: bool) -> str:
    """Use bf16 only where the hardware has it; emulated, it is far slower than float32."""
    if uses_gpu:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    cpu_description = Path("/proc/cpuinfo").read_text(encoding="ascii", errors="replace")
    return "bf16" if "avx512_bf16" in cpu_description else "no"
