"""Out-of-fold sums by category, which respect groups of rows and their time order."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo_envs.preprocessing.splits import compute_time_quantiles

_FOLD_COUNT, _PERIOD_COUNT = 5, 16


class CrossFitter:
    """Sums values over each row's source rows: those in other folds, and in earlier periods.

    Args:
        groups: A label for each row, or None. The rows of a group are in one fold.
        times: A sortable value for each row, or None to ignore the order of the rows.
    """

    def __init__(self, row_count: int, groups: Any = None, times: Any = None) -> None:
        labels = np.arange(row_count) if groups is None else np.ravel(groups)
        group_codes, distinct_labels = pd.factorize(labels, use_na_sentinel=False)
        group_order = np.random.default_rng(0).permutation(len(distinct_labels))
        self._folds = group_order[group_codes] % _FOLD_COUNT
        # Pairs of the rows that become sources, and the rows that are then computed.
        self._passes: list[tuple[Any, Any]] = [(slice(None), slice(None))]
        if times is not None:
            periods = (compute_time_quantiles(np.ravel(times)) * _PERIOD_COUNT).astype(int)
            period_rows = (np.flatnonzero(periods == period) for period in range(_PERIOD_COUNT))
            self._passes = list(itertools.pairwise(period_rows))

    def sum_by_code(self, codes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return, for each row, the sum of `values` over its source rows with the same code.

        Args:
            codes: A non-negative integer for each row.
            values: Of shape `[outputs, rows]`, as is the result.
        """
        code_count, fold_codes = codes.max() + 1, codes * _FOLD_COUNT + self._folds
        result = np.zeros(values.shape)
        for output, row_values in zip(result, values, strict=True):
            sums, fold_sums = np.zeros(code_count), np.zeros(code_count * _FOLD_COUNT)
            for sources, rows in self._passes:
                np.add.at(sums, codes[sources], row_values[sources])
                np.add.at(fold_sums, fold_codes[sources], row_values[sources])
                output[rows] = sums[codes[rows]] - fold_sums[fold_codes[rows]]
        return result
