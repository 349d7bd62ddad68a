"""FixMatch's selection of pseudo-labels, with Yan et al.'s (2024) adaptive thresholds."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from edge_calibration.few_shot import spread_labels
from edge_calibration.few_shot.selection import cluster_embeddings
from edge_training.data.classes import ClassDataset
from edge_training.data.samples import NO_LABEL

LOW_THRESHOLD = 0.80
HIGH_THRESHOLD = 0.95
EARLY_FRACTION = 0.5  # until this fraction of the pool is admitted, clusters set the thresholds


class PseudoLabels(nn.Module):
    admitted: Tensor  # each pool photo's class when it was last drawn, or NO_LABEL
    cluster_class: Tensor
    prior: Tensor  # the teacher's probabilities

    def __init__(self, dataset: ClassDataset) -> None:
        super().__init__()
        recipe = dataset.recipe
        pool_size = len(dataset.pool)
        class_count = len(dataset.classes)
        self.adaptive = recipe.fixmatch is not None and recipe.fixmatch.adaptive
        cluster_class = np.full(pool_size, NO_LABEL)
        prior = np.ones((pool_size, class_count), np.float32)
        if dataset.teacher and recipe.teacher and pool_size:
            labelled = dataset.teacher.embed_images([image.path for image in dataset.labelled])
            unlabelled = dataset.teacher.embed_images(dataset.pool)
            labels = np.array([dataset.get_class_index(image.label) for image in dataset.labelled])
            clusters = cluster_embeddings(np.vstack([labelled, unlabelled]), class_count)[0]
            votes = np.zeros((class_count, class_count))
            np.add.at(votes, (clusters[: len(labelled)], labels), 1)
            # A cluster takes the commonest class of the labelled photos in it.
            class_by_cluster = np.where(votes.any(axis=1), votes.argmax(axis=1), NO_LABEL)
            cluster_class = class_by_cluster[clusters[len(labelled) :]]
            if recipe.teacher.guesses:
                prior = spread_labels(labelled, labels, unlabelled)
        self.register_buffer("admitted", torch.full((pool_size,), NO_LABEL))
        self.register_buffer("cluster_class", torch.tensor(cluster_class), persistent=False)
        self.register_buffer("prior", torch.tensor(prior).float(), persistent=False)

    @torch.no_grad()
    def forward(self, weak_logits: Tensor, pool_indices: Tensor) -> Tensor:
        joint = weak_logits.float().log_softmax(-1) + self.prior[pool_indices].clamp(min=1e-3).log()
        confidence, predictions = joint.softmax(-1).max(-1)
        labels = predictions.where(
            confidence >= self.compute_thresholds(predictions, pool_indices), NO_LABEL
        )
        self.admitted[pool_indices] = labels
        return labels

    def compute_thresholds(self, predictions: Tensor, pool_indices: Tensor) -> Tensor:
        if not self.adaptive:
            return torch.full(predictions.shape, HIGH_THRESHOLD, device=predictions.device)
        # Boolean indexing, `bincount` or a branch on a count would block until the GPU is idle.
        class_indices = torch.arange(self.prior.shape[1], device=predictions.device)
        counts = (self.admitted == class_indices[:, None]).sum(1)
        agrees_with_cluster = predictions == self.cluster_class[pool_indices]
        early_thresholds = torch.where(agrees_with_cluster, LOW_THRESHOLD, HIGH_THRESHOLD)
        rank = (counts - counts.min()) / (counts.max() - counts.min()).clamp(min=1)
        late_thresholds = (LOW_THRESHOLD + (HIGH_THRESHOLD - LOW_THRESHOLD) * rank)[predictions]
        is_early = counts.sum() < EARLY_FRACTION * len(self.admitted)
        return torch.where(is_early, early_thresholds, late_thresholds)
