"""Parsing of a table's columns with shared conventions, and comparison with training formats."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxhpo_envs.preprocessing import time_zones
from jaxhpo_envs.preprocessing.column_formats import (
    ColumnFormat,
    Dialect,
    convert_to_training_unit,
    summarize_magnitudes,
)
from jaxhpo_envs.preprocessing.column_parsing import (
    MAX_CATEGORIES,
    DistinctColumn,
    RawColumn,
    convert_typed_column,
    factorize_cells,
    has_numeric_codes,
    merge_spellings,
    parse_candidates,
    parse_numeric_column,
    resolve_values,
)
from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.missing_values import (
    count_missing,
    describe_new_missing,
    find_na_categories,
    mask_numbers,
    restore_na_category,
)


@dataclass(frozen=True)
class ParsedTable:
    """The parsed columns, each column's kind and format, and messages for the user."""

    table: ColumnTable
    kinds: dict[str, str]
    formats: dict[str, ColumnFormat]
    notes: list[str]

    @property
    def frame(self) -> pd.DataFrame:
        return self.table.frame


def parse_columns(
    raw_columns: Mapping[str, RawColumn],
    kinds: Mapping[str, str],
    missing: Collection[str],
    dialect: Dialect,
    training_formats: Mapping[str, ColumnFormat],
    missing_by_value: bool,
) -> ParsedTable:
    """Parse the values of `raw_columns`, for training or for prediction.

    Args:
        raw_columns: Cells from a text file, or typed values.
        kinds: Overrides the inferred kinds. A category listed here keeps every spelling.
        missing, missing_by_value: As in `ReadOptions`.
        training_formats: The training table's formats; empty when parsing that table itself.
    """
    parsed: dict[str, Any] = {}
    column_kinds: dict[str, str] = {}
    pending, notes = {}, []
    for name, column in raw_columns.items():
        kind, is_typed = kinds.get(name), not isinstance(column, pa.DictionaryArray)
        if is_typed and (converted := convert_typed_column(name, column, kind, missing)):
            column_kinds[name], parsed[name] = converted
            continue
        if (
            kind == "number"
            and name in training_formats
            and (numeric := parse_numeric_column(name, column, missing))
        ):
            pending[name], column_kinds[name] = numeric, kind
            continue
        pending[name] = distinct = DistinctColumn(name, *factorize_cells(name, column, missing))
        is_coded = is_typed and not kind and has_numeric_codes(column, distinct.cells)
        parse_candidates(
            distinct,
            kind or ("category" if is_coded else None),
            training_formats.get(name, ColumnFormat()),
        )
        column_kinds[name] = distinct.kind
        if distinct.kind == "category" and not kind:
            notes += merge_spellings(distinct)

    dialect, formats = replace(dialect, inferred=_infer_conventions(pending.values())), {}
    for name, kind in column_kinds.items():
        convention, unit = dialect.overrides.get(kind, dialect.inferred.get(kind)), ""
        if name in pending:
            parsed[name], selected = resolve_values(
                pending[name], dialect, training_formats.get(name, ColumnFormat())
            )
            convention, unit = selected or convention, pending[name].unit
        if kind == "number" and missing and missing_by_value:
            parsed[name] = mask_numbers(parsed[name], missing, convention)
        zone = None
        if kind == "date":
            offsets = _read_offsets(raw_columns[name], pending.get(name))
            if name in training_formats:
                parsed[name] = time_zones.convert_to_training_zone(
                    name, parsed[name], offsets, training_formats[name].zone
                )
            else:
                zone = time_zones.find_zone(raw_columns[name], parsed[name], offsets)
        if name not in training_formats:
            formats[name] = _learn_format(
                kind, parsed[name], ColumnFormat(convention, unit, zone=zone)
            )
            continue
        if kind in ("category", "text"):
            parsed[name], warnings = restore_na_category(name, parsed[name], training_formats[name])
            notes += warnings
        parsed[name], note = _compare_with_training(
            name, kind, parsed[name], unit, training_formats[name]
        )
        notes += [note] if note else []
    columns = {name: parsed[name] for name in raw_columns}
    notes += describe_new_missing(columns, training_formats)
    return ParsedTable(ColumnTable(columns), column_kinds, formats, notes)


def _learn_format(kind: str, column: Any, column_format: ColumnFormat) -> ColumnFormat:
    """Return `column_format`, completed with statistics of the training `column`."""
    has_missing = bool(count_missing(column))
    if kind not in ("category", "text"):
        return replace(
            column_format,
            sizes=None if kind == "boolean" else summarize_magnitudes(column),
            has_missing=has_missing,
        )
    stores_categories = kind == "category" and len(column.dictionary) <= MAX_CATEGORIES
    return ColumnFormat(
        categories=sorted(column.values) if stores_categories else None,
        has_missing=has_missing,
        na_categories=find_na_categories(column.values),
    )


def _read_offsets(raw_column: Any, parsed: DistinctColumn | None) -> np.ndarray:
    """Return each row's UTC offset. `parsed` is None if `raw_column` has a date dtype."""
    if parsed is None:
        return time_zones.get_offsets(raw_column)
    offsets = time_zones.parse_offsets(parsed.cells)
    return np.append(offsets, np.timedelta64("NaT", "m"))[parsed.codes]


def _infer_conventions(columns: Collection[DistinctColumn]) -> dict[str, str]:
    """Map "number" and "date" to the convention that all unambiguous `columns` agree on, if any."""
    inferred = {}
    for kind in ("number", "date"):
        conventions = {
            convention
            for column in columns
            if column.kind == kind and len(column.candidates) == 1
            for convention in column.candidates
        }
        if len(conventions := conventions - {""}) == 1:
            inferred[kind] = conventions.pop()
    return inferred


def _compare_with_training(
    name: str, kind: str, column: Any, unit: str, column_format: ColumnFormat
) -> tuple[Any, str | None]:
    """Return `column` in the unit of `column_format`, and a note on how it differs, if it does."""
    if kind == "number":
        return convert_to_training_unit(name, column, unit, column_format)
    if kind != "category" or column_format.categories is None:
        return column, None
    indices = column_format.category_index.find_indices(column.values)
    new_values = {value for value, index in zip(column.values, indices, strict=True) if index < 0}
    if not new_values:
        return column, None
    row_count = column.count_rows(new_values)
    return column, (
        f"The column {name!r} has categories that the training table lacked in {row_count:,} of"
        f" {len(column):,} rows, such as {min(new_values)[:40]!r}."
    )
