"""Conversion of a DataFrame's columns to the dtypes that `TableEncoder` encodes."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo_envs.preprocessing.column_formats import ColumnFormat
from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.missing_values import describe_new_missing
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions
from jaxhpo_envs.preprocessing.schema import Schema
from jaxhpo_envs.preprocessing.table_parsing import ParsedTable
from jaxhpo_envs.preprocessing.time_zones import NO_ZONE

# The results of `infer_dtype` for object columns of times or numbers.
_VALUE_OBJECTS = (
    *("date", "datetime", "timedelta"),
    *("decimal", "floating", "integer", "mixed-integer-float", "boolean"),
)


def read_columns(X: Any, schema: Schema) -> ColumnTable:
    """Return the columns of `schema` from `X`, and warn of unexpected missing values."""
    table = schema.conform(RawTable.from_frame(X), ReadOptions()).table
    for message in describe_new_missing(table.columns, schema.forms):
        warnings.warn(message, stacklevel=3)
    return table


def read_column(
    column: pd.Series, kind: str | None = None, column_format: ColumnFormat | None = None
) -> ParsedTable:
    name = str(column.name)
    options = ReadOptions(kinds={name: kind} if kind else {})
    return RawTable("the table", {name: column}).parse_columns(
        [name], options, {name: column_format} if column_format else None
    )


def convert_to_numpy_dtypes(X: pd.DataFrame) -> tuple[pd.DataFrame, dict[Any, str | None]]:
    """Return `X` with dates in UTC and durations and decimals as floats, and each date's zone."""
    X = X.copy(deep=False)
    zones: dict[Any, str | None] = {}
    for name, dtype in X.dtypes.items():
        is_naive = isinstance(dtype, np.dtype) and dtype.kind == "M"
        is_time = dtype.kind in "mM" or isinstance(dtype, pd.PeriodDtype)
        is_object = dtype.kind == "O" and not isinstance(dtype, pd.CategoricalDtype)
        if is_naive:
            zones[name] = NO_ZONE
        elif is_time or (is_object and pd.api.types.infer_dtype(X[name]) in _VALUE_OBJECTS):
            parsed = read_column(X[name])
            X[name], zones[name] = parsed.frame.iloc[:, 0].array, parsed.formats[str(name)].zone
    return X, zones
