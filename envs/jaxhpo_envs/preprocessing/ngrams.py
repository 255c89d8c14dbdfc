"""Sparse TF-IDF features of the hashed word and character n-grams of text columns.

A text is lower-cased and split into tokens: words, or single characters. A token's hash is the
unsigned MurmurHash3 of its UTF-8 bytes. An n-gram's bucket is computed from its tokens' hashes in
order, from 0, as `(bucket * HASH_MULTIPLIER + hash) % BUCKET_COUNT`. No token is stored.
"""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import murmurhash3_32

from jaxhpo_envs.preprocessing.category_codes import find_sorted_indices
from jaxhpo_envs.preprocessing.column_table import ColumnTable

BUCKET_COUNT, HASH_MULTIPLIER = 262_139, 40_507
# The words of `TextTopics`.
WORD_PATTERN = re.compile(r"\w\w+")
# The lengths of the n-grams of each type of token.
NGRAM_LENGTHS = {"word": (1, 2), "character": (4,)}
# The Euclidean norm of a row's features of one type of token. A standardized number's is about 1.
BLOCK_NORM = 3.0

_MAX_FEATURES, _MIN_ROW_COUNT = 8192, 2
_BATCH_ROWS, _SAMPLE_ROWS = 5000, 50

# The hashes of all the tokens of some texts in order, and each text's token count.
type _Tokens = tuple[np.ndarray, list[int]]
# Two rows: the distinct results of `_list_cells`, and how often each occurs.
type _Counts = np.ndarray


class TextNgrams(BaseEstimator):
    """Encodes the text `columns` as blocks of features, each for one type of token.

    A feature is `(1 + log(count)) * idf`, or 0, before its block is scaled to `BLOCK_NORM`.

    Attributes:
        blocks_: For each block, its type of token and the columns whose counts it sums.
        buckets_: For each block, the buckets that are its features, in ascending order.
        idf_: For each block, the inverse document frequency of each of those.
    """

    def __init__(self, columns: tuple[Any, ...]) -> None:
        self.columns = columns

    def fit_transform(self, X: ColumnTable) -> sparse.csr_array:
        """Select the buckets that occur in most rows of `X`, and return `X` encoded."""
        self.blocks_ = [(token, (name,)) for name in self.columns for token in NGRAM_LENGTHS]
        # A word often has the same meaning in every column.
        self.blocks_ += [("word", self.columns)] if len(self.columns) > 1 else []
        counts = self._count_blocks(X)
        self.buckets_, self.idf_ = [], []
        for cells, _ in counts:
            row_counts = np.bincount(cells % BUCKET_COUNT)
            buckets = np.flatnonzero(row_counts >= _MIN_ROW_COUNT)
            ranked = buckets[np.argsort(-row_counts[buckets], stable=True)]
            buckets = np.sort(ranked[:_MAX_FEATURES]).astype(np.int32)
            idf = 1 + np.log((1 + len(X)) / (1 + row_counts[buckets]))
            self.buckets_.append(buckets)
            self.idf_.append(idf.astype(np.float32))
        return self._weight_counts(counts, len(X))

    def transform(self, X: ColumnTable) -> sparse.csr_array:
        counts = X.get_cached(("ngrams", *self.blocks_), lambda: self._count_blocks(X))
        return self._weight_counts(counts, len(X))

    def list_feature_names(self) -> list[str]:
        return [
            f"{' and '.join(map(str, columns))}: {token_type} n-gram {bucket}"
            for (token_type, columns), buckets in zip(self.blocks_, self.buckets_, strict=True)
            for bucket in buckets
        ]

    def _count_blocks(self, X: ColumnTable) -> list[_Counts]:
        texts = {name: _to_lowercase_texts(X, name) for name in self.columns}
        batches = []
        for start in range(0, max(len(X), 1), _BATCH_ROWS):
            cells = {
                (name, token_type): _list_cells(
                    texts[name][start : start + _BATCH_ROWS], token_type
                )
                for name, token_type in itertools.product(self.columns, NGRAM_LENGTHS)
            }
            block_cells = (
                np.concatenate([cells[name, token_type] for name in columns]) + start * BUCKET_COUNT
                for token_type, columns in self.blocks_
            )
            batches.append([np.unique_counts(cells) for cells in block_cells])
        return [np.hstack(block_batches) for block_batches in zip(*batches, strict=True)]

    def _weight_counts(self, counts: list[_Counts], row_count: int) -> sparse.csr_array:
        entries, width = [], 0
        for (cells, cell_counts), buckets, idf in zip(
            counts, self.buckets_, self.idf_, strict=True
        ):
            rows, cell_buckets = np.divmod(cells, BUCKET_COUNT)
            indices = find_sorted_indices(cell_buckets, buckets)
            is_feature = indices < len(buckets)
            rows, indices = rows[is_feature], indices[is_feature]
            values = (1 + np.log(cell_counts[is_feature])) * idf[indices]
            values *= BLOCK_NORM / np.sqrt(np.bincount(rows, values**2)[rows])
            entries.append((values.astype(np.float32), np.array([rows, indices + width], np.int32)))
            width += len(buckets)
        values, coordinates = map(np.hstack, zip(*entries, strict=True))
        return sparse.csr_array((values, tuple(coordinates)), shape=(row_count, width))


def estimate_ngram_count(column: pd.Series) -> int:
    """Return the approximate number of non-zero features of a text of `column`."""
    sample = column.iloc[:: 1 + len(column) // _SAMPLE_ROWS].to_frame("text")
    texts = _to_lowercase_texts(ColumnTable.from_frame(sample), "text")
    return sum(len(np.unique(_list_cells(texts, token))) for token in NGRAM_LENGTHS) // len(texts)


def _to_lowercase_texts(table: ColumnTable, name: Any) -> list[str]:
    return [text.lower() for text in table.get_texts(name)]


def _list_cells(texts: list[str], token_type: str) -> np.ndarray:
    """Return `row_index * BUCKET_COUNT + bucket` for each n-gram of `token_type` in `texts`."""
    hashes, token_counts = _TOKENIZERS[token_type](texts)
    rows = np.repeat(np.arange(len(texts)), token_counts)
    buckets, cells = np.zeros(len(hashes) + 1, np.int64), []
    for offset in range(max(NGRAM_LENGTHS[token_type])):
        buckets = (buckets[:-1] * HASH_MULTIPLIER + hashes[offset:]) % BUCKET_COUNT
        if offset + 1 in NGRAM_LENGTHS[token_type]:
            is_in_one_text = rows[: len(buckets)] == rows[offset:]
            cells.append((rows[offset:] * BUCKET_COUNT + buckets)[is_in_one_text])
    return np.concatenate(cells)


def _hash_words(texts: list[str]) -> _Tokens:
    words = list(map(WORD_PATTERN.findall, texts))
    codes, vocabulary = pd.factorize(np.array(list(itertools.chain.from_iterable(words)), object))
    return _hash_tokens(vocabulary)[codes], list(map(len, words))


def _hash_characters(texts: list[str]) -> _Tokens:
    codes, alphabet = pd.factorize(np.frombuffer("".join(texts).encode("utf-32-le"), "<u4"))
    return _hash_tokens(map(chr, alphabet))[codes], list(map(len, texts))


def _hash_tokens(tokens: Iterable[str]) -> np.ndarray:
    return np.array([murmurhash3_32(token, positive=True) for token in tokens], np.int64)


_TOKENIZERS: dict[str, Callable[[list[str]], _Tokens]] = {
    "word": _hash_words,
    "character": _hash_characters,
}
