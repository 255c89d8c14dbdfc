"""Missing values that are written as numbers, and categories that pandas reads as missing."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pandas.io.parsers.readers import STR_NA_VALUES

from jaxhpo_envs.preprocessing import literals
from jaxhpo_envs.preprocessing.category_codes import CodedColumn
from jaxhpo_envs.preprocessing.column_formats import ColumnFormat
from jaxhpo_envs.preprocessing.column_table import Column


def mask_numbers(
    numbers: np.ndarray, missing: Collection[str], decimal_separator: str | None
) -> np.ndarray:
    """Return `numbers` with NaN for each that equals the value of a text in `missing`."""
    sentinels = _parse_sentinels(tuple(missing), decimal_separator or ".")
    dtype = numbers.dtype if numbers.dtype.kind == "f" else np.float64
    with np.errstate(over="ignore"):
        missing_mask = np.isin(numbers, np.array(sentinels, dtype))
    return np.where(missing_mask, np.nan, numbers) if missing_mask.any() else numbers


@functools.lru_cache
def _parse_sentinels(missing: tuple[str, ...], decimal_separator: str) -> list[float]:
    sentinels = []
    for cell in (pa.array([text]) for text in missing):
        if literals.match_numbers(cell).all() and (candidates := literals.parse_numbers(cell)[0]):
            sentinels.append(candidates.get(decimal_separator, next(iter(candidates.values())))[0])
    return sentinels


def count_missing(column: Column) -> int:
    return np.count_nonzero(
        column.codes < 0 if isinstance(column, CodedColumn) else np.isnan(column)
    )


def find_na_categories(categories: Iterable[Any]) -> list[str]:
    """Return those of `categories`, such as "None" and "NA", that `pandas.read_csv` makes NaN."""
    return sorted(STR_NA_VALUES.intersection(categories))


def restore_na_category(
    name: str, column: CodedColumn, column_format: ColumnFormat
) -> tuple[CodedColumn, list[str]]:
    """Return a category or text `column` with missing values written as in training, and warnings.

    NaN means the training column's only NA category if that column had no missing values. If it
    had some, an NA category that it lacked means NaN.
    """
    if column_format.has_missing and column_format.categories is not None:
        candidates = find_na_categories(column.values)
        indices = column_format.category_index.find_indices(candidates)
        if unknown := [text for text, index in zip(candidates, indices, strict=True) if index < 0]:
            column = column.remove_values(unknown)
    na_categories = column_format.na_categories
    # Models of earlier releases record only `categories`.
    if column_format.has_missing is None:
        na_categories = find_na_categories(column_format.categories or ())
    if not (na_categories and count_missing(column)):
        return column, []
    if column_format.has_missing is False and len(na_categories) == 1:
        return column.fill_missing(na_categories[0]), []
    if column.count_rows(na_categories):
        return column, []
    return column, [
        f"The column {name!r} has missing values and no {na_categories[0]!r}, which is a category"
        " in the training table. If pandas read that as NaN, pass keep_default_na=False to it."
    ]


def describe_new_missing(
    columns: Mapping[str, Column], formats: Mapping[str, ColumnFormat]
) -> list[str]:
    """Return one warning, or none, for the columns that had no missing values in training."""
    descriptions = [
        f"{name!r} in {row_count:,} of {len(column):,} rows"
        for name, column in columns.items()
        if name in formats
        and formats[name].has_missing is False
        and (row_count := count_missing(column))
    ]
    listing = ", ".join(descriptions[:5]) + (", ..." if len(descriptions) > 5 else "")
    return [f"Values are missing where training had none: {listing}."] if descriptions else []
