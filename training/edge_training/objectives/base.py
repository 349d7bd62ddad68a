"""What the objectives of both tasks share: augmentation, averaging and feature distillation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from timm.utils.model_ema import ModelEmaV3
from torch import Tensor, nn
from torch.nn import functional

from edge_training.augmentation.photometric import augment_batch
from edge_training.data.dataset import Batch, MixedDataset
from edge_training.teachers import OnlineTeacher, resample_map

SELF_TRAINING_START = 0.3  # of the run; earlier, the averaged network's labels are too poor
Outputs = dict[str, Tensor]


class FeatureDistillation(nn.Module):
    """The cosine distance between projected student features and the teacher's."""

    def __init__(self, student_size: int, teacher_size: int) -> None:
        super().__init__()
        self.map = nn.Linear(student_size, teacher_size) if teacher_size else None

    def forward(self, features: Tensor, teacher_features: Tensor) -> Tensor | float:
        """Both have channels last. All-zero teacher vectors are ignored."""
        if self.map is None:
            return 0.0
        similarity = functional.cosine_similarity(self.map(features).float(), teacher_features, -1)
        return ((1 - similarity) * teacher_features.any(-1)).mean()


class Objective(nn.Module, ABC):
    """A network together with its loss, so that one module holds all that a step changes."""

    def __init__(self, network: Any, dataset: MixedDataset, pooled_size: int) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe = dataset.recipe
        self.teacher = None
        if recipe.teacher and recipe.teacher.online:
            self.teacher = OnlineTeacher(recipe, dataset.classes)
            teacher_size = self.teacher.feature_size if recipe.teacher.weight else 0
            self.distillation = FeatureDistillation(network.feature_size, teacher_size)
        else:
            self.distillation = FeatureDistillation(pooled_size, dataset.embedding_size)
        self.ema: Any = None
        if recipe.ema_decay:
            self.ema = ModelEmaV3(network, recipe.ema_decay, use_warmup=True, warmup_power=0.9)
            self.ema.requires_grad_(False)

    @property
    def deployed_network(self) -> Any:
        """The network that is validated and exported."""
        return self.ema.module if self.ema else self.network

    def get_checkpoint_parts(self) -> dict[str, nn.Module]:
        """Return the modules to save, by their stored names."""
        parts = {"network": self.network, "imitation": self.distillation}
        return parts | ({"ema": self.ema.module} if self.ema else {})

    def train(self, mode: bool = True) -> Objective:
        super().train(mode)
        if self.recipe.replay:
            self.network.eval()
        if self.recipe.freeze_batch_norm:
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def forward(self, batch: Batch, step: int) -> Tensor:
        recipe = self.recipe
        outputs = self.run_network(
            augment_batch(batch.images) if recipe.augment == "field" else batch.images
        )
        loss = self.compute_supervised_loss(outputs, batch)
        if recipe.teacher and self.teacher:
            targets = self.teacher.compute_targets(batch.images)
            loss = loss + recipe.teacher.weight * self._distil_features(outputs, targets)
            if "mask" in targets:
                output_loss = self.compute_distillation_loss(outputs, targets, batch)
                loss = loss + recipe.teacher.output_weight * output_loss
        elif recipe.teacher:
            pooled = self.pool_features(outputs)
            loss = loss + recipe.teacher.weight * self.distillation(pooled, batch.embeddings)
        if recipe.self_training and step >= SELF_TRAINING_START * recipe.steps:
            averaged_outputs = self.ema.module.eval()(batch.images)
            self_training_loss = self.compute_self_training_loss(outputs, averaged_outputs, batch)
            loss = loss + recipe.self_training * self_training_loss
        return loss

    def run_network(self, images: Tensor) -> Outputs:
        return self.network(images)

    @abstractmethod
    def pool_features(self, outputs: Outputs) -> Tensor: ...

    @abstractmethod
    def compute_supervised_loss(self, outputs: Outputs, batch: Batch) -> Tensor: ...

    @abstractmethod
    def compute_distillation_loss(self, outputs: Outputs, targets: Outputs, batch: Batch) -> Tensor:
        """Compare `outputs` with the masks and classes of `OnlineTeacher.compute_targets`."""

    @abstractmethod
    def compute_self_training_loss(
        self, outputs: Outputs, averaged_outputs: Outputs, batch: Batch
    ) -> Tensor:
        """Train on the averaged network's confident predictions, where `batch` has no label."""

    def _distil_features(self, outputs: Outputs, targets: Outputs) -> Tensor | float:
        features = outputs["backbone_features"]
        teacher_features = resample_map(targets["features"].float(), features.shape[2:])
        # The mean carries no information, and would dominate the cosine.
        teacher_features = teacher_features - teacher_features.mean((0, 2, 3), keepdim=True)
        return self.distillation(features.permute(0, 2, 3, 1), teacher_features.permute(0, 2, 3, 1))


def compute_weighted_mean(values: Tensor, weights: Tensor, dimensions: tuple[int, ...]) -> Tensor:
    return (values * weights).sum(dimensions) / (weights.sum(dimensions) + 1e-3)
