"""One fold of a table on the device, padded so that similar tables share a compiled program."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import pandas as pd
import xgboost

from jaxhpo_envs.boosting.objectives import OBJECTIVES
from jaxhpo_envs.boosting.splits import EMPTY_BIN, BinnedFeature, Splits, bin_feature, shift_bins
from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error

# A tree's fixed-point gradients sum to at least 2**29, which leaves these rows 7 bits apiece.
_MAX_ROWS = 1 << 22
# Cells are indexed in int32.
_MAX_CELLS = 1 << 30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceTable:
    """What the compiled program reads. Padding rows have no weight; padding splits have no mask.

    The rows to score come first, with weight 0, and then the training rows.

    Attributes:
        values: [F, N], with NaN for missing values and codes for categories.
        entry_rows, entry_bins: [E], the cells that histograms sum, in row-major order.
        feature_count: F before padding.
        scored_row_count: The leading rows whose margins are returned for every round.
    """

    values: jax.Array
    targets: jax.Array
    weights: jax.Array
    entry_rows: jax.Array
    entry_bins: jax.Array
    splits: Splits
    feature_count: jax.Array
    bin_count: int = field(metadata={"static": True})
    scored_row_count: int = field(metadata={"static": True})
    objective: str = field(metadata={"static": True})


@dataclass(frozen=True, eq=False)
class Table:
    """The rows that all fits of a trainer share.

    Attributes:
        splits: A host copy of `device.splits`.
        initial_margins: [K, N] on the device: the intercept, for K classes or else one output.
        template: A model in XGBoost's JSON format, with the intercept, columns and categories.
    """

    device: DeviceTable
    splits: Splits
    initial_margins: jax.Array
    template: bytes
    max_bins: tuple[int, ...]


def build_table(
    X: pd.DataFrame | np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
    inputs: Sequence[pd.DataFrame | np.ndarray],
    objective: str,
    max_bins: Sequence[int] = (32, 256),
    thread_count: int = 1,
) -> Table:
    """Bins the training rows `X` by XGBoost's cuts, and copies all rows to the default device.

    Args:
        X: Numeric and `category` columns, as `TableEncoder("categories")` returns them.
        y, weights: For the rows of `X`. Classes are indices from 0.
        inputs: Tables with the columns of `X`. Fits return the margins of their rows, in order.
        objective: A key of `OBJECTIVES`.
        max_bins: The values of `max_bin` that fits may use.
        thread_count: The CPU threads for binning.
    """
    if objective not in OBJECTIVES:
        raise create_unknown_name_error("objective", objective, OBJECTIVES)
    if not isinstance(X, pd.DataFrame | np.ndarray):
        raise JaxhpoError(f"X is a {type(X).__name__}, expected a DataFrame or a dense array.")
    if len(X) > _MAX_ROWS or sum(rows.size for rows in (X, *inputs)) > _MAX_CELLS:
        raise JaxhpoError(f"X has shape {X.shape}, over {_MAX_ROWS} rows or {_MAX_CELLS} cells.")
    template, intercept = _fit_intercept(X, y, weights, objective)
    frames, scored_count = list(map(pd.DataFrame, (*inputs, X))), sum(map(len, inputs))
    values = np.empty((X.shape[1], scored_count + len(X)), np.float32)

    def bin_column(index: int) -> BinnedFeature:
        columns = [frame.iloc[:, index] for frame in frames]
        if is_categorical := isinstance(columns[-1].dtype, pd.CategoricalDtype):
            columns = [column.cat.set_categories(columns[-1].cat.categories) for column in columns]
        np.concatenate(list(map(_convert_to_floats, columns)), out=values[index])
        train_values = values[index, scored_count:]
        cut_sets = [_compute_cuts(train_values, is_categorical, size, weights) for size in max_bins]
        return bin_feature(index, train_values, cut_sets, is_categorical)

    with ThreadPoolExecutor(thread_count) as executor:
        features = list(executor.map(bin_column, range(len(values))))
    offsets = np.cumsum([0, *(feature.bin_count for feature in features)], dtype=np.int32)
    features = list(map(shift_bins, features, offsets[:-1], strict=True))
    splits = jax.tree.map(
        lambda *parts: _pad(np.concatenate(parts)), *(feature.splits for feature in features)
    )
    bins = np.stack([feature.bins for feature in features]).T
    is_entry, row_count = bins != EMPTY_BIN, values.shape[1]
    entry_rows = np.repeat(np.arange(scored_count, row_count, dtype=np.int32), is_entry.sum(1))
    row_weights = np.ones(len(X)) if weights is None else weights
    device = DeviceTable(
        values=_pad(values),
        targets=_pad(np.pad(np.asarray(y, np.float32), (scored_count, 0))),
        weights=_pad(np.pad(np.asarray(row_weights, np.float32), (scored_count, 0))),
        entry_rows=_pad(entry_rows, fill_value=row_count),
        entry_bins=_pad(bins[is_entry]),
        splits=splits,
        feature_count=np.int32(len(values)),
        bin_count=_round_up_size(int(offsets[-1]) + 1),
        scored_row_count=_round_up_size(scored_count),
        objective=objective,
    )
    margins = intercept.reshape(-1, 1).repeat(len(device.targets), axis=1)
    return Table(jax.device_put(device), splits, jax.device_put(margins), template, tuple(max_bins))


def _fit_intercept(
    X: pd.DataFrame | np.ndarray, y: np.ndarray, weights: np.ndarray | None, objective: str
) -> tuple[bytes, np.ndarray]:
    """Returns `Table.template`, and its margins. XGBoost validates the targets and column types."""
    params: dict[str, Any] = {"objective": objective, "learning_rate": 0, "nthread": 1}
    if objective == "multi:softprob":
        params["num_class"] = int(y.max()) + 1
    constant = np.zeros((len(X), 1), np.float32)
    booster = xgboost.train(params, xgboost.DMatrix(constant, y, weight=weights, nthread=1), 1)
    base_score = json.loads(booster.save_config())["learner"]["learner_model_param"]["base_score"]
    first_row = xgboost.DMatrix(X[:1], y[:1], enable_categorical=True, nthread=1)
    template = json.loads(xgboost.train(params, first_row, 1).save_raw("json"))
    template["learner"]["learner_model_param"]["base_score"] = base_score
    margins = booster.inplace_predict(constant[:1], predict_type="margin")
    return json.dumps(template).encode(), margins


def _convert_to_floats(column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = column.cat.codes.to_numpy(np.float32)
        return np.where(codes < 0, np.nan, codes)
    return column.to_numpy(np.float32, na_value=np.nan)


def _compute_cuts(
    values: np.ndarray, is_categorical: bool, max_bin: int, weights: np.ndarray | None
) -> np.ndarray:
    """Returns XGBoost's cuts for one feature: upper bounds of bins, or category codes."""
    matrix = xgboost.QuantileDMatrix(
        values[:, None],
        weight=weights,
        max_bin=max_bin,
        feature_types=["c" if is_categorical else "q"],
        enable_categorical=True,
        nthread=1,
    )
    # A numeric feature's first value is the lower bound of its first bin.
    return matrix.get_quantile_cut()[1][int(not is_categorical) :]


def _round_up_size(size: int) -> int:
    """Returns the next size above `size`, of four sizes between consecutive powers of two."""
    step = 1 << max(size.bit_length() - 3, 2)
    return (size // step + 1) * step


def _pad(array: np.ndarray, fill_value: int = 0) -> Any:
    widths = [(0, _round_up_size(size) - size) for size in array.shape]
    return np.pad(array, widths, constant_values=fill_value)
