"""Parsing of delimited text into a grid of strings, before header and type inference."""

import contextlib
import csv
import functools
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jaxhpo.io import quotes
from jaxhpo_envs.errors import JaxhpoError, format_count
from jaxhpo_envs.preprocessing.literals import is_value

SAMPLE_ROW_COUNT = 200

_MAX_FOOTNOTES = 30
SEPARATORS = ",;\t|"
_SAMPLE_BYTES = 1 << 21
BLOCK_BYTES = 1 << 22
CELL_TYPE = pa.dictionary(pa.int32(), pa.string())


@dataclass(frozen=True)
class TextGrid:
    """Delimited text in UTF-8.

    Attributes:
        sample_rows: The first rows, with their cells stripped.
        end_offsets: The byte offset of the end of each of `sample_rows`.
    """

    data: bytes
    separator: str
    sample_rows: list[list[str]]
    end_offsets: list[int]

    def read_columns(self, start_row: int) -> tuple[list[pa.ChunkedArray], list[str]]:
        """Return the columns from `start_row` on, and notes on skipped or ambiguous lines."""
        width = Counter(len(row) for row in self.sample_rows[start_row:] if any(row)).most_common(
            1
        )[0][0]
        offset, has_quotes = self.end_offsets[start_row - 1] if start_row else 0, b'"' in self.data
        try:
            columns, notes = self._parse_csv(offset, width, has_quotes)
        except JaxhpoError:
            if len(trimmed := self._strip_trailing_separators(width)) < len(self.data):
                return parse_text_grid(trimmed, self.separator).read_columns(start_row)
            if has_quotes and (reparsed := self._read_with_literal_quotes(start_row)):
                return reparsed
            raise
        if not has_quotes or not len(multiline_cells := quotes.find_multiline_cells(columns)):
            return columns, notes
        suspects, is_conclusive = quotes.find_merged_rows(multiline_cells, self.separator, width)
        if len(suspects):
            is_valid = quotes.has_balanced_quotes(memoryview(self.data)[offset:], self.separator)
            if (is_conclusive or not is_valid) and (
                reparsed := self._read_with_literal_quotes(start_row)
            ):
                return reparsed
            if not is_valid:
                cell = max(suspects.to_pylist(), key=len)[:40]
                raise JaxhpoError(f"the quote before {cell!r} is never closed. Close it.")
        return columns, [
            *notes,
            f"Some cells span several lines, as {multiline_cells[0].as_py()[:40]!r}.",
        ]

    def _read_with_literal_quotes(
        self, start_row: int
    ) -> tuple[list[pa.ChunkedArray], list[str]] | None:
        """Return `read_columns` with unmatched quotes as literals, or None if that is not valid."""
        offset = self.end_offsets[start_row - 1] if start_row else 0
        body = quotes.escape_unmatched_quotes(self.data[offset:], self.separator)
        if len(body) > len(self.data) - offset:
            with contextlib.suppress(JaxhpoError):
                columns, notes = parse_text_grid(
                    self.data[:offset] + body, self.separator
                ).read_columns(start_row)
                return columns, [
                    *notes,
                    "Read unmatched quote marks as text, and each line as a row.",
                ]
        return None

    def _parse_csv(self, offset: int, width: int, has_quotes: bool) -> tuple[list[Any], list[str]]:
        names, footnotes = [str(index) for index in range(width)], self._find_footnotes(width)
        # Dictionary encoding is slower than parsing, and useless for a column of distinct values.
        by_column = zip(*(row for row in self.sample_rows if len(row) == width), strict=True)
        types = [pa.string() if len(set(cells)) == len(cells) else CELL_TYPE for cells in by_column]
        invalid_rows: list[Any] = []
        skipped: list[Any] = []

        def handle_invalid_row(row: Any) -> str:
            if not (text := row.text.strip(f"{self.separator} \t\r\x1a")):
                return "skip"
            is_comment = text.startswith("# ") and 2 * row.actual_columns <= width
            (skipped if is_comment or row.text in footnotes else invalid_rows).append(row)
            return "error" if invalid_rows else "skip"

        try:
            columns = pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(self.data)[offset:]),
                pyarrow.csv.ReadOptions(column_names=names, block_size=BLOCK_BYTES),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=has_quotes,
                    ignore_empty_lines=width > 1,
                    invalid_row_handler=handle_invalid_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict(zip(names, types, strict=True))),
            ).columns
        except pa.ArrowInvalid as error:
            raise (
                self._make_field_count_error(invalid_rows[0], width)
                if invalid_rows
                else JaxhpoError(str(error))
            ) from None
        columns = [
            column if column.type == CELL_TYPE else _to_dictionary_array(column)
            for column in columns
        ]
        if not skipped:
            return columns, []
        return columns, [
            f"Skipped {format_count(len(skipped), 'comment')}: {skipped[0].text[:40]!r}."
        ]

    def _find_footnotes(self, width: int) -> set[str]:
        """Return the trailing lines that are a single field, or short and below an empty line."""
        lines = self.data[-_SAMPLE_BYTES // 64 :].decode(errors="ignore").splitlines()
        footnotes: set[str] = set()
        pending_lines = []
        for line in lines[: -_MAX_FOOTNOTES - 1 : -1]:
            field_count = line.count(self.separator) + 1
            if 2 * field_count > width or is_value(line.partition(self.separator)[0]):
                break
            pending_lines.append(line)
            if not line.strip() or (field_count == 1 and len(pending_lines) == 1):
                footnotes.update(pending_lines)
                pending_lines = []
        return footnotes

    def _strip_trailing_separators(self, width: int) -> bytes:
        """Return `data` without the separators that end a line after `width` fields."""
        separator = re.escape(self.separator.encode())
        field = rb'(?:"[^"\n]*"|[^"%s\r\n])*+' % separator
        line = rb"(?m)^((?:%s%s){%d}%s)%s+(?=\r?$)" % (
            field,
            separator,
            width - 1,
            field,
            separator,
        )
        return re.sub(line, rb"\1", self.data)

    def _make_field_count_error(self, row: Any, width: int) -> JaxhpoError:
        match = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.text.encode()), self.data)
        line_number = 1 + len(self.data[: match.start() if match else 0].splitlines())
        return JaxhpoError(
            f"line {line_number} has {row.actual_columns} fields, but the others have {width}:"
            f" {row.text[:60]!r}. Correct or remove that line."
        )


