"""What a command prints, before it has a format: a document, its sections and their tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from sweeps.stats import Analysis, Design, Question

if TYPE_CHECKING:
    from sweeps.results import Results
    from sweeps.results.gates import Gated
    from sweeps.results.samples import Sample


Topic = Literal["ablation", "summary", "results", "pairs", "gate", "background", "cost"]


Column = tuple[str, list[str]]
"""A heading, and the cells below it."""

VERSUS = "vs"

_TONES = {
    "better": "good",
    "no worse": "good",
    "equivalent": "good",
    "reproduced": "good",
    "pass": "good",
    "chosen": "good",
    "worse": "bad",
    "not reproduced": "bad",
}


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
    def of(cls, title: str, columns: list[Column], words: set[str], caption: str = "") -> "Table":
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
        title = f"{self.title}: the top {count} rows of {len(self.rows):,}"
        return replace(self, title=title, rows=rows, best_first=())

    def within(self, width: int) -> list["Table"]:
        """The table in parts of at most `width` characters, each of which repeats the naming columns."""
        if not self.naming_columns:
            return [self]
        parts = self._columns_within(width)
        tables = []
        for part in parts:
            table = replace(
                self,
                title=self.title if part is parts[0] else f"{self.title}, continued",
                header=[self.header[column] for column in part],
                rows=[[row[column] for column in part] for row in self.rows],
                words=frozenset(place for place, column in enumerate(part) if column in self.words),
                caption=self.caption if part is parts[-1] else "",
            )
            tables.append(table)
        return tables

    def _columns_within(self, width: int) -> list[list[int]]:
        """The columns of each part. A mean keeps its difference and its verdict beside it."""
        naming = list(range(self.naming_columns))
        widths = [max(map(len, cells)) + 2 for cells in zip(self.header, *self.rows, strict=True)]
        groups: list[list[int]] = []
        for column in range(self.naming_columns, len(widths)):
            if not (groups and self.qualifies(column)):
                groups.append([])
            groups[-1].append(column)
        parts = [list(naming)]
        for group in groups:
            if parts[-1] != naming and sum(widths[column] for column in parts[-1] + group) > width:
                parts.append(list(naming))
            parts[-1] += group
        return parts

    def qualifies(self, column: int) -> bool:
        """Whether a column is about the one before it: a difference, or the verdict, which has no heading."""
        return not self.header[column] or self.header[column].startswith(f"{VERSUS} ")

    def tone_of(self, place: int, cell: str) -> str:
        """The colour of a cell in this column: `good`, `bad` or nothing."""
        is_verdict = self.header[place] in ("verdict", "outcome", "choice", "")
        return _TONES.get(cell.partition(" (")[0], "") if is_verdict else ""

    def as_detail(self) -> "Table":
        return replace(self, is_detail=True)

    def about(self, topic: Topic) -> "Table":
        return replace(self, topic=topic)


@dataclass(frozen=True)
class Section:
    """What a report says on one subject. Each field is added to the document's field of the same name."""

    tables: Sequence[Table] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    data: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    lacking: Sequence[str] = ()
    conclusions: Sequence[str] = ()
    findings: Sequence[str] = ()
    next_steps: Sequence[NextStep] = ()
    is_headline: bool = False
    """Whether its conclusions come before all others."""


@dataclass(frozen=True)
class Subject:
    """What charts are drawn from."""

    analysis: Analysis
    design: Design
    question: Question
    results: "Results | None" = None
    gated: Sequence["Gated"] = ()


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
    """The decision in sentences, the main one first."""
    findings: list[str] = field(default_factory=list)
    """What else follows from the scores. The page folds these away."""
    methods: str = ""
    """A paragraph on how the numbers were made, for a paper."""
    sample_sizes: str = ""
    """The seeds, items and passes behind a mean, as a sentence for a caption."""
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
    is_detailed: bool = False
    """Whether slices, pairs or the like were asked for, so that their tables are in sight in every format."""
    partial: str = ""
    """For the page of a run that is under way: how far it has got."""

    @property
    def main_tables(self) -> list[Table]:
        """The tables that a page opens with, and that go into a paper: those of gates, and the ablation table."""
        topics = {"gate", "ablation"}
        if self.is_detailed or not any(table.topic == "ablation" for table in self.tables):
            topics |= {"summary", "results", "pairs"}
        tables = [table for table in self.tables if not table.is_detail and table.topic in topics]
        return sorted(tables, key=lambda table: table.topic != "gate")

    def with_sections(self, sections: Iterable[Section]) -> "Document":
        document = self
        headlines: list[str] = []
        conclusions = list(self.conclusions)
        for section in sections:
            document = replace(
                document,
                tables=[*document.tables, *section.tables],
                warnings=[*document.warnings, *section.warnings],
                notes=[*document.notes, *section.notes],
                data=document.data | section.data,
                facts=document.facts | section.facts,
                lacking=[*document.lacking, *section.lacking],
                findings=[*document.findings, *section.findings],
                next_steps=[*document.next_steps, *section.next_steps],
            )
            if section.is_headline:
                headlines += section.conclusions
            else:
                conclusions += section.conclusions
        return replace(document, conclusions=headlines + conclusions)
