"""Convert a torch module to an ONNX graph, or wrap it as an inference backend."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from functools import partial

import onnx
import torch
from torch import nn

from edge.arrays import Array, Size
from edge.bundle.manifest import INPUT_NAME
from edge.inference.backend import BlockingBackend, InferenceBackend
from edge_export.graph import OPSET, prune_graph


def export_onnx(
    module: nn.Module, roles: Sequence[str], size: Size | None = None
) -> onnx.ModelProto:
    """Export `module`, which takes uint8 NHWC BGR and returns a dict of NHWC grids by role.

    With `size`, the graph takes one image of that size; without, any batch of any size.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the exporter's own internals
        program = torch.onnx.export(
            module.eval().cpu(),
            (torch.zeros((1, *size, 3) if size else (2, 128, 192, 3), dtype=torch.uint8),),
            input_names=[INPUT_NAME],
            output_names=list(roles),
            dynamic_shapes=None if size else ({0: "batch", 1: "rows", 2: "columns"},),
            opset_version=OPSET,
            external_data=False,
            verbose=False,
        )
    assert program is not None
    return prune_graph(program.model_proto)


@torch.no_grad()
def run_torch_module(module: nn.Module, images: Array) -> dict[str, Array]:
    """Run `module` in evaluation mode on its own device, and return float32 grids by role."""
    grids = module.eval()(torch.from_numpy(images).to(next(module.parameters()).device))
    return {role: grid.float().cpu().numpy() for role, grid in grids.items()}


def wrap_torch_module(module: nn.Module) -> InferenceBackend:
    return BlockingBackend(partial(run_torch_module, module))
