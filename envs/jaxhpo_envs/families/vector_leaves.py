"""Converts XGBoost's trees with a value for each class into one tree for each class."""

import json
from typing import Any

import numpy as np

# The parent of the root, in a tree with scalar leaves.
_NO_PARENT = 2**31 - 1


def split_vector_leaves(booster: Any) -> None:
    """Replace the trees of `booster` by ones with scalar leaves that predict the same."""
    document = json.loads(booster.save_raw("json"))
    model = document["learner"]["gradient_booster"]["model"]
    trees = model["trees"]
    class_count = int(trees[0]["tree_param"]["size_leaf_vector"]) if trees else 1
    if class_count == 1:
        return
    trees = [_select_class(tree, index) for tree in trees for index in range(class_count)]
    model["trees"] = [tree | {"id": index} for index, tree in enumerate(trees)]
    model["tree_info"] = [index % class_count for index in range(len(trees))]
    model["iteration_indptr"] = [index * class_count for index in model["iteration_indptr"]]
    model["gbtree_model_param"]["num_trees"] = str(len(trees))
    booster.load_model(bytearray(json.dumps(document).encode()))


def _select_class(tree: dict[str, Any], class_index: int) -> dict[str, Any]:
    """A vector leaf has the index of its values in place of its right child."""
    tree, class_count = dict(tree), int(tree["tree_param"]["size_leaf_vector"])
    is_leaf, right_children = np.less(tree["left_children"], 0), np.array(tree["right_children"])
    values = np.array(tree.pop("leaf_weights")[class_index::class_count])
    conditions = np.array(tree["split_conditions"])
    conditions[is_leaf] = values[right_children[is_leaf]]
    return tree | {
        "base_weights": tree["base_weights"][class_index::class_count],
        "parents": [_NO_PARENT, *tree["parents"][1:]],
        "right_children": np.where(is_leaf, -1, right_children).tolist(),
        "split_conditions": conditions.tolist(),
        "tree_param": tree["tree_param"] | {"size_leaf_vector": "1"},
    }
