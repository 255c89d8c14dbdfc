"""Target means and counts for categories, integer IDs and pairs of them, as lookup tables."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, column_or_1d

from jaxhpo_envs.caching import TransientProperty
from jaxhpo_envs.preprocessing.category_codes import find_sorted_indices
from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.cross_fitting import CrossFitter
from jaxhpo_envs.preprocessing.spellings import SpellingIndex

Statistics = Literal["high_cardinality", "pairs"]
# The labels of one column or of two.
type Key = tuple[Any, ...]

# Models learn better from the codes of a column with at most this many values.
_LOW_CARDINALITY = 32
# A column with more categories always has statistics, and trees gain only from such a pair.
_HIGH_CARDINALITY = 250
# With more classes than this there are no target means.
_MAX_CLASSES = 10
_MAX_COLUMNS, _MAX_PAIRED_COLUMNS = 32, 12
_MAX_COLUMN_FEATURES, _MAX_PAIR_FEATURES = 64, 32
# The weight of the overall mean in each target mean, in rows.
_PRIOR_ROWS = 10.0
# In standard errors, of the correlation between a pair's means and the residuals of the columns.
_MIN_PAIR_SCORE = 2.0
_COUNT_NAME = "log count"


class TargetStatistics(BaseEstimator):
    """Encodes each key, a column or a pair of columns, as a row of that key's table.

    A value's code is its index among its column's values, their count if it is unknown, and 1 more
    if it is missing. A column's table is indexed by that code. A pair's is indexed by the position
    of `first_code * (len(second_values) + 2) + second_code` in its `pair_codes_`, or else by their
    count.

    Args:
        statistics, task: As in `TableEncoder`.
        is_for_trees: Leaves out the keys with few values, which trees split on directly.

    Attributes:
        categories_: The values of each categorical column, by descending frequency.
        integers_: The values of each integer column, as ascending float64.
        pair_codes_: For each key of `keys_`, ascending int64; empty for a single column.
        tables_: For each key of `keys_`, an array with a column for each of `output_names_`.
    """

    categories_: dict[Any, np.ndarray]
    integers_: dict[Any, np.ndarray]
    keys_: list[Key]
    pair_codes_: list[np.ndarray]
    tables_: list[np.ndarray]
    output_names_: list[str]

    def __init__(self, statistics: Statistics, task: str, is_for_trees: bool = False) -> None:
        self.statistics, self.task, self.is_for_trees = statistics, task, is_for_trees

    @classmethod
    def from_target_encoder(cls, categories: dict[Any, np.ndarray], encoder: Any) -> Self:
        """Convert a scikit-learn `TargetEncoder` that was fitted on the codes of `categories`."""
        is_regression = encoder.target_type_ == "continuous"
        self = cls("high_cardinality", "regression" if is_regression else "classification")
        self.categories_, self.integers_ = categories, {}
        self.keys_ = [(name,) for name in categories]
        self.pair_codes_ = [np.empty(0, np.int64) for _ in categories]
        self.output_names_ = _list_mean_names(() if is_regression else encoder.classes_)
        self.tables_ = []
        width = len(self.output_names_)
        encodings = itertools.batched(encoder.encodings_, width, strict=True)
        for name, codes, means in zip(categories, encoder.categories_, encodings, strict=True):
            table = np.full((self._count_codes(name), width), encoder.target_mean_)
            table[codes] = np.column_stack(means)
            self.tables_.append(table)
        return self

    def cross_fit(
        self, X: pd.DataFrame, y: Any, categories: Mapping[Any, list], groups: Any, times: Any
    ) -> list[np.ndarray]:
        """Fit on `X` and `y`, and return each key's statistics from each row's source rows.

        Args:
            X: Numeric columns, and those whose distinct values are in `categories`.
            groups, times: As in `CrossFitter`.
        """
        self.keys_, self.pair_codes_, self.tables_ = [], [], []
        if not (single_names := self._select_columns(X, categories)) and not self._finds_pairs:
            return []
        targets, mean_names = self._encode_target(column_or_1d(y))
        has_counts = self.statistics != "high_cardinality"
        self.output_names_ = [*mean_names, *[_COUNT_NAME] * has_counts]
        if not self.output_names_:
            return []
        check_consistent_length(X, y, groups, times)
        del self._category_indices
        fitter = CrossFitter(len(X), groups, times)
        codes = self._encode_columns(ColumnTable.from_frame(X))
        prior, ones = targets.mean(axis=1, keepdims=True), np.ones((1, len(X)))
        values = np.vstack([targets - prior, ones])
        count_scale = len(X) / np.maximum(fitter.sum_by_code(np.zeros(len(X), np.intp), ones), 1)
        features: list[np.ndarray] = []

        def compute_statistics(sums: np.ndarray, count_scale: Any) -> np.ndarray:
            counts = [np.log1p(sums[-1:] * count_scale)] if has_counts else []
            return np.vstack([prior + _compute_means(sums), *counts], dtype=np.float32).T

        def add_key(key: Key, indices: np.ndarray, row_count: int, pair_codes: Any = ()) -> None:
            sums = np.array([np.bincount(indices, weights, row_count) for weights in values])
            self.keys_.append(key)
            self.pair_codes_.append(np.asarray(pair_codes, np.int64))
            self.tables_.append(np.ascontiguousarray(compute_statistics(sums, 1.0)))
            features.append(compute_statistics(fitter.sum_by_code(indices, values), count_scale))

        for rank, name in enumerate(single_names):
            if rank < _MAX_COLUMN_FEATURES // len(values) or not has_counts:
                add_key((name,), codes[name], self._count_codes(name))
        if self._finds_pairs and len(targets):
            pairs = self._rank_pairs(codes, values, fitter)
            for pair in pairs[: _MAX_PAIR_FEATURES // len(values)]:
                indices, pair_codes = pd.factorize(self._combine_codes(codes, pair), sort=True)
                add_key(pair, indices, len(pair_codes) + 1, pair_codes)
        for columns in (self.categories_, self.integers_):
            for name in columns.keys() - itertools.chain.from_iterable(self.keys_):
                del columns[name]
        del self._category_indices
        return features

    def transform(self, X: ColumnTable) -> list[np.ndarray]:
        """Return, for each key, the statistics of all the training rows for each row of `X`."""
        codes, features = self._encode_columns(X), []
        for key, pair_codes, table in zip(self.keys_, self.pair_codes_, self.tables_, strict=True):
            if len(key) == 1:
                features.append(table[codes[key[0]]])
            else:
                indices = find_sorted_indices(self._combine_codes(codes, key), pair_codes)
                features.append(table[indices])
        return features

    def list_feature_names(self) -> list[str]:
        key_names = [" and ".join(map(str, key)) for key in self.keys_]
        return [f"{key}: {output}" for key in key_names for output in self.output_names_]

    @property
    def _finds_pairs(self) -> bool:
        return self.statistics == "pairs" and len(self.categories_) + len(self.integers_) > 1

    def _select_columns(self, X: pd.DataFrame, categories: Mapping[Any, list]) -> list[Any]:
        """Set the columns that keys can have. Return those that are keys alone, in their order."""
        counts, integers = {name: len(values) for name, values in categories.items()}, {}
        if self.statistics == "high_cardinality":
            names = single_names = [name for name in counts if counts[name] > _HIGH_CARDINALITY]
        else:
            integers = _find_repeated_integers(X.drop(columns=list(categories)))
            counts |= {name: len(values) for name, values in integers.items()}
            names = sorted(counts, key=lambda name: -counts[name])[:_MAX_COLUMNS]
            # A linear model can fit only two values of a number exactly.
            limits = {} if self.is_for_trees else dict.fromkeys(integers, 2)
            single_names = [
                name for name in names if counts[name] > limits.get(name, _LOW_CARDINALITY)
            ]
        # An array serializes much faster than a list.
        self.categories_ = {
            name: np.array(categories[name]) for name in names if name in categories
        }
        self.integers_ = {name: integers[name] for name in names if name in integers}
        return single_names

    def _encode_target(self, y: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Return the `[outputs, rows]` values to average, and the names of their means."""
        if self.task == "regression":
            # Unstandardized target means can be too small or too close together for float32.
            y = y.astype(np.float64)
            return (y[None] - y.mean()) / (y.std() or 1.0), _list_mean_names(())
        classes, indices = np.unique(y, return_inverse=True)
        names = _list_mean_names(classes) if len(classes) <= _MAX_CLASSES else []
        # Of two classes, only the second has an output.
        class_indices = np.arange(len(classes) - len(names), len(classes))
        return (indices == class_indices[:, None]).astype(np.float64), names

    @TransientProperty
    def _category_indices(self) -> dict[Any, SpellingIndex]:
        return {name: SpellingIndex(values) for name, values in self.categories_.items()}

    def _encode_columns(self, X: ColumnTable) -> dict[Any, np.ndarray]:
        codes = {
            name: X.get_categories(name).encode(index).astype(np.intp)
            for name, index in self._category_indices.items()
        }
        columns = X.get_numbers(list(self.integers_)).T if self.integers_ else ()
        for (name, integers), values in zip(self.integers_.items(), columns, strict=True):
            codes[name] = find_sorted_indices(values, integers) + np.isnan(values)
        return codes

    def _count_codes(self, name: Any) -> int:
        return len((self.categories_ if name in self.categories_ else self.integers_)[name]) + 2

    def _combine_codes(self, codes: Mapping[Any, np.ndarray], pair: Key) -> np.ndarray:
        return codes[pair[0]] * self._count_codes(pair[1]) + codes[pair[1]]

    def _rank_pairs(
        self, codes: Mapping[Any, np.ndarray], values: np.ndarray, fitter: CrossFitter
    ) -> list[Key]:
        """Return the pairs that predict the residuals of a linear model of the columns' means.

        `values` has the centered targets, and then a row of ones. The best pair is first.
        """
        means = {name: _compute_means(fitter.sum_by_code(codes[name], values)) for name in codes}
        names = sorted(means, key=lambda name: -_score_means(means[name], values[:-1]))
        names, residuals = names[:_MAX_PAIRED_COLUMNS], values.copy()
        for index, residual in enumerate(residuals[:-1]):
            inputs = np.array([values[-1], *(means[name][index] for name in names)])
            residual -= np.linalg.lstsq(inputs @ inputs.T, inputs @ residual)[0] @ inputs
        scores: dict[Key, float] = {}
        for pair in itertools.combinations([name for name in codes if name in names], 2):
            indices, pair_codes = pd.factorize(self._combine_codes(codes, pair))
            if self.is_for_trees and len(pair_codes) <= _HIGH_CARDINALITY:
                continue
            pair_means = _compute_means(fitter.sum_by_code(indices, residuals))
            if (score := _score_means(pair_means, residuals[:-1])) > _MIN_PAIR_SCORE:
                scores[pair] = score
        return sorted(scores, key=lambda pair: -scores[pair])


def _list_mean_names(classes: Any) -> list[str]:
    return [f"share of class {label}" for label in classes] if len(classes) > 2 else ["mean target"]


def _find_repeated_integers(numbers: pd.DataFrame) -> dict[Any, np.ndarray]:
    """Return the sorted values of each integer column with at most one value for two rows."""
    integers = {}
    for name, column in numbers.items():
        values = column.to_numpy(np.float64, na_value=np.nan)
        values = values[np.isfinite(values)]
        if np.array_equal(values, np.round(values)):
            distinct_values = pd.unique(values)
            if 1 < len(distinct_values) <= len(values) / 2:
                integers[name] = np.sort(distinct_values)
    return integers


def _compute_means(sums: np.ndarray) -> np.ndarray:
    """Return means that are shrunk towards 0, from `sums` whose last row has the counts."""
    return sums[:-1] / (sums[-1] + _PRIOR_ROWS)


def _score_means(means: np.ndarray, targets: np.ndarray) -> float:
    """Return the covariance of out-of-fold `means` and centered `targets`, in standard errors."""
    products = (means * targets).sum(axis=0)
    return float(products.sum() / (np.linalg.norm(products) or 1.0))
