"""The JAX front end: a policy as an `init` and `step` pair, and `minimize`, which scans over it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhpo.agent.sharding import cast_to_varying, get_varying_axes
from jaxhpo.policies import DEFAULT_AGENT
from jaxhpo.policies.policy import Policy
from jaxhpo.policies.protocol import StopConfig
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search import jax_loop
from jaxhpo.search.programs import run_program
from jaxhpo.search.proposer import MAX_ENVS
from jaxhpo_envs.errors import JaxhpoError, require_count
from jaxhpo_envs.jax_support.choices import Choices, ChosenParams, get_object_choices
from jaxhpo_envs.jax_support.settings import override_jax_config
from jaxhpo_envs.spaces import Params, as_space


class MinimizeResult(NamedTuple):
    """The lowest value found, and all evaluations as `[n_steps, n_envs]` arrays.

    NaN never wins; `best_value` is NaN only if every value was. `best_aux` is None without
    `has_aux`.
    """

    best_params: Mapping[str, Any]
    best_value: jax.Array
    params: Mapping[str, Any]
    values: jax.Array
    best_aux: Any = None


class _Objective:
    """The user's function, as one from a batch of traced values to scalars and lists of arrays."""

    def __init__(self, fn: Callable[..., Any], choices: Choices, has_aux: bool) -> None:
        self._fn, self._choices, self._has_aux = fn, choices, has_aux
        # Kept apart from the arrays, as it can hold functions that each trace makes anew.
        self.aux_structure: Any = None

    def __call__(self, params: Params, *keys: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        values, aux = jax_loop.map_over_points(self._evaluate_point, self._choices, params, *keys)
        leaves, self.aux_structure = jax.tree.flatten(aux)
        return values, leaves

    def _evaluate_point(self, params: Params, *keys: jax.Array) -> tuple[jax.Array, Any]:
        output = self._fn(params, *keys)
        is_pair = isinstance(output, tuple | list) and len(output) == 2
        if is_pair != self._has_aux:
            actual = "a pair" if is_pair else "no pair"
            raise JaxhpoError(
                f"fn returned {actual}. It must return (value, aux) with has_aux=True, and"
                " otherwise a scalar."
            )
        value, aux = output if self._has_aux else (output, None)
        return jax_loop.convert_to_scalar(value, "fn"), aux


def make_policy(
    space: Any,
    n_envs: int = 16,
    *,
    agent: str = DEFAULT_AGENT,
    target: float | None = None,
    n_trials_no_change: int | None = None,
    tolerance: float = 0.0,
) -> Policy:
    """Return a search policy whose `init`, `step` and `decode` are pure JAX functions.

    Args:
        space: A dict of `Float`, `Int` and choices. Its bounds cannot be traced.
        n_envs: The number of points in a batch.
        agent: "pretrained", "paper", "random", or the path of weights from `jaxhpo train`.
        target: The status is 1 once a reward reaches this value.
        n_trials_no_change: The status is 2 after this many trials without a gain, or two thirds as
            many if the agent expects no gain.
        tolerance: A gain counts only if it exceeds this, in the units of the rewards.
    """
    require_count("n_envs", n_envs, maximum=MAX_ENVS)
    if n_trials_no_change is not None:
        require_count("n_trials_no_change", n_trials_no_change)
    if not (target is None or (isinstance(target, Real) and not math.isnan(target))):
        raise JaxhpoError(f"target must be a number or None, got {target!r}.")
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise JaxhpoError(f"tolerance must be a finite number of 0 or more, got {tolerance!r}.")
    if agent == "grid":
        raise JaxhpoError('agent="grid" has no policy, as no point depends on a reward.')
    stop = StopConfig(
        math.inf if target is None else float(target),
        n_trials_no_change or math.inf,
        float(tolerance),
    )
    return Policy(PolicySpec.load(agent), as_space(space), n_envs, stop, run_program)


def create_search_policy(
    space: Any, key: jax.Array, n_envs: int, agent: str
) -> tuple[Policy, bool]:
    """Return the policy of the search of `key`, and whether that search is being traced."""
    # A grid overrides the policy's points, until it is exhausted.
    policy = make_policy(space, n_envs, agent="random" if agent == "grid" else agent)
    with jax.transfer_guard("allow"):
        # Under `jit` this is traced even if the key is a constant.
        key_data = jax.device_put(jax.random.key_data(key))
    is_traced = isinstance(key_data, jax.core.Tracer) and not jax.config.values["jax_disable_jit"]
    # A traced policy is part of the caller's program, so padding would share nothing.
    return dataclasses.replace(policy, is_padded=not is_traced), is_traced


def minimize(
    fn: Callable[..., Any],
    space: Any,
    key: jax.Array,
    n_envs: int = 16,
    n_steps: int = 10,
    *,
    agent: str = DEFAULT_AGENT,
    pass_key: bool = False,
    has_aux: bool = False,
) -> MinimizeResult:
    """Evaluate `fn` on `n_steps` batches of `n_envs` points, with no host callback.

    Args:
        fn: Maps a dict of values to a scalar. Numbers are traced; any other choice is passed as
            it is, and `fn` is compiled for each combination of those.
        space: A dict of `Float`, `Int` and choices. Its bounds cannot be traced.
        key: The random key, which determines the search.
        n_envs: The number of points in a batch.
        n_steps: The number of batches.
        agent: The search policy.
        pass_key: Call `fn(params, key)`, with a new key for each evaluation.
        has_aux: `fn` returns `(value, aux)`, where `aux` is any pytree of arrays.

    Returns:
        The best evaluation, and all evaluations.
    """
    require_count("n_steps", n_steps)
    policy, is_traced = create_search_policy(space, key, n_envs, agent)
    grid = np.zeros((n_steps * n_envs, policy.space.n_dims), np.float32)
    is_grid_point = np.zeros(len(grid), bool)
    if agent == "grid":
        first_points = jax_loop.create_grid(policy.space, len(grid))
        grid[: len(first_points)], is_grid_point[: len(first_points)] = first_points, True
    step_inputs = (
        grid.reshape(n_steps, n_envs, -1),
        is_grid_point.reshape(n_steps, n_envs),
        np.arange(n_steps, dtype=np.uint32),
    )
    choices = get_object_choices(policy.space)
    objective = _Objective(fn, choices, bool(has_aux))

    # The only part that runs under the caller's settings, such as `jax_debug_nans`.
    @jax.jit
    def evaluate_batch(key: jax.Array, points: jax.Array, step_input: tuple) -> tuple[Any, ...]:
        grid_points, is_grid_point, step_index = step_input
        with override_jax_config(preserve_x64=True):
            points = jnp.where(is_grid_point[:, None], grid_points, points)
        params = dict(policy.decode(points))
        keys = [jax_loop.derive_keys(key, step_index, n_envs)] if pass_key else []
        return points, params, objective(params, *keys)

    def run_step(key: jax.Array, carry: Any, step_input: tuple) -> tuple[Any, Any]:
        state, incumbent = carry
        with override_jax_config(preserve_x64=True):
            points, step_input = jax.device_put((state.points, step_input))
        points, params, (values, aux) = evaluate_batch(key, points, step_input)
        with override_jax_config(preserve_x64=True):
            incumbent = jax_loop.update_best(incumbent, values, aux) if has_aux else None
            state, _, _ = policy.step(state, -values, points=points)
        return (state, incumbent), (params, values)

    def run_search(scan: Callable[..., Any], key: jax.Array) -> Any:
        state, points = policy.init(key)
        value_type: Any = None
        aux_types = []
        if has_aux or is_traced:
            first_input = tuple(array[0] for array in step_inputs)
            value_type, aux_types = evaluate_batch.eval_shape(key, points, first_input)[2]
        with override_jax_config(preserve_x64=True):
            carry = state, jax_loop.create_best(value_type, aux_types) if has_aux else None
            carry = jax_loop.attach_mesh(carry) if is_traced else carry
            # Under `shard_map` the search differs between devices if the key or `fn` does.
            carry = cast_to_varying(carry, get_varying_axes((points, value_type, aux_types)))
        run_keyed_step = functools.partial(run_step, key)
        (_, incumbent), (params, values) = scan(run_keyed_step, carry, step_inputs)
        return params, values, incumbent[1] if has_aux else []

    params, values, aux = jax_loop.run_with_scan(run_search, key, is_traced)
    with override_jax_config(preserve_x64=True):
        best_params, best_value = jax_loop.select_best(values, (params, values))
    if choices:
        best_params, params = ChosenParams(best_params, choices), ChosenParams(params, choices)
    best_aux = jax.tree.unflatten(objective.aux_structure, aux)
    return MinimizeResult(best_params, best_value, params, values, best_aux)
