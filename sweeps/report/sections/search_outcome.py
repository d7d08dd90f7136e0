"""How a search chose its winner, and whether the confirmation bears it out."""

from dataclasses import asdict

from sweeps.report.document import Section, Table
from sweeps.results import goal_of
from sweeps.stats import Choice, Panel
from sweeps.store import RunRecord, Selection

_CAPTION = "On the dev items. The best of many noisy values flatters its candidate, so do not quote these."
_MOST_SHOWN = 30


def search_section(record: RunRecord, panel: Panel | None, choice: Choice | None) -> Section:
    if record.round:
        return Section(lacking=[f"The search has not ended. These are dev items, and one round: {record.round}."])
    selection = record.selection
    if not selection:
        return Section()
    conclusions = _on_confirmation(record, selection.winner, panel) if selection.winner and panel else []
    if selection.summary:
        conclusions.append(selection.summary)
    return Section(
        tables=_tables(selection),
        warnings=_on_limits(str(selection.winner), choice),
        data={"selection": asdict(selection) | {"objective": selection.objective.name}},
        lacking=selection.lacking,
        conclusions=conclusions,
        is_headline=True,
    )


def _on_confirmation(record: RunRecord, winner: str, panel: Panel) -> list[str]:
    goal = goal_of(record)
    value = goal.value(panel, winner)
    if not value:
        return []
    renewed = []
    if any(candidate.name == winner and candidate.origin == "trained" for candidate in record.candidates):
        renewed.append("fresh seeds")
    if any(len(mean.anova.clusters.codes) > 1 for mean in value.up):
        renewed.append("held-out items")
    basis = " and ".join(renewed) or "a new measurement"
    shown = f"{goal.metric.show(value.value)} {goal.metric.show_interval(*value.interval)}"
    return [f"{winner} was chosen, and on {basis} its {goal.metric.name} is {shown}."]


def _on_limits(winner: str, choice: Choice | None) -> list[str]:
    if not (choice and choice.constraints) or choice.within.get(winner, "shown") == "shown":
        return []
    limits = " and ".join(choice.constraints)
    verdict = f"meets {limits} by its mean, but is not shown to" if choice.best_guess else f"misses {limits}"
    return [f"When confirmed, {winner} {verdict}."]


def _tables(selection: Selection) -> list[Table]:
    if len(selection.contenders) <= _MOST_SHOWN:
        return [_table("How the winner was chosen", selection)]
    best = _table("How the winner was chosen: the best", selection, _MOST_SHOWN)
    return [best, _table("All that were tried", selection).as_detail()]


def _table(title: str, selection: Selection, most_rows: int | None = None) -> Table:
    rows = selection.contenders[:most_rows]
    metric = selection.objective
    has_stopped_early = any(row.trained_share < 1 for row in rows)
    columns = [
        ("candidate", [row.name for row in rows]),
        (metric.name, [metric.show(row.value) for row in rows]),
        ("seeds", [str(row.seeds or "") for row in rows]),
        ("trained", [f"{row.trained_share:.0%}" if has_stopped_early else "" for row in rows]),
        ("outcome", [row.outcome for row in rows]),
    ]
    return Table.of(title, columns, {"candidate", "outcome"}, _CAPTION)
