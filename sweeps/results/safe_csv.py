"""CSV in which no cell is taken for a formula."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sweeps.primitives.text import printable

_FORMULA_STARTS = ("=", "+", "-", "@")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return ""
    header = list(rows[0])
    return csv_lines([header, *(row.values() for row in rows)])


def unguarded(cell: str) -> str:
    """The text that a cell of ours was made from."""
    return cell[1:] if cell.startswith("'") and _could_run(cell[1:]) else cell


def csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    """Rows as CSV text. A cell that a spreadsheet would run as a formula gets an apostrophe before it.

    Control characters that could act on a terminal are spelled out.
    """
    content = io.StringIO()
    writer = csv.writer(content)
    for row in rows:
        writer.writerow(f"'{cell}" if _could_run(cell) else cell for cell in row)
    return _CONTROL.sub(lambda match: printable(match[0]), content.getvalue())


def _could_run(cell: Any) -> bool:
    return isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r")))
