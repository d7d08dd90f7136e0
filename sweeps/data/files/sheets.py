"""Spreadsheets as people save them: finding the header, and the rows below it."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from sweeps.primitives.errors import InputError
from sweeps.primitives.text import short_list

Record = tuple[int, dict[str, Any]]
"""A row with the number that an editor or a spreadsheet shows for it."""

ROWS_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Layout:
    """How a delimited file is laid out."""

    delimiter: str
    header_row: int
    header: list[str]
    lines_above: int = 0
    is_fenced: bool = False
    """Whether the header stands in a Markdown code block."""


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """A header without its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def workbook_records(content: bytes, location: str, wanted: Collection[str]) -> Iterator[Record]:
    """The rows of the one sheet that has the wanted columns."""
    from sweeps.data.files.xlsx import read_sheets

    sheets, layouts = read_sheets(content, location), {}
    for title, rows in sheets.items():
        texts = (["" if cell is None else str(cell) for cell in row] for row in rows[:ROWS_ABOVE_HEADER])
        options = [Layout("", number, row) for number, row in enumerate(texts, 1) if "".join(row).strip()]
        layouts[title] = likeliest(options, wanted)
    most = max((_found(layout, wanted) for layout in layouts.values()), default=0)
    titles = [title for title, layout in layouts.items() if layout.header and _found(layout, wanted) == most]
    if most and len(titles) > 1:
        raise InputError(f"{location}: the sheets {short_list(titles)} could each be the table. Save one on its own.")
    if not titles:
        return
    layout = checked(layouts[titles[0]], location)
    for number, row in enumerate(sheets[titles[0]], 1):
        if number > layout.header_row and any(cell is not None for cell in row) and row != layout.header:
            pairs = zip_longest(layout.header, row)
            yield number, {name: unpadded(cell) for name, cell in pairs if name and name.strip()}


def unpadded(cell: Any) -> Any:
    """A cell without its padding, if it is one line that ends in a space. Any other keeps its whitespace."""
    if isinstance(cell, str) and cell[-1:].isspace() and "\n" not in cell:
        return cell.strip()
    return cell


def _found(layout: Layout, wanted: Collection[str]) -> int:
    return len(set(map(plain_name, wanted)).intersection(map(plain_name, layout.header)))


def likeliest(layouts: list[Layout], wanted: Collection[str]) -> Layout:
    """The first row and delimiter that give the most wanted columns. A code block goes before the talk above."""

    def rank(layout: Layout) -> tuple[int, bool, int, int]:
        return -_found(layout, wanted), not layout.is_fenced, layout.header_row, -len(layout.header)

    return min(layouts, key=rank, default=Layout(",", 0, []))


def checked(layout: Layout, location: str) -> Layout:
    named = [plain_name(name) for name in layout.header if name.strip()]
    if twice := [name for name in named if named.count(name) > 1]:
        raise InputError(f'{location}, row {layout.header_row}: the header has two columns named "{twice[0]}".')
    return layout
