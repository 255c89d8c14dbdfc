"""What the gymnax environments share: the action is a point in the unit cube."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxhpo_envs.jax_support.gymnax_import import environment, spaces


@struct.dataclass
class PointState(environment.EnvState):
    """The last point that was evaluated, `[D]`."""

    point: jax.Array


@struct.dataclass
class PointParams(environment.EnvParams):
    max_steps_in_episode: int = 20


class PointEnv(environment.Environment):
    """Rewards a point `[D]` with its score, greater being better, and observes that point.

    An episode starts at the centre, without evaluating it, and ends only by its step limit.
    """

    def __init__(self, n_dims: int) -> None:
        self.n_dims = n_dims

    def evaluate(
        self, point: jax.Array, params: Any
    ) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        """Return the reward, whether the episode cannot go on, and the step's `info`."""
        raise NotImplementedError

    @property
    def default_params(self) -> PointParams:
        return PointParams()

    def step(self, key: jax.Array, state: PointState, action: Any, params: Any = None) -> Any:
        # The parameters are plain numbers, and a callback's token is made on the host.
        with jax.transfer_guard("allow"):
            return super().step(key, state, action, params)

    def reset(self, key: jax.Array, params: Any = None) -> tuple[jax.Array, PointState]:
        with jax.transfer_guard("allow"):
            return super().reset(key, params)

    def step_env(
        self, key: jax.Array, state: PointState, action: Any, params: PointParams
    ) -> tuple[jax.Array, PointState, jax.Array, jax.Array, dict[str, jax.Array]]:
        point = jnp.clip(jnp.asarray(action, jnp.float32), 0.0, 1.0)
        reward, terminated, info = self.evaluate(point, params)
        point = jnp.where(jnp.isnan(point), state.point, point)
        return point, PointState(state.time + 1, point), reward, terminated, info

    def reset_env(self, key: jax.Array, params: PointParams) -> tuple[jax.Array, PointState]:
        point = jnp.full(self.n_dims, 0.5, jnp.float32)
        return point, PointState(jnp.int32(0), point)

    def observe(self, key: jax.Array, state: PointState, action: Any, params: Any) -> jax.Array:
        return state.point

    def is_terminated(self, state: PointState, params: PointParams) -> jax.Array:
        return jnp.bool_(False)

    @property
    def num_actions(self) -> int:
        return self.n_dims

    def action_space(self, params: PointParams | None = None) -> spaces.Box:
        return spaces.Box(0.0, 1.0, (self.n_dims,))

    def observation_space(self, params: PointParams | None = None) -> spaces.Box:
        return self.action_space(params)

    def state_space(self, params: PointParams) -> spaces.Dict:
        time = spaces.Discrete(params.max_steps_in_episode + 1)
        return spaces.Dict({"time": time, "point": self.action_space(params)})
