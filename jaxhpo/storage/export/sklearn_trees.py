"""The predictions of scikit-learn's forests and histogram gradient boosting as nodes."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from jaxhpo.storage.export.encoders import Features
from jaxhpo.storage.export.graph import Tensor
from jaxhpo.storage.export.links import add_complement, compute_probabilities
from jaxhpo.storage.export.trees import Tree, decode_bitset, sum_trees
from jaxhpo_envs.errors import JaxhpoError


def add_forest(features: Features, model: Any) -> Tensor:
    """Return the probabilities or values of the random forest or extra trees `model`."""
    if model.is_categorical_ is not None and np.any(model.is_categorical_):
        raise JaxhpoError("categorical_features is not supported in a forest")
    is_binary = is_classifier(model) and len(model.classes_) == 2
    trees = [
        Tree(
            nodes.children_left,
            nodes.children_right,
            nodes.feature,
            nodes.threshold,
            nodes.missing_go_to_left.astype(bool),
            nodes.value[:, 0, int(is_binary) :],
        )
        for nodes in (estimator.tree_ for estimator in model.estimators_)
    ]
    means = sum_trees(features, trees) / len(trees)
    return add_complement(means) if is_binary else means


def add_hist_gradient_boosting(features: Features, model: Any) -> Tensor:
    """Return the probabilities or values of `model`. Its trees have no public attribute."""
    order, known_codes = np.arange(model.n_features_in_), []
    if model.is_categorical_ is not None:
        # Its own encoder moves the categorical features first, and numbers the values that it saw.
        order = np.argsort(~model.is_categorical_, stable=True)
        known_codes = model._preprocessor.named_transformers_["encoder"].categories_
    trees = [
        _read_predictor(predictor, order, known_codes)._replace(output_index=index)
        for predictors in model._predictors
        for index, predictor in enumerate(predictors)
    ]
    scores = sum_trees(features, trees) + model._baseline_prediction
    if is_classifier(model):
        return compute_probabilities(scores, model.n_trees_per_iteration_)
    return scores.apply("Exp") if model.loss in ("poisson", "gamma") else scores


def _read_predictor(predictor: Any, order: np.ndarray, known_codes: list[np.ndarray]) -> Tree:
    nodes, categories = predictor.nodes, {}
    is_split, missing_goes_left = nodes["is_leaf"] == 0, nodes["missing_go_to_left"] > 0
    for node in np.flatnonzero(is_split & (nodes["is_categorical"] > 0)).tolist():
        codes = known_codes[nodes["feature_idx"][node]]
        left_bins = decode_bitset(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
        # Unknown codes take the branch of missing values, so the set is that of the other branch.
        selected = codes[np.isin(np.arange(len(codes)), left_bins) != missing_goes_left[node]]
        categories[node] = selected
    return Tree(
        np.where(is_split, nodes["left"].astype(int), -1),
        nodes["right"].astype(int),
        order[nodes["feature_idx"]],
        nodes["num_threshold"],
        missing_goes_left,
        nodes["value"][:, None],
        categories,
    ).swap_children([node for node in categories if missing_goes_left[node]])
