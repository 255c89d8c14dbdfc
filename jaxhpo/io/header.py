"""Detection of the header among a grid's first rows, below any titles."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.literals import is_missing, is_value

Row = Sequence[str]

_MAX_TITLE_ROWS = 30
# In a column with at most this fraction of distinct cells, an unseen cell is likely a name.
_MAX_DISTINCT_FRACTION = 0.25
_UNIT = re.compile(r"[(\[].*[)\]]|.*[%°$€£²³].{0,2}|[kcmµ][gmlsWV]h?|\w{1,3}/\w{1,3}|USD|EUR")


@dataclass(frozen=True)
class Layout:
    """The index of the header row, or None without one, and the index of the first data row."""

    header_index: int | None
    data_index: int


def find_layout(
    rows: Sequence[Row], header_row: int | None, expected_columns: Collection[str]
) -> Layout:
    """Return the layout of `rows`.

    Args:
        header_row: The 1-based row number of the header, 0 for none, or None to infer it.
        expected_columns: Names that the header is likely to contain.
    """
    nonempty_indices = [index for index, row in enumerate(rows) if any(row)]
    if not nonempty_indices:
        raise JaxhpoError("it is empty.")
    if header_row is not None:
        if header_row > nonempty_indices[-1] + 1:
            raise JaxhpoError(f"--header-row {header_row} is past its first rows.")
        return _make_layout(rows, header_row - 1) if header_row else Layout(None, 0)
    candidate_indices = nonempty_indices[:_MAX_TITLE_ROWS]
    best_index = max(
        candidate_indices, key=lambda index: len(set(rows[index]).intersection(expected_columns))
    )
    if 2 * len(set(rows[best_index]).intersection(expected_columns)) > len(expected_columns):
        return _make_layout(rows, best_index)

    columns = _ColumnStatistics([rows[index] for index in nonempty_indices])
    header_index, data_index = None, None
    for index in candidate_indices:
        row = rows[index]
        value_count, repeat_count, name_count, unseen_count = columns.count_evidence(row)
        if columns.is_sparse(row) and not (header_index is not None and value_count + repeat_count):
            if (
                data_index is None
                and value_count + repeat_count > name_count + unseen_count
                and len(row) >= columns.width
            ):
                data_index = index
            continue
        if header_index is not None:
            # A second row of names, with no data in it, is the header; the first was its title.
            is_header = name_count and 2 * (name_count + unseen_count) >= columns.nonempty_count
            if value_count + repeat_count or not is_header or _are_units(row, rows[header_index]):
                break
        elif value_count + repeat_count > name_count + unseen_count and not _is_numbered(
            row, repeat_count
        ):
            if name_count + unseen_count and not repeat_count:
                raise JaxhpoError(
                    f"row {index + 1} could be a header or data. Give --header-row {index + 1}, or"
                    " --header-row 0 if there is none."
                )
            return Layout(None, index if data_index is None else data_index)
        header_index = index
    return _make_layout(rows, nonempty_indices[0] if header_index is None else header_index)


def _make_layout(rows: Sequence[Row], header_index: int) -> Layout:
    """Return the layout whose data starts below `header_index` and any row of units."""
    later_rows = rows[header_index + 1 :]
    has_words_only = any(map(any, later_rows[1:])) and not any(map(is_value, later_rows[0]))
    if has_words_only and _are_units(first := later_rows[0], rows[header_index]):
        value_count, repeat_count, name_count, _ = _ColumnStatistics(
            list(filter(any, later_rows))
        ).count_evidence(first)
        if name_count and not value_count + repeat_count:
            return Layout(header_index, header_index + 2)
    return Layout(header_index, header_index + 1)


def _are_units(row: Row, header_cells: Row) -> bool:
    """Return whether `row` is sparser than `header_cells`, or mostly matches unit patterns."""
    filled = [cell for cell in row if not is_missing(cell)]
    has_fewer_cells = len(set(filled)) < len(set(filter(None, header_cells)))
    return has_fewer_cells or 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in filled) > len(filled)


class _ColumnStatistics:
    """Statistics of each column's cells, from the later rows of a sample."""

    def __init__(self, rows: Sequence[Row]) -> None:
        later = rows[min(len(rows) // 2, _MAX_TITLE_ROWS) :]
        self.width = Counter(map(len, later)).most_common(1)[0][0]
        self._cells = [Counter(cells) for cells in zip_longest(*rows, fillvalue="")]
        # Concatenated files repeat their header, so its duplicates are not evidence of data.
        copies = Counter(map(tuple, rows))
        self._rare_row_counts = {
            row: count for row, count in copies.items() if 10 * count <= len(rows)
        }
        self._holds_values, self._is_low_cardinality, self.nonempty_count = [], [], 0
        for column in islice(zip_longest(*later, fillvalue=""), self.width):
            counts = {
                cell: count for cell, count in Counter(column).items() if not is_missing(cell)
            }
            first = Counter(islice(filter(counts.__contains__, column), 20))
            value_count = sum(count for cell, count in first.items() if is_value(cell))
            self._holds_values.append(2 * value_count > first.total())
            self._is_low_cardinality.append(
                0 < len(counts) <= _MAX_DISTINCT_FRACTION * sum(counts.values())
            )
            self.nonempty_count += bool(counts)

    def is_sparse(self, row: Row) -> bool:
        return 2 * sum(map(bool, row)) <= self.nonempty_count

    def count_evidence(self, row: Row) -> tuple[int, int, int, int]:
        """Count the cells of `row` by their evidence for data or for a header.

        Returns the literals and the names in number or date columns, and then the repeated and the
        unseen cells in other columns.
        """
        votes = [0] * 4
        for index, cell in enumerate(row[: self.width]):
            if is_missing(cell):
                continue
            if self._holds_values[index]:
                votes[0 if is_value(cell) else 2] += 1
            elif self._cells[index][cell] > self._rare_row_counts.get(tuple(row), 1):
                votes[1] += 1
            elif self._is_low_cardinality[index]:
                votes[3] += 1
        return votes[0], votes[1], votes[2], votes[3]


def _is_numbered(row: Row, repeat_count: int) -> bool:
    """Return whether `row` is a header of consecutive integers, such as indices or years."""
    numbers = [int(cell) for cell in row if re.fullmatch(r"\d{1,6}", cell)]
    is_consecutive = len(numbers) >= max(2, len(row) - 3) and numbers == [
        *range(numbers[0], numbers[0] + len(numbers))
    ]
    has_other_values = sum(map(is_value, row)) > len(numbers)
    return (
        is_consecutive
        and not (repeat_count or has_other_values)
        and (len(numbers) > 3 or len(numbers) < len(row))
    )
