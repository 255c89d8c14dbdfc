"""The compiled program: a chunk of boosting rounds for a block of fits."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxhpo_envs.boosting.growth import TreeInputs, grow_trees
from jaxhpo_envs.boosting.objectives import OBJECTIVES
from jaxhpo_envs.boosting.params import TreeParams
from jaxhpo_envs.boosting.sums import compute_weight, pack_derivatives
from jaxhpo_envs.boosting.table import DeviceTable


class FitSettings(NamedTuple):
    """One fit's scalars, or those of several along a leading axis."""

    params: TreeParams
    seed: Any
    completed_rounds: Any


class Trees(NamedTuple):
    """`decisions` and `totals` as in `Growth`, and the `units` of the totals, on the last axis."""

    decisions: Any
    totals: Any
    units: Any


class Chunk(NamedTuple):
    """R rounds of one fit with K outputs, on the device.

    Attributes:
        margins: [R, K, scored_row_count], the raw predictions after every round.
        trees: [R, K, ...].
    """

    margins: Array
    trees: Trees


@functools.partial(jax.jit, static_argnames=["round_count", "max_depth"])
def run_rounds(
    table: DeviceTable,
    margins: Sequence[Array],
    settings: FitSettings,
    round_count: int,
    max_depth: int,
) -> list[tuple[Array, Chunk]]:
    """Advances fits, sorted by decreasing `max_depth`, by `round_count` rounds. Needs x64 mode.

    Returns the new `margins` [K, N] of every fit, and its chunk.
    """
    fit_count, output_count = len(margins), len(margins[0])

    def prepare_trees(offset: Array, margins: Array, settings: FitSettings) -> TreeInputs:
        derivatives = OBJECTIVES[table.objective](margins, table.targets, table.weights)
        key = jax.random.key(settings.seed, impl="threefry2x32")
        keys = jax.random.split(
            jax.random.fold_in(key, settings.completed_rounds + offset), (2, output_count)
        )
        prepare_tree = functools.partial(_prepare_tree, settings.params, table.weights)
        return jax.vmap(prepare_tree)(keys[0], keys[1], *derivatives)

    def run_round(margins: Array, offset: Array) -> tuple[Array, Chunk]:
        inputs = jax.vmap(prepare_trees, (None, 0, 0))(offset, margins, settings)
        inputs = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), inputs)
        growth = grow_trees(table, inputs, max_depth)
        steps = jax.vmap(_compute_steps)(inputs, growth.totals, growth.row_nodes)
        margins += steps.reshape(margins.shape)
        trees = jax.tree.map(
            lambda array: array.reshape(fit_count, output_count, -1),
            Trees(growth.decisions, growth.totals, inputs.units),
        )
        return margins, Chunk(margins[..., : table.scored_row_count], trees)

    offsets = jnp.arange(round_count, dtype=jnp.int32)
    new_margins, chunks = jax.lax.scan(run_round, jnp.stack(margins), offsets)
    return [
        (new_margins[index], jax.tree.map(operator.itemgetter((slice(None), index)), chunks))
        for index in range(fit_count)
    ]


def _prepare_tree(
    params: TreeParams,
    weights: Array,
    row_key: Array,
    column_key: Array,
    gradients: Array,
    hessians: Array,
) -> TreeInputs:
    is_sampled = jax.random.uniform(row_key, weights.shape, jnp.float32) < params.subsample
    # A mask, not a product: the derivatives of an excluded row may have overflowed.
    is_used = is_sampled & (weights > 0)
    weighted = (jnp.where(is_used, values * weights, 0) for values in (gradients, hessians))
    return TreeInputs(*pack_derivatives(*weighted), params, column_key)


def _compute_steps(inputs: TreeInputs, totals: Array, row_nodes: Array) -> Array:
    values = compute_weight(totals, inputs.units, inputs.params) * inputs.params.learning_rate
    return jnp.take(values, row_nodes, mode="clip")
