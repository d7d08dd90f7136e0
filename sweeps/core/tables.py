"""The one reader for tables of prompts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StrictBool

from sweeps.core import formats
from sweeps.core.errors import InputError, some, suggest
from sweeps.core.locations import is_local, read_bytes
from sweeps.core.records import Message
from sweeps.core.settings import UNKEYED, Choices, Settings


@dataclass(frozen=True)
class Row:
    """One row, under the names that the reader asked for."""

    location: str
    number: int
    cells: Mapping[str, Any]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.location}, row {self.number}: {problem}")

    def get(self, column: str) -> str | None:
        """The cell as text, or None if it is empty. `007` and `NA` stay as they are written."""
        if isinstance(self.cells.get(column), list | dict):
            raise self.error(f"the {column} must be text, not a list or an object.")
        text = _as_text(self.cells.get(column))
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.error(f"the {column} holds half of a Unicode surrogate pair.") from None
        return text or None

    def text(self, column: str) -> str:
        if (text := self.get(column)) is None:
            raise self.error(f"the {column} is empty.")
        return text

    def conversation(self) -> list[Message]:
        """The `prompt`, which is text or a list of chat messages, after the row's `system` message if it has one."""
        opening: list[Message] = [{"role": "system", "content": text}] if (text := self.get("system")) else []
        prompt = self.cells.get("prompt")
        if not isinstance(prompt, list):
            return [*opening, {"role": "user", "content": self.text("prompt")}]
        if not all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in prompt):
            raise self.error("each message of the prompt needs a role and a content.")
        if not prompt or prompt[-1]["role"] != "user":
            raise self.error("the prompt's last message must be the user's.")
        turns = [Row(self.location, self.number, turn) for turn in prompt]
        return [*opening, *(Message(role=turn.text("role"), content=turn.text("content")) for turn in turns)]


class TableFile(Settings):
    """A table in a file. Units are keyed on the rows that are read, so none of these settings is in a key."""

    path: Annotated[str, Field(min_length=1), UNKEYED]
    """A JSONL, JSON, CSV, TSV, XLSX or Parquet file: a path, `hf://datasets/OWNER/NAME/FILE` or `https://...`."""
    columns: Annotated[dict[str, str], UNKEYED] = Field(default_factory=dict)
    """Our name for a column, then the file's: `{prompt: instruction}`."""
    where: Annotated[dict[str, StrictBool | str | list[str]], UNKEYED] = Field(default_factory=dict)
    """Keep the rows that have this value, or one of these, in a column of the file: `{label: safe}`."""

    def resolve(self, choices: Choices) -> Self:
        path = str(Path(self.path).expanduser().absolute()) if is_local(self.path) else self.path
        return super().resolve(choices).model_copy(update={"path": path})

    def rows(self, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
        """At least one row. Headers match whatever their letter case and spacing."""
        known = [*required, *optional]
        for name in self.columns:
            if name not in known:
                raise InputError(f"{self.path}: columns.{name} is not a column that is read. {suggest(name, known)}")
        theirs = {name: self.columns.get(name, name) for name in known}
        needed = [theirs[name] for name in known if name in required or name in self.columns] + list(self.where)

        records = formats.parse(read_bytes(self.path), self.path, needed)
        if not records:
            raise InputError(f"{self.path} has no rows.")
        headers = list(dict.fromkeys(header for _, record in records for header in record))
        spellings = {name: _spellings(name, headers) for name in [*theirs.values(), *self.where]}
        for name in needed:
            if not spellings[name]:
                fix = f" Name the right one with columns.{name}=NAME." if name in required else ""
                raise InputError(f'{self.path} has no column "{name}". Its columns are: {some(headers, 20)}.{fix}')

        def cell(record: Mapping[str, Any], name: str) -> Any:
            return next((record[header] for header in spellings[name] if header in record), None)

        for name, value in self.where.items():
            allowed = {_as_text(one).lower() for one in (value if isinstance(value, list) else [value])}
            found = [_as_text(cell(record, name)) for _, record in records]
            records = [pair for pair, text in zip(records, found, strict=True) if text.lower() in allowed]
            if not records:
                raise InputError(f"{self.path}: no row has {name} = {value}. It has: {some(sorted(set(found)), 10)}.")
        present = {name: header for name, header in theirs.items() if spellings[header]}
        return [
            Row(self.path, number, {name: cell(record, header) for name, header in present.items()})
            for number, record in records
        ]


def _spellings(name: str, headers: Iterable[str]) -> list[str]:
    """The headers that stand for `name`, the exact one first."""
    alike = (header for header in headers if formats.plain_name(header) == formats.plain_name(name))
    return sorted(alike, key=lambda header: header != name)


def _as_text(value: Any) -> str:
    if value is None or value != value:  # NaN is how pandas writes an empty cell
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()
