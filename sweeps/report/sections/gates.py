"""The part of a report that contexts and gates add."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from sweeps.contexts import Contexts
from sweeps.core import counted
from sweeps.report.document import Table
from sweeps.report.sections.cues import checkpoint_columns, cue_tables, cue_warnings
from sweeps.report.sections.metric_tables import gap_tables
from sweeps.results import Results
from sweeps.results.cues import find_cues
from sweeps.results.gates import Checked, Gated, gate_conclusion, scored_checkpoints
from sweeps.stats import Panel
from sweeps.stats.analysis.comparisons import context_gaps

_MOST_GAP_ROWS = 24


@dataclass(frozen=True)
class ContextViews:
    gated: list[Gated]
    data: dict[str, Any]
    tables: list[Table]
    warnings: list[str]
    conclusions: list[str]

    @classmethod
    def of(cls, results: Results, panel: Panel | None, gated: list[Gated]) -> Self:
        """The views of a results folder. Without a panel, there are no gaps between contexts."""
        record = results.record
        contexts = Contexts.model_validate(record.contexts) if record.contexts else None
        checkpoints = scored_checkpoints(results) if contexts else []
        cues = find_cues(record, contexts, checkpoints) if contexts else []
        gaps = context_gaps(panel, contexts.pairs) if contexts and panel else []
        data = {
            "gates": [row.to_dict() for row in gated],
            "cues": [found.to_dict() for found in cues],
            "context_gaps": [gap.to_dict() for gap in gaps],
        }
        tables = list(gap_tables(gaps))
        if len(gaps) > _MOST_GAP_ROWS:
            last = {candidate.name: candidate.steps[-1] for candidate in record.candidates if candidate.steps}
            brief = next(gap_tables([gap for gap in gaps if gap.of.step == last.get(gap.candidate)]), tables[0])
            tables = [replace(brief, title=brief.title + (", at the last step" if last else ""))] + [
                table.as_detail() for table in tables if table.rows != brief.rows
            ]
        tables += [*cue_tables(cues), *gate_tables(gated)]
        return cls(gated, data, tables, list(cue_warnings(record, cues)), [gate_conclusion(gated)] if gated else [])


def gate_tables(gated: Sequence[Gated]) -> list[Table]:
    tables = []
    for gate in dict.fromkeys(row.gate for row in gated):
        rows = [row for row in gated if row.gate == gate]
        cells = [{_heading(checked, row.checks): _cell(checked) for checked in row.checks} for row in rows]
        columns = checkpoint_columns([row.checkpoint for row in rows])
        columns += [("in training", [row.in_training for row in rows])]
        headings = dict.fromkeys(heading for row_cells in cells for heading in row_cells)
        columns += [(heading, [row_cells.get(heading, "") for row_cells in cells]) for heading in headings]
        columns += [("behaviour", [row.behaviour.replace("_", " ") for row in rows])]
        columns += [("outcome", [_outcome(row) for row in rows])]
        title = f"Gate {gate}" + (f", in the context {rows[0].context}" if rows[0].context else "")
        tables.append(Table.of(title, columns, {"candidate", "behaviour", "outcome"}).about("gate"))
    return tables


def _heading(checked: Checked, others: Sequence[Checked]) -> str:
    namesakes = [other for other in others if other.of.metric.name == checked.of.metric.name]
    suite = f" on {checked.of.suite}" if any(other.of != checked.of for other in namesakes) else ""
    judge = f" by {checked.judge}" if any(other.judge != checked.judge for other in namesakes) else ""
    return f"{checked.of.metric.name}{suite}{judge} {checked.shown_limits}"


def _cell(checked: Checked) -> str:
    metric, found = checked.of.metric, checked.check
    interval = f" {metric.show_interval(found.low, found.high)}" if found.low is not None else ""
    return metric.show(found.mean) + interval


def _outcome(row: Gated) -> str:
    if row.outcome == "fail":
        return "fails " + ", ".join(dict.fromkeys(c.of.metric.name for c in row.checks if c.check.outcome == "fail"))
    if row.outcome == "pass":
        return "pass"
    if not row.checkpoint.is_whole:
        return "undecided: incomplete"
    if any(checked.check.mean is not None and checked.check.low is None for checked in row.checks):
        return "undecided: no interval"
    return f"undecided: {counted(row.more_samples, 'more sample')}" if row.more_samples else "undecided"
