"""A search policy as a pure `init` and `step` pair: reward scaling, the stop rule and a sampler."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxhpo.agent.sharding import cast_to_varying, get_varying_axes, with_auto_axes
from jaxhpo.policies import sampling, stopping
from jaxhpo.policies.padding import pad_feedback
from jaxhpo.policies.protocol import Array, Feedback, StopConfig
from jaxhpo.policies.rewards import RewardScale
from jaxhpo.policies.spec import PolicySpec
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.jax_support.choices import ChosenParams, get_object_choices
from jaxhpo_envs.jax_support.settings import override_jax_config
from jaxhpo_envs.spaces import Space


class PolicyState(NamedTuple):
    """All that a `Policy` carries from one step to the next. It is a pytree of arrays.

    Attributes:
        points: `[n_envs, n_dims]`, each environment's current point.
        is_policy_proposal: `[n_envs]`, where the sampler proposed that point.
        expected_gain: The sampler's estimate of the remaining gain, in the units of the rewards.
    """

    sampler: sampling.SamplerState
    scale: RewardScale
    stop: stopping.StopState
    points: Array
    is_policy_proposal: Array
    expected_gain: Array


@dataclass(frozen=True, eq=False)
class Policy:
    """Proposes points in the unit cube for `n_envs` environments. `make_policy` creates one.

    Attributes:
        run_program: Calls `function(*static_args, *args)` on concrete arrays, given those three.
        is_padded: Whether to pad the sampler's arrays, so that searches share a compiled program.
    """

    spec: PolicySpec
    space: Space
    n_envs: int
    stop: StopConfig
    run_program: Callable[[Callable[..., Any], tuple, tuple], Any]
    is_padded: bool = False

    def init(self, key: jax.Array) -> tuple[PolicyState, Array]:
        """Return the initial state, and the first points `[n_envs, n_dims]`.

        The points are uniform draws from `key`. The first has the space's start values, if it has
        any and the agent is not "random".
        """
        sampler, inputs, (n_padded_envs, _) = self._sampler
        with override_jax_config(preserve_x64=True):
            key_data, dtype = jax.random.key_data(key), jnp.result_type(float)
            sampler_state = self._call(sampling.init, (sampler, n_padded_envs), key_data, inputs)
            shape = self.n_envs, self.space.n_dims
            points = self._call(sampling.draw_initial_points, (shape,), key_data)
            if self.spec.name != "random" and (start := self.space.start()) is not None:
                is_first = np.arange(self.n_envs)[:, None] == 0
                points = points.__array_namespace__().where(is_first, np.float32(start), points)
            scale, stop_state = RewardScale.create_empty(dtype), stopping.init(dtype)
            no_envs, unknown_gain = np.zeros(self.n_envs, bool), np.array(np.inf, dtype)
            state = PolicyState(sampler_state, scale, stop_state, points, no_envs, unknown_gain)
            return cast_to_varying(state, get_varying_axes(key_data)), points

    def step(
        self,
        state: PolicyState,
        rewards: ArrayLike,
        done: ArrayLike | None = None,
        points: ArrayLike | None = None,
    ) -> tuple[PolicyState, Array, Array]:
        """Learn from a batch of results, and propose the next points.

        Args:
            state: From `init` or the last `step`.
            rewards: `[n_envs]`, on any scale; greater is better. NaN or an infinity is a failure.
            done: `[n_envs]`, where a trial has finished; by default everywhere. Elsewhere the
                reward is ignored and the point is returned unchanged.
            points: `[n_envs, n_dims]`, the points that were evaluated, if not those proposed.

        Returns:
            The new state, the next points `[n_envs, n_dims]`, and a status: 0 to continue, 1 once a
            reward has reached `target`, and 2 while the search has converged.
        """
        done = np.ones(self.n_envs, bool) if done is None else done
        points = state.points if points is None else points
        shapes = np.shape(rewards), np.shape(done), np.shape(points)
        expected_shapes = (self.n_envs,), (self.n_envs,), (self.n_envs, self.space.n_dims)
        if shapes != expected_shapes:
            raise JaxhpoError(
                f"rewards, done and points have shapes {shapes}, expected {expected_shapes}."
            )
        with override_jax_config(preserve_x64=True):
            if _has_tracer(rewards):
                rewards = jax.lax.stop_gradient(rewards)
            args = state, rewards, done, points
            if _has_tracer(args):
                return with_auto_axes(jax.jit(functools.partial(self._step, jnp)))(*args)
            # On NumPy nothing is compiled but the sampler, whose program is cached on disk.
            with np.errstate(all="ignore"):
                return self._step(np, *jax.device_get(args))

    def decode(self, points: ArrayLike) -> Mapping[str, Any]:
        """Return the values of `points` `[..., n_dims]` by name, each as an array `[...]`.

        Choices that are not numbers are the objects, or their indices inside a traced function.
        """
        with override_jax_config(preserve_x64=True):
            points = jnp.asarray(points, jnp.float32)
            if points.shape[-1:] != (self.space.n_dims,):
                raise JaxhpoError(
                    f"points has shape {points.shape}, expected (..., {self.space.n_dims})."
                )
            decode_points = functools.partial(self.space.trace, xp=jnp)
            for _ in points.shape[:-1]:
                decode_points = jax.vmap(decode_points)
            params = with_auto_axes(decode_points)(points)
        choices = get_object_choices(self.space)
        return ChosenParams(params, choices) if choices else params

    @functools.cached_property
    def _sampler(self) -> tuple[Any, Any, tuple[int, int]]:
        return sampling.create_sampler(self.spec, self.space, self.n_envs, self.is_padded)

    def _step(
        self, xp: Any, state: PolicyState, rewards: Array, done: Array, points: Array
    ) -> tuple[PolicyState, Array, Array]:
        """Run `step` with the array namespace `xp`."""
        sampler, _, padded_shape = self._sampler
        dtype = state.expected_gain.dtype
        rewards, points = xp.asarray(rewards, dtype), xp.asarray(points, np.float32)
        done = xp.asarray(done, bool)
        rewards = xp.where(done & xp.isfinite(rewards), rewards, xp.nan)
        stop_state, status = stopping.check(
            self.stop, state.stop, rewards, done, state.expected_gain
        )
        scale, rescaling = state.scale.add_rewards(rewards, xp)
        is_policy_proposal = state.is_policy_proposal & (points == state.points).all(axis=1)
        rewards = xp.where(done, scale.to_relative(rewards, xp), 0)
        feedback = Feedback(
            points,
            rewards,
            done,
            is_policy_proposal,
            ~done,
            rescaling,
            jnp.zeros(len(done), jnp.float32),
        )
        args = state.sampler, pad_feedback(feedback, padded_shape)
        args = cast_to_varying(args, get_varying_axes(args))
        sampler_state, proposals, gain = self._call(sampling.step, (sampler,), *args)
        points = xp.where(done[:, None], proposals[: self.n_envs, : self.space.n_dims], points)
        gain = scale.to_reward_units(gain, xp)
        state = PolicyState(
            sampler_state, scale, stop_state, points, is_policy_proposal | done, gain
        )
        return state, points, status.astype(np.int32)

    def _call(self, function: Callable[..., Any], static_args: tuple, *args: Any) -> Any:
        """Trace `function` if any of `args` is traced, and otherwise run its cached program."""
        if not _has_tracer(args):
            return self.run_program(function, static_args, args)
        jitted = jax.jit(function, static_argnums=range(len(static_args)))
        return with_auto_axes(functools.partial(jitted, *static_args))(*args)


def _has_tracer(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
