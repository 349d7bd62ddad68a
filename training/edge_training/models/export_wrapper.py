"""The form in which a network is exported to a bundle."""

from __future__ import annotations

from torch import Tensor, nn


class ExportWrapper(nn.Module):
    """Return NHWC grids, with masks as probabilities. Training-only outputs are dropped."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        grids = {role: grid.permute(0, 2, 3, 1) for role, grid in self.network(images).items()}
        outputs = {}
        if "mask" in grids:
            outputs["mask"] = grids["mask"].sigmoid()
        if "features" in grids:
            outputs["features"] = grids["features"]
        return outputs
