"""Integer codes for the values of a categorical column."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo_envs.preprocessing.spellings import SpellingIndex


@dataclass(frozen=True)
class CodedColumn:
    """A dictionary-encoded column of categories or texts.

    Attributes:
        dictionary: The distinct values in any order, as an array of NumPy, Arrow or pandas.
        codes: Each row's index in `dictionary`, or -1 if its value is missing.
    """

    dictionary: Any
    codes: np.ndarray
    is_text: bool = False

    @classmethod
    def from_series(cls, column: pd.Series) -> CodedColumn:
        # pandas cannot cast an Arrow dictionary that has nulls.
        column = column.astype(object) if isinstance(column.dtype, pd.ArrowDtype) else column
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        categorical = (column if is_categorical else column.astype("category")).array
        return cls(categorical.categories, categorical.codes)

    def __len__(self) -> int:
        return len(self.codes)

    @functools.cached_property
    def values(self) -> list[Any]:
        """`dictionary` as Python objects."""
        return self.dictionary.tolist()

    def to_pandas(self) -> Any:
        """Return a column of strings as a `str` array if `is_text`, or as a sorted Categorical."""
        cells = pd.Index(pd.array(self.dictionary, dtype="str"))
        order = cells.argsort()
        indices = np.append(order.argsort(), -1).astype(np.min_scalar_type(-len(cells) - 1))
        categorical = pd.Categorical.from_codes(
            indices.take(self.codes), cells[order], validate=False
        )
        return categorical.astype("str") if self.is_text else categorical

    def encode(self, categories: SpellingIndex) -> np.ndarray:
        """Return each row's index in `categories`; their count if unknown, 1 more if missing."""
        count = len(categories)
        indices = [count if index < 0 else index for index in categories.find_indices(self.values)]
        return np.array([*indices, count + 1], np.min_scalar_type(-count - 2)).take(self.codes)

    def count_rows(self, values: Collection[Any]) -> int:
        """Return the number of rows whose value is in `values`."""
        is_counted = np.array([*(value in values for value in self.values), False])
        return np.count_nonzero(is_counted[self.codes])

    def remove_values(self, values: Collection[Any]) -> CodedColumn:
        """Return a copy in which the rows whose value is in `values` are missing."""
        is_retained = np.array([value not in values for value in self.values], bool)
        indices = np.append(np.where(is_retained, is_retained.cumsum() - 1, -1), -1)
        dictionary = np.fromiter(self.values, object)[is_retained]
        return replace(self, dictionary=dictionary, codes=indices[self.codes])

    def fill_missing(self, value: Any) -> CodedColumn:
        """Return a copy with `value` in each row that is missing."""
        values = list(dict.fromkeys([*self.values, value]))
        codes = np.where(self.codes < 0, np.intp(values.index(value)), self.codes)
        return replace(self, dictionary=np.fromiter(values, object), codes=codes)


def sort_by_frequency(column: pd.Series) -> list[Any]:
    """Return the distinct values of `column` by descending frequency, with ties in sorted order."""
    coded = CodedColumn.from_series(column)
    values = coded.values
    counts = np.bincount(coded.codes + np.intp(1), minlength=len(values) + 1)[1:]
    keys = -counts, [str(value).casefold() for value in values], range(len(values))
    return [values[index] for count, _, index in sorted(zip(*keys, strict=True)) if count]


def encode_categories(column: pd.Series, categories: Any) -> np.ndarray:
    """Return each value's index in `categories`; their count if unknown, and 1 more if missing."""
    return CodedColumn.from_series(column).encode(SpellingIndex(categories))


def find_sorted_indices(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return the index in `sorted_values` of each of `values`, or their count if it is absent."""
    indices = np.searchsorted(sorted_values, values)
    if not len(sorted_values):
        return indices
    return np.where(sorted_values.take(indices, mode="clip") == values, indices, len(sorted_values))


def build_categorical(codes: np.ndarray, category_count: int) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, np.arange(category_count), validate=False)
