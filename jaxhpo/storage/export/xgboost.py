"""XGBoost's predictions as nodes, from the booster's JSON."""

import json
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import is_classifier

from jaxhpo.storage.export.encoders import Features
from jaxhpo.storage.export.graph import Tensor
from jaxhpo.storage.export.links import apply_sigmoid, compute_probabilities
from jaxhpo.storage.export.trees import Tree, sum_trees, sum_trees_in_float32
from jaxhpo_envs.errors import JaxhpoError

_LOG_OBJECTIVES = "count:poisson", "reg:gamma", "reg:tweedie"
_LOGISTIC_OBJECTIVES = "binary:logistic", "reg:logistic"


def add_xgboost(features: Features, model: Any) -> Tensor:
    """Return the probabilities or values of the `XGBClassifier` or `XGBRegressor` `model`."""
    learner = json.loads(model.get_booster().save_raw("json"))["learner"]
    booster, objective = learner["gradient_booster"], learner["objective"]["name"]
    if booster["name"] == "gblinear":
        raise JaxhpoError("booster='gblinear' is not supported")
    if model.missing is not None and not np.isnan(model.missing):
        raise JaxhpoError(f"missing={model.missing} is not supported")
    forest = booster.get("gbtree", booster)["model"]
    weights = booster.get("weight_drop") or forest.get("weight_drop") or [1] * len(forest["trees"])
    trees = list(map(_read_tree, forest["trees"], forest["tree_info"], weights, strict=True))
    if (best_iteration := learner["attributes"].get("best_iteration")) is not None:
        trees = trees[: forest["iteration_indptr"][int(best_iteration) + 1]]
    base = np.array(json.loads(learner["learner_model_param"]["base_score"]), np.float32, ndmin=1)
    if objective in (*_LOG_OBJECTIVES, *_LOGISTIC_OBJECTIVES):
        link = np.log if objective in _LOG_OBJECTIVES else logit
        base = link(base.astype(np.float64)).astype(np.float32)
    if is_classifier(model):
        logits = (sum_trees(features, trees) + base).astype(np.float32)
        return compute_probabilities(logits, len(base)).astype(np.float64)
    # XGBoost's rounding errors exceed the tolerance if the target is skewed or far from 0.
    trees[0] = trees[0]._replace(values=trees[0].values + base)
    scores = sum_trees_in_float32(features, trees).astype(np.float64)
    if objective in _LOG_OBJECTIVES:
        return scores.apply("Exp")
    return apply_sigmoid(scores) if objective in _LOGISTIC_OBJECTIVES else scores


def _read_tree(nodes: dict[str, Any], output_index: int, weight: float) -> Tree:
    left, right = np.array(nodes["left_children"]), np.array(nodes["right_children"])
    conditions = np.array(nodes["split_conditions"], np.float32)
    values, width = conditions[:, None], int(nodes["tree_param"]["size_leaf_vector"])
    if width > 1:
        # The right child of a leaf is the index of its vector.
        vectors = np.array(nodes["leaf_weights"], np.float32).reshape(-1, width)
        values = vectors[np.where(left < 0, right, 0)]
    segments = (nodes[f"categories_{key}"] for key in ("nodes", "segments", "sizes"))
    categories = {
        node: nodes["categories"][start : start + size]
        for node, start, size in zip(*segments, strict=True)
        if left[node] >= 0
    }
    # A row goes left if it is below the condition, or outside the categories.
    return Tree(
        left,
        right,
        np.array(nodes["split_indices"]),
        np.nextafter(conditions.astype(np.float64), -np.inf),
        np.array(nodes["default_left"], bool),
        values * np.float32(weight),
        categories,
        output_index,
    ).swap_children(list(categories))
