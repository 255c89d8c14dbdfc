"""Converts the batched trainer's trees to XGBoost's JSON model format."""

import functools
import json
from typing import Any

import numpy as np
import xgboost

from jaxhpo_envs.boosting.growth import LEAF
from jaxhpo_envs.boosting.params import TreeParams
from jaxhpo_envs.boosting.rounds import Trees
from jaxhpo_envs.boosting.splits import Splits
from jaxhpo_envs.boosting.sums import compute_gain, compute_weight, unpack_sums
from jaxhpo_envs.boosting.table import Table

_NO_CHILD, _NO_PARENT = -1, 2**31 - 1


def build_booster(table: Table, tree_params: TreeParams, trees: Trees) -> xgboost.Booster:
    """Returns XGBoost's model of `trees` [R, K, ...], for R rounds and K outputs."""
    round_count, output_count, _ = trees.units.shape
    document = json.loads(table.template)
    model = document["learner"]["gradient_booster"]["model"]
    feature_count = document["learner"]["learner_model_param"]["num_feature"]
    convert_tree = functools.partial(_convert_tree, table.splits, feature_count, tree_params)
    model["trees"] = [
        convert_tree(Trees(*(part[index] for part in trees))) | {"id": tree_id}
        for tree_id, index in enumerate(np.ndindex(round_count, output_count))
    ]
    model["tree_info"] = list(range(output_count)) * round_count
    model["iteration_indptr"] = list(range(0, len(model["trees"]) + 1, output_count))
    model["gbtree_model_param"]["num_trees"] = str(len(model["trees"]))
    return xgboost.Booster(model_file=bytearray(json.dumps(document), "utf-8"))


def _convert_tree(
    splits: Splits, feature_count: str, params: TreeParams, tree: Trees
) -> dict[str, Any]:
    """Renumbers one tree's heap indices in breadth-first order, with left children first."""
    decisions = np.pad(tree.decisions, (0, len(tree.totals)), constant_values=LEAF)
    levels = [np.array([1])]
    while len(parents := levels[-1][decisions[levels[-1]] != LEAF]):
        left = 2 * parents + 1 - (decisions[parents] & 1)
        levels.append(np.column_stack([left, left ^ 1]).ravel())
    nodes = np.concatenate(levels)
    is_split, totals = decisions[nodes] != LEAF, tree.totals[nodes]
    split = Splits(*(field[decisions[nodes] >> 1] for field in splits))
    left_children = np.where(is_split, 2 * is_split.cumsum() - 1, _NO_CHILD)
    right_children = np.where(is_split, left_children + 1, _NO_CHILD)
    weights = compute_weight(totals, tree.units, params)
    leaf_values = weights * params.learning_rate
    gains = compute_gain(totals, tree.units, params)
    is_categorical = is_split & split.is_categorical
    arrays = {
        "left_children": left_children,
        "right_children": right_children,
        "parents": np.r_[_NO_PARENT, np.flatnonzero(is_split).repeat(2)],
        "split_indices": np.where(is_split, split.feature, 0),
        "split_conditions": np.where(is_split, split.threshold, leaf_values),
        "split_type": is_categorical.astype(int),
        "default_left": (is_split & split.default_left).astype(int),
        "base_weights": weights,
        "loss_changes": np.where(is_split, gains[left_children] + gains[right_children] - gains, 0),
        "sum_hessian": unpack_sums(totals, tree.units)[1],
        "categories": split.threshold[is_categorical].astype(int),
        "categories_nodes": np.flatnonzero(is_categorical),
        "categories_segments": np.arange(is_categorical.sum()),
        "categories_sizes": np.ones(is_categorical.sum(), int),
    }
    sizes = {
        "num_deleted": "0",
        "num_feature": feature_count,
        "num_nodes": str(len(nodes)),
        "size_leaf_vector": "1",
    }
    return {name: array.tolist() for name, array in arrays.items()} | {"tree_param": sizes}
