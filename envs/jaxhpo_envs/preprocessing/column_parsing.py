"""Parsing of a single column: its kind, and the candidate interpretations of its cells."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing import dates, literals, spellings
from jaxhpo_envs.preprocessing.category_codes import CodedColumn
from jaxhpo_envs.preprocessing.column_formats import (
    ColumnFormat,
    Dialect,
    choose_convention,
)
from jaxhpo_envs.preprocessing.literals import format_cell
from jaxhpo_envs.preprocessing.type_inference import infer_kind

type TypedColumn = pd.Series | np.ndarray
type RawColumn = pa.DictionaryArray | TypedColumn

_MAX_CODES, MAX_CATEGORIES = 100, 10_000
_BOOLEAN_LITERALS = dict.fromkeys([*spellings.TRUE_LITERALS, "1"], 1.0) | dict.fromkeys(
    [*spellings.FALSE_LITERALS, "0"], 0.0
)


@dataclass
class DistinctColumn:
    """A dictionary-encoded column and its candidate interpretations.

    Attributes:
        cells: The distinct cells.
        codes: Each row's index in `cells`, or -1 if the value is missing.
        candidates: The parsed `cells` under each decimal separator or date order that fits them.
    """

    name: str
    cells: pa.Array
    codes: np.ndarray
    kind: str = "category"
    candidates: dict[str, np.ndarray] = field(default_factory=dict)
    unit: str = ""


def convert_typed_column(
    name: str, column: TypedColumn, kind: str | None, missing: Collection[str]
) -> tuple[str, Any] | None:
    """Return the kind and values of `column` by its dtype, or None if it must be parsed as text."""
    if missing and column.dtype.kind in "iuf":
        column = pd.Series(column)
        column = column.mask(column.isin(pd.to_numeric(list(missing), errors="coerce")))
    if (inferred := pd.api.types.infer_dtype(column)) == "string":
        return None
    is_numpy = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    column = np.asarray(column) if is_numpy else pd.Series(column)
    if inferred == "period":
        column, inferred = column.dt.to_timestamp(), "datetime64"
    if inferred in ("datetime64", "datetime", "date") and kind in (None, "date"):
        in_utc = pd.to_datetime(column, utc=True).dt.tz_localize(None)
        return "date", in_utc.to_numpy("datetime64[us]")
    if inferred in ("timedelta64", "timedelta"):
        column, inferred = pd.to_timedelta(column) / pd.Timedelta(days=1), "floating"
    if inferred == "boolean" and kind in (None, "boolean", "number"):
        return kind or "boolean", _to_floats(column)
    if inferred not in ("floating", "integer", "decimal", "mixed-integer-float"):
        return None
    numbers = column if is_numpy else _to_floats(column)
    if kind is None and inferred not in ("integer", "decimal"):
        return "number", numbers
    exceeds_float = kind != "number" and ((numbers >= 2**53) | (numbers <= -(2**53))).any()
    if exceeds_float and kind == "category" and inferred == "floating":
        raise JaxhpoError(
            f"the codes in the column {name!r} are too long for floats, and have lost"
            " digits. Read them as text or as Int64."
        )
    return ("number", numbers) if kind in (None, "number") and not exceeds_float else None


def _to_floats(column: TypedColumn) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return column.astype(np.float64)
    return column.to_numpy(np.float64, na_value=np.nan)


def parse_numeric_column(
    name: str, column: RawColumn, missing: Collection[str]
) -> DistinctColumn | None:
    """Return `column` parsed by a cast, or None unless all cells are unambiguous or missing."""
    if not isinstance(column, pa.DictionaryArray):
        return None
    cells = column.dictionary
    is_missing = pc.is_in(
        cells, pa.array([*literals.MISSING_LITERALS, "NA", *missing], pa.string())
    )
    if is_missing.true_count:
        cells = pc.if_else(is_missing, None, cells)
    candidates = literals.cast_numbers(cells)
    return (
        DistinctColumn(name, cells, column.indices.to_numpy(), "number", candidates)
        if candidates
        else None
    )


def has_numeric_codes(column: TypedColumn, cells: pa.Array) -> bool:
    """Return whether the numerals in a typed `column` are category codes and not quantities."""
    return bool(
        column.dtype == "category"
        or column.dtype.kind in "iu"
        or (len(cells) <= _MAX_CODES and literals.match_pattern(cells, r"\d+").any())
    )


def factorize_cells(
    name: str, column: RawColumn, missing: Collection[str]
) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct trimmed cells of `column`, and each row's index, -1 if it is missing."""
    if not isinstance(column, pa.DictionaryArray):
        try:
            codes, uniques = pd.factorize(column)
        except TypeError:
            raise JaxhpoError(f"the column {name!r} is nested: --drop it.") from None
        if isinstance(uniques.dtype, pd.StringDtype) and uniques.dtype == "str":
            cells = pa.array(uniques, pa.string())
        else:
            texts = list(map(format_cell, uniques.tolist()))
            cells = pa.array(texts, pa.string())
            if _are_normalized(texts, missing):
                return cells, codes
    else:
        cells, codes = column.dictionary, column.indices.to_numpy()
    trimmed = pc.utf8_trim_whitespace(cells)
    if not trimmed.equals(cells):
        unquoted = pc.replace_substring_regex(cells, r'^\s+"(.*)"\s*$', r"\1")
        trimmed = pc.utf8_trim_whitespace(unquoted)
    is_missing = pc.is_in(trimmed, pa.array([*literals.MISSING_LITERALS, *missing]))
    return _deduplicate_cells(pc.if_else(is_missing, None, trimmed), codes)


