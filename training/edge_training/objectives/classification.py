"""The losses of a classifier."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge.bundle.agronomy import is_healthy_name
from edge_training.data.classes import ClassDataset
from edge_training.data.classification import HEALTHY, LABELLED, LEAF
from edge_training.data.dataset import Batch
from edge_training.data.samples import NO_CLASS, NO_LABEL, UNKNOWN_DISEASE
from edge_training.objectives.base import Objective, Outputs, compute_weighted_mean
from edge_training.objectives.pseudo_labels import PseudoLabels
from edge_training.objectives.replay import FeatureReplay
from edge_training.teachers import resample_map

SEPARATION_DELTA = 1e-3
TILING_PROBABILITY = 0.4
FEATURE_DROPOUT = 0.15
IMAGE_LOSS_WEIGHT = 0.6  # the rest goes to the cells
MIN_CONFIDENCE = 0.7  # for self-training
EXCLUDED_LOGIT = -50.0
SPATIAL = (1, 2)  # the dimensions of an NHWC map to average over


class ClassificationLoss(Objective):
    """The class of each image; with a leaf mask, also leaf or not and the class of each cell."""

    alpha: Tensor
    is_disease: Tensor

    def __init__(self, network: Any, dataset: ClassDataset) -> None:
        super().__init__(network, dataset, network.head.in_features)
        self.pseudo_labels = PseudoLabels(dataset)
        self.replay = None
        if self.recipe.replay and self.recipe.start:
            self.replay = FeatureReplay(self.recipe.start, dataset.classes)
            network.requires_grad_(False)
            nn.ModuleList([network.head, network.leaf]).requires_grad_(True)
        is_disease = torch.tensor([not is_healthy_name(name) for name in dataset.classes])
        self.register_buffer("is_disease", is_disease.float(), persistent=False)
        self._healthy_label = int(self.is_disease.argmin())
        rarity = torch.tensor(dataset.class_sizes).float() ** (
            -0.5 if self.recipe.focal_gamma else 0
        )
        self.register_buffer("alpha", rarity / rarity.mean(), persistent=False)

    def get_checkpoint_parts(self) -> dict[str, nn.Module]:
        return super().get_checkpoint_parts() | {"pseudo_labels": self.pseudo_labels}

    def forward(self, batch: Batch, step: int) -> Tensor:
        if self.recipe.fixmatch:
            # In training mode these few images would shift the normalization statistics.
            with torch.no_grad():
                pooled = self.pool_features(self.network.eval()(batch.weak_images))
                pseudo_labels = self.pseudo_labels(self.network.head(pooled), batch.pool_indices)
            self.train()
            batch.labels[-len(pseudo_labels) :] = pseudo_labels
        loss = super().forward(batch, step)
        return loss + self.recipe.replay * self.replay(self.network) if self.replay else loss

    def run_network(self, images: Tensor) -> Outputs:
        has_fixed_size = getattr(getattr(self.network, "backbone", None), "has_fixed_size", False)
        can_tile = self.recipe.augment == "field" and len(images) % 4 == 0 and not has_fixed_size
        if can_tile and torch.rand(()) < TILING_PROBABILITY:
            return run_tiled(self.network, images)
        return self.network(images)

    def pool_features(self, outputs: Outputs) -> Tensor:
        features = outputs["features"].permute(0, 2, 3, 1)
        return compute_weighted_mean(features, _get_leaf_weights(outputs), SPATIAL)

    def compute_supervised_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        truth = self.create_distribution(batch.labels, batch.label_noise)
        if "mask" in outputs:
            loss = functional.binary_cross_entropy_with_logits(
                outputs["mask"][:, 0].float(), batch.target[:, LEAF], batch.weight[:, LEAF]
            )
            sample_losses = self._compute_dense_losses(outputs, truth, batch)
        else:
            loss = truth.new_zeros(())
            logits = self.network.head(self.pool_features(outputs)).float()
            sample_losses = self.compute_class_loss(logits, truth)
        if self.recipe.separation:
            features = outputs.get("convolution_features", outputs["features"])
            pooled = self.pool_features(outputs | {"features": features}).float()
            penalty = compute_separation_penalty(pooled, batch.labels, len(self.is_disease))
            loss = loss + self.recipe.separation * penalty
        return loss + (self._compute_sample_weights(batch) * sample_losses).sum()

    def compute_distillation_loss(self, outputs: Outputs, targets: Outputs, batch: Batch) -> Tensor:
        size = outputs["mask"].shape[2:]
        leaf = resample_map(targets["mask"], size)
        leaf_weight = None
        logits = self._compute_cell_logits(outputs)
        cell_probabilities = targets["probabilities"]
        if self.recipe.teacher and not self.recipe.teacher.on_labels:
            leaf_weight = 1 - batch.weight[:, LEAF, None]
            # The label decides its own class; the teacher only ranks the other classes.
            is_label = batch.labels[:, None] == torch.arange(logits.shape[-1], device=logits.device)
            logits = logits.masked_fill(is_label[:, None, None], EXCLUDED_LOGIT)
            cell_probabilities = (cell_probabilities + 1e-9) * ~is_label[..., None, None]
        leaf_loss = functional.binary_cross_entropy_with_logits(
            outputs["mask"].float(), leaf, leaf_weight
        )
        weights = targets["mask"] + 0.02
        probabilities = resample_map(cell_probabilities * weights, size)
        probabilities = (probabilities / probabilities.sum(1, keepdim=True)).permute(0, 2, 3, 1)
        cell_loss = _compute_cross_entropy(logits, probabilities)
        teacher_logits = cell_probabilities.clamp(min=1e-20).log().permute(0, 2, 3, 1)
        teacher_logits = compute_weighted_mean(teacher_logits, weights.permute(0, 2, 3, 1), SPATIAL)
        image_logits = compute_weighted_mean(logits, _get_leaf_weights(outputs), SPATIAL)
        image_loss = _compute_cross_entropy(image_logits, teacher_logits.softmax(-1)).mean()
        return (
            leaf_loss + (image_loss + compute_weighted_mean(cell_loss, leaf[:, 0], (0, 1, 2))) / 2
        )

    def compute_self_training_loss(
        self, outputs: Outputs, averaged_outputs: Outputs, batch: Batch
    ) -> Tensor:
        features = averaged_outputs["features"].permute(0, 2, 3, 1)
        probabilities = self.ema.module.head(features).float().softmax(-1)
        leaf = averaged_outputs["mask"][:, 0].float().sigmoid()
        is_unlabelled = batch.target[:, LABELLED] + batch.target[:, HEALTHY] < 0.05
        weights = leaf * is_unlabelled * (probabilities.amax(-1) >= MIN_CONFIDENCE)
        cell_losses = _compute_cross_entropy(self._compute_cell_logits(outputs), probabilities)
        leaf_loss = functional.binary_cross_entropy_with_logits(
            outputs["mask"][:, 0].float(), leaf.round(), (batch.weight[:, LEAF] < 0.2).float()
        )
        return (weights * cell_losses).mean() + leaf_loss

    def create_distribution(self, labels: Tensor, label_noise: Tensor) -> Tensor:
        """Return the target probabilities, of shape (len(labels), classes).

        Label noise confuses one disease with another, but never with a healthy leaf.
        """
        class_count = len(self.is_disease)
        truth = functional.one_hot(labels.clamp(min=0), class_count).float()
        noise = (label_noise * (truth * self.is_disease).sum(1)).where(labels != UNKNOWN_DISEASE, 1)
        truth = truth.lerp(self.is_disease / self.is_disease.sum().clamp(min=1), noise[:, None])
        truth = truth * (1 - self.recipe.smoothing) + self.recipe.smoothing / class_count
        return truth.where(labels[:, None] != NO_CLASS, 1 / class_count)

    def compute_class_loss(self, logits: Tensor, truth: Tensor) -> Tensor:
        """Compute cross-entropy, or its focal form (Lin et al. 2017), over the last dimension."""
        truth = truth.expand_as(logits)
        if self.recipe.sigmoid:
            losses = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
            return losses.sum(-1)
        weights = truth * self.alpha
        if self.recipe.focal_gamma:
            weights = weights * (1 - logits.softmax(-1)).clamp(min=1e-6) ** self.recipe.focal_gamma
        return _compute_cross_entropy(logits, weights)

    def _compute_dense_losses(self, outputs: Outputs, truth: Tensor, batch: Batch) -> Tensor:
        """Return each sample's loss on its pooled logits and on its labelled cells."""
        logits = self._compute_cell_logits(outputs)
        labelled = batch.target[:, LABELLED]
        healthy = batch.target[:, HEALTHY]
        healthy_labels = torch.full_like(batch.labels, self._healthy_label)
        healthy_truth = self.create_distribution(healthy_labels, batch.label_noise)
        cell_losses = labelled * self.compute_class_loss(logits, truth[:, None, None])
        cell_losses += healthy * self.compute_class_loss(logits, healthy_truth[:, None, None])
        cell_loss = cell_losses.sum(SPATIAL) / ((labelled + healthy).sum(SPATIAL) + 1e-3)
        image_logits = compute_weighted_mean(logits, _get_leaf_weights(outputs), SPATIAL)
        # Foliage that mixes classes, or that is mostly unlabelled, has no single class.
        is_mixed = healthy.flatten(1).any(1)
        is_mixed |= labelled.sum(SPATIAL) < 0.35 * batch.target[:, LEAF].sum(SPATIAL)
        image_loss = self.compute_class_loss(image_logits, truth)
        return cell_loss.lerp(image_loss, IMAGE_LOSS_WEIGHT * ~is_mixed)

    def _compute_cell_logits(self, outputs: Outputs) -> Tensor:
        features = outputs["features"].permute(0, 2, 3, 1)
        channel_mask = functional.dropout(torch.ones_like(features[:, :1, :1]), FEATURE_DROPOUT)
        return self.network.head(features * channel_mask).float()

    def _compute_sample_weights(self, batch: Batch) -> Tensor:
        unlabelled_count = len(batch.pool_indices)
        labelled_count = len(batch.labels) - unlabelled_count
        weights = torch.full_like(batch.label_noise, 1 / labelled_count)
        if self.recipe.fixmatch:
            weights[labelled_count:] = self.recipe.fixmatch.weight / unlabelled_count
        return weights * (batch.labels != NO_LABEL)


