"""Grows a batch of trees level by level, with one scatter-add for all histograms of a level.

Nodes have heap indices: the root is 1, and node i has the children 2i and 2i + 1. The even child
is the one with the smaller Hessian sum. Only its rows are summed, and its sibling is the difference
from their parent. Shapes: M trees, N rows, F features, S splits, W nodes in a level.

Levels are grouped in stages, whose arrays are as wide as their last level. Trees are sorted by
decreasing `max_depth`, so a stage runs only on a prefix of them, in blocks of bounded size.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhpo_envs.boosting.params import TreeParams
from jaxhpo_envs.boosting.sums import compute_gain, unpack_sums
from jaxhpo_envs.boosting.table import DeviceTable

LEAF = -1
_STAGE_DEPTHS = 4, 6, 8, 10, 12
# The table entries and split sums that one block may process in a level.
_BLOCK_CELLS = 1 << 24
# Copies of a histogram spread the atomic additions to frequent bins over several addresses.
_MAX_REPLICAS, _MIN_ENTRIES_PER_BIN = 32, 16


class TreeInputs(NamedTuple):
    """What stays constant while a tree grows.

    Attributes:
        derivatives, units: [N] and [2], from `pack_derivatives`.
        key: For column sampling.
    """

    derivatives: Array
    units: Array
    params: TreeParams
    key: Array


class Growth(NamedTuple):
    """A tree of at most depth D, and where its rows are.

    Attributes:
        row_nodes: [N], the deepest node of every row.
        decisions: [2**D], `LEAF`, or twice the split's index plus 1 if the even child is the left.
        totals: [2**(D + 1)], the packed sums of every node; 0 for a node that does not exist.
    """

    row_nodes: Array
    decisions: Array
    totals: Array


def grow_trees(table: DeviceTable, inputs: TreeInputs, max_depth: int) -> Growth:
    """Grows a tree for every element of `inputs`, whose `params.max_depth` must not increase."""
    tree_count, row_count = inputs.derivatives.shape
    totals = jnp.zeros((tree_count, 2 << max_depth), jnp.int64)
    roots = Growth(
        jnp.ones((tree_count, row_count), jnp.int32),
        jnp.full((tree_count, 1 << max_depth), LEAF, jnp.int32),
        totals.at[:, 1].set(inputs.derivatives.sum(1)),
    )
    depths = (0, *(depth for depth in _STAGE_DEPTHS if depth < max_depth), max_depth)
    side_sums = jnp.zeros((tree_count, 1, len(table.splits.feature)), jnp.int64)
    return _grow_blocks(table, depths, inputs, roots, side_sums)


def choose_block_size(count: int, cells_per_item: int) -> int:
    """Returns the largest divisor of `count` whose items are within `_BLOCK_CELLS`, or 1."""
    limit = max(min(count, _BLOCK_CELLS // cells_per_item), 1)
    return max(size for size in range(1, limit + 1) if count % size == 0)


def _grow_blocks(
    table: DeviceTable, depths: tuple[int, ...], inputs: TreeInputs, growth: Growth, sums: Array
) -> Growth:
    """Runs the stage from `depths[0]` to `depths[1]`, and the later ones, on trees that need it."""
    tree_count = len(sums)
    split_cells = len(table.splits.feature) << depths[1]
    block_size = choose_block_size(tree_count, len(table.entry_rows) + split_cells)
    if block_size == tree_count:
        return _grow_stage(table, depths, inputs, growth, sums)

    def grow_block(index: Array, growth: Growth) -> Growth:
        start = index * block_size
        block = jax.tree.map(
            lambda array: lax.dynamic_slice_in_dim(array, start, block_size), (inputs, growth, sums)
        )
        return jax.tree.map(
            lambda array, update: lax.dynamic_update_slice_in_dim(array, update, start, 0),
            growth,
            _grow_stage(table, depths, *block),
        )

    unfinished_count = jnp.sum(inputs.params.max_depth > depths[0], dtype=jnp.int32)
    return lax.fori_loop(jnp.int32(0), -(-unfinished_count // block_size), grow_block, growth)


def _grow_stage(
    table: DeviceTable, depths: tuple[int, ...], inputs: TreeInputs, growth: Growth, sums: Array
) -> Growth:
    """`sums` [M, W, S] holds the summed side of every split, for the nodes of the last level."""
    pair_count = max((1 << depths[1]) // 4, 1)
    sample_features = functools.partial(_sample_features, table, 4 * pair_count)
    feature_masks = jax.vmap(sample_features)(inputs)

    def grow_level(level: Array, state: tuple[Growth, Array]) -> tuple[Growth, Array]:
        growth, parent_sums = state
        even_sums = _sum_even_nodes(table, level, pair_count, inputs, growth.row_nodes)
        sums = jnp.stack([even_sums, parent_sums[:, :pair_count] - even_sums], axis=2)
        sums = sums.reshape(parent_sums.shape)
        split_nodes = functools.partial(_split_nodes, table, level)
        return jax.vmap(split_nodes)(inputs, growth, sums, feature_masks), sums

    sums = jnp.pad(sums, ((0, 0), (0, 2 * pair_count - sums.shape[1]), (0, 0)))
    stop_level = jnp.minimum(inputs.params.max_depth[0], depths[1])
    growth, sums = lax.fori_loop(jnp.int32(depths[0]), stop_level, grow_level, (growth, sums))
    return _grow_blocks(table, depths[1:], inputs, growth, sums) if depths[2:] else growth


def _sample_features(table: DeviceTable, node_count: int, inputs: TreeInputs) -> Array:
    """Returns [node_count, F]: the features that the nodes may split on, in XGBoost's numbers."""

    def sample_subset(key: Array, is_available: Array, fraction: Array) -> Array:
        scores = jnp.where(is_available, jax.random.uniform(key, is_available.shape, "float32"), 1)
        ranks = jnp.sum(scores[..., None] > scores[..., None, :], axis=-1, dtype=jnp.int32)
        available_count = is_available.sum(-1, keepdims=True, dtype=jnp.float32)
        return ranks < jnp.maximum(fraction * available_count, 1).astype(jnp.int32)

    tree_key, node_key = jax.random.split(inputs.key)
    is_feature = jnp.arange(len(table.values), dtype=jnp.int32) < table.feature_count
    tree_mask = sample_subset(tree_key, is_feature, inputs.params.colsample_bytree)
    tree_masks = jnp.broadcast_to(tree_mask, (node_count, len(tree_mask)))
    return sample_subset(node_key, tree_masks, inputs.params.colsample_bynode)


