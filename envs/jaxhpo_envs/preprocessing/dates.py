"""Parsing of date literals in a column's distinct cells."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxhpo_envs.preprocessing.literals import DAY_AND_MONTH, THREE_NUMBERS, match_pattern

ORDERS = ("mdy", "dmy", "ymd")
# Two-digit years move back a century if their range would start or end after these.
_LATEST_START, _LATEST_END = 2035, 2055
# A smaller serial number is more likely a year or a code.
_SERIAL_ORIGIN, _SERIALS = "1899-12-30", (10_000, 2_958_465)
_MONTH_NAME_PARTS = re.compile(rf"^({DAY_AND_MONTH})(\d\d)(\D.*|)$")
_NUMERIC_PARTS = re.compile(f"^{THREE_NUMBERS}(.*)")


def parse_dates(cells: pa.Array, middle_year: float | None = None) -> dict[str, np.ndarray]:
    """Return `cells` as UTC dates under each date order that parses the most of them.

    A two-digit year resolves to the year nearest `middle_year`, by default that of `cells`.
    """
    texts = cells.to_pylist()
    if any(map(_MONTH_NAME_PARTS.match, texts)):
        text = pd.Series(texts, dtype="str")
        parts = text.str.extract(_MONTH_NAME_PARTS)
        texts = (parts[0] + _expand_years(parts[1], middle_year) + parts[2]).fillna(text).tolist()
    if not any(map(_NUMERIC_PARTS.match, texts)):
        return dict.fromkeys(ORDERS, _parse_datetimes(texts))
    text = pd.Series(texts, dtype="str")
    parts = text.str.extract(_NUMERIC_PARTS)
    candidates = {}
    is_short = parts[0].str.len().eq(2) & parts[2].str.len().eq(2)
    for order in ORDERS[: 2 + is_short[parts[0].notna()].all()]:
        year, month, day = (parts[order.index(part)] for part in "ymd")
        dates = (_expand_years(year, middle_year) + "-" + month + "-" + day + parts[3]).fillna(text)
        # "mixed" would swap a month above 12 with its day.
        candidates[order] = _parse_datetimes(dates.mask(month.astype(float) > 12))
    min_invalid_count = min(np.isnat(dates).sum() for dates in candidates.values())
    return {
        order: dates
        for order, dates in candidates.items()
        if np.isnat(dates).sum() == min_invalid_count
    }


def suggests_year_first(cells: pa.Array) -> bool:
    """Return whether the first part of `cells` such as 25/03/24 has fewer values than the last."""
    parts = pd.Series(cells.to_pylist(), dtype="str").str.extract(f"^{THREE_NUMBERS}")
    return parts[0].nunique() < parts[2].nunique()


def are_numbers(cells: pa.Array) -> bool:
    return bool(len(cells) and match_pattern(cells, r"\d+(?:\.\d+)?").all())


def convert_numeric_dates(numbers: Any) -> np.ndarray:
    """Convert `numbers` such as 20240131, or spreadsheet serial dates. Other numbers give NaT."""
    numbers = pd.Series(numbers, dtype=float)
    serial = numbers.where(numbers.between(*_SERIALS))
    serial_dates = pd.Timestamp(_SERIAL_ORIGIN) + (serial * 86_400).round().astype("timedelta64[s]")
    compact_dates = numbers.where(numbers.between(1e7, 1e8)).round().astype("Int64").astype("str")
    compact_dates = pd.to_datetime(compact_dates, format="%Y%m%d", errors="coerce")
    return serial_dates.fillna(compact_dates).to_numpy("datetime64[us]")


def _parse_datetimes(texts: Any) -> np.ndarray:
    parsed = pd.to_datetime(np.asarray(texts, object), format="mixed", utc=True, errors="coerce")
    return parsed.tz_localize(None).to_numpy("datetime64[us]")


def _expand_years(texts: pd.Series, middle_year: float | None) -> pd.Series:
    years, is_short = texts.astype(float), texts.str.len().eq(2)
    if is_short.any():
        first_year = (
            _infer_first_year(years[is_short]) if middle_year is None else round(middle_year) - 50
        )
        years = years.mask(is_short, first_year + (years - first_year) % 100)
    return years.astype("Int64").astype("str")


def _infer_first_year(short_years: pd.Series) -> int:
    """Return the start of the 100-year window: the year after the longest interval without data."""
    years = np.unique(short_years)
    intervals = np.diff(years, prepend=years[-1] - 100)
    start = 2000 + int(years[intervals.argmax()])
    is_late = start > _LATEST_START or start + 100 - intervals.max() > _LATEST_END
    return start - 100 * is_late
