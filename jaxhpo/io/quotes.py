"""Detection of unmatched quotes, which make a CSV parser merge several rows into one cell."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

# A valid multiline cell rarely has this many separators as well as a full row's count.
_MIN_CONCLUSIVE_SEPARATORS = 4


def find_multiline_cells(columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    distinct = [chunk.dictionary for column in columns for chunk in column.chunks]
    cells = pa.concat_arrays([*distinct, pa.array([], pa.string())])
    return cells.filter(pc.match_substring_regex(cells, "[\r\n]"))


def find_merged_rows(cells: pa.Array, separator: str, width: int) -> tuple[pa.Array, bool]:
    """Return the `cells` that may be merged rows, and whether all of them conclusively are."""
    counts = pc.count_substring(cells, separator).to_numpy()
    is_conclusive = (counts >= max(width - 1, _MIN_CONCLUSIVE_SEPARATORS)).all()
    return cells.filter(counts >= width - 1), bool(is_conclusive)


def has_balanced_quotes(data: memoryview, separator: str) -> bool:
    """Return whether each field of `data` that starts with a quote also ends with one."""
    delimiters = f"\\x{ord(separator):02x}\r\n"
    field = f'(?:"(?:[^"]|"")*" *|[^"{delimiters}][^{delimiters}]*)?'
    text = pa.array([data], pa.large_binary())
    return pc.match_substring_regex(text, f"^{field}(?:[{delimiters}]{field})*$")[0].as_py()


def escape_unmatched_quotes(data: bytes, separator: str) -> bytes:
    """Return `data` with each field escaped whose opening quote is not closed on its line."""
    delimiters = re.escape(separator.encode()) + rb"\r\n"
    field = rb'(?<![^%s])"(?:(?:[^"\r\n]|"")*+" *(?![^%s])|([^%s]*))' % (
        delimiters,
        delimiters,
        delimiters,
    )
    return re.sub(
        field,
        lambda match: match[0] if match[1] is None else b'"%s"' % match[0].replace(b'"', b'""'),
        data,
    )
