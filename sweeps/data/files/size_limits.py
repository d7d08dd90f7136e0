"""Limits on the files that are read. They are far above real use, and turn a runaway file into a quick refusal."""

import json
from typing import Any

from pydantic_core import from_json

from sweeps.primitives.errors import InputError

MOST_STREAMED_BYTES = 256 << 30
"""A file that is read a few rows at a time, as training data is."""
MOST_LOADED_BYTES = 8 << 30
"""A file that is read whole: scores, a download, or a compressed Parquet file."""
MOST_TEXT_BYTES = 16 << 20
"""A config, a rubric or a template."""
MOST_WORKBOOK_BYTES, MOST_WORKBOOK_CELLS = 512 << 20, 20_000_000
MOST_MERGED_CELLS = 1_000_000
"""The cells of a workbook that are merged or linked as a range. Each takes memory, though the file holds none."""
MOST_EXPANSION, EXPANSION_COUNTS_FROM_BYTES = 200, 512 << 20
"""How many times its size a compressed file may become, once it has become this large."""
MOST_LOADED_ROWS = 2_000_000
"""A table that is held in memory, as a suite's is."""
MOST_ROW_CHARS = 32_000_000
MOST_EMPTY_LINES = 2_000_000
MOST_NESTING = 100
TOO_DEEP = f"it is nested more than {MOST_NESTING} deep, the limit"


def too_large(location: str, most_bytes: int) -> InputError:
    size = f"{most_bytes >> 30} GiB" if most_bytes >> 30 else f"{most_bytes >> 20} MiB"
    return InputError(f"{location} holds more than {size}, the limit for such a file.")


def too_long(location: str) -> InputError:
    return InputError(f"{location} has a row of more than {MOST_ROW_CHARS:,} characters, the limit.")


def too_many_rows(location: str) -> InputError:
    return InputError(f"{location} has more than {MOST_LOADED_ROWS:,} rows, the limit for all but training data.")


def check_nesting(value: Any) -> None:
    """Raise ValueError for data that is nested past the limit."""
    level = [value]
    for _ in range(MOST_NESTING + 1):
        holders = [each for each in level if isinstance(each, dict | list | tuple)]
        if not holders:
            return
        level = [member for each in holders for member in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)


def load_json(text: str) -> Any:
    """`json.loads`, which raises only ValueError, and also for what is past the limits."""
    try:
        value = from_json(text)  # three times as fast, and it keeps one copy of each short text
    except (ValueError, TypeError):
        value = _load_or_explain(text)
    check_json(value, text)
    return value


def _load_or_explain(text: str) -> Any:
    """Python's parser takes half a surrogate pair, which is then one row's fault, and has the familiar errors."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def check_json(value: Any, text: str) -> None:
    """The checks of `load_json`, on a value and the text that it was parsed from."""
    if len(text) > 2 * MOST_NESTING and text.count("[") + text.count("{") > MOST_NESTING:
        check_nesting(value)
