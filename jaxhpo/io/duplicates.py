"""Detection of duplicate rows, and a row order that is independent of the file's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

# A row expected this often under independent columns repeats by chance, as survey answers do.
_MAX_EXPECTED_REPEATS = 3
# Rows that differ in a serial column need much stronger evidence to count as duplicates.
_MAX_EXPECTED_NEAR_REPEATS = 0.01
_SAMPLE_ROWS = 1000
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Duplicates:
    """Duplicate rows. The result is invariant to row order and to the units of the columns.

    Attributes:
        order: A permutation of the rows.
        groups: A group ID for each row, shared only by duplicates.
        n_repeated: The number of rows equal to an earlier row in every feature and the target.
    """

    order: np.ndarray
    groups: np.ndarray
    n_repeated: int

    @property
    def duplicate_count(self) -> int:
        return int(np.count_nonzero(self.groups[self.order] != np.arange(len(self.order))))


def find_duplicates(X: pd.DataFrame, y: np.ndarray, weights: np.ndarray | None) -> Duplicates:
    """Return the rows of `X` that are equal in all features but serial numbers and timestamps."""
    serial = [column for _, column in X.items() if _is_serial(column)]
    content = [column for _, column in X.drop(columns=[column.name for column in serial]).items()]
    hashes = _RankHashes(len(y))
    hashes.add(content)
    content_hashes, tied = hashes.values.copy(), hashes.tied
    hashes.add([*serial, pd.Series(y)])
    n_repeated = len(hashes.tied) - len(pd.unique(hashes.values[hashes.tied]))
    hashes.add([] if weights is None else [pd.Series(weights)])
    order = np.argsort(hashes.values)

    groups = np.empty(len(y), np.intp)
    groups[order] = np.arange(len(y))
    duplicate_rows = _select_improbable_rows(
        content, tied, len(y), _MAX_EXPECTED_NEAR_REPEATS if serial else _MAX_EXPECTED_REPEATS
    )
    groups[duplicate_rows] = (
        pd.Series(groups[duplicate_rows]).groupby(content_hashes[duplicate_rows]).transform("min")
    )
    return Duplicates(order, groups, n_repeated)


def merge_groups(user_groups: np.ndarray, duplicates: Duplicates) -> np.ndarray:
    """Merge the `user_groups` that share a duplicate, unless one group would have most rows."""
    from scipy.sparse import coo_array, csgraph

    groups = np.empty(len(user_groups), np.intp)
    groups[duplicates.order] = pd.factorize(user_groups[duplicates.order])[0]
    edges = groups, groups[duplicates.order[duplicates.groups]]
    graph = coo_array((np.ones(len(groups), bool), edges), shape=(groups.max() + 1,) * 2)
    merged = csgraph.connected_components(graph, directed=False)[1][groups]
    return merged if 2 * np.bincount(merged).max() <= len(merged) else groups


def _is_serial(column: pd.Series) -> bool:
    sample = column.iloc[:_SAMPLE_ROWS].to_numpy() if column.dtype.kind in "iufM" else np.zeros(2)
    is_integer = sample.dtype.kind != "f" or not (sample % 1).any()
    return is_integer and len(np.unique(sample)) == len(sample) and column.is_unique


class _RankHashes:
    """A hash of each row's column ranks. `tied` has the rows whose hash is not yet unique."""

    def __init__(self, n_rows: int) -> None:
        self.values, self.tied = np.ones(n_rows, np.uint64), np.arange(n_rows)

    def add(self, columns: Iterable[pd.Series]) -> None:
        hashes, n_patterns = self.values[self.tied], 1
        for column in columns:
            if not len(self.tied):
                return
            ranks = _compute_ranks(column.array, self.tied)
            hashes *= _HASH_MULTIPLIER
            np.add(hashes, ranks, out=hashes, casting="unsafe", dtype=np.uint64)
            # Ranking dominates the cost, so rows with unique hashes are dropped once many are
            # likely.
            if (n_patterns := n_patterns * (int(ranks.max()) + 2)) > len(hashes) ** 2 // 4:
                hashes, n_patterns = self._keep_tied(hashes), 1
        self._keep_tied(hashes)

    def _keep_tied(self, hashes: np.ndarray) -> np.ndarray:
        _mix_hashes(hashes)
        self.values[self.tied] = hashes
        is_tied = pd.Series(hashes).duplicated(keep=False).to_numpy()
        self.tied = self.tied[is_tied]
        return hashes[is_tied]


def _compute_ranks(values: Any, rows: np.ndarray) -> np.ndarray:
    values = values if len(rows) == len(values) else values.take(rows)
    if not isinstance(values, pd.Categorical):
        return pd.factorize(np.asarray(values), sort=True)[0]
    category_ranks = values.categories.str.lower().argsort(kind="stable").argsort()
    return np.append(category_ranks, -1).take(values.codes)


def _mix_hashes(hashes: np.ndarray) -> None:
    # Floats differ mostly in their high bits, which multiplication does not propagate downwards.
    hashes ^= hashes >> np.uint64(32)
    hashes *= _HASH_MULTIPLIER


def _select_improbable_rows(
    columns: Iterable[pd.Series], rows: np.ndarray, n_rows: int, max_expected: float
) -> np.ndarray:
    """Return the `rows` expected under `max_expected` times if `columns` were independent."""
    expected_counts = np.full(len(rows), float(n_rows))
    for column in columns:
        if not (expected_counts >= max_expected).any():
            break
        is_coded = isinstance(column.dtype, pd.CategoricalDtype)
        codes = (column.array.codes if is_coded else pd.factorize(column)[0]) + np.intp(1)
        expected_counts *= (np.bincount(codes) / n_rows)[codes[rows]]
    return rows[expected_counts < max_expected]


def hash_rows(frame: pd.DataFrame) -> np.ndarray:
    """Return a hash of each row of `frame` that is independent of the file format.

    Studies store a digest of it. `pandas.util.hash_pandas_object` is slower than reading the file.
    """
    hashes = np.zeros(len(frame), np.uint64)
    for _, column in frame.items():
        if column.dtype.kind in "iuf":
            hashes ^= np.add(column.to_numpy(), 0.0, dtype=np.float64).view(np.uint64)
        elif column.dtype.kind == "M":
            hashes ^= column.to_numpy().view(np.uint64)
        else:
            values = column.astype("category").array
            category_hashes = pd.util.hash_array(
                values.categories.to_numpy(object), categorize=False
            )
            hashes ^= np.append(category_hashes, np.uint64(0)).take(values.codes)
        _mix_hashes(hashes)
    return hashes
