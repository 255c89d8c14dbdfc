"""The blend in a replay: a fixed number of members, updated as each trial finishes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxhpo_envs.families import DEFAULT_ENSEMBLE_SIZE
from jaxhpo_envs.replay.tables import ReplayTables, Rows

# Added to a loss ratio before the logarithm, which near 0 would be dominated by noise.
LOSS_FLOOR = 0.05
_N_SWEEPS = 2


class Members(NamedTuple):
    """Choice indices and their weights, which are all 0 until the first trial finishes."""

    choices: jax.Array
    weights: jax.Array

    @classmethod
    def create_empty(cls) -> Members:
        return cls(
            jnp.zeros(DEFAULT_ENSEMBLE_SIZE, jnp.int32),
            jnp.zeros(DEFAULT_ENSEMBLE_SIZE, jnp.float32),
        )

    @classmethod
    def create_single(cls, choice: jax.Array) -> Members:
        weights = jax.nn.one_hot(0, DEFAULT_ENSEMBLE_SIZE, dtype=jnp.float32)
        return cls(jnp.full(DEFAULT_ENSEMBLE_SIZE, choice, jnp.int32), weights)


def compute_log_loss_ratio(
    tables: ReplayTables, rows: Rows, table: jax.Array, members: Members
) -> jax.Array:
    """Return the log of the ratio of the log-loss or RMSE of `members` to a constant's."""
    prediction, row_weights = (
        members.weights @ rows.values[table, members.choices],
        rows.row_weights[table],
    )
    loss = jnp.where(
        tables.shape[table, 2] > 0,
        -jnp.log(jnp.maximum(prediction, 1e-9)) @ row_weights,
        jnp.sqrt(jnp.square(prediction) @ row_weights),
    )
    return jnp.log(jnp.where(members.weights.any(), loss / tables.base_loss[table], 1) + LOSS_FLOOR)


def add_member(
    tables: ReplayTables, table: jax.Array, members: Members, choice: jax.Array
) -> Members:
    """Add `choice`, take coordinate-wise Newton steps, and drop the lowest-weight member."""
    members = jax.tree.map(
        lambda old, new: jnp.where(members.weights.any(), old, new),
        members,
        Members.create_single(choice),
    )
    choices, weights = jnp.append(choice, members.choices), jnp.append(0.0, members.weights)
    values, row_weights = tables.valid.values[table, choices], tables.valid.row_weights[table]
    is_classification = tables.shape[table, 2] > 0

    def update_weight(carry: tuple[jax.Array, jax.Array], index: jax.Array) -> tuple[tuple, None]:
        weights, prediction = carry
        direction = values[index] - prediction
        scaled = jnp.where(is_classification, direction / jnp.maximum(prediction, 1e-9), direction)
        slope = jnp.where(is_classification, scaled, -prediction * direction) @ row_weights
        step = slope / (jnp.square(scaled) @ row_weights + 1e-12)
        step = step.clip(-weights[index] / jnp.maximum(1 - weights[index], 1e-3), 1.0)
        return (
            ((1 - step) * weights).at[index].add(step).clip(0),
            prediction + step * direction,
        ), None

    order = jnp.tile(jnp.arange(len(choices)), _N_SWEEPS)
    weights = jax.lax.scan(update_weight, (weights, weights @ values), order)[0][0]
    weights, selected = jax.lax.top_k(weights, DEFAULT_ENSEMBLE_SIZE)
    return Members(choices[selected], weights / weights.sum())
