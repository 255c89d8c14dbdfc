"""`TableEncoder.transform` as nodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxhpo.storage.export.columns import Columns
from jaxhpo.storage.export.dates import (
    DATE_FEATURE_COUNT,
    DAY_SECONDS,
    YEAR_2000_SECONDS,
    add_date_features,
)
from jaxhpo.storage.export.graph import Tensor, concatenate
from jaxhpo.storage.export.ngrams import add_ngram_blocks
from jaxhpo.storage.export.target_statistics import add_target_statistics
from jaxhpo.storage.export.text import SparseMatrix, add_topic_features
from jaxhpo.storage.export.tokens import read_lowercase_text
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.encoding import TableEncoder

_MAX_RECORDED_SPLITS = 20_000


class Source(NamedTuple):
    """The input `column` is `offset + scale * feature`."""

    column: str
    offset: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Features:
    """An estimator's input.

    Attributes:
        matrix: The dense features, as float64.
        sources: For some of those by index, the input that they are computed from.
        sparse_blocks: The features that follow `matrix`, each block with its width.
    """

    matrix: Tensor
    columns: Columns
    sources: Mapping[int, Source]
    sparse_blocks: Sequence[tuple[SparseMatrix, int]]

    def multiply(self, weights: np.ndarray) -> Tensor:
        """Return the float64 product of all the features and the matrix `weights`."""
        widths = [width for _, width in self.sparse_blocks]
        starts = len(weights) - np.cumsum(widths[::-1], dtype=int)[::-1]
        dense_weights, *sparse_weights = np.split(weights, starts)
        product = self.matrix @ dense_weights
        for (block, _), part in zip(self.sparse_blocks, sparse_weights, strict=True):
            product += block.multiply(np.pad(part, ((0, 1), (0, 0)))).astype(np.float64)
        return product

    def record_splits(self, feature_indices: np.ndarray, thresholds: np.ndarray) -> None:
        """Add the inputs on both sides of a sample of `thresholds` to `columns.probe_values`."""
        sample = slice(None, None, 1 + len(thresholds) // _MAX_RECORDED_SPLITS)
        feature_indices, thresholds = feature_indices[sample], thresholds[sample]
        for index, (column, offset, scale) in self.sources.items():
            selected = np.unique(thresholds[feature_indices == index])
            rounded = selected[np.abs(selected) < 1e37].astype(np.float32)
            below, above = (np.nextafter(rounded, np.float32(end)) for end in (-np.inf, np.inf))
            values = np.array([below, rounded, above], np.float64)
            values = np.concatenate([*values, *(values[:-1] + values[1:]) / 2])
            self.columns.probe_values[column].append(offset + scale * values)


def iterate_categories(encoder: TableEncoder) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield each categorical column of `encoder` with values that it distinguishes."""
    yield from encoder.categories_.items()
    if encoder.statistics_:
        yield from encoder.statistics_.categories_.items()


def add_encoder(columns: Columns, encoder: TableEncoder) -> Features:
    """Return the output of the fitted `encoder`, with categories as their codes."""
    if encoder.layout is not None:
        raise JaxhpoError("settings that refer to columns are not supported")
    parts = []
    sources: dict[int, Source] = {}
    if encoder.observed_.any():
        numbers, sources = _add_numbers(columns, encoder)
        is_scaled = encoder.encoding == "scaled"
        parts = _standardize(numbers, encoder) if is_scaled else [_round_to_float32(numbers)]
    if encoder.categories_:
        codes = columns.encode_categories(encoder.categories_)
        if encoder.encoding == "scaled":
            counts = [len(categories) + 2 for categories in encoder.categories_.values()]
            codes = codes.select_columns(np.arange(len(counts)).repeat(counts))
            codes = codes.equals(np.concatenate([np.arange(count) for count in counts]))
        parts.append(codes.astype(np.float64))
    blocks = list(add_ngram_blocks(columns, encoder.ngrams_)) if encoder.ngrams_ else []
    return Features(concatenate(parts or [columns.repeat_row([])]), columns, sources, blocks)


def _add_numbers(columns: Columns, encoder: TableEncoder) -> tuple[Tensor, dict[int, Source]]:
    """Return the observed numeric features of `encoder`, and their sources."""
    parts = []
    sources = [Source(name, *encoder.rescaled_.get(name, ())) for name in encoder.numeric_]
    if sources:
        names, offsets, scales = zip(*sources, strict=True)
        numbers = columns.get_numbers(names)
        parts.append((numbers - offsets) / scales if encoder.rescaled_ else numbers)
    indexed_sources = dict(enumerate(sources))
    for index, name in enumerate(encoder.dates_):
        seconds, zone = columns.get_numbers([name]), columns.schema.forms[name].zone
        parts.append(add_date_features(seconds, zone))
        source = Source(name, YEAR_2000_SECONDS, DAY_SECONDS)
        indexed_sources[len(sources) + DATE_FEATURE_COUNT * index] = source
    for name, topics in encoder.topics_.items():
        parts.append(add_topic_features(read_lowercase_text(columns, name), topics))
    if encoder.statistics_:
        parts.append(add_target_statistics(columns, encoder.statistics_))
    numbers, observed = concatenate(parts), np.flatnonzero(encoder.observed_).tolist()
    if not encoder.observed_.all():
        numbers = numbers.select_columns(observed)
    return numbers, {
        index: indexed_sources[original]
        for index, original in enumerate(observed)
        if original in indexed_sources
    }


def _round_to_float32(numbers: Tensor) -> Tensor:
    return numbers.astype(np.float32).astype(np.float64)


def _standardize(numbers: Tensor, encoder: TableEncoder) -> list[Tensor]:
    """Return the standardized `numbers` with 0 for NaN, and any indicators of missing values."""
    is_missing, incomplete = numbers.apply("IsNaN"), np.flatnonzero(encoder.incomplete_)
    scaled = ((numbers - encoder.scaler_.mean_) / encoder.scaler_.scale_).replace_where(
        is_missing, 0
    )
    if not len(incomplete):
        return [scaled]
    return [scaled, is_missing.select_columns(incomplete).astype(np.float64)]
