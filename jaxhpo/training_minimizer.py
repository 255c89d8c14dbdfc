"""`minimize_training`: trainings that advance together, and restart when they are pruned."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxhpo.agent.sharding import cast_to_varying, get_varying_axes, with_auto_axes
from jaxhpo.minimizer import create_search_policy
from jaxhpo.policies import DEFAULT_AGENT, batch_pruner
from jaxhpo.policies.policy import Policy, PolicyState
from jaxhpo.search import jax_loop
from jaxhpo_envs.errors import JaxhpoError, require_count
from jaxhpo_envs.jax_support.choices import Choices, ChosenParams, get_object_choices
from jaxhpo_envs.jax_support.settings import override_jax_config
from jaxhpo_envs.spaces import Params

type InitFn = Callable[[Params, jax.Array], Any]
type StepFn = Callable[[Params, Any, jax.Array], tuple[Any, jax.typing.ArrayLike]]
type Leaves = list[jax.Array]


class TrainingResult(NamedTuple):
    """The best checkpoint of any trial, and all checkpoints as `[n_steps, n_envs]` arrays.

    Attributes:
        best_value: The lowest finite value; NaN if no value was finite.
        best_state: The state that `step_fn` returned with `best_value`.
        trial_numbers: The trial of each checkpoint. Trials count from 0, in the order they start.
        steps: The step of each checkpoint within its trial, from 0.
        is_pruned: Where a trial was pruned after that checkpoint.
    """

    best_params: Mapping[str, Any]
    best_value: jax.Array
    best_state: Any
    params: Mapping[str, Any]
    values: jax.Array
    trial_numbers: jax.Array
    steps: jax.Array
    is_pruned: jax.Array


class _Trials(NamedTuple):
    """The running trials: their numbers, -1 before the first, and the leaves of their states."""

    numbers: jax.Array
    leaves: Leaves


class _Training:
    """The user's functions, on batches of the leaves of their state.

    A state's static fields can close over traced values, as `optax.adam(params["rate"])` does in a
    `TrainState`. So only leaves are carried, and each trace takes the structure from a call of
    `init_fn` of its own, whose arrays are unused and so never computed.
    """

    def __init__(self, init_fn: InitFn, step_fn: StepFn, choices: Choices) -> None:
        self._init_fn, self._step_fn, self._choices = init_fn, step_fn, choices
        self._leaf_types: list[str] | None = None

    def init(self, params: Params, keys: jax.Array) -> Leaves:
        def init_trial(params: Params, key: jax.Array) -> Leaves:
            return self._flatten(self._init_fn(params, key), "init_fn")

        return jax_loop.map_over_points(init_trial, self._choices, params, keys)

    def step(self, params: Params, leaves: Leaves, keys: jax.Array) -> tuple[Leaves, jax.Array]:
        def step_trial(params: Params, leaves: Leaves, key: jax.Array) -> tuple[Leaves, jax.Array]:
            structure = jax.tree.structure(self._init_fn(params, jax.random.clone(key)))
            output = self._step_fn(params, jax.tree.unflatten(structure, leaves), key)
            if not (isinstance(output, tuple | list) and len(output) == 2):
                raise JaxhpoError("step_fn must return a pair: (state, value).")
            leaves = self._flatten(output[0], "step_fn")
            return leaves, jax_loop.convert_to_scalar(output[1], "step_fn")

        return jax_loop.map_over_points(step_trial, self._choices, params, leaves, keys)

    def restore_state(self, params: Params, leaves: Leaves, key: jax.Array) -> Any:
        """Return the state of one trial from its `leaves`, with the static fields of `params`."""
        params = dict(ChosenParams(params, self._choices))
        traced_choices = {
            name: options
            for name, options in self._choices.items()
            if isinstance(params[name], jax.core.Tracer)
        }
        with jax.transfer_guard("allow"):
            structure, *others = (
                jax.tree.structure(
                    self._init_fn(params | dict(zip(traced_choices, chosen, strict=True)), key)
                )
                for chosen in itertools.product(*traced_choices.values())
            )
        if others.count(structure) < len(others):
            raise JaxhpoError(
                f"The state's structure or static fields differ between the choices of"
                f" {', '.join(traced_choices)}, so best_state cannot be built while they are"
                " traced. Call minimize_training outside jit and vmap, or keep only arrays in the"
                " state and apply the choices in step_fn."
            )
        return jax.tree.unflatten(structure, leaves)

    def _flatten(self, state: Any, function_name: str) -> Leaves:
        """Return the leaves of `state`, which must have the types of the first state's."""
        items = jax.tree.leaves_with_path(state)
        leaves = [jnp.asarray(leaf) for _, leaf in items]
        types = [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves]
        expected_types = self._leaf_types = self._leaf_types or types
        if types != expected_types:
            mismatch = f"a state of {len(types)} arrays, expected {len(expected_types)}"
            if len(types) == len(expected_types):
                index = next(i for i, actual in enumerate(types) if actual != expected_types[i])
                path = jax.tree_util.keystr(items[index][0])
                mismatch = f"state{path} as {types[index]}, expected {expected_types[index]}"
            raise JaxhpoError(
                f"{function_name} returned {mismatch}. The state's arrays must have the same shapes"
                " and dtypes from init_fn and step_fn, and for all choices."
            )
        # A weak type would change after the first step, and so compile the step again.
        return [x.astype(x.dtype) if jax.typeof(x).weak_type else x for x in leaves]