def _are_normalized(texts: list[str], missing: Collection[str]) -> bool:
    """Return whether `texts` are distinct and trimmed, and none denotes a missing value."""
    distinct = set(texts).difference(literals.MISSING_LITERALS, missing)
    return len(distinct) == len(texts) and list(map(str.strip, texts)) == texts


def _deduplicate_cells(cells: pa.Array, codes: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Return `cells` without duplicates or nulls, and `codes` remapped, with -1 for a null."""
    encoded = cells.dictionary_encode()
    if len(encoded.dictionary) == len(cells):
        return encoded.dictionary, codes
    indices = np.append(encoded.indices.fill_null(-1).to_numpy(), np.int32(-1))
    return encoded.dictionary, indices.take(codes)


def merge_spellings(column: DistinctColumn) -> list[str]:
    """Replace each cell of `column` with its most frequent spelling, and return a note if any."""
    if not 1 < len(column.cells) <= MAX_CATEGORIES:
        return []
    texts = column.cells.to_pylist()
    if len(set(spellings.compute_spelling_keys(texts))) == len(texts):
        return []
    counts = np.bincount(column.codes + 1, minlength=len(texts) + 1)[1:]
    canonical = spellings.find_canonical_indices(texts, counts)
    changed = np.flatnonzero(canonical != np.arange(len(texts)))
    column.cells, column.codes = _deduplicate_cells(column.cells.take(canonical), column.codes)
    example = f"{texts[changed[0]][:40]!r} as {texts[canonical[changed[0]]][:40]!r}"
    return [
        f"Merged spellings in {counts[changed].sum():,} rows of {column.name!r}, reading {example}."
        f" --kind {column.name + '=category'!r} keeps them apart."
    ]


def parse_candidates(column: DistinctColumn, kind: str | None, column_format: ColumnFormat) -> None:
    """Set the kind, candidates and unit of `column`. If `kind` is None, it is inferred."""
    if kind in ("category", "text"):
        column.kind = kind
        return
    lowered = pc.utf8_lower(column.cells)
    is_missing = pc.is_in(lowered, pa.array(literals.NON_TEXT_MISSING_LITERALS)).to_numpy(
        zero_copy_only=False
    )
    original = column.cells.filter(~is_missing)
    present, lowered = literals.normalize_digits(original), lowered.filter(~is_missing)
    if kind is None and not len(present):
        kind = "category" if len(is_missing) > 1 else "number"
    column.kind = kind = kind or infer_kind(column.name, present, int(np.sum(column.codes >= 0)))
    if kind in ("category", "text"):
        return

    def require_valid(is_valid: np.ndarray) -> None:
        if not is_valid.all():
            raise _make_invalid_cell_error(column, original[int(np.argmin(is_valid))].as_py())

    is_boolean = pc.is_in(lowered, pa.array(_BOOLEAN_LITERALS)).to_numpy(zero_copy_only=False)
    has_boolean_words = len(present) and is_boolean.all() and not dates.are_numbers(present)
    if kind == "boolean" or (kind == "number" and has_boolean_words):
        require_valid(is_boolean)
        candidates = {"": np.array([_BOOLEAN_LITERALS[cell] for cell in lowered.to_pylist()])}
        column.kind = "boolean"
    elif kind == "date":
        if dates.are_numbers(present):
            candidates = {"": dates.convert_numeric_dates(present.cast(pa.float64()))}
        else:
            require_valid(literals.match_dates(present))
            candidates = dates.parse_dates(present, column_format.middle_year)
        require_valid(~np.isnat(next(iter(candidates.values()))))
    elif 2 * literals.match_times(present[:50]).sum() > len(present[:50]):
        require_valid(literals.match_times(present))
        days, column.unit = literals.parse_times(present, column_format.unit)
        candidates = {"": days}
    else:
        require_valid(literals.match_quantities(present))
        candidates, units = literals.parse_numbers(present)
        if len(units) > 1 or not candidates:
            description = f"the units {' and '.join(units[:2])}" if candidates else "number formats"
            raise JaxhpoError(
                f"the column {column.name!r} mixes {description}. Correct its values,"
                f" or give --kind {column.name + '=category'!r}."
            )
        column.unit = "".join(units)
        # A suffix on a minority of cells, such as one "7b", is a typo and not a unit.
        if (
            units
            and not column_format.unit
            and (is_unitless := literals.match_numbers(present)).mean() >= 0.5
        ):
            require_valid(is_unitless)
    for convention, candidate in candidates.items():
        column.candidates[convention] = np.full(len(is_missing) + 1, None, candidate.dtype)
        column.candidates[convention][:-1][~is_missing] = candidate


def _make_invalid_cell_error(column: DistinctColumn, invalid_cell: str) -> JaxhpoError:
    """Return the error for `invalid_cell`. A fallback to categories would hide it."""
    row_number = int(np.argmax(column.codes == column.cells.index(invalid_cell).as_py())) + 1
    return JaxhpoError(
        f"the column {column.name!r} holds {column.kind}s, but data row {row_number} has"
        f" {invalid_cell[:40]!r}. Correct that value, or give --missing {invalid_cell[:40]!r}"
        f" or --kind {column.name + '=category'!r}."
    )


def resolve_values(
    column: DistinctColumn, dialect: Dialect, column_format: ColumnFormat
) -> tuple[Any, str | None]:
    """Return the values of `column`, and its decimal separator or date order if that matters."""
    candidates, kind = column.candidates, column.kind
    if not candidates:
        return CodedColumn(column.cells, column.codes, kind == "text"), None
    (convention, first), *others = candidates.items()
    if kind == "date" and convention and dialect.overrides.get(kind, convention) not in candidates:
        raise JaxhpoError(f"the column {column.name!r} does not fit the given --date-order.")
    if not all(np.array_equal(first, other, equal_nan=True) for _, other in others):
        convention = choose_convention(
            column.name, kind, column.cells, candidates, dialect, column_format
        )
        first = candidates[convention]
    elif others:
        convention = ""
    # float32 halves the memory, and is used only if the cast is lossless.
    with np.errstate(over="ignore"):
        fits_float32 = kind != "date" and np.array_equal(first, np.float32(first), equal_nan=True)
    return (first.astype(np.float32) if fits_float32 else first).take(column.codes), convention
