"""The trees of any library as one `TreeEnsemble` node."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jaxhpo.storage.export.encoders import Features
from jaxhpo.storage.export.graph import ML_DOMAIN, Tensor

# The values of `nodes_modes`.
_LESS_OR_EQUAL, _MEMBER = 0, 6


class Tree(NamedTuple):
    """Arrays with an entry for each node. Node 0 is the root.

    Attributes:
        left, right: The indices of the children. `left` is negative for a leaf.
        features, thresholds: A row goes left if its feature is at most the threshold.
        missing_goes_left: Whether a row goes left if its feature is NaN.
        values: `[nodes, width]`: a leaf's scalar for `output_index`, or its vector of all outputs.
        categories: Maps each categorical split to the codes that go left. Codes are never NaN.
    """

    left: np.ndarray
    right: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    missing_goes_left: np.ndarray
    values: np.ndarray
    categories: Mapping[int, np.ndarray] = MappingProxyType({})
    output_index: int = 0

    def swap_children(self, nodes: Sequence[int]) -> Tree:
        """Return the tree with the branches of `nodes` exchanged, also for missing values."""
        is_swapped = np.zeros(len(self.left), bool)
        is_swapped[list(nodes)] = True
        return self._replace(
            left=np.where(is_swapped, self.right, self.left),
            right=np.where(is_swapped, self.left, self.right),
            missing_goes_left=self.missing_goes_left ^ is_swapped,
        )


def sum_trees(features: Features, trees: Sequence[Tree]) -> Tensor:
    """Return `[rows, outputs]`: the float64 sums of the leaves that each row reaches."""
    values = _concatenate_leaves(trees)
    if values.shape[1] == 1:
        return _add_ensemble(features, trees, values, [tree.output_index for tree in trees])
    # A leaf of `TreeEnsemble` has one value, so it holds the index of its vector.
    indices = _add_ensemble(features, trees, np.arange(len(values)), range(len(trees)))
    vectors = indices.astype(np.int32).look_up(values.astype(np.float32))
    return vectors.reduce("Sum", keepdims=False).astype(np.float64)


def sum_trees_in_float32(features: Features, trees: Sequence[Tree]) -> Tensor:
    """Return `[rows, 1]`: the float32 sums of the scalar leaves, in the order of `trees`."""
    values = _add_ensemble(features, trees, _concatenate_leaves(trees), range(len(trees)))
    return values.astype(np.float32).apply("CumSum", 1).select_columns([-1])


def _concatenate_leaves(trees: Sequence[Tree]) -> np.ndarray:
    return np.concatenate([tree.values[tree.left < 0] for tree in trees])


def _add_ensemble(
    features: Features, trees: Sequence[Tree], leaf_values: np.ndarray, targets: Sequence[int]
) -> Tensor:
    """Return the sums of `leaf_values`, with each of `trees` in its column in `targets`."""
    node_counts = np.array([len(tree.left) for tree in trees])
    roots = np.cumsum(node_counts) - node_counts
    left, right, feature_indices, thresholds, missing_goes_left = (
        np.concatenate([tree[index] for tree in trees]) for index in range(5)
    )
    is_leaf = left < 0
    # The root must be a split, so a tree of one leaf gets a split with that leaf on both sides.
    is_split = ~is_leaf
    is_split[roots] = True
    leaf_indices, split_indices = np.cumsum(is_leaf) - 1, np.cumsum(is_split) - 1
    attributes = {}
    for branch, children in ("true", left), ("false", right):
        children = (np.where(is_leaf, 0, children) + roots.repeat(node_counts))[is_split]
        indices = np.where(is_leaf, leaf_indices, split_indices)[children]
        attributes[f"nodes_{branch}nodeids"] = indices.tolist()
        attributes[f"nodes_{branch}leafs"] = is_leaf[children].astype(int).tolist()
    modes, members = np.full(len(left), _LESS_OR_EQUAL, np.uint8), []
    for root, tree in zip(roots, trees, strict=True):
        for node, codes in sorted(tree.categories.items()):
            modes[root + node] = _MEMBER
            members += [codes, [np.nan]]
    if members:
        attributes["membership_values"] = np.concatenate(members, dtype=np.float64)
    features.record_splits(feature_indices[~is_leaf], thresholds[~is_leaf])
    return features.matrix.apply(
        "TreeEnsemble",
        domain=ML_DOMAIN,
        n_targets=max(targets) + 1,
        tree_roots=split_indices[roots].tolist(),
        nodes_modes=modes[is_split],
        nodes_featureids=np.where(is_leaf, 0, feature_indices)[is_split].tolist(),
        nodes_splits=thresholds[is_split].astype(np.float64),
        nodes_missing_value_tracks_true=missing_goes_left[is_split].astype(int).tolist(),
        leaf_targetids=np.repeat(targets, node_counts)[is_leaf].tolist(),
        leaf_weights=leaf_values.ravel().astype(np.float64),
        **attributes,
    )


def decode_bitset(words: np.ndarray) -> np.ndarray:
    """Return the indices of the set bits of the 32-bit `words`."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))
