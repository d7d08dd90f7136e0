"""Spreadsheets as people save them: finding the header, and reading an .xlsx workbook."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, time
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from sweeps.data.files import size_limits
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import first_line, short_list

Record = tuple[int, dict[str, Any]]
"""A row with the number that an editor or a spreadsheet shows for it."""

ROWS_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Layout:
    """Where a table's header stands, and what separates its cells in a text file."""

    delimiter: str
    header_row: int
    header: list[str]
    lines_above: int = 0
    is_fenced: bool = False
    """Whether the header stands in a Markdown code block."""

    def count_of(self, wanted: Collection[str]) -> int:
        """How many of these columns the header has."""
        return len(set(map(plain_name, wanted)).intersection(map(plain_name, self.header)))


class Percentage(float):
    """A fraction that its sheet shows as a percentage. As text it says so."""

    def __str__(self) -> str:
        return f"{100 * self:.12g}%"


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """A header without its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def likeliest(layouts: list[Layout], wanted: Collection[str]) -> Layout:
    """The first row and delimiter that give the most wanted columns. A code block goes before the talk above."""

    def rank(layout: Layout) -> tuple[int, bool, int, int]:
        return -layout.count_of(wanted), not layout.is_fenced, layout.header_row, -len(layout.header)

    return min(layouts, key=rank, default=Layout(",", 0, []))


def refuse_repeated_columns(layout: Layout, location: str) -> None:
    names = [plain_name(name) for name in layout.header if name.strip()]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f'{location}, row {layout.header_row}: the header has two columns named "{name}".')


def unpadded(cell: Any) -> Any:
    """A cell without its padding, if it is one line that ends in a space. Any other keeps its whitespace."""
    if isinstance(cell, str) and cell[-1:].isspace() and "\n" not in cell:
        return cell.strip()
    return cell


def workbook_records(content: bytes, location: str, wanted: Collection[str]) -> Iterator[Record]:
    """The rows of the one visible sheet that has the wanted columns."""
    sheets = _visible_sheets(content, location)
    layouts = {title: _sheet_layout(rows, wanted) for title, rows in sheets.items()}
    most = max((layout.count_of(wanted) for layout in layouts.values()), default=0)
    titles = [title for title, layout in layouts.items() if layout.header and layout.count_of(wanted) == most]
    if not titles:
        return
    if most and len(titles) > 1:
        raise InputError(f"{location}: the sheets {short_list(titles)} could each be the table. Save one on its own.")
    layout = layouts[titles[0]]
    refuse_repeated_columns(layout, location)
    below_header = sheets[titles[0]][layout.header_row :]
    for number, row in enumerate(below_header, layout.header_row + 1):
        if row != layout.header and any(cell is not None for cell in row):
            pairs = zip_longest(layout.header, row)
            yield number, {name: unpadded(cell) for name, cell in pairs if name and name.strip()}


def _sheet_layout(rows: list[list[Any]], wanted: Collection[str]) -> Layout:
    layouts = []
    for number, row in enumerate(rows[:ROWS_ABOVE_HEADER], 1):
        header = ["" if cell is None else str(cell) for cell in row]
        if "".join(header).strip():
            layouts.append(Layout("", number, header))
    return likeliest(layouts, wanted)


def _visible_sheets(content: bytes, location: str) -> dict[str, list[list[Any]]]:
    """The rows of each sheet that is not hidden. An empty cell is None."""
    import openpyxl

    try:
        size_limits.check_workbook(zipfile.ZipFile(io.BytesIO(content)), location)
        with warnings.catch_warnings(action="ignore"):  # about styles and other things that are not read
            # openpyxl gives either a cell's value or its formula.
            values = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
            formulas = openpyxl.load_workbook(io.BytesIO(content))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{location} is not a readable .xlsx file: {first_line(error)}") from error
    sheets = {}
    for sheet in values.worksheets:
        if sheet.sheet_state == "visible":
            size_limits.check_sheet(sheet, location)
            _refuse_uncalculated_formulas(sheet, formulas[sheet.title], location)
            sheets[sheet.title] = _rows_of(sheet)
    return sheets


def _refuse_uncalculated_formulas(values: Any, formulas: Any, location: str) -> None:
    for row in formulas.iter_rows():
        for coordinate in [cell.coordinate for cell in row if cell.data_type == "f"]:
            result = values[coordinate]
            if result.value is None and result.data_type == "n":
                raise InputError(
                    f"{location}, cell {coordinate}: its formula was never calculated. "
                    "Open the file in a spreadsheet and save it, or make the cell text."
                )


def _rows_of(sheet: Any) -> list[list[Any]]:
    """A cell that is merged downwards holds for each of its rows."""
    rows = [list(map(_as_shown, row)) for row in sheet.iter_rows(min_row=1, min_col=1)]
    for merged in sheet.merged_cells.ranges:
        column = merged.min_col - 1
        for row in rows[merged.min_row : merged.max_row]:
            row[column] = rows[merged.min_row - 1][column]
    return rows


def _as_shown(cell: Any) -> Any:
    value = cell.value
    number_format = cell.number_format or ""
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n") if value.strip() else None
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat()
    if type(value) in (int, float) and number_format.endswith("%"):
        return Percentage(value)
    if type(value) is int and set(number_format) == {"0"}:
        return str(value).zfill(len(number_format))  # an id that is shown as 007
    return value
