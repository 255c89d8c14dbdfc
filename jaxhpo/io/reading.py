"""Reading of a text file, workbook, Parquet or ARFF file into a `RawTable`."""

import csv
import functools
import itertools
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxhpo.io.decoding import read_utf8
from jaxhpo.io.header import find_layout
from jaxhpo.io.non_data_rows import find_non_data_rows, trim_cells
from jaxhpo.io.sheet_grid import SheetGrid, read_sheet_grid
from jaxhpo.io.text_grid import TextGrid, parse_text_grid
from jaxhpo_envs.errors import JaxhpoError, format_count
from jaxhpo_envs.preprocessing.raw_table import (
    CODE_PAGE,
    RawTable,
    ReadOptions,
    complete_column_names,
    to_pandas,
)
from jaxhpo_envs.preprocessing.spellings import normalize_name

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ARFF_ATTRIBUTE = r"""(?im)^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|[^\s'"]\S*)\s+)"""
_READ_ERRORS = (
    *(OSError, ValueError, LookupError, EOFError, ImportError, csv.Error, pa.ArrowException),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError),
)


def read_table(
    path: Path,
    options: ReadOptions,
    expected_columns: Collection[str] = (),
    code_page: str = CODE_PAGE,
) -> RawTable:
    """Read the file `path` in the format that its suffix denotes.

    Args:
        expected_columns: The columns of the model that will predict the table, if any.
        code_page: The encoding of non-Unicode text, unless `options.encoding` is set.
    """
    if not path.exists():
        raise JaxhpoError(f"There is no file {path}.")
    if path.is_file() and not path.stat().st_size:
        raise JaxhpoError(f"Cannot read {path}: it is empty (0 bytes). Save or copy it again.")
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    try:
        if suffixes[-1] in (".parquet", ".pq") or path.is_dir():
            return RawTable.from_frame(_read_parquet(path), str(path))
        if suffixes[-1] in _WORKBOOK_SUFFIXES:
            return _build_table(
                str(path), read_sheet_grid(path, options.sheet), options, expected_columns
            )
        data, notes = read_utf8(path, options.encoding, code_page)
        if ".arff" in suffixes:
            table = RawTable.from_frame(_parse_arff(data.decode()), str(path))
        else:
            table = _build_table(
                str(path), parse_text_grid(data, options.separator), options, expected_columns
            )
        return replace(table, notes=[*notes, *table.notes])
    except _READ_ERRORS as error:
        raise JaxhpoError(f"Cannot read {path}: {error}") from None


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    # In nanoseconds, Spark's dates would overflow outside the years 1677 to 2262.
    table = pyarrow.parquet.read_table(path, coerce_int96_timestamp_unit="us")
    if not table.num_columns:
        raise JaxhpoError("it holds no Parquet data.")
    frame = to_pandas(table)
    return frame.reset_index(drop=all(name is None for name in frame.index.names))


def _build_table(
    source: str, grid: TextGrid | SheetGrid, options: ReadOptions, expected_columns: Collection[str]
) -> RawTable:
    """Return the data rows of `grid` under the names in its header."""
    normalize = functools.cache(normalize_name)
    sample_rows = [list(map(normalize, row)) for row in grid.sample_rows]
    layout = find_layout(sample_rows, options.header_row, expected_columns)
    if not any(map(any, sample_rows[layout.data_index :])):
        raise JaxhpoError("it has no rows of data.")
    columns, notes = grid.read_columns(layout.data_index)
    columns = list(map(_combine_chunks, columns))
    names = [] if layout.header_index is None else sample_rows[layout.header_index]
    padded_names = [*names, *[""] * len(columns)][: len(columns)]
    is_used = [
        bool(name or pc.max(pc.binary_length(trim_cells(column))).as_py())
        for name, column in zip(padded_names, columns, strict=True)
    ]
    if names and (any(names[len(columns) :]) or any(is_used[len(names) :])):
        raise JaxhpoError(
            f"row {layout.data_index} has {len(names)} names, but the data has"
            f" {len(columns)} columns. Correct it, or give the right --header-row or --separator."
        )
    if title_count := sum(
        map(
            any,
            sample_rows[
                : layout.data_index if layout.header_index is None else layout.header_index
            ],
        )
    ):
        notes.append(f"Skipped {format_count(title_count, 'title row')}.")
    if layout.header_index is None:
        notes.append("Found no header, so the columns are named column_1, column_2 and so on.")
    elif layout.data_index > layout.header_index + 1:
        notes.append("Skipped a row of units below the header.")
    # Without a header positions matter, so only an empty last column is dropped.
    is_retained = is_used if names else [*[True] * (len(columns) - 1), is_used[-1]]
    columns, padded_names = (
        list(itertools.compress(items, is_retained)) for items in (columns, padded_names)
    )
    is_data = np.ones(len(columns[0]), bool)
    # Blank rows are retained for prediction, so that output rows align with input rows.
    for noun, rows in find_non_data_rows(
        columns, padded_names, retains_blank_rows=bool(expected_columns)
    ):
        if len(rows):
            notes.append(f"Skipped {format_count(len(rows), noun)}, from data row {rows[0] + 1}.")
            is_data[rows] = False
    if not is_data.any():
        raise JaxhpoError("it has no rows of data.")
    if not is_data.all():
        columns = [_remove_unused_cells(column.filter(is_data)) for column in columns]
    named_columns = dict(zip(complete_column_names(padded_names), columns, strict=True))
    return RawTable(source, named_columns, notes, bool(names), grid.separator, not is_retained[-1])


def _combine_chunks(column: pa.ChunkedArray) -> pa.DictionaryArray:
    """Concatenate the chunks of `column` in linear time. The dictionary may have duplicates."""
    chunks = [(chunk.dictionary, chunk.indices.to_numpy()) for chunk in column.chunks]
    starts = itertools.accumulate((len(cells) for cells, _ in chunks), initial=0)
    codes = np.concatenate(
        [indices + offset for (_, indices), offset in zip(chunks, starts, strict=False)]
    )
    cells = pa.concat_arrays([cells for cells, _ in chunks])
    return pa.DictionaryArray.from_arrays(codes, cells, safe=False)


def _remove_unused_cells(column: pa.DictionaryArray) -> pa.DictionaryArray:
    used = column.indices.dictionary_encode()
    cells = column.dictionary.take(used.dictionary)
    return pa.DictionaryArray.from_arrays(used.indices, cells)


def _parse_arff(text: str) -> pd.DataFrame:
    # scikit-learn keeps this copy of liac-arff. SciPy's reader takes no strings or sparse rows.
    from sklearn.externals import _arff

    # liac-arff has no date type, so dates are read as strings and parsed later.
    text = re.sub(rf"{_ARFF_ATTRIBUTE}date\b.*$", r"\1string", text)
    # Weka treats these as one type, whereas liac-arff truncates the decimals of an "integer".
    text = re.sub(rf"{_ARFF_ATTRIBUTE}(?:integer|real)\b.*$", r"\1numeric", text)
    try:
        content = _arff.loads(text)
    except _arff.ArffException as error:
        raise JaxhpoError(str(error)) from None
    frame = pd.DataFrame(content["data"], columns=[name for name, _ in content["attributes"]])
    types = {name: "category" for name, kind in content["attributes"] if isinstance(kind, list)}
    return frame.astype(types)
