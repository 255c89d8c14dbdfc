"""Types under a mesh. In `shard_map` a loop's carry or a branch's output keeps its varying axes.

Without a mesh these functions change nothing.
"""

from collections.abc import Callable
from typing import Any

import jax


def get_varying_axes(tree: Any) -> frozenset[Any]:
    """Return the mesh axes over which any leaf of `tree` differs between devices."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset(axis for leaf_type in types for axis in leaf_type.manual_axis_type.varying)


def cast_to_varying[Tree](tree: Tree, axes: frozenset[Any]) -> Tree:
    """Return `tree` with the type of every leaf varying over at least `axes`."""

    def cast_leaf(leaf: Any) -> Any:
        return jax.lax.pcast(leaf, sort_axes(axes - get_varying_axes(leaf)), to="varying")

    return jax.tree.map(cast_leaf, tree) if axes else tree


def with_auto_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let XLA shard `function`, whose gathers have no rule for searches mapped over a mesh axis."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return function
    return jax.sharding.auto_axes(function, out_sharding=jax.P())


def sort_axes(axes: frozenset[Any]) -> tuple[Any, ...]:
    """Return `axes` in the mesh's order, so that every process traces the same program."""
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)
