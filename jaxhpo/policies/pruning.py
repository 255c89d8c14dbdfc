"""The pruner of real fits, as a pure step over a batch of environments. Values are losses.

A trial has two curves: its losses after each fit, and those within its fit on the first split. It
is compared only within its model, as a weaker model can still improve an ensemble.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxhpo.policies.curve_pruner import judge_checkpoint
from jaxhpo.policies.pretrained.weights import Layers
from jaxhpo.policies.pruned_rewards import estimate_excess_loss
from jaxhpo_envs.curves.checkpoints import (
    RUNG_RESOURCES,
    Array,
    Checkpoint,
    ResultRule,
    resample_to_rungs,
    summarize_curve,
)
from jaxhpo_envs.curves.features import Context
from jaxhpo_envs.curves.history import Incumbent, Peers
from jaxhpo_envs.evaluation.transitions import Observation

_RUNG_COUNT = 128
_MAX_RESOURCE = float(RUNG_RESOURCES[_RUNG_COUNT - 1])


class PruningInputs(NamedTuple):
    """What is constant in a search.

    Attributes:
        resources: `[F]`, a trial's training up to the end of each fit. Padding repeats the last.
        sample_count: The number of its fits that are on samples of the rows.
        is_capped: Never prune at a loss below the best trial's final one.
    """

    layers: Layers
    resources: Array
    sample_count: Array
    is_capped: Array


class ModelHistory(NamedTuple):
    """The trials of one model that have ended. Both incumbents are curves of the best trial.

    A step's state is one of these for each model, stacked.
    """

    fit_peers: Peers
    fit_incumbent: Incumbent
    iteration_peers: Peers
    iteration_incumbent: Incumbent


class Verdicts(NamedTuple):
    """For `N` environments, the fields of `Action` that prune. `estimate` is a final loss."""

    is_pruned: Array
    fit_count: Array
    checkpoint_count: Array
    estimate: Array


def init(model_count: int) -> ModelHistory:
    """Return the state before any trial."""
    peers = Peers.create_empty(_RUNG_COUNT, np.float32)
    incumbent = Incumbent.create_empty(_RUNG_COUNT, np.float32)
    history = ModelHistory(peers, incumbent, peers, incumbent)
    return _map_arrays(lambda array: np.stack([array] * model_count), history)


def step(
    inputs: PruningInputs,
    state: ModelHistory,
    observation: Observation,
    done: Array,
    xp: ModuleType,
) -> tuple[ModelHistory, Verdicts]:
    """Learn from the trials that are `done`, and judge those that need a verdict.

    A verdict names the first checkpoint at which it holds, and depends only on the trial up to
    there and on the trials that are done, so that a seed can fix a search.
    """

    def select_trial(slot: Array, state: ModelHistory) -> tuple[Observation, ModelHistory]:
        trial = _map_arrays(lambda array: array[slot], observation)
        return trial, _map_arrays(lambda array: array[trial.model_index], state)

    def add_trial(slot: Array, state: ModelHistory) -> ModelHistory:
        trial, history = select_trial(slot, state)
        return _set_row(state, trial.model_index, _add_trial(inputs, history, trial, xp), xp)

    def judge_trial(slot: Array, verdicts: Verdicts) -> Verdicts:
        return _set_row(verdicts, slot, _judge_trial(inputs, *select_trial(slot, state), xp), xp)

    state = _fold_slots(add_trial, done, state, xp)
    verdicts = Verdicts(*(np.zeros(len(done), t) for t in (bool, np.int32, np.int32, np.float32)))
    return state, _fold_slots(judge_trial, observation.needs_verdict, verdicts, xp)


def trace_step(*args: Any) -> tuple[ModelHistory, Verdicts]:
    """Run `step` on JAX arrays, for `jax.jit`."""
    import jax.numpy as jnp

    inputs, state, observation, done = args
    return step(inputs, state, observation, done, jnp)


def _add_trial(
    inputs: PruningInputs, history: ModelHistory, trial: Observation, xp: ModuleType
) -> ModelHistory:
    def add_curve(peers: Peers, checkpoints: Checkpoint, losses: Array, cost: Array) -> tuple:
        is_reached = ~xp.isnan(losses)
        last = _map_arrays(lambda array: array[is_reached.sum() - 1], checkpoints)
        curve = resample_to_rungs(checkpoints, is_reached, _RUNG_COUNT, xp)
        return peers.add_curve(curve, last.resource * is_reached[0], cost, xp), curve, last

    fits, iterations = _summarize_fits(inputs, trial, xp), _summarize_iterations(trial, xp)
    fit_peers, curve, last = add_curve(history.fit_peers, fits, trial.scores, trial.work)
    result = xp.where(last.resource == inputs.resources[-1], last.value, xp.inf)
    fit_incumbent = history.fit_incumbent.add_result(curve, last, result, xp)
    peers, curve, last = add_curve(history.iteration_peers, iterations, trial.curve, 1.0)
    incumbent = Incumbent.create_empty(_RUNG_COUNT, np.float32).add_result(
        curve, last, last.best, xp
    )
    is_best = result < history.fit_incumbent.result
    incumbent = _select(is_best, incumbent, history.iteration_incumbent, xp)
    return ModelHistory(fit_peers, fit_incumbent, peers, incumbent)


def _judge_trial(
    inputs: PruningInputs, trial: Observation, history: ModelHistory, xp: ModuleType
) -> Verdicts:
    best_loss = history.fit_incumbent.result

    def find_pruning(checkpoints: Checkpoint, context: Context, min_count: Array) -> tuple:
        """Return whether and at which checkpoint to prune, and the estimate there."""
        is_pruned = judge_checkpoint(inputs.layers, checkpoints, context, xp)
        is_pruned &= (checkpoints.count >= min_count) & (checkpoints.value < xp.inf)
        is_pruned &= ~inputs.is_capped | (checkpoints.value >= best_loss)
        index = is_pruned.argmax()
        at_step = context.incumbent.curve[checkpoints.rung[index]]
        # A mean over the first splits is not comparable with one over all of them.
        final = at_step if context.rule == ResultRule.LAST_ESTIMATE else context.incumbent.best
        excess = estimate_excess_loss(checkpoints.best[index], at_step, final, xp)
        return is_pruned[index], index + 1, best_loss + xp.fmax(excess, 0)

    rule, max_resource = ResultRule.LAST_ESTIMATE.value, inputs.resources[-1]
    context = Context(history.fit_peers, history.fit_incumbent, rule, max_resource, trial.work)
    is_pruned, fit_count, estimate = find_pruning(
        _summarize_fits(inputs, trial, xp), context, trial.min_fit_count
    )
    rule, max_resource = ResultRule.BEST_OF_FIRST_FIT.value, trial.max_iterations
    context = Context(history.iteration_peers, history.iteration_incumbent, rule, max_resource)
    is_within_fit, count, early_estimate = find_pruning(
        _summarize_iterations(trial, xp), context, trial.min_checkpoint_count
    )
    # The samples come before the first split, even if a worker has run that ahead of them.
    is_within_fit &= (~xp.isnan(trial.scores)).sum() >= inputs.sample_count
    is_within_fit &= ~(is_pruned & (fit_count <= inputs.sample_count))
    early_verdict = Verdicts(is_within_fit, inputs.sample_count, count, early_estimate)
    return _select(is_within_fit, early_verdict, Verdicts(is_pruned, fit_count, 0, estimate), xp)


def _summarize_fits(inputs: PruningInputs, trial: Observation, xp: ModuleType) -> Checkpoint:
    indices = xp.arange(len(trial.scores))
    return summarize_curve(inputs.resources, trial.scores, indices, ResultRule.LAST_ESTIMATE, xp)


def _summarize_iterations(trial: Observation, xp: ModuleType) -> Checkpoint:
    resources, indices = xp.fmin(trial.iterations, _MAX_RESOURCE), xp.arange(len(trial.curve))
    return summarize_curve(resources, trial.curve, indices, ResultRule.BEST_OF_FIRST_FIT, xp)


def _fold_slots[Carry](
    update: Callable[[Array, Carry], Carry], mask: Array, carry: Carry, xp: ModuleType
) -> Carry:
    """Apply `update` for each index where `mask` holds. That is few, even in a large batch."""
    if xp is np:
        for slot in np.flatnonzero(mask):
            carry = update(slot, carry)
        return carry
    import jax

    def update_first(pending: tuple[Array, Carry]) -> tuple[Array, Carry]:
        slot = pending[0].argmax()
        return pending[0].at[slot].set(False), update(slot, pending[1])

    return jax.lax.while_loop(lambda pending: pending[0].any(), update_first, (mask, carry))[1]


def _set_row[Tree](tree: Tree, index: Array, row: Tree, xp: ModuleType) -> Tree:
    def set_array_row(array: Array, value: Array) -> Array:
        is_row = (xp.arange(len(array)) == index).reshape(-1, *[1] * (array.ndim - 1))
        return xp.where(is_row, value, array).astype(array.dtype)

    return _map_arrays(set_array_row, tree, row)


def _select[Tree](condition: Array, if_true: Tree, if_false: Tree, xp: ModuleType) -> Tree:
    return _map_arrays(lambda *arrays: xp.where(condition, *arrays), if_true, if_false)


def _map_arrays(function: Callable[..., Array], *trees: Any) -> Any:
    """As `jax.tree.map` for nested named tuples, without importing JAX."""
    if not isinstance(trees[0], tuple):
        return function(*trees)
    return type(trees[0])(*(_map_arrays(function, *fields) for fields in zip(*trees, strict=True)))
