"""A gymnax environment around a pure JAX function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxhpo_envs.jax_support.choices import call_with_choices, get_object_choices
from jaxhpo_envs.point_env import PointEnv
from jaxhpo_envs.spaces import Params, as_space


class FunctionEnv(PointEnv):
    """Rewards a point with `fn` of its values. No callback, so it runs inside any transformation.

    Args:
        fn: Maps a dict of values to a scalar; greater is better.
        space: A dict of `Float`, `Int` and choices, as for `minimize`.
    """

    def __init__(self, fn: Callable[[Params], Any], space: Any) -> None:
        self.fn = fn
        self.space = as_space(space)
        super().__init__(self.space.n_dims)

    def evaluate(
        self, point: jax.Array, params: Any
    ) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        def compute_reward(values: Params) -> jax.Array:
            return jnp.asarray(self.fn(values), jnp.float32)

        reward = call_with_choices(
            compute_reward, get_object_choices(self.space), self.space.trace(point, jnp)
        )
        return reward, jnp.bool_(False), {}
