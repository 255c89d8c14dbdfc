"""The step of the environments that fit real models, with one host callback for a whole batch.

A search runs it without importing gymnax, which loads matplotlib, seaborn and gymnasium.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback

from jaxhpo_envs.evaluation.transitions import Action, Transition

# Maps a pytree of arrays `[N, ...]` to another, and never raises.
type HostStep = Callable[[Any], Any]

_host_steps: dict[int, HostStep] = {}
_handles = itertools.count()


@contextlib.contextmanager
def register_host_step(host_step: HostStep) -> Iterator[int]:
    """Yield the handle with which `call_host` reaches `host_step`."""
    handle = next(_handles)
    _host_steps[handle] = host_step
    try:
        yield handle
    finally:
        try:
            jax.effects_barrier()
        finally:
            del _host_steps[handle]


def call_host[Result](handle: Any, action: Any, create_result: Callable[[int], Result]) -> Result:
    """Step one environment. Under `vmap`, the whole batch makes one callback.

    Args:
        handle: From `register_host_step`. It can be traced, so one program serves every search.
        action: A pytree of arrays. Here and in the result, float64 is as `encode_float64` gives it.
        create_result: Returns a result of the right shapes for a number of environments.
    """

    @custom_vmap
    def exchange(handle: jax.Array, actions: Any) -> Any:
        env_count = len(jax.tree.leaves(actions)[0])
        shapes = encode_float64(create_result(env_count))
        return io_callback(_run_host_step, shapes, handle, actions, ordered=True)

    @exchange.def_vmap
    def exchange_batch(size: int, is_batched: list[Any], handle: jax.Array, actions: Any) -> Any:
        """Merge the mapped axis into the batch, as JAX would call back once for each row."""

        def merge_axes(leaf: jax.Array, is_leaf_batched: bool) -> jax.Array:
            leaf = leaf if is_leaf_batched else jnp.broadcast_to(leaf, (size, *leaf.shape))
            return leaf.reshape(-1, *leaf.shape[2:])

        actions = jax.tree.map(merge_axes, actions, is_batched[1])
        result = exchange(handle[0] if is_batched[0] else handle, actions)
        result = jax.tree.map(lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    batch = exchange(jnp.asarray(handle, jnp.int32), jax.tree.map(lambda leaf: leaf[None], action))
    return jax.tree.map(lambda leaf: leaf[0], batch)


def run_trial_env_step(handle: Any, action: Action, fit_count: int) -> Transition:
    """Step one environment of a `TrialHost` whose trials have `fit_count` fits."""
    return call_host(handle, action, functools.partial(Transition.create, fit_count=fit_count))


def encode_float64[Tree](tree: Tree) -> Tree:
    """Return `tree` with each float64 as a pair of uint32, which JAX does not round to float32."""
    return jax.tree.map(
        lambda leaf: leaf[..., None].view(np.uint32) if leaf.dtype == np.float64 else leaf, tree
    )


def decode_float64[Tree](tree: Tree) -> Tree:
    """Return the NumPy arrays that `encode_float64` made `tree` from."""
    return jax.tree.map(
        lambda leaf: leaf.view(np.float64)[..., 0] if leaf.dtype == np.uint32 else leaf,
        jax.tree.map(np.asarray, tree),
    )


def _run_host_step(handle: np.ndarray, actions: Any) -> Any:
    if (host_step := _host_steps.get(int(np.asarray(handle)))) is None:
        raise RuntimeError("This FitEnv is closed: step it inside its `with` block.")
    return encode_float64(host_step(decode_float64(actions)))