def minimize_training(
    init_fn: InitFn,
    step_fn: StepFn,
    space: Any,
    key: jax.Array,
    n_envs: int = 16,
    n_steps: int = 200,
    max_steps: int = 50,
    *,
    agent: str = DEFAULT_AGENT,
) -> TrainingResult:
    """Advance `n_envs` trainings together, and replace each one that is pruned or complete.

    Args:
        init_fn: `init_fn(params, key)` returns a new training's state, any pytree of arrays.
        step_fn: `step_fn(params, state, key)` trains up to the next checkpoint, and returns
            `(state, value)`. A lower value is better.
        space: A dict of `Float`, `Int` and choices, which reach both functions as in `minimize`.
        key: The random key, which determines the search.
        n_envs: The number of trainings that run at a time.
        n_steps: The number of batched calls of `step_fn`.
        max_steps: The number of steps after which a training is complete.
        agent: The search policy. Weights from `jaxhpo train` also give the pruner.

    Returns:
        The best checkpoint of any trial, and all checkpoints.
    """
    require_count("n_steps", n_steps)
    require_count("max_steps", max_steps)
    policy, is_traced = create_search_policy(space, key, n_envs, agent)
    grid = jax_loop.create_grid(policy.space, n_steps * n_envs) if agent == "grid" else None
    choices = get_object_choices(policy.space)
    training = _Training(init_fn, step_fn, choices)

    # The only part that runs under the caller's settings, such as `jax_debug_nans`.
    @jax.jit
    def advance_trials(
        key: jax.Array, step_index: jax.Array, points: jax.Array, steps: jax.Array, trials: _Trials
    ) -> tuple[jax.Array, Params, jax.Array, _Trials]:
        with override_jax_config(preserve_x64=True):
            is_new = steps == 0
            numbers, points = with_auto_axes(_number_trials)(trials.numbers, is_new, points, grid)
        params = dict(policy.decode(points))
        init_keys, step_keys = jax_loop.derive_keys(key, step_index, (2, n_envs))

        def restart_trials(leaves: Leaves) -> Leaves:
            return jax.vmap(optax.tree.where)(is_new, training.init(params, init_keys), leaves)

        leaves = _apply_if(is_new.any(), restart_trials, trials.leaves)
        leaves, values = training.step(params, leaves, step_keys)
        return points, params, values, _Trials(numbers, leaves)

    @jax.jit
    def run_first_step(key: jax.Array, points: jax.Array) -> tuple[Leaves, jax.Array]:
        params, keys = dict(policy.decode(points)), jax.random.split(key, (2, n_envs))
        return training.step(params, training.init(params, keys[0]), keys[1])

    def run_step(key: jax.Array, layers: Any, carry: Any, step_input: tuple) -> tuple[Any, Any]:
        policy_state, pruner_state, best, trials = carry
        with override_jax_config(preserve_x64=True):
            inputs = jax.device_put((*step_input, policy_state.points, pruner_state.steps))
        points, params, values, trials = advance_trials(key, *inputs, trials)
        with override_jax_config(preserve_x64=True):
            best = jax_loop.update_best(best, _mask_infinities(values), trials.leaves)
            pruner_state, verdicts = batch_pruner.step(layers, pruner_state, values)
            policy_state = _replace_ended_trials(policy, policy_state, verdicts, points)
        history = params, values, trials.numbers, inputs[-1], verdicts.is_pruned
        return (policy_state, pruner_state, best, trials), history

    def run_search(scan: Callable[..., Any], key: jax.Array) -> Any:
        policy_state, points = policy.init(key)
        leaf_types, value_type = run_first_step.eval_shape(key, points)
        with override_jax_config(preserve_x64=True):
            layers, pruner_state = jax.device_put(
                (policy.spec.pruner, batch_pruner.init(n_envs, max_steps, value_type.dtype))
            )
            trials = _Trials(jnp.full(n_envs, -1, jnp.int32), [*map(jnp.zeros_like, leaf_types)])
            best = jax_loop.create_best(value_type, leaf_types)
            carry = policy_state, pruner_state, best, trials
            carry = jax_loop.attach_mesh(carry) if is_traced else carry
            # Under `shard_map` the search differs between devices if the key or the values do.
            carry = cast_to_varying(carry, get_varying_axes((points, value_type)))
        step_inputs = (np.arange(n_steps, dtype=np.uint32),)
        (*_, best, _), history = scan(functools.partial(run_step, key, layers), carry, step_inputs)
        return best[1], history

    best_leaves, (params, values, *history) = jax_loop.run_with_scan(run_search, key, is_traced)
    with override_jax_config(preserve_x64=True):
        finite_values = _mask_infinities(values)
        best_params, best_value = jax_loop.select_best(finite_values, (params, finite_values))
    best_state = training.restore_state(best_params, best_leaves, key)
    if choices:
        best_params, params = ChosenParams(best_params, choices), ChosenParams(params, choices)
    return TrainingResult(best_params, best_value, best_state, params, values, *history)


