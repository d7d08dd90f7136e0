"""What a command prints, before it has a format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from sweeps.stats import Analysis, Design, Estimate, Measurand

if TYPE_CHECKING:
    from sweeps.results import Results
    from sweeps.results.gates import Gated
    from sweeps.results.samples import Sample


Topic = Literal["summary", "results", "pairs", "gate", "background", "cost"]


_TONES = dict.fromkeys(("better", "no worse", "equivalent", "reproduced", "pass"), "good") | dict.fromkeys(
    ("worse", "not reproduced"), "bad"
)


@dataclass(frozen=True)
class NextStep:
    why: str
    command: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    words: frozenset[int] = frozenset({0})
    """The columns that hold text. The others hold numbers of our own making."""
    caption: str = ""
    is_detail: bool = False
    """Whether a terminal shows the table only with --full."""
    topic: Topic = "results"
    naming_columns: int = 0
    """The number of leading columns that say what a row is. With 0, the table is never split."""
    best_first: tuple[int, ...] = ()
    """The places of the rows, in the order in which they matter."""

    @classmethod
    def of(cls, title: str, columns: list[tuple[str, list[str]]], words: set[str], caption: str = "") -> "Table":
        """A table of these columns, less the empty ones. `words` names the columns that hold text."""
        kept = [(name, cells) for name, cells in columns if any(cells)]
        rows = [list(row) for row in zip(*(cells for _, cells in kept), strict=True)]
        places = frozenset(index for index, (name, _) in enumerate(kept) if name in words)
        return cls(title, [name for name, _ in kept], rows, places, caption)

    def top(self, count: int) -> "Table":
        """The rows that matter most, if the table says which they are and has many more."""
        if len(self.best_first) <= count + 4:
            return self
        rows = [self.rows[place] for place in self.best_first[:count]]
        return replace(
            self, title=f"{self.title}: the top {count} rows of {len(self.rows):,}", rows=rows, best_first=()
        )

    def within(self, width: int) -> list["Table"]:
        """The table in parts of at most `width` characters, each of which repeats the naming columns."""
        if not (names := list(range(self.naming_columns))):
            return [self]
        widths = [max(map(len, column)) + 2 for column in zip(self.header, *self.rows, strict=True)]
        parts = [list(names)]
        for place in range(len(names), len(widths)):
            marks = [place + 1] if self.header[place + 1 : place + 2] == [""] else []  # they stay with their column
            if (
                self.header[place]
                and parts[-1] != names
                and sum(widths[n] for n in (*parts[-1], place, *marks)) > width
            ):
                parts.append(list(names))
            parts[-1].append(place)
        return [
            replace(
                self,
                title=self.title + (", continued" if part is not parts[0] else ""),
                header=[self.header[n] for n in part],
                rows=[[row[n] for n in part] for row in self.rows],
                words=frozenset(place for place, n in enumerate(part) if n in self.words),
                caption=self.caption if part is parts[-1] else "",
            )
            for part in parts
        ]

    def tone_of(self, place: int, cell: str) -> str:
        """The colour of a cell in this column: `good`, `bad` or nothing."""
        if not self.header[place] and cell.startswith(("▲", "▼")) and self.header[place - 1].endswith(("↑", "↓")):
            return "good" if (cell[0] == "▲") == self.header[place - 1].endswith("↑") else "bad"
        return _TONES.get(cell.partition(" (")[0], "") if self.header[place] in ("verdict", "outcome") else ""

    def as_detail(self) -> "Table":
        return replace(self, is_detail=True)

    def about(self, topic: Topic) -> "Table":
        return replace(self, topic=topic)


@dataclass(frozen=True)
class Subject:
    """What charts are drawn from."""

    estimates: Sequence[Estimate]
    design: Design
    objective: Measurand | None
    results: "Results | None" = None
    gated: Sequence["Gated"] = ()
    analysis: Analysis | None = None


@dataclass(frozen=True)
class Document:
    title: str
    data: dict[str, Any]
    """The same content for programs."""
    tables: list[Table]
    facts: dict[str, str] = field(default_factory=dict)
    lacking: list[str] = field(default_factory=list)
    """What the tables lack."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conclusions: list[str] = field(default_factory=list)
    """The conclusions in sentences, the main one first."""
    next_steps: list[NextStep] = field(default_factory=list)
    """What would settle what the conclusions leave open."""
    subject: Subject | None = None
    command: str = ""
    """The command that gives the same results again."""
    made_with: str = ""
    samples: Sequence["Sample"] = ()
    """Replies to show. Only the HTML page shows them."""
    is_large: bool = False
    """Whether it has so many candidates that only its summary is in sight, which in a terminal is one screen."""
    partial: str = ""
    """For the page of a run that is under way: how far it has got."""
