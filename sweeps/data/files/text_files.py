"""The text of a file, a large piece at a time."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from sweeps.data.files import size_limits
from sweeps.primitives.errors import InputError

PIECE_CHARS = 1 << 20
FENCE = re.compile(r"^ {0,3}`{3,} ?[\w-]*[ \t]*$", re.MULTILINE)
"""The line that opens or closes a Markdown code block, as a chat assistant puts one around a table."""
_MARKS = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]


def pieces_of(file: BinaryIO, location: str) -> Iterator[str]:
    """The decoded text, with every line ending as `\\n`."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    encoding = next((name for mark, name in _MARKS if buffered.peek(4).startswith(mark)), "utf-8-sig")
    text = io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
    line = 1
    empty_lines = 0
    try:
        while piece := text.read(PIECE_CHARS):
            if not piece.isascii():
                piece.encode()  # fails for a byte that could not be decoded
            if "\0" in piece:
                raise InputError(f"{location} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
            line += piece.count("\n")
            empty_lines += piece.count("\n", 0, len(piece) - len(piece.lstrip()))
            if empty_lines > size_limits.MOST_EMPTY_LINES:
                raise InputError(
                    f"{location} has more than {size_limits.MOST_EMPTY_LINES:,} empty lines in a row, the limit."
                )
            if not piece.isspace():
                empty_lines = piece.count("\n", len(piece.rstrip())) - 1
            yield piece
    except UnicodeError as error:
        if isinstance(error, UnicodeEncodeError):
            line += piece.count("\n", 0, error.start)
        raise InputError(f"{location}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def whole_lines(pieces: Iterable[str], location: str) -> Iterator[str]:
    """The same text in blocks that each end with a line."""
    begun = ""
    for piece in pieces:
        first_end = piece.find("\n") if "\n" in piece else len(piece)
        if len(begun) + first_end > size_limits.MOST_ROW_CHARS:
            raise size_limits.too_long(location)
        end = piece.rfind("\n") + 1
        if end:
            yield _without_marks(begun + piece[:end])
            begun = ""
        begun += piece[end:]
    if begun:
        yield _without_marks(begun)


def _without_marks(block: str) -> str:
    """A byte order mark opens a line where two files were joined."""
    return block.lstrip("\ufeff").replace("\n\ufeff", "\n")


def refuse_second_fence(after_the_first: Iterable[str], location: str) -> None:
    """What follows a fenced table is talk. A second code block may hold more rows, which must not get lost."""
    if any(map(FENCE.search, after_the_first)):
        raise InputError(f"{location} has several Markdown code blocks. Keep only the table, without its fences.")
