"""The losses of a segmenter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edge_training.augmentation.synthetic_lesions import FOLIAGE, LESION, SUBJECT
from edge_training.data.dataset import Batch, MixedDataset
from edge_training.objectives.base import Objective, Outputs, compute_weighted_mean
from edge_training.teachers import resample_map

# Foliage decides where to spray, and lesions are few and small.
CHANNEL_WEIGHTS = (3.0, 1.0, 3.0, 1.0)
PEAK_FRACTION = 0.002  # of an image's cells: the smallest lesion that an image-level label implies
MIN_CONFIDENCE = 0.75  # for self-training
AUXILIARY_WEIGHT = 0.4  # of HRNet + OCR's coarse prediction


class SegmentationLoss(Objective):
    """Each channel's pixels where they are known, and the severity that they add up to."""

    channel_weights: Tensor

    def __init__(self, network: Any, dataset: MixedDataset) -> None:
        super().__init__(network, dataset, getattr(network, "feature_size", 0))
        weights = torch.tensor(CHANNEL_WEIGHTS).view(-1, 1, 1)
        self.register_buffer("channel_weights", weights, persistent=False)

    def pool_features(self, outputs: Outputs) -> Tensor:
        return outputs["backbone_features"].mean((2, 3))

    def compute_supervised_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits = outputs["mask"].float()
        if not self.recipe.is_dense:
            return _compute_subject_loss(logits, batch) + AUXILIARY_WEIGHT * _compute_subject_loss(
                outputs["first_guess"].float(), batch
            )
        is_unlocated = (batch.labels == LESION).view(-1, 1, 1)
        lesions = logits[:, LESION].sigmoid()
        true_lesions = batch.target[:, LESION]
        is_known = batch.weight[:, LESION] * ~is_unlocated
        leaf = batch.target[:, FOLIAGE] * is_known
        severity_error = compute_weighted_mean(lesions - true_lesions, leaf + 1e-4, (1, 2))
        overlap = (is_known * lesions * true_lesions).sum((1, 2))
        total = (is_known * (lesions + true_lesions)).sum((1, 2))
        batch_dice = (2 * overlap.sum() + 1) / (total.sum() + 1)
        # In the batch's score, a few large lesions outweigh all the small spots.
        has_lesions = (is_known * true_lesions).sum((1, 2)) >= 1
        image_dice_loss = (has_lesions * (1 - (2 * overlap + 1) / (total + 1))).mean()
        return (
            self._compute_pixel_loss(logits, batch.target, batch.weight)
            + self._compute_parent_loss(outputs, batch)
            + 1.5 * (severity_error.abs() * leaf.flatten(1).any(1)).mean()
            + 0.2 * (1 - batch_dice)
            + 0.5 * image_dice_loss
            + 0.15 * _compute_peak_loss(logits[:, LESION], batch)
        )

    def compute_distillation_loss(self, outputs: Outputs, targets: Outputs, batch: Batch) -> Tensor:
        logits = outputs["mask"].float()
        probabilities = resample_map(targets["mask"], logits.shape[2:])
        label_priority = 0.7 if self.recipe.teacher and self.recipe.teacher.on_labels else 1.0
        return self._compute_pixel_loss(logits, probabilities, 1 - label_priority * batch.weight)

    def compute_self_training_loss(
        self, outputs: Outputs, averaged_outputs: Outputs, batch: Batch
    ) -> Tensor:
        probabilities = averaged_outputs["mask"].float().sigmoid()
        is_confident = torch.maximum(probabilities, 1 - probabilities) >= MIN_CONFIDENCE
        weight = is_confident * (batch.weight < 0.2)
        return self._compute_pixel_loss(outputs["mask"].float(), probabilities.round(), weight)

    def _compute_parent_loss(self, outputs: Outputs, batch: Batch) -> Tensor | float:
        """Distil a site adapter's parent where there is no label, unless there is a teacher."""
        if "parent_mask" not in outputs or self.recipe.teacher:
            return 0.0
        probabilities = outputs["parent_mask"].float().sigmoid()
        return self._compute_pixel_loss(outputs["mask"].float(), probabilities, 1 - batch.weight)

    def _compute_pixel_loss(self, logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        weight = weight * self.channel_weights
        losses = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return (weight * losses).mean((0, 2, 3)).sum()


def _compute_peak_loss(lesion_logits: Tensor, batch: Batch) -> Tensor:
    """Multiple-instance loss on each image's most lesion-like cells.

    They are lesion if the image-level label says so, and not if the mask has no lesion.
    """
    weight = batch.weight[:, LESION]
    is_positive = batch.labels == LESION
    is_negative = ~is_positive & ~batch.target[:, LESION].flatten(1).any(1)
    is_candidate = torch.where(is_positive.view(-1, 1, 1), weight < 0.3, weight > 0.5)
    peak_count = max(round(PEAK_FRACTION * weight[0].numel()), 1)
    peaks = lesion_logits.where(is_candidate, -10).flatten(1).topk(peak_count).values.mean(1)
    losses = functional.binary_cross_entropy_with_logits(
        peaks, is_positive.float(), reduction="none"
    )
    return (losses * (is_positive + 0.3 * is_negative)).mean()


def _compute_subject_loss(logits: Tensor, batch: Batch) -> Tensor:
    return functional.binary_cross_entropy_with_logits(
        logits[:, 0], batch.target[:, SUBJECT], batch.weight[:, SUBJECT]
    )
