"""Text files: their lines, the Markdown fence around a pasted table, and the rows of JSON and JSONL."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

from sweeps.data.files import size_limits
from sweeps.data.files.sheets import Record
from sweeps.primitives.errors import InputError

PIECE_CHARS = 1 << 20
FENCE = re.compile(r"^ {0,3}`{3,} ?[\w-]*[ \t]*$", re.MULTILINE)
"""The line that opens or closes a Markdown code block, as a chat assistant puts one around a table."""
_UNFINISHED_OBJECT = re.compile(r"\s*\{(?:[^\n]*[,:\[{])?[ \t]*\n")
"""The first line of an object that goes on below it."""


def pieces_of(file: BinaryIO, location: str) -> Iterator[str]:
    """The text of a file, a large piece at a time, with every line ending as `\\n`."""
    text = io.TextIOWrapper(file, encoding="utf-8-sig")
    pieces = iter(lambda: text.read(PIECE_CHARS), "")
    try:
        yield from size_limits.within_empty_line_limit(pieces, location)
    except UnicodeDecodeError:
        raise InputError(
            f"{location} is not UTF-8 text: it may be UTF-16 or Windows-1252. "
            'Save it as UTF-8, which Excel calls "CSV UTF-8".'
        ) from None


def whole_lines(pieces: Iterable[str], location: str) -> Iterator[str]:
    """The same text in blocks that each end with a line."""
    unfinished_line = ""
    for piece in pieces:
        rest_of_line = piece.partition("\n")[0]
        size_limits.check_row_length(len(unfinished_line) + len(rest_of_line), location)
        lines, line_break, remainder = piece.rpartition("\n")
        if line_break:
            yield _without_seams(unfinished_line + lines + line_break)
            unfinished_line = ""
        unfinished_line += remainder
    if unfinished_line:
        yield _without_seams(unfinished_line)


def _without_seams(block: str) -> str:
    """Where files were joined, the first line of each may still open with an invisible character."""
    return block.lstrip("\ufeff").replace("\n\ufeff", "\n")


def refuse_second_fence(after_the_first: Iterable[str], location: str) -> None:
    """What follows a fenced table is talk. A second code block may hold more rows, which must not get lost."""
    if any(map(FENCE.search, after_the_first)):
        raise InputError(f"{location} has several Markdown code blocks. Keep only the table, without its fences.")


def json_records(file: BinaryIO, location: str) -> Iterator[Record]:
    """The members of an array, a single object, or an object on each line."""
    pieces, has_row_per_line = _json_text(file, location)
    read_values = _line_values if has_row_per_line else _numbered_document_values
    for number, value in read_values(pieces, location):
        if not isinstance(value, dict):
            raise InputError(f'{location}, row {number}: each row must be an object, such as {{"prompt": "..."}}.')
        yield number, value


def json_row_counts(file: BinaryIO, location: str) -> Iterator[int]:
    """Numbers that add up to the number of rows. Lines are counted without being parsed."""
    pieces, has_row_per_line = _json_text(file, location)
    if has_row_per_line:
        for lines in _lines_by_block(pieces, location):
            yield len(lines) - lines.count("")
    else:
        yield len(_document_values(pieces, location))


def _json_text(file: BinaryIO, location: str) -> tuple[Iterator[str], bool]:
    """The JSON without a fence around it, and whether it has a row on each line. Lines keep their numbers."""
    pieces = pieces_of(file, location)
    head = ""
    for piece in pieces:
        head = "\n" * head.count("\n") + piece
        if head.strip():
            break
    opens_as_json = head.lstrip().startswith(("{", "["))
    fence = None if opens_as_json else FENCE.search(head)
    if fence:
        head = "\n" * head.count("\n", 0, fence.end()) + head[fence.end() :]
    pieces = chain([head], pieces)
    if fence:
        pieces = _up_to_fence(whole_lines(pieces, location), location)
    is_one_document = head.lstrip().startswith("[") or _UNFINISHED_OBJECT.match(head)
    return pieces, not is_one_document


def _up_to_fence(blocks: Iterator[str], location: str) -> Iterator[str]:
    for block in blocks:
        if fence := FENCE.search(block):
            yield block[: fence.start()]
            refuse_second_fence(chain([block[fence.end() :]], blocks), location)
            return
        yield block


def _lines_by_block(pieces: Iterator[str], location: str) -> Iterator[list[str]]:
    """The lines, without white space at their ends."""
    for block in whole_lines(pieces, location):
        lines = block.removesuffix("\n").split("\n")  # `splitlines` would also split at U+2028, inside a text
        yield list(map(str.rstrip, lines))


def _line_values(pieces: Iterator[str], location: str) -> Iterator[tuple[int, Any]]:
    lines = chain.from_iterable(_lines_by_block(pieces, location))
    for number, line in enumerate(lines, 1):
        if line:
            yield number, _parsed(line, location, number)


def _numbered_document_values(pieces: Iterator[str], location: str) -> Iterator[tuple[int, Any]]:
    return enumerate(_document_values(pieces, location), 1)


def _document_values(pieces: Iterator[str], location: str) -> list[Any]:
    """The members of an array, or the one object, of a text that is read whole."""
    text = size_limits.joined(pieces, location)
    document = _parsed(text, location, 1)
    values = document if isinstance(document, list) else [document]
    size_limits.check_member_lengths(values, len(text), location)
    return values


def _parsed(text: str, location: str, first_line_number: int) -> Any:
    try:
        return size_limits.load_json(text)
    except json.JSONDecodeError as error:
        line_number = first_line_number + error.lineno - 1
        reason = error.msg
    except ValueError as error:  # a limit on nesting or on digits
        line_number = first_line_number
        reason = str(error).partition(":")[0]
    raise InputError(f"{location}, line {line_number}: not valid JSON ({reason}).")
