"""The cells of an .xlsx file."""

import io
import re
import warnings
import zipfile
from datetime import datetime, time
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries

from sweeps.data.files import size_limits
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import first_line

_RANGE = re.compile(rb"""<(?:\w+:)?(?:mergeCell|hyperlink)\s[^<>]*?\bref\s*=\s*["']([$A-Za-z\d]+:[$A-Za-z\d]+)""")
_LAST_ROW = 1_048_576
_LAST_COLUMN = 16_384


class Percentage(float):
    """A fraction that its sheet shows as a percentage. As text it says so."""

    def __str__(self) -> str:
        return f"{100 * self:.12g}%"


def read_sheets(content: bytes, location: str) -> dict[str, list[list[Any]]]:
    """The rows of each sheet that is not hidden. An empty cell is None."""
    try:
        _check_size(zipfile.ZipFile(io.BytesIO(content)), location)
        with warnings.catch_warnings(action="ignore"):  # about styles and other things that are not read
            values, formulas = (openpyxl.load_workbook(io.BytesIO(content), data_only=only) for only in (True, False))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{location} is not a readable .xlsx file: {first_line(error)}") from error
    sheets = {}
    for sheet in (sheet for sheet in values.worksheets if sheet.sheet_state == "visible"):
        if sheet.max_row * sheet.max_column > size_limits.MOST_WORKBOOK_CELLS:
            raise InputError(
                f"{location}: the sheet {sheet.title} spans {sheet.dimensions}, past the limit of "
                f"{size_limits.MOST_WORKBOOK_CELLS:,} cells. Delete the empty rows and columns around its table."
            )
        for cell in (cell for row in formulas[sheet.title].iter_rows() for cell in row if cell.data_type == "f"):
            if (result := sheet[cell.coordinate]).value is None and result.data_type == "n":
                raise InputError(
                    f"{location}, cell {cell.coordinate}: its formula was never calculated. "
                    "Open the file in a spreadsheet and save it, or make the cell text."
                )
        rows = sheets[sheet.title] = [list(map(_value, row)) for row in sheet.iter_rows(min_row=1, min_col=1)]
        for merged in sheet.merged_cells.ranges:  # a cell that is merged downwards holds for each of its rows
            for row in rows[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return sheets


def _check_size(workbook: zipfile.ZipFile, location: str) -> None:
    """Loading makes an object of every cell in a merged range, so they are counted first."""
    if sum(part.file_size for part in workbook.infolist()) > size_limits.MOST_WORKBOOK_BYTES:
        raise size_limits.too_large(location, size_limits.MOST_WORKBOOK_BYTES)
    cells = 0
    for part in workbook.infolist():
        for match in _RANGE.finditer(workbook.read(part)):
            span = match[1].decode()
            left, top, right, bottom = range_boundaries(span)
            columns = (right or _LAST_COLUMN) - (left or 1) + 1
            rows = (bottom or _LAST_ROW) - (top or 1) + 1
            cells += abs(columns * rows)
            if cells > size_limits.MOST_MERGED_CELLS:
                raise InputError(
                    f"{location}: with {span}, more than {size_limits.MOST_MERGED_CELLS:,} cells are merged or linked, "
                    "the limit. Unmerge them."
                )


def _value(cell: Any) -> Any:
    value, shown_as = cell.value, cell.number_format or ""
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n") if value.strip() else None
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat()
    if type(value) in (int, float) and shown_as.endswith("%"):
        return Percentage(value)
    if type(value) is int and set(shown_as) == {"0"}:
        return f"{value:0{len(shown_as)}}"  # an id that is shown as 007
    return value
