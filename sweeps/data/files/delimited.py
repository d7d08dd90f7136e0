"""The rows of a CSV or TSV file, as people save, join and paste them."""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sweeps.data.files import sheets, size_limits
from sweeps.data.files.sheets import Layout, Record, plain_name
from sweeps.data.files.text_files import FENCE, refuse_second_fence
from sweeps.primitives.errors import InputError

_HEAD_CHARS = 100_000
_LONGEST_HEADER_CELL = 100
_SAMPLED_ROWS = 100
_RULE = re.compile(r"[ :]*---[ :-]*")
"""The line under the header of a Markdown table."""


@dataclass(frozen=True)
class PlainRows:
    """Consecutive rows that need no tidying, as columns of text."""

    first_number: int
    columns: pa.Table

    def records(self) -> Iterator[Record]:
        return enumerate(self.columns.to_pylist(), self.first_number)


def read_rows(
    blocks: Iterator[str], location: str, wanted: Collection[str], *, tabs_first: bool
) -> Iterator[Record | PlainRows]:
    """The rows below the header, in order. Each of `blocks` holds whole lines."""
    csv.field_size_limit(2**31 - 1)
    head = ""
    for block in blocks:
        head += block
        if len(head) >= _HEAD_CHARS:
            break
    layout = _find_layout(head[:_HEAD_CHARS], location, wanted, tabs_first=tabs_first)
    if not layout.header:
        return iter(())
    from_header_on = head.split("\n", layout.lines_above)[-1]
    return _Parser(chain([from_header_on], blocks), location, layout).rows()


def _find_layout(head: str, location: str, wanted: Collection[str], *, tabs_first: bool) -> Layout:
    layouts = []
    delimiters = "\t,;|" if tabs_first else ",;\t|"
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter)
        lines_above = 0
        is_fenced = False
        for number, cells in enumerate(islice(reader, sheets.ROWS_ABOVE_HEADER), 1):
            if len(cells) == 1 and FENCE.fullmatch(cells[0]):
                is_fenced = not is_fenced
            elif "".join(cells).strip():
                layouts.append(Layout(delimiter, number, cells, lines_above, is_fenced))
            lines_above = reader.line_num
    layout = sheets.likeliest(layouts, wanted)
    sheets.refuse_repeated_columns(layout, location)
    return layout


