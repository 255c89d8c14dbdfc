"""Generalised advantage estimation (Schulman et al., 2016)."""

import jax
import jax.numpy as jnp

_UNROLL = 8


def generalized_advantages(
    rewards: jax.Array,
    values: jax.Array,
    next_values: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    valid: jax.Array,
    gamma: jax.typing.ArrayLike,
    gae_lambda: jax.typing.ArrayLike,
) -> jax.Array:
    """Return the advantage of each step. All arrays are `[T, N]`.

    A terminated episode has no future. A truncated one has the value of its last observation, and
    takes nothing from the episode after it. Steps that are not `valid` are skipped, and get 0.
    """
    errors = rewards + gamma * jnp.where(terminated, 0.0, next_values) - values
    errors = jnp.where(valid, errors, 0.0)
    decay = jnp.where(valid, jnp.where(terminated | truncated, 0.0, gamma * gae_lambda), 1.0)

    def step(
        next_advantage: jax.Array, row: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        error, decay = row
        advantage = error + decay * next_advantage
        return advantage, advantage

    last = jnp.zeros_like(errors[0])
    advantages = jax.lax.scan(step, last, (errors, decay), reverse=True, unroll=_UNROLL)[1]
    return jnp.where(valid, advantages, 0.0)
