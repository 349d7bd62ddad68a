"""Load a bundle's weights into a torch module, for further training."""

from __future__ import annotations

from contextlib import ExitStack

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from edge.bundle.manifest import HEAD_FILE, WEIGHTS_FILE
from edge.bundle.reader import Bundle, BundleError
from edge.inference.model import choose_variant, read_head
from edge_export.weights import read_state_dict


def restore_weights(network: nn.Module, bundle: Bundle, images: Tensor) -> None:
    """Make `network` compute what `bundle` does, and leave it in evaluation mode.

    Releases 0.1.0 and 0.2.0 stored only a graph, with each batch normalization folded into its
    convolution. Their statistics are estimated again on `images`, a uint8 NHWC BGR batch.
    """
    network.eval()
    try:
        if WEIGHTS_FILE in bundle.files:
            network.load_state_dict(read_state_dict(bundle))
        else:
            _restore_from_graph(network, bundle, images)
    except (KeyError, RuntimeError) as error:
        raise BundleError(f"{bundle.path}: its weights do not fit the network: {error}") from error


@torch.no_grad()
def _restore_from_graph(network: nn.Module, bundle: Bundle, images: Tensor) -> None:
    graph = onnx.load_from_string(bundle.read_graph(choose_variant(bundle, "onnxruntime", "fp32")))
    tensors = {
        tensor.name.removeprefix("network."): torch.tensor(numpy_helper.to_array(tensor))
        for tensor in graph.graph.initializer
    }
    folded_biases: list[Tensor] = []  # of the convolutions run so far

    def restore_statistics(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        """Set `norm` to the statistics of its input, such that it only adds the folded bias."""
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
        norm.load_state_dict(
            {
                "running_mean": mean,
                "running_var": variance,
                "weight": (variance + norm.eps).sqrt(),
                "bias": mean + folded_biases[-1],
            },
            strict=False,
        )

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if isinstance(module, nn.Conv2d):
                module.load_state_dict(
                    {key: tensors[f"{name}.{key}"] for key in module.state_dict()}
                )
                bias = tensors.get(f"{name}.weight_bias", torch.zeros(())).to(images.device)
                hook = module.register_forward_hook(
                    lambda *_, bias=bias: folded_biases.append(bias)
                )
                hooks.enter_context(hook)
            elif isinstance(module, nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_pre_hook(restore_statistics))
        network(images)
    head = read_head(bundle) if HEAD_FILE in bundle.files else None
    # A head that `edge adapt` fitted on normalized features is not a plain linear layer.
    if head and head.weight is not None and head.centre is None:
        network.get_submodule("head").load_state_dict(
            {"weight": torch.tensor(head.weight.T), "bias": torch.tensor(head.bias)}
        )
