"""The default network."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

# The logit of a choice that does not exist. It is finite, so that its entropy term is 0, not NaN.
IMPOSSIBLE = -1e9


class Perceptron(nn.Module):
    """Tanh layers, then a linear one whose initial weights are scaled by `gain`."""

    hidden: tuple[int, ...]
    n_outputs: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hidden:
            x = jnp.tanh(_create_dense_layer(width, 1.0)(x))
        return _create_dense_layer(self.n_outputs, self.gain)(x)


class ActorCritic(nn.Module):
    """Separate actor and critic networks. An observation, of any shape, is flattened to a vector.

    Attributes:
        heads: The number of discrete actions; or a tuple with the number of choices in each part
            of an action.
    """

    heads: int | tuple[int, ...]
    hidden: tuple[int, ...] = (64, 64)

    def setup(self) -> None:
        n_logits = int(np.size(self.heads) * np.max(self.heads))
        self.actor = Perceptron(self.hidden, n_logits, gain=0.01)
        self.critic = Perceptron(self.hidden, 1)

    def logits(self, obs: Any) -> jax.Array:
        """Map `obs` `[B, ...]` to `[B, K]`, or to `[B, H, K]` with several heads."""
        logits = self.actor(_flatten_observations(obs))
        if isinstance(self.heads, int):
            return logits
        exists = np.arange(max(self.heads)) < np.array(self.heads)[:, None]
        logits = logits.reshape(-1, *exists.shape)
        return logits if exists.all() else jnp.where(exists[None], logits, IMPOSSIBLE)

    def value(self, obs: Any) -> jax.Array:
        """Map `obs` `[B, ...]` to `[B]`."""
        return self.critic(_flatten_observations(obs))[:, 0]


def _flatten_observations(obs: Any) -> jax.Array:
    """Join the arrays `[B, ...]` of the pytree `obs` into one floating-point array `[B, O]`."""
    leaves = jax.tree.leaves(obs)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(jnp.float32, *leaves)
    return jnp.hstack([leaf.reshape(len(leaf), -1).astype(dtype) for leaf in leaves])


def _create_dense_layer(width: int, gain: float) -> nn.Dense:
    # Uniform, because it compiles several times faster than an orthogonal initialiser.
    scaled = nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")
    return nn.Dense(width, kernel_init=scaled, dot_general=lambda x, w, *_, **__: _matmul(x, w))


@jax.custom_vjp
def _matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _compute_matmul_gradients(
    residuals: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[Any, Any]:
    x, kernel = residuals
    # XLA's fast CPU kernels take no transposed left operand, so the transpose is made to happen.
    columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    return cotangent @ kernel.T, columns @ cotangent.reshape(-1, cotangent.shape[-1])


_matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _compute_matmul_gradients)
