"""Trains the concurrent fits of a process together, under `vmap`.

Networks are padded with zeros to one shape, so that all widths and depths of the wide space share a
program. A padding unit gets no gradient and stays 0, and a padding layer's dropout factors are 0.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhpo_envs.network.layers import Layers, Parameters
from jaxhpo_envs.network.program import (
    Chunk,
    Settings,
    Trainer,
    override_jax_config,
    train_chunk,
)
from jaxhpo_envs.pools import Control
from jaxhpo_envs.pools.batching import Batcher

_WIDTH_MULTIPLE, _DEPTH_MULTIPLE = 256, 3
# The fits in one call of the program.
_BLOCK_SIZE = 16

# The arguments of `train_chunk`, and the parameters and optimiser state that it returns.
type _Call = tuple[Any, Settings, Chunk]
type _State = tuple[Parameters, Any]


class BatchedTrainer(Trainer):
    """A `Trainer` on JAX's default device, whose chunks run with those of other threads.

    Args:
        batch_rows: The rows of one step.
    """

    def __init__(self, params: Parameters, settings: Settings, loss: str, batch_rows: int) -> None:
        self._shapes = [kernel.shape for kernel in params.layers.kernels]
        (n_inputs, width), depth = self._shapes[0], len(self._shapes) - 1
        padded_width = width + -width % _WIDTH_MULTIPLE
        self._extra_depth = -depth % _DEPTH_MULTIPLE
        sizes = n_inputs, *[padded_width] * (depth + self._extra_depth), self._shapes[-1][1]
        self._zeros_offset = len(settings.noise) + batch_rows * (padded_width - width)
        noise = np.pad(
            np.resize(settings.noise, self._zeros_offset), (0, batch_rows * padded_width)
        )
        padded = params._replace(layers=_pad_layers(params.layers, sizes))
        super().__init__(padded, settings._replace(noise=noise), loss, jax.default_backend())
        self._batcher = _get_batcher(loss, sizes)

    def run_chunk(self, chunk: Chunk) -> None:
        padding = (0, 0), (0, self._extra_depth)
        offsets = np.pad(chunk.offsets, padding, constant_values=self._zeros_offset)
        # Each fit's own thread copies its rows, while the device trains other fits.
        chunk = jax.device_put(chunk._replace(offsets=offsets), self._device)
        call = self._state, self._settings, chunk
        (self._state,) = self._batcher.iterate_results(call, 1, Control())

    def get_layers(self) -> Layers:
        kernels, biases = super().get_layers()
        indices = [*range(len(self._shapes) - 1), -1]
        shapes = dict(zip(indices, self._shapes, strict=True)).items()
        return Layers(
            [kernels[index][:n_in, :n_out].copy() for index, (n_in, n_out) in shapes],
            [biases[index][:n_out].copy() for index, (_, n_out) in shapes],
        )


def _pad_layers(layers: Layers, sizes: Sequence[int]) -> Layers:
    """Return `layers` with zeros added to reach `sizes`. New layers precede the output layer."""
    kernels = [np.zeros(shape, np.float32) for shape in itertools.pairwise(sizes)]
    biases = [np.zeros(size, np.float32) for size in sizes[1:]]
    indices = [*range(len(layers.kernels) - 1), -1]
    for index, kernel, bias in zip(indices, *layers, strict=True):
        kernels[index][: len(kernel), : len(bias)] = kernel
        biases[index][: len(bias)] = bias
    return Layers(kernels, biases)


@functools.cache
def _get_batcher(loss: str, sizes: tuple[int, ...]) -> Batcher[_Call, _State]:
    """The cache is keyed by `sizes`, as only networks of one padded shape can share a batch."""
    return Batcher(functools.partial(_run_calls, loss))


def _run_calls(loss: str, calls: list[_Call]) -> list[_State]:
    states = []
    with override_jax_config():
        for block in itertools.batched(calls, _BLOCK_SIZE, strict=False):
            padding = block[:1] * (_BLOCK_SIZE - len(block))
            states += _train_block(loss, block + padding)[: len(block)]
        return jax.block_until_ready(states)


@functools.partial(jax.jit, static_argnames="loss")
def _train_block(loss: str, calls: Sequence[_Call]) -> list[_State]:
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *calls)
    leaves, structure = jax.tree.flatten(jax.vmap(functools.partial(train_chunk, loss))(*stacked))
    leaves_by_fit = zip(*map(jnp.unstack, leaves), strict=True)
    return [jax.tree.unflatten(structure, fit_leaves) for fit_leaves in leaves_by_fit]
