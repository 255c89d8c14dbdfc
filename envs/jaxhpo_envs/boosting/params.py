"""Which configurations the batched trainer supports, and their values as arrays."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from jaxhpo_envs.boosting.table import Table

MAX_DEPTH = 12
# Nodes times candidate splits in one tree level; the level's arrays take tens of bytes apiece.
_MAX_LEVEL_CELLS = 1 << 27

# XGBoost's default, and the inclusive bounds.
_RANGES: dict[str, tuple[float, float, float]] = {
    "learning_rate": (0.3, 0, math.inf),
    "max_depth": (6, 1, MAX_DEPTH),
    "min_child_weight": (1.0, 0, math.inf),
    "subsample": (1.0, 0, 1),
    "colsample_bytree": (1.0, 0, 1),
    "colsample_bynode": (1.0, 0, 1),
    "reg_lambda": (1.0, 0, math.inf),
    "reg_alpha": (0.0, 0, math.inf),
    "max_bin": (256, 2, math.inf),
    # It has no effect: unless `max_cat_to_onehot` is set, XGBoost 3.5 splits off single categories.
    "max_cat_threshold": (64, 1, math.inf),
}


class TreeParams(NamedTuple):
    """The traced hyperparameters of one tree, or of several along a leading axis.

    Attributes:
        max_bin_index: The index of `max_bin` in `Table.max_bins`.
    """

    learning_rate: Any
    max_depth: Any
    min_child_weight: Any
    subsample: Any
    colsample_bytree: Any
    colsample_bynode: Any
    reg_lambda: Any
    reg_alpha: Any
    max_bin_index: Any


def is_supported(table: Table, params: Mapping[str, Any]) -> bool:
    """Returns whether a trainer on `table` can fit `params`, where None is XGBoost's default."""
    return find_unsupported_reason(table, params, compute_depth_limit(table)) is None


def find_unsupported_reason(table: Table, params: Mapping[str, Any], max_depth: int) -> str | None:
    """Returns why a trainer limited to `max_depth` cannot fit `params`, or None if it can."""
    values = _fill_defaults(params)
    for name, value in values.items():
        if name not in _RANGES:
            return f"{name}={value!r} is not implemented"
        default, low, high = _RANGES[name]
        number_type = Integral if isinstance(default, int) else Real
        if not (isinstance(value, number_type) and low <= float(value) <= high):
            return f"{name}={value!r} is not of type {type(default).__name__} in [{low}, {high}]"
    if values["max_bin"] not in table.max_bins:
        return f"max_bin={values['max_bin']} is not in the table's max_bins={table.max_bins}"
    if values["max_depth"] > max_depth:
        return f"max_depth={values['max_depth']} is above the limit of {max_depth}"
    return None


def compute_depth_limit(table: Table) -> int:
    """Returns the largest `max_depth` whose last level of splits is within the memory limit."""
    return min(MAX_DEPTH, (_MAX_LEVEL_CELLS // len(table.splits.feature)).bit_length())


def convert_params(table: Table, params: Mapping[str, Any]) -> TreeParams:
    """Returns supported `params` as 32-bit scalars."""
    values = _fill_defaults(params)
    values["max_bin_index"] = table.max_bins.index(values["max_bin"])
    integers = "max_depth", "max_bin_index"
    return TreeParams(
        *(
            (np.int32 if name in integers else np.float32)(values[name])
            for name in TreeParams._fields
        )
    )


def _fill_defaults(params: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: default for name, (default, _, _) in _RANGES.items()}
    return defaults | {name: value for name, value in params.items() if value is not None}
