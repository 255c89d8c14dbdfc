"""The sparse features of `TextNgrams`."""

from collections.abc import Iterator

import numpy as np

from jaxhpo.storage.export.columns import Columns
from jaxhpo.storage.export.graph import Tensor, concatenate
from jaxhpo.storage.export.text import SparseMatrix, compute_tfidf, count_buckets
from jaxhpo.storage.export.tokens import (
    WORD_PATTERN,
    hash_tokens,
    read_lowercase_text,
    split_tokens,
)
from jaxhpo_envs.preprocessing.ngrams import (
    BLOCK_NORM,
    BUCKET_COUNT,
    HASH_MULTIPLIER,
    NGRAM_LENGTHS,
    TextNgrams,
)

# `Tokenizer` reads "." as any one character, even a newline.
_PATTERNS = {"word": WORD_PATTERN, "character": "."}


def add_ngram_blocks(columns: Columns, ngrams: TextNgrams) -> Iterator[tuple[SparseMatrix, int]]:
    """Yield each block of `ngrams.transform` with its width. One more column holds only zeros."""
    for (token_type, names), buckets, idf in zip(
        ngrams.blocks_, ngrams.buckets_, ngrams.idf_, strict=True
    ):
        if not len(buckets):
            continue
        texts = [read_lowercase_text(columns, name) for name in names]
        pairs = [pair for text in texts for pair in _iterate_buckets(text, token_type)]
        rows, all_buckets = (concatenate(parts, axis=0) for parts in zip(*pairs, strict=True))
        counts = count_buckets(rows, all_buckets, texts[0].get_size(0), BUCKET_COUNT)
        indices = np.arange(len(buckets))
        features = counts.columns.map_values(buckets.astype(np.int64), indices, len(buckets))
        block = compute_tfidf(counts._replace(columns=features), np.pad(idf, (0, 1)))
        yield block._replace(values=block.values * BLOCK_NORM), len(buckets)


def _iterate_buckets(texts: Tensor, token_type: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the row indices and the buckets of the n-grams of `texts`, for each length."""
    rows, signed_hashes = hash_tokens(split_tokens(texts, _PATTERNS[token_type]))
    hashes, lengths = signed_hashes % 2**32, NGRAM_LENGTHS[token_type]
    buckets = hashes % BUCKET_COUNT
    if 1 in lengths:
        yield rows, buckets
    for offset in range(1, max(lengths)):
        shifted = buckets.slice_axis(0, -1, axis=0) * HASH_MULTIPLIER
        buckets = (shifted + hashes.slice_axis(offset, None, axis=0)) % BUCKET_COUNT
        if offset + 1 in lengths:
            first_rows = rows.slice_axis(0, -offset, axis=0)
            is_in_one_text = first_rows.equals(rows.slice_axis(offset, None, axis=0))
            yield first_rows.compress(is_in_one_text), buckets.compress(is_in_one_text)
