"""Keep a fine-tuned classifier's classes, by replaying features from its parent's statistics."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge.bundle.reader import open_bundle
from edge.errors import EdgeError
from edge.inference.model import read_head
from edge_calibration.few_shot.class_statistics import ClassStatistics, read_class_statistics
from edge_training.models.loading import load_trained_network
from edge_training.run import RunDirectory

PHOTO_SAMPLE_COUNT = 256  # in each step
CELL_SAMPLE_COUNT = 64
SPREAD_GAIN = 1.5  # unseen photos vary more than the training photos of the statistics


def read_network_statistics(source: Path, network_classes: Sequence[str]) -> ClassStatistics | None:
    """Read the statistics of `network_classes`, the classes of the network in `source`.

    A run has none. Those of `edge adapt --new-crop` are not in the network's feature space.
    """
    if RunDirectory(source).settings_path.exists():
        return None
    bundle = open_bundle(source)
    statistics = read_class_statistics(bundle)
    if statistics is None or read_head(bundle).centre is not None:
        return None
    return statistics.reindex_classes(bundle.manifest.classes, network_classes)


class FeatureReplay(nn.Module):
    """The cross-entropy between a network's heads and its parent's, on the parent's features."""

    means: Tensor
    covariance_factor: Tensor
    frame_cells: Tensor

    def __init__(self, source: Path, classes: Sequence[str]) -> None:
        super().__init__()
        parent = load_trained_network(source)
        statistics = read_network_statistics(source, parent.classes)
        if statistics is None:
            raise EdgeError(f"replay needs a bundle with class statistics as start, got {source}")
        if missing := [name for name in parent.classes if name not in classes]:
            raise EdgeError(f"replay needs {source} as the teacher too, for the classes {missing}")
        self._class_indices = [classes.index(name) for name in parent.classes]
        self._parent_head = parent.network.head.requires_grad_(False)
        self._parent_leaf = parent.network.leaf.requires_grad_(False)
        for name, rows in {
            "means": statistics.means,
            "covariance_factor": statistics.covariance_factor,
            "frame_cells": np.concatenate([statistics.foliage_cells, statistics.background_cells]),
        }.items():
            self.register_buffer(name, torch.from_numpy(rows).float(), persistent=False)

    def forward(self, network: Any) -> Tensor:
        noise = self.means.new_empty(PHOTO_SAMPLE_COUNT, len(self.covariance_factor)).normal_()
        features = _sample_rows(self.means, PHOTO_SAMPLE_COUNT)
        features = features + SPREAD_GAIN * noise @ self.covariance_factor
        if len(self.frame_cells):
            features = torch.cat([features, _sample_rows(self.frame_cells, CELL_SAMPLE_COUNT)])
        parent_probabilities = self._parent_head(features).float().softmax(-1)
        log_probabilities = network.head(features).float().log_softmax(-1)[:, self._class_indices]
        class_loss = -(parent_probabilities * log_probabilities).sum(-1).mean()
        cells = features[:, : network.leaf.in_channels, None, None]  # without a companion's
        return class_loss + functional.binary_cross_entropy_with_logits(
            network.leaf(cells).float(), self._parent_leaf(cells).float().sigmoid()
        )


def _sample_rows(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randint(len(rows), (count,), device=rows.device)]
