"""A table whose columns are not yet parsed, and the options for parsing it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error
from jaxhpo_envs.preprocessing.column_formats import ColumnFormat, Dialect
from jaxhpo_envs.preprocessing.spellings import match_spellings, normalize_name
from jaxhpo_envs.preprocessing.table_parsing import ParsedTable, parse_columns

CODE_PAGE = "cp1252"


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a table. An option that is None is inferred.

    Attributes:
        header_row: The 1-based row number of the header; 0 means no header.
        missing: Additional strings that denote a missing value.
        kinds: Maps column names to "number", "boolean", "category", "date" or "text".
        missing_by_value: Whether a number in `missing` matches every spelling of its value. False
            reproduces the parsing of earlier releases, for their studies and models.
    """

    encoding: str | None = None
    separator: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    missing: Sequence[str] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    missing_by_value: bool = True


@dataclass(frozen=True)
class RawTable:
    """Named columns whose values are not yet parsed.

    Attributes:
        source: The table's name in error messages.
        notes: Messages for the user on what the reader skipped or assumed.
        separator: The field separator of a text file; "" for a sheet, and None for a typed source.
        ends_empty: Whether an empty last column was dropped from a table without a header.
    """

    source: str
    columns: Mapping[str, Any]
    notes: Sequence[str] = ()
    has_header: bool = True
    separator: str | None = None
    ends_empty: bool = False

    @classmethod
    def from_frame(cls, frame: Any, source: str = "the table") -> RawTable:
        """Wrap a pandas or Arrow-compatible `frame`, with normalized column names."""
        return cls._from_items(list(to_pandas(frame).items()), source)

    @classmethod
    def from_rows(cls, rows: Any) -> RawTable:
        """Wrap a frame as `from_frame` does, or records as their DataFrame would be wrapped."""
        if (records := to_records(rows)) is None:
            return cls.from_frame(rows)
        keys = dict.fromkeys(key for record in records for key in record)
        items = [(key, _to_column([record.get(key, np.nan) for record in records])) for key in keys]
        return cls._from_items(items, "the table")

    @classmethod
    def _from_items(cls, items: Sequence[tuple[Any, Any]], source: str) -> RawTable:
        names = complete_column_names([normalize_name(name) for name, _ in items])
        return cls(source, {name: column for name, (_, column) in zip(names, items, strict=True)})

    def find_columns(self, names: Sequence[str]) -> list[str | None]:
        """Return the column name that matches each of `names`, ignoring case, or None."""
        column_names = [*self.columns, None]
        return [
            column_names[index]
            for index in match_spellings(names, column_names[:-1], as_values=False)
        ]

    def resolve_name(self, name: str) -> str:
        """Return the column name that matches `name`, or raise `JaxhpoError`."""
        if (match := self.find_columns([normalize_name(name)])[0]) is None:
            raise create_unknown_name_error("column", name, self.columns)
        return match

    def parse_columns(
        self,
        names: Sequence[str],
        options: ReadOptions,
        training_formats: Mapping[str, ColumnFormat] | None = None,
        matches_training: bool = False,
    ) -> ParsedTable:
        """Parse the columns `names`.

        `training_formats` is as in `parse_columns`, and `matches_training` as in `Dialect`.
        """
        conventions = {"number": options.decimal, "date": options.date_order}
        dialect = Dialect(
            self.separator,
            matches_training,
            {kind: convention for kind, convention in conventions.items() if convention},
        )
        columns = {name: self.columns[name] for name in names}
        try:
            return parse_columns(
                columns,
                options.kinds,
                options.missing,
                dialect,
                training_formats or {},
                options.missing_by_value,
            )
        except ValueError as error:
            raise JaxhpoError(f"Cannot read {self.source}: {error}") from None


def to_records(rows: Any) -> Sequence[Mapping[Any, Any]] | None:
    """Return `rows` as a sequence of dicts if it is one, or one dict. Otherwise return None."""
    if isinstance(rows, Mapping):
        if rows and all(map(pd.api.types.is_list_like, rows.values())):
            raise JaxhpoError(
                "A dict is one row, but its values are sequences. For several rows, give a list of"
                " dicts or a DataFrame."
            )
        return [rows]
    is_records = isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows)
    return rows if is_records and rows else None


def _to_column(values: list[Any]) -> np.ndarray | pd.Series:
    """Return `values` with the type that pandas infers, as a plain array where that is evident."""
    types = set(map(type, values))
    if types <= {str, type(None)}:
        return np.array(values, object)
    if len(types) == 1 and types <= {bool, int, float}:
        array = np.array(values)
        # NumPy rounds integers to floats if no integer dtype holds them all.
        if types != {int} or array.dtype.kind == "i":
            return array
    return pd.Series(values)


def to_pandas(frame: Any) -> pd.DataFrame:
    """Return `frame`, a pandas or Arrow-compatible DataFrame such as polars', as a pandas one."""
    if isinstance(frame, pd.DataFrame):
        return frame
    if not hasattr(frame, "__arrow_c_stream__"):
        raise JaxhpoError(f"Columns are found by name: give a DataFrame, not {type(frame)}.")
    table = pa.table(frame)
    # Conversion to float would round 64-bit integers in a column with nulls.
    nullable_types = {column.type for column in table.columns if column.null_count}
    exact_dtypes = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    return table.to_pandas(
        types_mapper=lambda arrow_type: (
            exact_dtypes.get(arrow_type) if arrow_type in nullable_types else None
        )
    )


def complete_column_names(names: Sequence[str]) -> list[str]:
    """Return `names` with "column_N" for each empty one. Raise `JaxhpoError` for a duplicate."""
    names = [name or f"column_{index}" for index, name in enumerate(names, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise JaxhpoError(f"{count} columns are named {name!r}. Rename them.")
    return names
