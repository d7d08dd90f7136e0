"""How far a plan has got: what `sweeps plan` and `sweeps status` show."""

from collections import Counter
from collections.abc import Collection, Container, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from sweeps.core import counted, short_list
from sweeps.report.views.forecast import forecast_lines
from sweeps.report.views.live import live_view
from sweeps.report.wording import printable
from sweeps.results import Results
from sweeps.store import KINDS, Failure, RunRecord, count_kinds
from sweeps.store.live import Live, read_live


@dataclass(frozen=True)
class Progress:
    record: RunRecord
    done: Container[str]
    failures: Mapping[str, Failure] = field(default_factory=dict)
    reasons: Mapping[str, Counter[str]] = field(default_factory=dict)
    """Why units would run."""
    copies: Collection[str] = ()
    """The units that a run will put together from stored replies and verdicts. They count as done."""
    estimate: Mapping[str, Any] | None = None
    """What the work still to do will take. Only a plan has it."""
    live: Live | None = None

    @classmethod
    def of_folder(cls, location: str) -> Self:
        results = Results.open(location)
        damage = {key: condition.damage for key, condition in results.conditions.items() if condition.damage}
        reasons = {damage[unit.key]: Counter([unit.kind]) for unit in results.record.units if unit.key in damage}
        done = results.done.keys() - damage
        return cls(results.record, done, results.failures, reasons, live=read_live(results.run))

    def to_dict(self) -> dict[str, Any]:
        """The progress as JSON. A failed unit counts as still to do."""
        units = {kind: {"done": 0, "todo": 0} for kind in [*KINDS, *(unit.kind for unit in self.record.units)]}
        for unit in self.record.units:
            units[unit.kind]["done" if unit.key in self.done or unit.key in self.copies else "todo"] += 1
        return {
            "units": units,
            "copied": len(self.copies),
            "candidates": [candidate.name for candidate in self.record.candidates],
            "round": self.record.round,
            "choices": self.record.choices,
            "reasons": [{"reason": reason, "units": dict(kinds)} for reason, kinds in self.reasons.items()],
            "failures": [{"unit": failure.name, "message": failure.message} for failure in self.failures.values()],
            "notes": self.record.notes,
        } | ({"estimate": self.estimate} if self.estimate else {"live": self.live and asdict(self.live)})

    def to_terminal(self) -> RenderableType:
        content = self.to_dict()
        names = content["candidates"]
        table = Table("units", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.add_column("done", justify="right")
        table.add_column("to do", justify="right")
        for kind, count in content["units"].items():
            if count["done"] or count["todo"]:
                table.add_row(kind, f"{count['done']:,}", f"{count['todo']:,}")
        title = ", ".join(filter(None, [self.record.experiment, self.record.round]))
        heading = f"{title}: {counted(len(names), 'candidate')} ({short_list(names, 6)})"
        parts: list[RenderableType] = [Text(printable(heading), "bold")]
        parts += [Text(printable(f"{name}: {choice}"), "dim") for name, choice in self.record.choices.items()]
        parts += ["", table, "", *(live_view(self.live) if self.live else [])]
        for reason, kinds in self.reasons.items():
            parts.append(Text(printable(f"{reason}  ({count_kinds(kinds)})")))
        parts += [Text(printable(line)) for line in forecast_lines(self.estimate or {})]
        failures = self.failures.values()
        parts += [Text(printable(f"{failure.name} failed: {failure.message}"), "red") for failure in failures]
        parts += [Text(printable(note)) for note in self.record.notes]
        if self.copies:
            parts.append(
                Text(f"{counted(len(self.copies), 'unit')} will be copied together from stored ones, at no cost.")
            )
        elif not any(count["todo"] for count in content["units"].values()):
            parts.append(Text("Everything is done.", "green"))
        return Group(*parts)
