"""The graph's inputs, parsed as the table reader parses them, and split into batches of rows."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo.storage.export.graph import Graph, Tensor, concatenate
from jaxhpo_envs.preprocessing.category_codes import encode_categories
from jaxhpo_envs.preprocessing.literals import MISSING_LITERALS
from jaxhpo_envs.preprocessing.missing_values import STR_NA_VALUES
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions
from jaxhpo_envs.preprocessing.schema import Schema

STRING_KINDS = "category", "text"
UNSEEN_CATEGORY = "<an unseen category>"
# Bounds the memory of kernel matrices and tokens, and keeps the hidden layers in the CPU cache.
_BATCH_ROWS = 512
_CASES = str.lower, str.upper, str.title, str.capitalize


def parse_frame(schema: Schema, frame: pd.DataFrame) -> pd.DataFrame:
    """Parse the columns of `frame` by `schema`, and take numbers to be in the training unit."""
    kinds = {name: schema.kinds[name] for name in frame.columns}
    formats = {name: replace(schema.forms[name], sizes=None) for name in kinds}
    schema = replace(schema, kinds=kinds, forms=formats)
    return schema.conform(RawTable.from_frame(frame), ReadOptions()).frame


class Columns:
    """Declares an input for each column of `schema`.

    Args:
        categories: Pairs of a column and values of it that a model distinguishes.

    Attributes:
        spellings: For each categorical column, the strings that the graph recognizes. The last one
            represents all others.
        probe_values: For numeric and date columns, arrays of inputs at which a model changes.
    """

    def __init__(
        self, graph: Graph, schema: Schema, categories: Iterable[tuple[str, Sequence[Any]]]
    ) -> None:
        self.graph, self.schema = graph, schema
        self.probe_values: dict[str, list[np.ndarray]] = defaultdict(list)
        self._inputs = {
            name: graph.add_input(name, object if kind in STRING_KINDS else np.float64)
            for name, kind in schema.kinds.items()
        }
        self._numeric = [name for name, kind in schema.kinds.items() if kind not in STRING_KINDS]
        known: dict[str, set[str]] = {
            name: set() for name, kind in schema.kinds.items() if kind == "category"
        }
        for name, values in categories:
            known[name].update(map(str, values))
        self.spellings = {name: self._list_spellings(values) for name, values in known.items()}
        self._parsed = {name: self.parse_strings(name, self.spellings[name]) for name in known}
        self._texts = {name: self._inputs[name] for name in schema.text}
        # At most two matrices: of the numbers, and of each category's index in `spellings`.
        self._matrices = {
            kind: concatenate(list(map(convert, names)))
            for kind, names, convert in (
                ("number", self._numeric, self._mask_sentinels),
                ("category", list(known), self._find_spellings),
            )
            if names
        }
        self._first_input = next(iter(self._inputs.values()))

    def parse_strings(self, name: str, strings: Sequence[str]) -> pd.Series:
        """Return the values that the saved model reads for `strings` in the column `name`."""
        return parse_frame(self.schema, pd.DataFrame({name: pd.array(strings, "str")}))[name]

    def map_batches(self, function: Callable[[Columns], Tensor], width: int) -> Tensor:
        """Return the `[N, width]` float64 results of `function` on each batch of rows."""

        def append_batch(index: Tensor, results: Tensor) -> Tensor:
            start = index.reshape(1) * _BATCH_ROWS
            bounds, batch = (start, start + _BATCH_ROWS), copy.copy(self)
            batch._matrices, batch._texts = (
                {key: tensor.apply("Slice", *bounds) for key, tensor in tensors.items()}
                for tensors in (self._matrices, self._texts)
            )
            return results.apply("SequenceInsert", function(batch))

        batch_count = (self._first_input.get_size(0) + (_BATCH_ROWS - 1)) // _BATCH_ROWS
        results = self.graph.add_constant(np.empty((0, width))).apply("SequenceConstruct")
        results = self.graph.add_loop(batch_count, results, append_batch)
        return results.apply("ConcatFromSequence", axis=0)

    def repeat_row(self, row: Any) -> Tensor:
        """Return the float64 vector `row` once for each input row."""
        tensor = next(iter((self._matrices | self._texts).values()))
        shape = concatenate([tensor.get_size(0).reshape(1), self.graph.add_constant([1])], axis=0)
        return self.graph.add_constant(np.array(row, ndmin=2), np.float64).apply("Expand", shape)

    def get_numbers(self, names: Sequence[str]) -> Tensor:
        """Return the number, boolean or date columns `names`, as a float64 matrix."""
        return self._select("number", self._numeric, names)

    def get_text(self, name: str) -> Tensor:
        return self._texts[name]

    def encode_categories(self, categories: Mapping[str, Sequence[Any]]) -> Tensor:
        """Return an int64 column of the codes of `encode_categories` for each of `categories`."""
        tables = [
            encode_categories(self._parsed[name], categories[name])
            if name in categories
            else np.zeros(len(spellings))
            for name, spellings in self.spellings.items()
        ]
        indices = self._select("category", list(self.spellings), list(categories))
        return indices.look_up(np.concatenate(tables).astype(np.int64))

    def _select(self, kind: str, all_names: list[str], names: Sequence[str]) -> Tensor:
        matrix = self._matrices[kind]
        if list(names) == all_names:
            return matrix
        return matrix.select_columns([all_names.index(name) for name in names])

    def _list_spellings(self, categories: set[str]) -> list[str]:
        variants = {change_case(value) for value in categories for change_case in _CASES}
        missing = {*MISSING_LITERALS, *self.schema.missing, *STR_NA_VALUES}
        return [*sorted((categories | variants | missing) - {UNSEEN_CATEGORY}), UNSEEN_CATEGORY]

    def _find_spellings(self, name: str) -> Tensor:
        """Return the index of each row's value in the concatenated `spellings` of all columns."""
        counts = [len(spellings) for spellings in self.spellings.values()]
        spellings = self.spellings[name]
        indices = sum(counts[: list(self.spellings).index(name)]) + np.arange(len(spellings))
        return self._inputs[name].map_values(np.array(spellings, object), indices, indices[-1])

    def _mask_sentinels(self, name: str) -> Tensor:
        """Return the input `name`, with NaN for the numbers in `schema.missing`."""
        column = self._inputs[name]
        for sentinel in self.list_sentinels(name):
            column = column.replace_where(column.equals(sentinel), np.nan)
        return column

    def list_sentinels(self, name: str) -> list[float]:
        """Return the numbers that denote a missing value in the column `name`."""
        if self.schema.kinds[name] != "number" or not self.schema.missing:
            return []
        texts = [text.replace(",", mark) for text in self.schema.missing for mark in (".", "")]
        numbers = pd.DataFrame({name: pd.to_numeric(texts, errors="coerce")}, dtype=float).dropna()
        is_missing = parse_frame(self.schema, numbers)[name].isna().to_numpy()
        return sorted(set(numbers[name][is_missing]))
