"""Reading one sheet of a workbook into a grid of strings."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from jaxhpo.io.text_grid import CELL_TYPE, SAMPLE_ROW_COUNT
from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error
from jaxhpo_envs.preprocessing.literals import format_cell

_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


@dataclass(frozen=True)
class SheetGrid:
    """One sheet of a workbook, with numbers and dates formatted as in a CSV file.

    Attributes:
        merged: The (row, column) of the first and the last cell of each merged range.
    """

    rows: list[list[str]]
    merged: list[tuple[tuple[int, int], tuple[int, int]]] = field(default_factory=list)
    separator: str = ""

    @property
    def sample_rows(self) -> list[list[str]]:
        return [[cell.strip() for cell in row] for row in self.rows[:SAMPLE_ROW_COUNT]]

    def read_columns(self, start_row: int) -> tuple[list[pa.ChunkedArray], list[str]]:
        """Return the columns from `start_row` on, and no notes.

        A merged value fills its range, unless it is alone in its row, as a title or footnote is.
        """
        for (top, left), (bottom, right) in self.merged:
            for row in self.rows[max(top, start_row) : bottom + 1]:
                if any(row[:left]) or any(row[right + 1 :]):
                    row[left : right + 1] = row[left : left + 1] * len(row[left : right + 1])
        columns = zip(*self.rows[start_row:], strict=True)
        return [pa.chunked_array([pa.array(cells, CELL_TYPE)]) for cells in columns], []


def read_sheet_grid(path: Path, sheet: str | None) -> SheetGrid:
    """Read `sheet` from the workbook `path`; by default the only visible sheet with a table."""
    from python_calamine import CalamineError, SheetVisibleEnum, load_workbook

    try:
        with load_workbook(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise create_unknown_name_error("sheet", sheet, book.sheet_names)
            visible = [
                metadata.name
                for metadata in book.sheets_metadata
                if metadata.visible == SheetVisibleEnum.Visible
            ]
            names = [sheet] if sheet else visible or book.sheet_names
            # python-calamine cannot read the merged ranges of an .ods file.
            has_merged_cells = path.suffix.lower() != ".ods"
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
                for name in names
            }
            # A sheet with a single row or column usually holds notes or citations.
            tables = [
                name
                for name, worksheet in sheets.items()
                if min(worksheet.width, worksheet.height) > 1
            ]
            if len(tables) > 1:
                raise JaxhpoError(f"it has the sheets {tables}. Choose one with --sheet.")
            name = tables[0] if tables else next(iter(sheets))
            rows = sheets[name].to_python(skip_empty_area=False)
            merged = (sheets[name].merged_cell_ranges or []) if has_merged_cells else []
    except CalamineError as error:
        raise JaxhpoError(
            f"it is truncated, encrypted or not an {path.suffix} workbook ({error}). Save it again"
            " without a password, or rename it to .csv if it is text."
        ) from None
    cells = [list(map(_format_sheet_cell, row)) for row in rows]
    for (top, left), (bottom, _) in merged:
        for row in cells[top + 1 : bottom + 1]:
            row[left : left + 1] = cells[top][left : left + 1]
    return SheetGrid(cells, merged)


def _format_sheet_cell(value: Any) -> str:
    """Return `value` as text. A fourth decimal distinguishes 1.125 from grouped thousands."""
    text = format_cell(value)
    return f"{text}0" if isinstance(value, float) and _GROUPED.fullmatch(text) else text