def _to_dictionary_array(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    indices = (np.arange(len(chunk), dtype=np.int32) for chunk in texts.chunks)
    chunks = map(pa.DictionaryArray.from_arrays, indices, texts.chunks, strict=True)
    return pa.chunked_array(chunks, CELL_TYPE)


def parse_text_grid(data: bytes, separator: str | None) -> TextGrid:
    """Return the grid of the UTF-8 `data`. If `separator` is None, it is inferred."""
    # Excel declares the separator in a first line of the form "sep=;".
    if hint := re.match(rb'"?sep=([ -~\t])"?\r*\n', data):
        data, separator = data[hint.end() :], separator or hint[1].decode()
    if separator is not None and len(separator := separator.replace("\\t", "\t")) != 1:
        raise JaxhpoError("--separator must be one character.")
    raw_lines = data[:_SAMPLE_BYTES].splitlines(keepends=True)[
        : None if len(data) <= _SAMPLE_BYTES else -1
    ]
    lines = [line.decode() for line in raw_lines]
    csv.field_size_limit(max(csv.field_size_limit(), _SAMPLE_BYTES))
    separator = separator or _find_separator(lines)
    reader, sample_rows, end_offsets = csv.reader(lines, delimiter=separator), [], []
    offsets, strip = [0, *itertools.accumulate(map(len, raw_lines))], functools.cache(_strip_cell)
    for row in itertools.islice(reader, SAMPLE_ROW_COUNT):
        sample_rows.append(list(map(strip, row)))
        end_offsets.append(offsets[reader.line_num])
    return TextGrid(data, separator, sample_rows, end_offsets)


def _strip_cell(cell: str) -> str:
    """Strip whitespace from `cell`, and quotes that a leading space hid from the CSV parser."""
    stripped = cell.strip()
    is_quoted = stripped != cell and len(stripped) > 1 and stripped[0] == stripped[-1] == '"'
    return stripped[1:-1].strip() if is_quoted else stripped


def _find_separator(lines: list[str]) -> str:
    """Return the separator that splits the most of `lines` into an equal number of fields."""

    def score_regularity(separator: str) -> tuple[int, bool]:
        rows = list(
            filter(None, itertools.islice(csv.reader(lines, delimiter=separator), SAMPLE_ROW_COUNT))
        )
        count = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        # On a tie, commas are more likely to be inside numbers or names.
        return count * (2 * count >= len(rows)), separator != ","

    best = max(SEPARATORS, key=score_regularity)
    return best if score_regularity(best)[0] else ","
