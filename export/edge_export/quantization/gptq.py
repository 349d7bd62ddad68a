"""Round weights so that their errors cancel on real inputs (GPTQ, Frantar et al. 2022).

Each weight's rounding error is passed on to those not yet rounded, according to the second moments
of their inputs.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
from scipy import linalg

from edge.arrays import Array

PATCHES_PER_IMAGE = 192
DAMPING = 0.01
BLOCK_SIZE = 64  # inputs whose errors reach all later inputs in one matrix product


def round_with_compensation(
    weight: Array, moments: Array, max_integer: int, pinned: Array | None = None
) -> Array:
    """Round `weight` (… × outputs × inputs) to integers within ±`max_integer`.

    `moments` (… × inputs × inputs) must be positive definite. The weights marked in `pinned` keep
    their nearest integer.
    """
    # The upper Cholesky factor of the inverse of `moments`, from one triangular inversion.
    reversed_factor = np.linalg.cholesky(np.flip(moments, (-2, -1)))
    factor = linalg.inv(np.flip(reversed_factor, (-2, -1)), assume_a="upper triangular")
    factor = (factor / np.einsum("...ii->...i", factor)[..., None]).astype(np.float32)
    residual = np.array(weight.swapaxes(-1, -2), np.float32, order="C")  # inputs × outputs
    integers = np.round(residual)
    input_count = weight.shape[-1]
    for start in range(0, input_count, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, input_count)
        for index in range(start, stop):
            rounded = np.round(residual[..., index, :]).clip(-max_integer, max_integer)
            if pinned is not None:
                rounded = np.where(pinned[..., index], integers[..., index, :], rounded)
            integers[..., index, :] = rounded
            residual[..., index, :] -= rounded  # from here on, the row holds its error
            coupling = factor[..., index, index + 1 : stop, None]
            residual[..., index + 1 : stop, :] -= coupling * residual[..., index, None, :]
        coupling = factor[..., start:stop, stop:].swapaxes(-1, -2)
        residual[..., stop:, :] -= coupling @ residual[..., start:stop, :]
    return integers.swapaxes(-1, -2)


class ConvolutionRounder:
    """Collect the input moments of a convolution, and round its weights for them.

    `weight` is outputs × inputs of a group × height × width.
    """

    def __init__(self, weight: Array, bias: Array, group_count: int) -> None:
        self._weight = weight
        self._bias = bias
        self._group_count = group_count
        tap_count = weight[0].size
        self._patch_count = 0
        self._sum = np.zeros((group_count, tap_count))
        self._products = np.zeros((group_count, tap_count, tap_count))

    def add_input(self, tensor: Array, rng: Generator) -> None:
        """Sample patches of the layer's input for one image: 1 × channels × height × width."""
        kernel_shape = self._weight.shape[2:]
        padded = np.pad(tensor[0], [(0, 0), *((length // 2,) * 2 for length in kernel_shape)])
        windows = sliding_window_view(padded, kernel_shape, axis=(1, 2))
        indices = rng.permutation(windows.shape[1] * windows.shape[2])[:PATCHES_PER_IMAGE]
        rows, columns = divmod(indices, windows.shape[2])
        patches = windows[:, rows, columns].swapaxes(0, 1)
        patches = patches.reshape(len(indices), self._group_count, -1).swapaxes(0, 1)
        self._patch_count += len(indices)
        self._sum += patches.sum(axis=1)
        self._products += patches.swapaxes(1, 2) @ patches

    def round_weights(self, max_integer: int) -> tuple[Array, Array]:
        """Return weights on each output's grid of ±`max_integer` steps, and a bias that cancels
        their mean error.
        """
        exact = self._weight.reshape(self._group_count, -1, self._sum.shape[1]).astype(np.float64)
        mean = self._sum / self._patch_count
        covariance = self._products / self._patch_count - mean[:, :, None] * mean[:, None, :]
        damping = DAMPING * np.einsum("gii->g", covariance) / mean.shape[1] + 1e-6 * mean.max() ** 2
        covariance += (damping[:, None, None] + 1e-9) * np.eye(mean.shape[1])

        step = np.abs(exact).max(axis=2, keepdims=True).clip(min=1e-12) / max_integer
        # ONNX Runtime's quantizer derives the step from the largest weight, so that one is pinned.
        is_largest = np.abs(exact).argmax(axis=2)[..., None] == np.arange(exact.shape[2])
        weight = step * round_with_compensation(exact / step, covariance, max_integer, is_largest)
        mean_error = ((weight - exact) * mean[:, None]).sum(axis=2).ravel()
        dtype = self._weight.dtype
        bias = (self._bias - mean_error).astype(dtype)
        return weight.reshape(self._weight.shape).astype(dtype), bias
