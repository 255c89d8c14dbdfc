"""Orders recorded choices greedily, by the decrease in a blend's test loss per second."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxhpo_envs.replay.blend import Members, add_member, compute_log_loss_ratio
from jaxhpo_envs.replay.recordings import Recordings
from jaxhpo_envs.replay.status import Choice
from jaxhpo_envs.replay.tables import ReplayTables, list_choices, stack_recordings

# Regret is linear below this scale and logarithmic above it, so that no table dominates the mean.
_REGRET_SCALE = 0.02
# A lower bound on each choice's gain, so that choices without a gain are ordered by cost.
_MIN_GAIN = 1e-3
# A table whose median trial is faster than this has a proportionally lower weight.
_FULL_WEIGHT_SECONDS = 2.0


def learn_portfolio(recordings: Recordings) -> list[Choice]:
    """Return all choices in `recordings`, ordered by mean decrease in regret per second.

    The first is always XGBoost's rank 0, or without XGBoost that of the first family by name.
    """
    choices = list_choices(recordings)
    tables = stack_recordings(recordings, choices)
    is_recorded = np.isfinite(tables.expected_seconds)
    seconds = np.where(is_recorded, tables.seconds.sum(axis=-1), np.nan)
    median_seconds = np.nanmedian(seconds, axis=1, keepdims=True)
    table_weights = np.minimum(median_seconds / _FULL_WEIGHT_SECONDS, 1)
    weights = is_recorded * table_weights
    # Where there was no time to record a choice of a recorded family, it has a cost and no gain.
    has_family = is_recorded @ (tables.family[:, None] == tables.family)
    costs = np.nansum(weights * seconds / median_seconds, axis=0) / weights.sum(axis=0)
    costs *= (has_family * table_weights).sum(axis=0)

    tables = jax.device_put(tables)
    reference_losses = _compute_reference_losses(tables)
    members = jax.vmap(lambda _: Members.create_empty())(reference_losses)
    first_index = next((i for i, choice in enumerate(choices) if choice.model == "xgboost"), 0)
    order: list[int] = []
    while len(order) < len(choices):
        next_members, gains = _evaluate_choices(tables, reference_losses, members)
        total_gains = np.maximum((weights * gains).sum(axis=0), _MIN_GAIN * weights.sum(axis=0))
        gain_rates = total_gains / costs
        gain_rates[order] = -np.inf
        order.append(int(np.nanargmax(gain_rates)) if order else first_index)
        members = Members(*(array[:, order[-1]] for array in next_members))
    return [choices[index] for index in order]


def _add_if_recorded(
    tables: ReplayTables, table: jax.Array, members: Members, choice: jax.Array
) -> Members:
    select = functools.partial(jnp.where, jnp.isfinite(tables.expected_seconds[table, choice]))
    return jax.tree.map(select, add_member(tables, table, members, choice), members)


@jax.jit
def _compute_reference_losses(tables: ReplayTables) -> jax.Array:
    """Return `[T]`, each table's test loss after all its recorded choices have been added."""
    table_count, choice_count = tables.expected_seconds.shape

    def compute_loss(table: jax.Array) -> jax.Array:
        members = jax.lax.fori_loop(
            0,
            choice_count,
            lambda choice, members: _add_if_recorded(tables, table, members, choice),
            Members.create_empty(),
        )
        return compute_log_loss_ratio(tables, tables.test, table, members)

    return jax.vmap(compute_loss)(jnp.arange(table_count))


@jax.jit
def _evaluate_choices(
    tables: ReplayTables, reference_losses: jax.Array, members: Members
) -> tuple[Members, jax.Array]:
    """Return, as `[T, C]`, `members` with each choice added, and the decrease in regret."""
    table_indices, choice_indices = map(jnp.arange, tables.expected_seconds.shape)

    def compute_regret(table: jax.Array, members: Members) -> jax.Array:
        loss = compute_log_loss_ratio(tables, tables.test, table, members)
        return jnp.arcsinh((loss - reference_losses[table]) / _REGRET_SCALE)

    def evaluate(table: jax.Array, before: Members, choice: jax.Array) -> tuple[Members, jax.Array]:
        after = _add_if_recorded(tables, table, before, choice)
        return after, compute_regret(table, before) - compute_regret(table, after)

    evaluate_table = jax.vmap(evaluate, (None, None, 0))
    return jax.lax.map(
        lambda row: evaluate_table(row[0], row[1], choice_indices), (table_indices, members)
    )
