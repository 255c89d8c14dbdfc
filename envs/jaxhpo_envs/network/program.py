"""The compiled program that takes a chunk of training steps.

Compiling takes longer than most fits. So the program depends only on the layers' sizes and the
loss: rates are arguments, and the host draws the batches and all random numbers.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxhpo_envs.network.devices import find_device
from jaxhpo_envs.network.layers import Layers, Parameters, run_layers

_CPU_OPTIONS = {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}
_LOSSES = {
    "log_loss": optax.softmax_cross_entropy,
    "squared_error": optax.l2_loss,
    "absolute_error": lambda output, target: jnp.abs(output - target),
    "poisson": lambda output, target: jnp.exp(output) - target * output,
}


class Settings(NamedTuple):
    """The inputs that are constant throughout a fit.

    Attributes:
        noise: Dropout factors. Each mask is a contiguous slice of them.
        smoothing: What is added to each class of a one-hot target, rescaled so that its sum is 1.
    """

    weight_decay: Any
    noise: Any
    smoothing: Any


class Chunk(NamedTuple):
    """The inputs of some steps, along the first axis. Only the first `n_steps` are taken.

    Attributes:
        offsets: Where each hidden layer's mask starts in the noise.
    """

    X: Any
    y: Any
    offsets: Any
    rates: Any
    n_steps: Any


class Trainer:
    """Holds one fit's parameters and optimiser state on a device."""

    def __init__(
        self, params: Parameters, settings: Settings, loss: str, device: str | None
    ) -> None:
        self._device = find_device(device)
        self._train_chunk = functools.partial(_compile_train_chunk(self._device.platform), loss)
        with override_jax_config():
            # Made on the host, as each call of `jnp.zeros` would be compiled.
            shapes = jax.eval_shape(_create_optimizer(0.0, 0.0).init, params)
            moments = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), shapes)
            self._state, self._settings = jax.device_put(
                ((params, moments), settings), self._device
            )

    def run_chunk(self, chunk: Chunk) -> None:
        with override_jax_config():
            self._state = jax.block_until_ready(
                self._train_chunk(self._state, self._settings, chunk)
            )

    def get_layers(self) -> Layers:
        with override_jax_config():
            params: Parameters = jax.tree.map(np.array, self._state[0])
        return params.merge_scales()


@contextlib.contextmanager
def override_jax_config() -> Iterator[None]:
    """Reset, for this thread and block, the JAX options that would break or change a fit."""
    with (
        jax.enable_x64(False),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
    ):
        yield


def _create_optimizer(learning_rate: Any, weight_decay: Any) -> optax.GradientTransformation:
    def get_kernel_mask(params: Any) -> Any:
        return jax.tree.map(lambda array: array.ndim == 2, params)

    return optax.adamw(learning_rate, b2=0.95, weight_decay=weight_decay, mask=get_kernel_mask)


def _compute_batch_loss(
    loss: str, params: Parameters, settings: Settings, X: Any, y: Any, offsets: Any
) -> jax.Array:
    sizes = [len(bias) for bias in params.layers.biases]
    masks = [
        jax.lax.dynamic_slice(settings.noise, [offset], [len(X) * size]).reshape(-1, size)
        for offset, size in zip(offsets, sizes[:-1], strict=True)
    ]
    target = y[:, None]
    if loss == "log_loss":
        label_weight = 1 - settings.smoothing.sum()
        target = label_weight * jax.nn.one_hot(y, sizes[-1]) + settings.smoothing
    return _LOSSES[loss](run_layers(params.merge_scales(), X, masks), target).mean()


def train_chunk(loss: str, state: Any, settings: Settings, chunk: Chunk) -> Any:
    """Return `state`, the parameters and optimiser state, after the steps of `chunk`."""

    def take_step(index: jax.Array, state: Any) -> Any:
        params, moments = state
        batch = chunk.X[index], chunk.y[index], chunk.offsets[index]
        gradients = jax.grad(_compute_batch_loss, 1)(loss, params, settings, *batch)
        optimizer = _create_optimizer(chunk.rates[index], settings.weight_decay)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments

    return jax.lax.fori_loop(0, chunk.n_steps, take_step, state)


@functools.cache
def _compile_train_chunk(platform: str) -> Any:
    options = _CPU_OPTIONS if platform == "cpu" else None
    return jax.jit(train_chunk, static_argnames="loss", compiler_options=options)
