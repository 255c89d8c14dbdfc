"""A table as plain arrays, which cost far less than a DataFrame for a few rows."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo_envs.preprocessing.category_codes import CodedColumn

type Column = np.ndarray | CodedColumn


class ColumnTable:
    """Named columns. What is derived from them is computed once, for all the encoders of a model.

    Args:
        columns: Arrays of numbers or naive dates, and coded categories or texts.
        source_frame: Has the columns that `columns` lacks. Their dtypes are not yet checked.
    """

    def __init__(
        self, columns: Mapping[Any, Column], source_frame: pd.DataFrame | None = None
    ) -> None:
        self.columns, self.source_frame = columns, source_frame
        self._cache: dict[Hashable, Any] = {}

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> ColumnTable:
        return cls({}, frame)

    def __len__(self) -> int:
        if self.source_frame is not None:
            return len(self.source_frame)
        return len(next(iter(self.columns.values()), ()))

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """`source_frame` if there is one, or else `columns` as a DataFrame."""
        if self.source_frame is not None:
            return self.source_frame
        arrays = {
            name: column.to_pandas() if isinstance(column, CodedColumn) else column
            for name, column in self.columns.items()
        }
        return pd.DataFrame(arrays, copy=False)

    def replace_columns(self, columns: Mapping[Any, Column]) -> ColumnTable:
        """Return a table whose `get_` methods give `columns` in place of those with their names."""
        return ColumnTable({**self.columns, **columns}, self.source_frame) if columns else self

    def get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of the first `compute` for `key`. The caller must not modify it."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def get_numbers(self, names: Sequence[Any], dtype: type = np.float64) -> np.ndarray:
        """Return the columns `names` as `[rows, names]` of `dtype`, with NaN where missing."""

        def stack_columns() -> np.ndarray:
            if self.source_frame is not None:
                return self.source_frame[list(names)].to_numpy(dtype, na_value=np.nan)
            stacked = np.array([self.columns[name] for name in names], dtype)
            return stacked.reshape(len(names), len(self)).T

        return self.get_cached(("numbers", dtype, *names), stack_columns)

    def get_dates(self, name: Any) -> np.ndarray:
        column = self.columns.get(name)
        return column if isinstance(column, np.ndarray) else self.frame[name].to_numpy()

    def get_categories(self, name: Any) -> CodedColumn:
        if isinstance(column := self.columns.get(name), CodedColumn):
            return column
        return self.get_cached(("codes", name), lambda: CodedColumn.from_series(self.frame[name]))

    def get_texts(self, name: Any) -> list[str]:
        """Return each row of the column `name` as a string, with "" where it is missing."""
        if isinstance(column := self.columns.get(name), CodedColumn):
            return list(map([*map(str, column.values), ""].__getitem__, column.codes.tolist()))
        return self.frame[name].astype("str").fillna("").tolist()
