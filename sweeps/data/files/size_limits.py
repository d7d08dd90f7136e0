"""The limits on the files that are read, and every check of them.

They are far above real use, and turn a runaway file into a quick refusal.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from sweeps.primitives.errors import InputError

MOST_STREAMED_BYTES = 256 << 30
"""A file that is read a few rows at a time, as training data is."""
MOST_LOADED_BYTES = 8 << 30
"""A file that is read whole: scores, a download, a JSON array or a compressed Parquet file."""
MOST_TEXT_BYTES = 16 << 20
"""A config, a rubric or a template."""
MOST_WORKBOOK_BYTES = 512 << 20
MOST_SHEET_CELLS = 20_000_000
MOST_MERGED_CELLS = 1_000_000
"""The cells of a workbook that are merged or linked as a range. Each takes memory, though the file holds none."""
MOST_EXPANSION = 200
"""How many times its size a compressed file may become."""
ALWAYS_ALLOWED_EXPANDED_BYTES = 512 << 20
MOST_LOADED_ROWS = 2_000_000
"""A table that is held in memory, as a suite's is."""
MOST_ROW_CHARS = 32_000_000
MOST_EMPTY_LINES = 2_000_000
MOST_NESTING = 100

_PIECE_BYTES = 1 << 20
_TOO_DEEP = f"it is nested more than {MOST_NESTING} deep, the limit"
_CELL_RANGE = re.compile(rb"""<(?:\w+:)?(?:mergeCell|hyperlink)\s[^<>]*?\bref\s*=\s*["']([$A-Za-z\d]+:[$A-Za-z\d]+)""")
_LAST_SHEET_ROW = 1_048_576
_LAST_SHEET_COLUMN = 16_384


def check_bytes(size_bytes: int, most_bytes: int, location: str) -> None:
    if size_bytes > most_bytes:
        limit = f"{most_bytes >> 30} GiB" if most_bytes >> 30 else f"{most_bytes >> 20} MiB"
        raise InputError(f"{location} holds more than {limit}, the limit for such a file.")


def read_whole(file: BinaryIO, location: str, most_bytes: int = MOST_LOADED_BYTES) -> bytes:
    """The content of a file whose size is not known beforehand."""
    content = io.BytesIO()
    while piece := file.read(_PIECE_BYTES):
        content.write(piece)
        check_bytes(content.tell(), most_bytes, location)
    return content.getvalue()


def joined(pieces: Iterable[str], location: str) -> str:
    """A text that is read whole."""
    kept = []
    characters = 0
    for piece in pieces:
        characters += len(piece)
        check_bytes(characters, MOST_LOADED_BYTES, location)
        kept.append(piece)
    return "".join(kept)


class LimitedExpansion(io.RawIOBase):
    """A file that is being decompressed. It raises InputError once it has grown more than any table does."""

    def __init__(self, file: BinaryIO, compressed_bytes: int, location: str) -> None:
        self._file = file
        self._location = location
        self._bytes_left = max(compressed_bytes * MOST_EXPANSION, ALWAYS_ALLOWED_EXPANDED_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._file.read(len(buffer))
        self._bytes_left -= len(piece)
        if self._bytes_left < 0:
            raise InputError(
                f"{self._location} expands to more than {MOST_EXPANSION} times its size, the limit. "
                "If that is right, decompress it first."
            )
        buffer[: len(piece)] = piece
        return len(piece)


def check_row_count(rows: int, location: str) -> None:
    if rows > MOST_LOADED_ROWS:
        raise InputError(f"{location} has more than {MOST_LOADED_ROWS:,} rows, the limit for all but training data.")


def check_row_length(characters: float, location: str, likely_cause: str = "") -> None:
    if characters > MOST_ROW_CHARS:
        problem = f"{location} has a row of more than {MOST_ROW_CHARS:,} characters, the limit."
        raise InputError(f"{problem} {likely_cause}".strip())


def check_member_lengths(members: Iterable[Any], total_characters: int, location: str) -> None:
    """For the rows of a JSON array, which may all stand on one line."""
    if total_characters > MOST_ROW_CHARS:
        for member in members:
            check_row_length(len(json.dumps(member, ensure_ascii=False)), location)


def within_empty_line_limit(pieces: Iterable[str], location: str) -> Iterator[str]:
    """The pieces of a text, whose runs of empty lines are counted from one piece into the next."""
    empty_lines = 0
    for piece in pieces:
        leading_space = len(piece) - len(piece.lstrip())
        empty_lines += piece.count("\n", 0, leading_space)
        if empty_lines > MOST_EMPTY_LINES:
            raise InputError(f"{location} has more than {MOST_EMPTY_LINES:,} empty lines in a row, the limit.")
        if not piece.isspace():
            empty_lines = piece.count("\n", len(piece.rstrip())) - 1
        yield piece


def check_nesting(value: Any) -> None:
    """Raise ValueError for data that is nested past the limit."""
    level = [value]
    for _ in range(MOST_NESTING + 1):
        containers = [member for member in level if isinstance(member, dict | list | tuple)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise ValueError(_TOO_DEEP)


def load_json(text: str) -> Any:
    """`json.loads`, which also raises ValueError for data that is nested past the limit."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    has_enough_brackets = len(text) > 2 * MOST_NESTING and text.count("[") + text.count("{") > MOST_NESTING
    if has_enough_brackets:
        check_nesting(value)
    return value


def check_workbook(workbook: zipfile.ZipFile, location: str) -> None:
    """Before a workbook is loaded, since loading makes an object of every cell in a merged range."""
    from openpyxl.utils import range_boundaries

    parts = workbook.infolist()
    check_bytes(sum(part.file_size for part in parts), MOST_WORKBOOK_BYTES, location)
    merged_cells = 0
    for part in parts:
        for match in _CELL_RANGE.finditer(workbook.read(part)):
            span = match[1].decode()
            left, top, right, bottom = range_boundaries(span)
            columns = (right or _LAST_SHEET_COLUMN) - (left or 1) + 1
            rows = (bottom or _LAST_SHEET_ROW) - (top or 1) + 1
            merged_cells += abs(columns * rows)
            if merged_cells > MOST_MERGED_CELLS:
                raise InputError(
                    f"{location}: with {span}, more than {MOST_MERGED_CELLS:,} cells are merged or linked, "
                    "the limit. Unmerge them."
                )


def check_sheet(sheet: Any, location: str) -> None:
    """Before the rows of one of openpyxl's sheets are read."""
    if sheet.max_row * sheet.max_column > MOST_SHEET_CELLS:
        raise InputError(
            f"{location}: the sheet {sheet.title} spans {sheet.dimensions}, past the limit of "
            f"{MOST_SHEET_CELLS:,} cells. Delete the empty rows and columns around its table."
        )