def run_tiled(network: nn.Module, images: Tensor) -> Outputs:
    """Run `images` as 2 × 2 mosaics, so that a cell learns to ignore distant leaves."""
    image_count, image_size = images.shape[:2]
    mosaics = images.view(-1, 2, 2, image_size, image_size, 3).transpose(2, 3)
    outputs = network(mosaics.reshape(-1, 2 * image_size, 2 * image_size, 3))

    def split_mosaics(output: Tensor) -> Tensor:
        size = output.shape[-1] // 2
        tiles = output.reshape(image_count // 4, -1, 2, size, 2, size).permute(0, 2, 4, 1, 3, 5)
        return tiles.reshape(image_count, -1, size, size)

    return {role: split_mosaics(output) for role, output in outputs.items()}


def compute_separation_penalty(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Xiao et al.: 1 / (distance + δ) between the class means in a batch, averaged over pairs."""
    membership = (labels == torch.arange(class_count, device=labels.device)[:, None]).float()
    counts = membership.sum(1)
    means = membership @ features / counts.clamp(min=1)[:, None]
    pairs = torch.triu_indices(class_count, class_count, 1, device=labels.device)
    is_present = (counts[pairs] > 0).all(0)
    penalties = is_present / (functional.pdist(means.float()) + SEPARATION_DELTA)
    return penalties.sum() / is_present.sum().clamp(min=1)


def _compute_cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    return -(probabilities * logits.log_softmax(-1)).sum(-1)


def _get_leaf_weights(outputs: Outputs) -> Tensor:
    """Return the NHW1 weights by which the device pools the cells."""
    if "mask" not in outputs:
        return torch.ones_like(outputs["features"][:, :1]).permute(0, 2, 3, 1)
    return outputs["mask"].detach().float().sigmoid().permute(0, 2, 3, 1)
