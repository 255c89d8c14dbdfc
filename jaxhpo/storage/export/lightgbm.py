"""LightGBM's predictions as nodes, from the booster's text format."""

import re
from typing import Any

import numpy as np

from jaxhpo.storage.export.encoders import Features
from jaxhpo.storage.export.graph import Tensor
from jaxhpo.storage.export.links import add_complement, apply_sigmoid
from jaxhpo.storage.export.trees import Tree, decode_bitset, sum_trees
from jaxhpo_envs.errors import JaxhpoError

_LOG_OBJECTIVES = "poisson", "gamma", "tweedie"
# The bits of `decision_type`. Without either of the last two, NaN is read as 0.
_IS_CATEGORICAL, _MISSING_GOES_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8
# LightGBM reads a feature of at most this magnitude as 0.
_ZERO_THRESHOLD = float(np.float32(1e-35))


def add_lightgbm(features: Features, model: Any) -> Tensor:
    """Return the probabilities or values of the `LGBMClassifier` or `LGBMRegressor` `model`."""
    text = model.booster_.model_to_string().partition("\nend of trees")[0]
    header, *blocks = (
        dict(line.partition("=")[::2] for line in block.splitlines())
        for block in re.split(r"\nTree=\d+\n", text)
    )
    width = int(header["num_tree_per_iteration"])
    trees = [_read_tree(block, index % width) for index, block in enumerate(blocks)]
    scores = sum_trees(features, trees)
    if "average_output" in header:
        scores /= len(trees) // width
    objective, *options = header.get("objective", "custom").split()
    settings = dict(option.partition(":")[::2] for option in options)
    if "sigmoid" in settings:
        probabilities = apply_sigmoid(scores * float(settings["sigmoid"]))
        return add_complement(probabilities) if objective == "binary" else probabilities
    if "sqrt" in settings:
        return scores * scores.apply("Abs")
    if objective == "multiclass":
        return scores.apply("Softmax")
    return scores.apply("Exp") if objective in _LOG_OBJECTIVES else scores


def _read_tree(fields: dict[str, str], output_index: int) -> Tree:
    def read_array(name: str, dtype: type) -> np.ndarray:
        return np.array(fields.get(name, "").split(), dtype)

    types, thresholds = read_array("decision_type", int), read_array("threshold", float)
    if fields.get("is_linear") == "1" or (types & _ZERO_IS_MISSING).any():
        raise JaxhpoError("linear_tree and zero_as_missing are not supported")
    bounds, bitsets = read_array("cat_boundaries", int), read_array("cat_threshold", int)
    categories = {
        node: decode_bitset(bitsets[slice(*bounds[int(thresholds[node]) :][:2])])
        for node in np.flatnonzero(types & _IS_CATEGORICAL).tolist()
    }
    missing_goes_left = np.where(
        types & _NAN_IS_MISSING, types & _MISSING_GOES_LEFT, thresholds >= 0
    )
    is_near_zero = np.abs(thresholds) <= _ZERO_THRESHOLD
    zero_bounds = np.where(thresholds < 0, np.nextafter(-_ZERO_THRESHOLD, -1), _ZERO_THRESHOLD)
    thresholds = np.where(is_near_zero, zero_bounds, thresholds)
    # The leaves follow the splits. A negative child is the complement of its leaf's index.
    leaves = read_array("leaf_value", float)
    left, right = (
        np.where(children < 0, len(types) + ~children, children)
        for children in (read_array("left_child", int), read_array("right_child", int))
    )
    arrays = left, right, read_array("split_feature", int), thresholds, missing_goes_left > 0
    padded = (np.append(array, np.full(len(leaves), -1).astype(array.dtype)) for array in arrays)
    values = np.append(np.zeros(len(types)), leaves)[:, None]
    return Tree._make([*padded, values, categories, output_index])
