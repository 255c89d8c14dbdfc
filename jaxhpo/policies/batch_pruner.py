"""The learned pruner in JAX, for `N` trials that advance together and count at any checkpoint."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhpo.agent.sharding import with_auto_axes
from jaxhpo.policies.curve_pruner import judge_checkpoint
from jaxhpo.policies.pretrained.weights import Layers
from jaxhpo.policies.pruned_rewards import estimate_excess_loss
from jaxhpo_envs.curves.checkpoints import (
    Array,
    Checkpoint,
    ResultRule,
    count_rungs,
    summarize_curve,
)
from jaxhpo_envs.curves.features import Context
from jaxhpo_envs.curves.history import Incumbent, Peers

_RULE = ResultRule.ANY_CHECKPOINT


class BatchPrunerState(NamedTuple):
    """The running trials, and the history of all trials.

    Attributes:
        steps: `[N]`, each trial's next step. It is 0 where a new trial starts.
        values: `[N, max_steps]`, each trial's values before that step.
        curves: `[N, G]`, each trial's best value at the rungs that it has reached.
    """

    steps: Array
    values: Array
    curves: Array
    peers: Peers
    incumbent: Incumbent


class Verdicts(NamedTuple):
    """The outcome of one step. The fields are `[N]`.

    Attributes:
        has_ended: Where the trial is pruned or complete.
        results: Each trial's lowest finite value, or an estimate of its final one where it is
            pruned; infinite if it has none.
    """

    is_pruned: jax.Array
    has_ended: jax.Array
    results: jax.Array


def init(n_envs: int, max_steps: int, dtype: np.typing.DTypeLike) -> BatchPrunerState:
    """Return the state before any step, for values of this `dtype`."""
    rung_count = count_rungs(max_steps)
    return BatchPrunerState(
        np.zeros(n_envs, np.int32),
        np.zeros((n_envs, max_steps), dtype),
        np.zeros((n_envs, rung_count), dtype),
        Peers.create_empty(rung_count, dtype),
        Incumbent.create_empty(rung_count, dtype),
    )


@jax.jit
def step(
    layers: Layers, state: BatchPrunerState, values: jax.Array
) -> tuple[BatchPrunerState, Verdicts]:
    """Judge each trial by its new value in `values` `[N]`. Call it under `override_jax_config`."""
    return with_auto_axes(_step)(layers, state, values)


def _step(
    layers: Layers, state: BatchPrunerState, new_values: jax.Array
) -> tuple[BatchPrunerState, Verdicts]:
    max_steps = state.values.shape[1]
    is_current = jnp.arange(max_steps) == state.steps[:, None]
    values = jnp.where(is_current, new_values[:, None], state.values)
    resources = jnp.arange(1, max_steps + 1, dtype=values.dtype)
    summarize = functools.partial(summarize_curve, resources, rule=_RULE, xp=jnp)
    checkpoints = jax.vmap(summarize)(values, state.steps)
    is_arrival = jnp.arange(state.curves.shape[1]) == checkpoints.rung[:, None]
    is_arrival &= checkpoints.is_at_new_rung(jnp)[:, None]
    arrivals = jnp.where(is_arrival, checkpoints.best[:, None], jnp.nan)
    curves = jnp.where(is_arrival, arrivals, state.curves)

    def judge_trial(
        history: tuple[Peers, Incumbent], trial: tuple[Checkpoint, jax.Array, jax.Array]
    ) -> tuple[tuple[Peers, Incumbent], Verdicts]:
        (peers, incumbent), (checkpoint, arrival, curve) = history, trial
        context = Context(peers, incumbent, _RULE.value, resources[-1])
        is_pruned = judge_checkpoint(layers, checkpoint, context, jnp)
        has_ended = is_pruned | (checkpoint.resource == max_steps)
        result = jnp.where(has_ended, checkpoint.best, jnp.inf)
        peers = peers.add_curve(arrival, 1.0, 1.0, jnp)
        incumbent = incumbent.add_result(curve, checkpoint, result, jnp)
        estimate = incumbent.result + estimate_excess_loss(
            checkpoint.best, incumbent.curve[checkpoint.rung], incumbent.best, jnp
        )
        is_estimated = is_pruned & jnp.isfinite(checkpoint.best)
        result = jnp.where(is_estimated, estimate, checkpoint.best)
        return (peers, incumbent), Verdicts(is_pruned, has_ended, result)

    # As in `CurveEnv`, a trial is compared with the earlier arrivals at its rung, and not itself.
    history, verdicts = jax.lax.scan(
        judge_trial, (state.peers, state.incumbent), (checkpoints, arrivals, curves)
    )
    steps = jnp.where(verdicts.has_ended, 0, state.steps + 1)
    return BatchPrunerState(steps, values, curves, *history), verdicts
