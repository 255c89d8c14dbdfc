"""Detection of blank rows, repeated headers, totals and footnotes among the data rows."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxhpo_envs.preprocessing import literals

_TOTAL = (
    r"(?i:(?:.* )?(?:(?:sub-?)?total[es]?|totaal|sum|summ[ae]|gesamt\w*|ergebnis|average|avg|mean)"
    r"(?:[ :].*)?|合计|合計|总计|итого:?)"
)
_LABEL_COLUMNS, _MAX_SUBTOTALS, _SAMPLE_ROWS = 3, 1000, 200
# A total may be rounded, or be of numbers that were.
_TOLERANCE = 1e-3

Columns = Sequence[pa.DictionaryArray]


def find_non_data_rows(
    columns: Columns, names: Sequence[str], retains_blank_rows: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each type of non-data row, and its row indices. The types are disjoint.

    With `retains_blank_rows` or a single column, a blank row before the last data row is data.
    """
    is_blank = _find_blank_rows(columns)
    is_skipped = is_blank.copy()
    if len(columns) > 1:
        yield "repeated header", (headers := _find_repeated_headers(columns, names))
        yield "footnote", (notes := _find_footnotes(columns, np.flatnonzero(~is_blank)))
        is_skipped[headers] = is_skipped[notes] = True
        yield "total row", (totals := _find_totals(columns, np.flatnonzero(~is_skipped)))
        is_skipped[totals] = True
    if retains_blank_rows or len(columns) == 1:
        is_blank &= np.minimum.accumulate(is_skipped[::-1])[::-1]
    yield "blank row", np.flatnonzero(is_blank)


def trim_cells(column: pa.DictionaryArray) -> pa.Array:
    return pc.utf8_trim_whitespace(column.dictionary)


def _expand_to_rows(column: pa.DictionaryArray, cell_values: np.ndarray) -> np.ndarray:
    if not cell_values.any():
        return np.zeros(len(column), cell_values.dtype)
    return cell_values[column.indices.to_numpy()]


def _match_text(column: pa.DictionaryArray, text: str) -> np.ndarray:
    return _expand_to_rows(
        column, pc.equal(trim_cells(column), text).to_numpy(zero_copy_only=False)
    )


def _get_row(columns: Columns, row_index: int) -> list[str]:
    return [column[row_index].as_py().strip() for column in columns]


def _find_blank_rows(columns: Columns) -> np.ndarray:
    is_blank = np.ones(len(columns[0]), bool)
    for column in columns:
        if is_blank.any():
            is_blank &= _match_text(column, "")
    return is_blank


def _find_repeated_headers(columns: Columns, names: Sequence[str]) -> np.ndarray:
    """Return the rows equal to `names`, ignoring the first, which may have a byte-order mark."""
    named = [(column, name) for column, name in zip(columns, names, strict=False) if name]
    is_header = np.full(len(columns[0]), any(not literals.is_value(name) for _, name in named))
    for column, name in named[len(named) > 2 :]:
        if is_header.any():
            is_header &= _match_text(column, name)
    return np.flatnonzero(is_header)


def _find_footnotes(columns: Columns, rows: np.ndarray) -> np.ndarray:
    """Return the trailing `rows` that have a phrase in the first column and no other cell."""
    footnote_rows = []
    for row_index in rows[:0:-1] if len(columns) > 2 else ():
        first, *others = _get_row(columns, row_index)
        is_phrase = re.search(r":|\s.*\s", first) and not literals.is_value(first)
        if any(others) or not is_phrase or _match_text(columns[0], first).sum() > 1:
            break
        footnote_rows.append(row_index)
    return np.array(footnote_rows[::-1], int)


def _find_totals(columns: Columns, rows: np.ndarray) -> np.ndarray:
    """Return the `rows` that sum earlier rows. With a "Total" label, one column suffices."""
    is_labelled = np.zeros(len(columns[0]), bool)
    for column in columns[:_LABEL_COLUMNS]:
        is_labelled |= _expand_to_rows(column, literals.match_pattern(trim_cells(column), _TOTAL))
    labelled_rows = rows[is_labelled[rows]]
    if len(rows) < 4 or len(labelled_rows) > min(_MAX_SUBTOTALS, len(rows) // 3):
        return rows[:0]
    if not len(labelled_rows) and not _could_be_total(columns, rows):
        return rows[:0]
    numbers = np.column_stack([_parse_column_numbers(column) for column in columns])
    data_rows, total_rows = rows[~is_labelled[rows]], []
    for previous_index, row_index in zip([-1, *labelled_rows], labelled_rows, strict=False):
        above = data_rows[data_rows < row_index]
        parts = [part for part in (above, above[above > previous_index]) if len(part) > 1]
        is_last = len(above) == len(data_rows)
        sums = [np.nansum(numbers[part], axis=0) for part in parts]
        if any(_match_sums(numbers[row_index], column_sums).any() for column_sums in sums) or (
            is_last and _match_sums(numbers[row_index], sums[0] / len(above)).any()
        ):
            total_rows.append(row_index)
    # If most labelled rows are not sums, the label is a category and the matches are accidental.
    if 2 * len(total_rows) < len(labelled_rows):
        return rows[:0]
    if not len(labelled_rows):
        last = numbers[rows[-1]]
        sum_count = _match_sums(last, np.nansum(numbers[rows[:-1]], axis=0)).sum()
        total_rows = [rows[-1]] if 2 * sum_count > np.isfinite(last).sum() else []
    return np.array(total_rows, int)


def _could_be_total(columns: Columns, rows: np.ndarray) -> bool:
    """Return whether the last of `rows` has a label or blank, and a column's largest number."""
    last = _get_row(columns, rows[-1])
    if all(map(literals.is_value, last)):
        return False
    sample = np.append(rows[:-1][:_SAMPLE_ROWS], rows[-1])
    for column in [
        column for column, cell in zip(columns, last, strict=True) if literals.is_value(cell)
    ][-3:]:
        cells = pa.array([column[row_index].as_py() for row_index in sample]).dictionary_encode()
        magnitudes = np.abs(_parse_column_numbers(cells))
        if (
            np.count_nonzero(magnitudes[:-1] > 0) > 2
            and not (magnitudes[:-1] >= magnitudes[-1]).any()
        ):
            return True
    return False


def _parse_column_numbers(column: pa.DictionaryArray) -> np.ndarray:
    cells = trim_cells(column)
    numbers, is_number = np.full(len(cells), np.nan), literals.match_quantities(cells)
    if is_number.any() and (candidates := literals.parse_numbers(cells.filter(is_number))[0]):
        # If both separators fit, only the thousands interpretation sums with ungrouped numbers.
        numbers[is_number] = max(candidates.values(), key=lambda candidate: np.abs(candidate).sum())
    return _expand_to_rows(column, numbers)


def _match_sums(row: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return np.isclose(row, sums, rtol=_TOLERANCE, atol=0) & (row != 0)
