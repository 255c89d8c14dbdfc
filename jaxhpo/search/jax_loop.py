"""The parts of a search that runs inside JAX, for `minimize` and `minimize_training`."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhpo.agent.sharding import cast_to_varying, get_varying_axes
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.jax_support.choices import Choices, call_with_choices
from jaxhpo_envs.jax_support.settings import override_jax_config
from jaxhpo_envs.spaces import Params, Space

# Folded into the key for the objective's keys. The policy's keys come from small indices.
_EVALUATION_KEY_INDEX = 2**31 - 1

# The sort key of the best value so far, initially NaN, and the arrays that came with that value.
type BestEvaluation = tuple[jax.Array, list[jax.Array]]


def create_grid(space: Space, count: int) -> np.ndarray:
    """Return `[count, n_dims]`, the first points of the grid, or all of them if it has fewer."""
    return np.array([*itertools.islice(space.grid(), count)], np.float32).reshape(-1, space.n_dims)


def derive_keys(key: jax.Array, step_index: jax.Array, shape: int | tuple[int, ...]) -> jax.Array:
    """Return keys of this `shape` for the user's functions in one step of the search of `key`."""
    with jax.transfer_guard("allow"):
        key = jax.random.fold_in(jax.random.fold_in(key, _EVALUATION_KEY_INDEX), step_index)
    return jax.random.split(key, shape)


def map_over_points(fn: Callable[..., Any], choices: Choices, params: Params, *args: Any) -> Any:
    """Map `fn(params, *args)` over the first axis, with the objects of `choices` for indices."""

    def call_at_point(row: tuple[Params, tuple]) -> Any:
        def call_branch(values: Params) -> Any:
            return cast_to_varying(fn(values, *row[1]), get_varying_axes(row[0]))

        return call_with_choices(call_branch, choices, row[0])

    # Under `vmap` every point would run the branches of all the choices.
    if any(len(options) > 1 for options in choices.values()):
        return jax.lax.map(call_at_point, (params, args))
    return jax.vmap(call_at_point)((params, args))


def convert_to_scalar(value: Any, function_name: str) -> jax.Array:
    """Return `value`, which `function_name` returned, as a scalar of the default float type."""
    if (value := jnp.asarray(value, float)).shape:
        raise JaxhpoError(
            f"{function_name} must return a scalar, not an array of shape {value.shape}."
        )
    return value


@jax.jit
def select_best(values: jax.Array, tree: Any) -> Any:
    """Index each array of `tree` at the first minimum of `values`."""
    index = jnp.unravel_index(jnp.argmin(_get_sort_keys(values)), values.shape)
    if jax.sharding.get_abstract_mesh().explicit_axes:
        # If `vmap` maps `index` over a mesh axis, JAX can index only arrays that it also maps.
        tree = jax.tree.map(lambda array: jnp.where(index[0] >= 0, array, array), tree)
    return jax.tree.map(lambda array: array[index], tree)


def create_best(value_type: Any, array_types: list[Any]) -> BestEvaluation:
    """Return the best evaluation before any, from the types of a batch's values and arrays."""
    zeros = map(jnp.zeros_like, select_best.eval_shape(value_type, array_types))
    return jnp.full((), jnp.nan, value_type.dtype), list(zeros)


@jax.jit
def update_best(best: BestEvaluation, values: jax.Array, arrays: list[jax.Array]) -> BestEvaluation:
    """Return the best evaluation after a batch of `values`, each with its row of `arrays`."""
    challenger = select_best(values, (_get_sort_keys(values), arrays))
    is_retained = best[0] <= challenger[0]
    return jax.tree.map(lambda old, new: jnp.where(is_retained, old, new), best, challenger)


def attach_mesh[Tree](carry: Tree) -> Tree:
    """Give constants the mesh in their types, which `vmap` needs to shard them as a `carry`."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return carry
    return jax.tree.map(lambda array: jax.reshard(array, jax.typeof(array).sharding.spec), carry)


def run_with_scan(search: Callable[..., Any], key: jax.Array, is_traced: bool) -> Any:
    """Return `search(scan, key)`, where `scan` is `jax.lax.scan` or a loop on the host."""
    if is_traced:
        # JAX checks a program's outputs for NaN, so the policy's state must not be among them.
        return jax.jit(search, static_argnums=0)(jax.lax.scan, key)
    # The steps are separate calls, so that the policy, which is most of the program and the same
    # for every objective, is never compiled again.
    return search(_scan_on_host, key)


def _get_sort_keys(values: jax.Array) -> jax.Array:
    """Return `values` mapped so that NaN sorts after even an infinity."""
    return jnp.where(jnp.isnan(values), jnp.inf, jnp.minimum(values, jnp.finfo(values.dtype).max))


def _scan_on_host(step: Callable[..., Any], carry: Any, step_inputs: tuple) -> tuple[Any, Any]:
    outputs = []
    for step_input in zip(*step_inputs, strict=True):
        carry, output = step(carry, step_input)
        outputs.append(output)
    with override_jax_config(preserve_x64=True):
        return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *outputs)