class _Parser:
    """One pass over a file, from its header on.

    `_next_cells` and `_record` hold every rule. A block that gives them nothing to do is passed on in one piece, which
    is many times as fast.
    """

    def __init__(self, blocks: Iterator[str], location: str, layout: Layout) -> None:
        self._blocks = blocks
        self._location = location
        self._layout = layout
        self._is_spaced = any(name.startswith(" ") and name.strip() for name in layout.header)
        """Whether the file has a space after each delimiter, which is then no part of a cell."""
        self._number = layout.header_row - 1
        self._unread: deque[str] = deque()
        self._row_lines: list[str] = []
        # Spaces are skipped first, so that a quote behind one still opens a cell.
        self._reader = csv.reader(self._lines(), delimiter=layout.delimiter, strict=True, skipinitialspace=True)
        self._header = self._next_cells()
        self._names = _names_in(self._header)
        self._blocks = chain(["".join(self._unread)], blocks)
        self._unread.clear()

    def rows(self) -> Iterator[Record | PlainRows]:
        for block in filter(None, self._blocks):
            if columns := self._plain_columns(block):
                yield PlainRows(self._number + 1, columns)
                self._number += columns.num_rows
                continue
            self._unread.extend(io.StringIO(block))
            while self._unread:
                if self._unread[0] == "\n":  # there may be millions
                    self._unread.popleft()
                    self._number += 1
                elif FENCE.match(self._unread[0]):
                    self._end_at_fence()
                    return
                elif record := self._record(self._next_cells()):
                    yield self._number, record

    def _lines(self) -> Iterator[str]:
        """The lines for the CSV reader. A quoted cell may go on in the next block."""
        row_chars = 0
        while True:
            if not self._unread:
                self._unread.extend(io.StringIO(next(self._blocks, "")))
            if not self._unread:
                return
            line = self._unread.popleft()
            if self._row_lines:
                row_chars += len(line)
                cause = f"A double quote in row {self._number} may be left open."
                size_limits.check_row_length(row_chars, self._location, cause)
            else:
                row_chars = len(line)
            self._row_lines.append(line)
            yield line

    def _next_cells(self) -> list[str]:
        self._number += 1
        self._row_lines.clear()
        try:
            cells = next(self._reader)
        except csv.Error as error:
            fix = "Quote the whole cell, and double each quote inside it."
            raise self._error(f"the double quotes do not pair up ({error}). {fix}") from None
        if self._is_spaced:
            return cells
        # A cell keeps its indentation, unless the spaces stand before a quote that opens it.
        indented = next(csv.reader(self._row_lines, delimiter=self._layout.delimiter))
        if indented == cells or _unindented(indented) == _unindented(cells):
            return indented
        return cells

    def _record(self, cells: list[str]) -> dict[str, str] | None:
        """A row's cells by their columns' names. None for a row that holds no data."""
        if not "".join(cells).strip():
            return None
        if self._layout.delimiter == "|" and _RULE.fullmatch("".join(cells)):
            return None
        if all(map(self._is_header_cell, cells)) and _names_in(cells) == self._names:
            # Two files were joined. The second may have its columns in another order.
            spellings = {plain_name(name): name for name in self._header}
            self._header = [spellings.get(plain_name(cell), "") for cell in cells]
            return None
        if "".join(cells[len(self._header) :]).strip():
            fix = f"Put double quotes around a cell that holds {self._layout.delimiter!r}."
            raise self._error(f"{len(cells)} cells under a header of {len(self._header)}. {fix}")
        pairs = zip_longest(self._header, cells, fillvalue="")
        return {name: sheets.unpadded(cell) for name, cell in pairs if name.strip()}

    def _is_header_cell(self, cell: str) -> bool:
        return not cell.strip() or (len(cell) < _LONGEST_HEADER_CELL and plain_name(cell) in self._names)

    def _has_header_cell(self, column: pa.ChunkedArray) -> bool:
        return any(map(self._is_header_cell, column.unique().to_pylist()))

    def _end_at_fence(self) -> None:
        self._number += 1
        if not self._layout.is_fenced:
            raise self._error(
                "this is a Markdown fence, and none opens above the header. Delete what is not the table."
            )
        self._unread.popleft()
        refuse_second_fence(chain(self._unread, self._blocks), self._location)

    def _plain_columns(self, block: str) -> pa.Table | None:
        """The block as columns, if each of its rows is whole and data, and each cell is to be kept as it stands."""
        delimiter = self._layout.delimiter
        if self._is_spaced or not _is_plain_text(block, delimiter):
            return None
        content = block.encode()
        places = [str(place) for place in range(len(self._header))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(column_names=places, use_threads=False, block_size=len(content) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter, newlines_in_values='"' in block, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:  # a row has too few or too many cells
            return None
        # An empty row and a second header would have such a cell in every column.
        plainest_first = sorted(table.columns, key=lambda column: len(column[:_SAMPLED_ROWS].unique()))
        if all(map(self._has_header_cell, plainest_first)):
            return None
        named = [place for place, name in enumerate(self._header) if name.strip()]
        return table.rename_columns(self._header).select(named)

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._location}, row {self._number}: {problem}")


def _unindented(cells: list[str]) -> list[str]:
    return [cell.lstrip(" ") for cell in cells]


def _names_in(header: list[str]) -> set[str]:
    return set(map(plain_name, header)) - {""}


def _is_plain_text(block: str, delimiter: str) -> bool:
    """Whether quotes stand only around whole cells, no cell ends in white space, and no line could be a fence."""
    if delimiter == "|" and "-" in block:  # it may hold a Markdown table's rule
        return False
    others = '"` \t\v\f\x1c\x1d\x1e\x1f'.replace(delimiter, "")
    if block.isascii() and not any(character in block for character in others):
        return True
    space = r"\s\v\x1c-\x1f\x85\p{Z}"
    bare = rf'[^"`\n{delimiter}]*[^"`{space}{delimiter}]'
    quoted = rf'"(?:(?:[^"]|"")*(?:[^"{space}]|""))?"'
    cell = f"(?:{bare}|{quoted})?"
    return bool(pc.match_substring_regex(block, rf"\A(?:{cell}[\n{delimiter}])*{cell}\z").as_py())
