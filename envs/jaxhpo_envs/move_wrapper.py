"""The paper's moves, as a wrapper over any environment whose action is a point."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.jax_support.gymnax_import import spaces
from jaxhpo_envs.moves import Moves
from jaxhpo_envs.point_env import PointEnv, PointParams, PointState

_MAX_FLAT_ACTIONS = 1_000_000


class MoveWrapper(PointEnv):
    """Moves from the space's start values by one move a step.

    Args:
        env: A `FitEnv` or a `FunctionEnv`.
        flat: The action is one integer that numbers all combinations of moves, for agents that
            need a `Discrete` space. Otherwise it is `[D]` integers, below `moves.heads`.
    """

    def __init__(self, env: Any, flat: bool = False) -> None:
        super().__init__(env.n_dims)
        self.env, self.flat = env, flat
        self.moves = Moves.from_space(env.space)
        if flat and self.num_actions > _MAX_FLAT_ACTIONS:
            raise JaxhpoError(
                f"flat=True allows at most {_MAX_FLAT_ACTIONS} combinations of moves, but the"
                f" space has {self.num_actions}: too many to number."
            )

    @property
    def default_params(self) -> PointParams:
        return self.env.default_params

    def step_env(
        self, key: jax.Array, state: PointState, action: Any, params: PointParams
    ) -> tuple[jax.Array, PointState, jax.Array, jax.Array, dict[str, jax.Array]]:
        if self.flat:
            action = jnp.unravel_index(action, self.moves.heads)
        point = self.moves.apply(state.point, jnp.asarray(action))
        return self.env.step_env(key, state, point, params)

    def reset_env(self, key: jax.Array, params: PointParams) -> tuple[jax.Array, PointState]:
        point, state = self.env.reset_env(key, params)
        if (start := self.env.space.start()) is not None:
            point = jnp.asarray(start)
        return point, state.replace(point=point)

    @property
    def num_actions(self) -> int:
        return math.prod(self.moves.heads)

    def action_space(self, params: PointParams | None = None) -> Any:
        if self.flat:
            return spaces.Discrete(self.num_actions)
        return spaces.Tuple([spaces.Discrete(size) for size in self.moves.heads])

    def observation_space(self, params: PointParams | None = None) -> spaces.Box:
        return self.env.observation_space(params)

    def state_space(self, params: PointParams) -> spaces.Dict:
        return self.env.state_space(params)
