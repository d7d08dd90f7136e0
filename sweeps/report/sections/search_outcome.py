"""How a search chose its winner, and whether the confirmation bears it out."""

from dataclasses import asdict, dataclass, field
from itertools import compress
from typing import Any, Self

from sweeps.report.document import Table
from sweeps.results import goal_of
from sweeps.stats import Choice, Panel
from sweeps.store import RunRecord, Selection

_CAPTION = "On the dev items. The best of many noisy values flatters its candidate, so do not quote these."
_MOST_SHOWN = 30


@dataclass(frozen=True)
class SelectionView:
    data: dict[str, Any] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    conclusions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, record: RunRecord, panel: Panel | None, choice: Choice | None) -> Self:
        if record.round:
            return cls(lacking=[f"The search has not ended. These are dev items, and one round: {record.round}."])
        if not (selection := record.selection):
            return cls()
        data = {"selection": asdict(selection) | {"objective": selection.objective.name}}
        conclusions, warnings = [selection.summary], []
        goal = goal_of(record)
        if selection.winner and panel and (value := goal.value(panel, selection.winner)):
            trained = next(entry.origin == "trained" for entry in record.candidates if entry.name == selection.winner)
            has_items = any(len(mean.spread.clusters.codes) > 1 for mean in value.up)
            renewed = compress(["fresh seeds", "held-out items"], [trained, has_items])
            fresh = " and ".join(renewed) or "a new measurement"
            shown = f"{goal.metric.show(value.value)} {goal.metric.show_interval(*value.interval)}"
            conclusions.insert(0, f"{selection.winner} was chosen, and on {fresh} its {goal.metric.name} is {shown}.")
        if choice and choice.constraints and choice.within.get(str(selection.winner), "shown") != "shown":
            limits = " and ".join(choice.constraints)
            verdict = f"meets {limits} by its mean, but is not shown to" if choice.best_guess else f"misses {limits}"
            warnings.append(f"When confirmed, {selection.winner} {verdict}.")
        return cls(data, _tables(selection), list(filter(None, conclusions)), warnings, selection.lacking)


def _tables(selection: Selection) -> list[Table]:
    def table(title: str, count: int | None) -> Table:
        shown, metric = selection.contenders[:count], selection.objective
        is_cut = any(row.trained_share < 1 for row in shown)
        columns = [
            ("candidate", [row.name for row in shown]),
            (metric.name, [metric.show(row.value) for row in shown]),
            ("seeds", [str(row.seeds or "") for row in shown]),
            ("trained", [f"{row.trained_share:.0%}" if is_cut else "" for row in shown]),
            ("outcome", [row.outcome for row in shown]),
        ]
        return Table.of(title, columns, {"candidate", "outcome"}, _CAPTION)

    if len(selection.contenders) <= _MOST_SHOWN:
        return [table("How the winner was chosen", None)]
    return [table("How the winner was chosen: the best", _MOST_SHOWN), table("All that were tried", None).as_detail()]
