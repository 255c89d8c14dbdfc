"""The features of `TextTopics`. Trees split on them, so each float32 rounding is reproduced."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxhpo.storage.export.graph import Tensor, concatenate
from jaxhpo.storage.export.tokens import WORD_PATTERN, hash_tokens, split_tokens
from jaxhpo_envs.preprocessing.text import TextTopics

# NumPy's float32 logarithm is tabulated below this count, as its last bit differs from others.
_MAX_TABULATED_COUNT = 4096


class SparseMatrix(NamedTuple):
    """The non-zero entries of a matrix, sorted by row and then by column."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    row_count: Tensor

    def sum_rows(self, values: Tensor, width: int) -> Tensor:
        """Return `[rows, width]`: the sequential sums of the `[entries, width]` `values`."""
        shape = concatenate([self.row_count.reshape(1), self.rows.convert_operand([width])], axis=0)
        indices = self.rows.reshape(-1, 1).apply("Expand", [1, width])
        zeros = values.convert_operand(0).apply("Expand", shape)
        return zeros.apply("ScatterElements", indices, values, reduction="add")

    def multiply(self, matrix: np.ndarray) -> Tensor:
        """Return the product with the dense `matrix`, in the precision of `values`."""
        factors = self.columns.look_up(matrix.astype(self.values.dtype))
        return self.sum_rows(factors * self.values.reshape(-1, 1), matrix.shape[1])


def count_buckets(rows: Tensor, buckets: Tensor, row_count: Tensor, width: int) -> SparseMatrix:
    """Return the `[row_count, width]` matrix of the counts of each pair of `rows` and `buckets`."""
    # Sorting is several times faster than `Unique`. The two sentinels delimit the outer runs.
    keys = concatenate([rows * width + buckets, rows.convert_operand([-1, 2**62])], axis=0)
    size = keys.apply("Shape")
    keys = replace(keys, name=keys.graph.add_node("TopK", [keys, size], 2, largest=0)[0])
    is_end = ~keys.slice_axis(0, -1, axis=0).equals(keys.slice_axis(1, None, axis=0))
    ends = is_end.apply("NonZero", dtype=np.int64).reshape(-1)
    counts = ends.slice_axis(1, None, axis=0) - ends.slice_axis(0, -1, axis=0)
    keys = keys.apply("Gather", ends.slice_axis(1, None, axis=0))
    return SparseMatrix(keys // width, keys % width, counts, row_count)


def compute_tfidf(counts: SparseMatrix, idf: np.ndarray) -> SparseMatrix:
    """Return `(1 + log(counts)) * idf` in float32, with each non-zero row scaled to norm 1."""
    values = _compute_log(counts.values, np.log, 0) + 1
    values = (values.astype(idf.dtype) * counts.columns.look_up(idf)).astype(np.float32)
    squares = (values * values).astype(np.float64).reshape(-1, 1)
    norms = counts.sum_rows(squares, 1).apply("Sqrt").maximum(1e-300).reshape(-1)
    values = values.astype(np.float64) / norms.apply("Gather", counts.rows)
    return counts._replace(values=values.astype(np.float32))


def add_topic_features(texts: Tensor, topics: TextTopics) -> Tensor:
    """Return `topics.transform` of the lower-case `texts`, as float64."""
    bucket_count = topics.directions_.shape[1]
    rows, hashes = hash_tokens(split_tokens(texts, WORD_PATTERN))
    counts = count_buckets(
        rows, hashes.apply("Abs") % bucket_count, texts.get_size(0), bucket_count
    )
    length = _compute_log(counts.sum_rows(counts.values.reshape(-1, 1), 1), np.log1p, 1)
    projections = compute_tfidf(counts, topics.weighting_.idf_).multiply(topics.directions_.T)
    return concatenate([length, projections]).astype(np.float64)


def _compute_log(counts: Tensor, log: Callable, offset: int) -> Tensor:
    """Return `log(counts)` in float32, where `log(x)` is the logarithm of `x + offset`."""
    with np.errstate(divide="ignore"):
        table = log(np.arange(_MAX_TABULATED_COUNT + 1, dtype=np.float32))
    computed = (counts + offset).astype(np.float64).apply("Log").astype(np.float32)
    tabulated = counts.minimum(_MAX_TABULATED_COUNT).look_up(table)
    return tabulated.replace_where(counts > _MAX_TABULATED_COUNT, computed)
