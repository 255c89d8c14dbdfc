"""The network's parameters and its forward pass, on NumPy or JAX arrays."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# The effective learning rate of the input scales, relative to the other parameters.
_SCALE_RATE_MULTIPLIER = 4.0


class Layers(NamedTuple):
    """The `kernels` and `biases` of the hidden layers, followed by those of the output layer."""

    kernels: list[Any]
    biases: list[Any]


class Parameters(NamedTuple):
    """What is trained: `layers`, and one of `input_scales` for each input, where 0 is neutral."""

    layers: Layers
    input_scales: Any

    def merge_scales(self) -> Layers:
        """Return `layers` with `input_scales` multiplied into the first kernel.

        Unlike scaling the inputs, this needs no matrix product for the gradient of the scales.
        """
        first_kernel, *later_kernels = self.layers.kernels
        factors = 1 + _SCALE_RATE_MULTIPLIER * self.input_scales[:, None]
        return Layers([first_kernel * factors, *later_kernels], self.layers.biases)


def initialize_parameters(
    sizes: Sequence[int], n_columns: int, initial_output: np.ndarray, rng: np.random.Generator
) -> Parameters:
    """Return random parameters for layers of `sizes`, whose output is near `initial_output`.

    The first kernel is scaled for `n_columns` inputs, as ramps and padding add little variance.
    """
    kernels = []
    for index, (n_in, n_out) in enumerate(itertools.pairwise(sizes)):
        gain = 0.07 if index == len(sizes) - 2 else 0.7
        std = gain / math.sqrt(n_in if index else n_columns)
        kernels.append(std * rng.standard_normal((n_in, n_out), np.float32))
    biases = [np.zeros(size, np.float32) for size in sizes[1:-1]]
    layers = Layers(kernels, [*biases, initial_output.astype(np.float32)])
    return Parameters(layers, np.zeros(sizes[0], np.float32))


def run_layers(layers: Layers, x: Any, masks: Sequence[Any] = ()) -> Any:
    """Return the output of the residual `layers` for the inputs `x`, in the precision of `x`.

    `masks` has the dropout factors of each hidden layer, and is empty for a prediction.
    """
    xp = x.__array_namespace__()
    *hidden_layers, (output_kernel, output_bias) = zip(*layers, strict=True)
    for index, (kernel, bias) in enumerate(hidden_layers):
        z = x @ kernel + bias
        # A fast approximation of GELU.
        z *= 0.5 + 0.5 * xp.tanh(0.85 * z)
        if masks:
            z *= masks[index]
        x = x + z if index else z
    return x @ output_kernel + output_bias
