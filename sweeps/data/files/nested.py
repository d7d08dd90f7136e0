"""Dotted column names, such as `scores.acc` or `choices.0.text`, which reach into a row's objects and lists."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from sweeps.data.files.sheets import Record, plain_name
from sweeps.primitives.errors import InputError


def unnested(records: Iterable[Record], paths: Collection[str], location: str) -> Iterator[Record]:
    """The rows with a column for each member of what the paths reach into.

    A path that goes through a list without giving a position makes a row of each member.
    """
    plain_paths = [plain_name(path) for path in paths]
    for number, record in records:
        for row in _rows_of(record, plain_paths, location):
            yield number, row


def _rows_of(record: dict[str, Any], paths: list[str], location: str) -> Iterator[dict[str, Any]]:
    row: dict[str, Any] = {}
    lists_of_rows: list[str] = []
    pending = list(reversed(record.items()))
    while pending:
        name, cell = pending.pop()
        steps = _next_steps(name, cell, paths) if isinstance(cell, dict | list) else []
        if not steps:
            row[name] = cell
        elif isinstance(cell, dict):
            pending += [(f"{name}.{key}", member) for key, member in reversed(cell.items())]
        elif all(step.isdecimal() for step in steps):
            pending += [(f"{name}.{place}", member) for place, member in reversed(list(enumerate(cell)))]
        else:
            row[name] = cell
            lists_of_rows.append(name)
    if len(lists_of_rows) > 1:
        first, second = lists_of_rows[:2]
        raise InputError(f"{location}: the rows cannot be those of both {first} and {second}. Name columns of one.")
    if not lists_of_rows:
        yield row
        return
    [name] = lists_of_rows
    for member in row.pop(name):
        for inner in _rows_of({name: member}, paths, location):
            yield row | inner


def _next_steps(name: str, cell: object, paths: list[str]) -> list[str]:
    """What each path through this column asks for next. `scores.*` goes through every object in `scores`."""
    prefix = f"{plain_name(name)}."
    steps = [path.removeprefix(prefix).partition(".")[0] for path in paths if path.startswith(prefix)]
    if isinstance(cell, dict):
        steps += ["*" for path in paths if path.endswith(".*") and prefix.startswith(path.removesuffix("*"))]
    return steps
