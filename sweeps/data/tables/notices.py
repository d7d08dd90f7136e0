"""What reading a table tells the user: fixes that can be typed as shown, and an account of what was read."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from sweeps.data.files.locations import STARTER
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import short_list

_collected: ContextVar[list["TableSummary"]] = ContextVar("collected")


@dataclass(frozen=True)
class Hints:
    """Words the fixes for the settings under one config key, such as `data.groups.chat`."""

    config_key: str = ""

    def override(self, setting: str, value: str | bool | list[str] | None) -> str:
        """One argument, quoted for Hydra and then for the shell."""
        key = f"{self.config_key}.{setting}" if self.config_key else setting
        return shlex.quote(f"{key}={_hydra_text(value)}")

    def add(self, setting: str, value: str | bool | list[str] | None, purpose: str = "To go on") -> str:
        return f"{purpose}, add {self.override(setting, value)} to the command."


@dataclass(frozen=True)
class TableSummary:
    config_key: str
    path: str
    rows: int
    layout: str = ""
    unused_columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@contextmanager
def collecting_summaries() -> Iterator[list[TableSummary]]:
    """Gives a list that gets the summary of each table that is read within the block."""
    summaries: list[TableSummary] = []
    token = _collected.set(summaries)
    try:
        yield summaries
    finally:
        _collected.reset(token)


def announce(summary: TableSummary) -> None:
    summaries = _collected.get([])
    if summary not in summaries:
        summaries.append(summary)


def warnings_of(summaries: list[TableSummary]) -> list[str]:
    warnings = []
    for summary in summaries:
        warnings += summary.warnings
    return list(dict.fromkeys(warnings))


def unread_notes(summaries: list[TableSummary]) -> list[str]:
    """A note on the columns of each of the user's files that nothing read."""
    unread: dict[str, list[str]] = {}
    for summary in summaries:
        if summary.rows and not summary.path.startswith(STARTER):
            earlier = unread.get(summary.path, summary.unused_columns)
            unread[summary.path] = [column for column in earlier if column in summary.unused_columns]
    return [f"Not read of {path}: {short_list(columns, 10)}." for path, columns in unread.items() if columns]


def _hydra_text(value: str | bool | list[str] | None) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_hydra_text, value))}]"
    if not isinstance(value, str):
        return {True: "true", False: "false", None: "null"}[value]
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", value) and value.lower() not in ("null", "inf", "nan"):
        return value
    return '"' + value.replace('"', r"\"").replace("${", r"\${") + '"'


class RowError(InputError):
    """One row cannot be read. Its arguments are the problem and, if a setting mends it, the setting and its value."""

    def __str__(self) -> str:
        return str(self.args[0])

    @property
    def fix(self) -> tuple[str, str | bool] | None:
        return self.args[1:] or None
