"""The rows of a JSON or JSONL file."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from sweeps.data.files import size_limits
from sweeps.data.files.sheets import Record
from sweeps.data.files.text_files import FENCE, PIECE_CHARS, refuse_second_fence, whole_lines
from sweeps.primitives.errors import InputError

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_OPEN_LINE = re.compile(r"\s*\{(?:[^\n]*[,:\[{])?[ \t]*\n")
"""The first line of an object that goes on below it."""


def read_rows(pieces: Iterator[str], location: str) -> Iterator[Record]:
    """The members of an array, a single object, or an object on each line."""
    pieces, is_array = _as_array_or_lines(pieces, location)
    rows = enumerate(_ArrayReader(pieces, location).members(), 1) if is_array else _line_values(pieces, location)
    for number, record in rows:
        if not isinstance(record, dict):
            raise InputError(f'{location}, row {number}: each row must be an object, such as {{"prompt": "..."}}.')
        yield number, record


def row_counts(pieces: Iterator[str], location: str) -> Iterator[int]:
    """Numbers that add up to the number of rows. Lines are counted without being parsed."""
    pieces, is_array = _as_array_or_lines(pieces, location)
    if is_array:
        return (1 for _ in _ArrayReader(pieces, location).members())
    return (len(lines) - lines.count("") for lines in _lines_by_block(pieces, location))


def _as_array_or_lines(pieces: Iterator[str], location: str) -> tuple[Iterator[str], bool]:
    """The JSON text, and whether it is an array. An object over several lines becomes an array of one."""
    head = ""
    while not head.strip() and (piece := next(pieces, "")):
        head = "\n" * head.count("\n") + piece
    if not head.lstrip().startswith(("{", "[")) and (fence := FENCE.search(head)):
        head = "\n" * head.count("\n", 0, fence.end()) + head[fence.end() :]
        pieces = _up_to_fence(whole_lines(chain([head], pieces), location), location)
    else:
        pieces = chain([head], pieces)
    if _OPEN_LINE.match(head):
        return chain("[", pieces, "]"), True
    return pieces, head.lstrip().startswith("[")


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
    for number, line in enumerate(chain.from_iterable(_lines_by_block(pieces, location)), 1):
        if line:
            try:
                yield number, size_limits.load_json(line)
            except ValueError as error:
                raise _not_json(location, number, _reason(error)) from None


def _reason(error: ValueError) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else str(error).partition(":")[0]


def _not_json(location: str, line: int, reason: str) -> InputError:
    return InputError(f"{location}, line {line}: not valid JSON ({reason}).")


class _ArrayReader:
    """Reads a JSON array member by member, since a whole data set is often one array."""

    def __init__(self, pieces: Iterator[str], location: str) -> None:
        self._pieces, self._location = pieces, location
        self._text, self._at, self._lines_before = "", 0, 0

    def members(self) -> Iterator[Any]:
        self._take()  # the opening bracket
        mark = self._take() if self._peek() == "]" else ","
        while mark == ",":
            yield self._value()
            mark = self._take()
        if mark != "]":
            raise self._error("Expecting ',' delimiter", self._at - len(mark))
        if self._peek():
            raise self._error("Extra data", self._at)

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                size_limits.check_json(value, self._text[self._at : end])
            except json.JSONDecodeError as error:
                is_long = len(self._text) - self._at > size_limits.MOST_ROW_CHARS
                if is_long and (error.msg.startswith("Unterminated") or len(self._text) - error.pos < PIECE_CHARS):
                    raise size_limits.too_long(self._location) from None
                if is_long or not self._read_more():
                    raise self._error(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._error(
                    _reason(error) if isinstance(error, ValueError) else size_limits.TOO_DEEP, self._at
                ) from None
            else:
                if end - self._at > size_limits.MOST_ROW_CHARS:
                    raise size_limits.too_long(self._location)
                self._at = end
                return value

    def _peek(self) -> str:
        """The next character that is no space. Empty at the file's end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self) -> str:
        mark = self._peek()
        self._at += len(mark)
        return mark

    def _read_more(self) -> bool:
        more, size = [], max(len(self._text) - self._at, PIECE_CHARS)
        for piece in self._pieces:
            more.append(piece)
            size -= len(piece)
            if size <= 0:
                break
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + "".join(more), 0
        return bool(more)

    def _error(self, reason: str, at: int) -> InputError:
        return _not_json(self._location, self._lines_before + self._text.count("\n", 0, at) + 1, reason)