def _sum_even_nodes(
    table: DeviceTable, level: Array, pair_count: int, inputs: TreeInputs, row_nodes: Array
) -> Array:
    """Returns [M, pair_count, S]: the summed side of all splits, for the even nodes or root."""
    (tree_count, row_count), splits = row_nodes.shape, table.splits
    entries_per_bin = len(table.entry_rows) // (pair_count * table.bin_count)
    replica_count = min(max(entries_per_bin // _MIN_ENTRIES_PER_BIN, 1), _MAX_REPLICAS)
    shape = replica_count, tree_count, pair_count, table.bin_count
    size = math.prod(shape)

    offsets = row_nodes - (1 << level)
    is_summed = (offsets >= 0) & (offsets & 1 == 0) & (inputs.derivatives != 0)
    is_summed &= (level < inputs.params.max_depth)[:, None]
    trees = jnp.arange(tree_count, dtype=jnp.int32)[:, None]
    replicas = jnp.arange(row_count, dtype=jnp.int32) % replica_count
    starts = ((replicas * tree_count + trees) * pair_count + (offsets >> 1)) * table.bin_count
    starts = lax.optimization_barrier(jnp.where(is_summed, starts, size).ravel())
    # With flat indices XLA fuses both gathers into the scatter, and stores no array of entries.
    rows = (trees * row_count + table.entry_rows).ravel()
    indices = _take(starts, rows) + jnp.tile(table.entry_bins, tree_count)
    derivatives = _take(inputs.derivatives.ravel(), rows)
    bins = jnp.zeros(size, jnp.int64).at[indices]
    histograms = bins.add(derivatives, mode="drop", wrap_negative_indices=False)
    histograms = histograms.reshape(shape).sum(0)
    # The prefix sums run over all features and may wrap around; their differences are exact.
    prefix_sums = histograms.cumsum(-1)
    range_sums = _take(prefix_sums, splits.last_bin) - _take(prefix_sums, splits.after_bin)
    return range_sums + _take(histograms, splits.missing_bin)


def _split_nodes(
    table: DeviceTable,
    level: Array,
    inputs: TreeInputs,
    growth: Growth,
    sums: Array,
    feature_masks: Array,
) -> Growth:
    """Applies the best split to every node of one tree's `level`, given its `sums` [W, S]."""
    splits, units, params = table.splits, inputs.units, inputs.params
    first_node, width = 1 << level, len(sums)
    totals = lax.dynamic_slice_in_dim(growth.totals, first_node, width)
    other_sums = totals[:, None] - sums
    min_hessians = jnp.minimum(unpack_sums(sums, units)[1], unpack_sums(other_sums, units)[1])
    is_valid = (min_hessians > 0) & (min_hessians >= params.min_child_weight)
    is_valid &= _take(lax.dynamic_slice_in_dim(feature_masks, first_node, width), splits.feature)
    is_valid &= (splits.max_bin_mask >> params.max_bin_index) & 1 == 1
    gains = compute_gain(sums, units, params) + compute_gain(other_sums, units, params)
    gains = jnp.where(is_valid, gains, 0)
    best = lax.argmax(gains, 1, jnp.int32)

    # As in XGBoost, a split must gain more than the rounding error of its parent's gain.
    min_gains = compute_gain(totals, units, params) * (1 + jnp.finfo(jnp.float32).eps)
    is_split = (gains.max(1) > min_gains) & (level < params.max_depth)
    side = jax.vmap(_take)(sums, best)
    is_side_even = unpack_sums(side, units)[1] <= unpack_sums(totals - side, units)[1]
    even_totals = jnp.where(is_side_even, side, totals - side)
    child_totals = jnp.where(
        is_split[:, None], jnp.stack([even_totals, totals - even_totals], 1), 0
    )
    is_left_even = is_side_even == _take(splits.sums_left, best)
    decisions = jnp.where(is_split, 2 * best + is_left_even.astype(jnp.int32), LEAF)
    decisions = lax.dynamic_update_slice_in_dim(growth.decisions, decisions, first_node, 0)
    return Growth(
        _route_rows(table, growth.row_nodes, decisions),
        decisions,
        lax.dynamic_update_slice_in_dim(growth.totals, child_totals.ravel(), 2 * first_node, 0),
    )


def _route_rows(table: DeviceTable, row_nodes: Array, decisions: Array) -> Array:
    """Moves every row whose node has a split to the child that XGBoost's predictor would choose."""
    row_decisions = _take(decisions, row_nodes)
    split = jax.tree.map(lambda field: _take(field, row_decisions >> 1), table.splits)
    values = jax.vmap(_take, (1, 0))(table.values, split.feature)
    is_left = jnp.where(split.is_categorical, values != split.threshold, values < split.threshold)
    is_left = jnp.where(jnp.isnan(values), split.default_left, is_left)
    is_odd = is_left != (row_decisions & 1 == 1)
    return jnp.where(row_decisions == LEAF, row_nodes, 2 * row_nodes + is_odd.astype(jnp.int32))


def _take(array: Array, indices: Array) -> Array:
    return jnp.take(array, indices, axis=-1, mode="clip")
