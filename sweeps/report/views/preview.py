"""What `sweeps preview` shows, for a terminal and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from sweeps.core import short_list
from sweeps.primitives.text import printable
from sweeps.report.document import Document, Table
from sweeps.report.formats.terminal import to_terminal

_MOST_CHARS = 1200
"""The longest piece that a terminal shows whole. Of a longer one, it shows the two ends."""


@dataclass(frozen=True)
class Piece:
    text: str
    is_trained: bool


@dataclass(frozen=True)
class ShownExample:
    group: str
    file: str
    row: int
    sequences: list[list[Piece]]
    truncated: bool
    rejected: list[list[Piece]] = field(default_factory=list)
    """The worse side of a pair, or a reply to avoid."""

    def to_dict(self) -> dict[str, Any]:
        """The example as JSON. Its text is the last sequence's, which has every turn."""
        entry: dict[str, Any] = {
            "group": self.group,
            "text": _whole_text((self.sequences or self.rejected)[-1]),
            "trained": _trained_texts(self.sequences),
            "truncated": self.truncated,
        }
        if self.rejected:
            entry["rejected"] = _trained_texts(self.rejected)
        entry |= {"file": self.file or None, "row": self.row or None}
        if len(self.sequences) > 1:
            entry["sequences"] = [
                {"text": _whole_text(pieces), "trained": _trained_texts([pieces])} for pieces in self.sequences
            ]
        return entry


@dataclass(frozen=True)
class ShownPrompt:
    suite: str
    item: str
    text: str
    context: str | None


@dataclass(frozen=True)
class GroupCounts:
    group: str
    rows: int
    tokens: int
    trained_tokens: int
    truncated: int
    dropped: int


@dataclass(frozen=True)
class SuiteCounts:
    suite: str
    prompts: int
    tokens: int | None
    longest: int | None


@dataclass
class Preview:
    candidate: str
    model: str
    examples: list[ShownExample] = field(default_factory=list)
    prompts: list[ShownPrompt] = field(default_factory=list)
    groups: list[GroupCounts] = field(default_factory=list)
    suites: list[SuiteCounts] = field(default_factory=list)
    tables: list[dict[str, Any]] = field(default_factory=list)
    """The summary of each table that was read."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"examples": [example.to_dict() for example in self.examples]}

    def to_terminal(self, *, has_colour: bool) -> RenderableType:
        """The preview for a terminal. Without colour, trained text stands in double brackets."""
        legend = "Trained tokens are in green." if has_colour else "Trained tokens are in ⟦double brackets⟧."
        notes = [legend, *self.notes] if self.examples else self.notes
        tables = [table for table in self._tables() if table.rows]
        title = f"{self.candidate}, on {self.model}" if self.model else self.candidate
        counts = Document(title, {}, tables, notes=notes)
        return Group(*self._examples(has_colour), *self._prompts(), to_terminal(counts, full=True))

    def _examples(self, has_colour: bool) -> Iterator[Text]:
        for example in self.examples:
            for number, pieces in enumerate(example.sequences, 1):
                role = f"sequence {number} of {len(example.sequences)}" if len(example.sequences) > 1 else ""
                yield _sequence_text(_heading(example, role), pieces, "green" if has_colour else None)
            for pieces in example.rejected:
                yield _sequence_text(_heading(example, "to avoid"), pieces, "red" if has_colour else None)

    def _prompts(self) -> Iterator[Text]:
        for prompt in self.prompts:
            heading = f"{prompt.suite}: item {prompt.item}" + (f", in {prompt.context}" if prompt.context else "")
            yield Text.assemble((printable(heading), "bold"), "\n", (_visible(prompt.text), "cyan"), ("▌\n", "dim"))

    def _tables(self) -> list[Table]:
        def cells(counts: GroupCounts | SuiteCounts) -> list[str]:
            name, *numbers = asdict(counts).values()
            return [name, *("n/a" if number is None else f"{number:,}" for number in numbers)]

        files = []
        for table in self.tables:
            unused = short_list(table["unused_columns"], 8) or "none"
            files.append([table["config_key"], table["layout"], f"{table['rows']:,}", unused])
        group_header = ["group", "rows", "tokens", "trained tokens", "truncated", "dropped"]
        return [
            Table("Tables", ["setting", "layout", "rows", "unused columns"], files, frozenset({0, 1, 3})),
            Table("Training rows", group_header, list(map(cells, self.groups))),
            Table("Prompts", ["suite", "prompts", "tokens", "longest"], list(map(cells, self.suites))),
        ]


def _whole_text(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def _trained_texts(sequences: list[list[Piece]]) -> list[str]:
    return [piece.text for pieces in sequences for piece in pieces if piece.is_trained]


def _heading(example: ShownExample, role: str) -> str:
    parts = [f"{example.group}: {PurePath(example.file).name}, row {example.row}" if example.file else example.group]
    if role:
        parts.append(role)
    if example.truncated:
        parts.append("truncated")
    return ", ".join(parts)


def _sequence_text(heading: str, pieces: list[Piece], trained_colour: str | None) -> Text:
    text = Text.assemble((printable(heading), "bold"), "\n")
    for piece in pieces:
        body = _visible(piece.text)
        if not piece.is_trained:
            text.append(body, "dim")
        elif trained_colour:
            text.append(body.replace("\n", "↵\n"), trained_colour)
        else:
            text.append(f"⟦{body}⟧")
    return text.append("\n")


def _visible(text: str) -> str:
    if len(text) > _MOST_CHARS:
        end = _MOST_CHARS // 2
        text = f"{text[:end]} [… {len(text) - 2 * end:,} more characters …] {text[-end:]}"
    return "\n".join(map(printable, text.split("\n")))