def _number_trials(
    numbers: jax.Array, is_new: jax.Array, points: jax.Array, grid: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Return the trials' `numbers`, and `points`, which those of `grid` replace while it lasts."""
    numbers = jnp.where(is_new, numbers.max() + is_new.cumsum(dtype=jnp.int32), numbers)
    if grid is not None:
        points = jnp.where(numbers[:, None] < len(grid), jnp.asarray(grid)[numbers], points)
    return numbers, points


def _replace_ended_trials(
    policy: Policy, state: PolicyState, verdicts: batch_pruner.Verdicts, points: jax.Array
) -> PolicyState:
    """Return the state with new points for the trials that have ended. If none has, do no work."""

    def step_policy(state: PolicyState) -> PolicyState:
        return policy.step(state, -verdicts.results, verdicts.has_ended, points)[0]

    if isinstance(verdicts.has_ended, jax.core.Tracer):
        return _apply_if(verdicts.has_ended.any(), step_policy, state)
    return step_policy(state) if np.asarray(verdicts.has_ended).any() else state


def _apply_if[Tree](condition: jax.Array, function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Return `function(tree)` if `condition`, and otherwise `tree` without running `function`."""
    if jax.sharding.get_abstract_mesh().empty:
        return jax.lax.cond(condition, function, lambda tree: tree, tree)
    # Under `vmap`, `cond` also maps the constants of `function`, and fails to type them in a mesh.
    return jax.lax.while_loop(
        lambda carry: carry[0], lambda carry: (~carry[0], function(carry[1])), (condition, tree)
    )[1]


@jax.jit
def _mask_infinities(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(values), jnp.nan, values)
