"""What a command prints, before it has a format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sweeps.report.sections.next_steps import NextStep
from sweeps.report.table import Table
from sweeps.stats import Analysis, Design, Estimate, Measurand

if TYPE_CHECKING:
    from sweeps.results import Results
    from sweeps.results.gates import Gated
    from sweeps.results.samples import Sample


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
