"""The part of a report that contexts and gates add."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sweeps.contexts import Contexts
from sweeps.core import counted
from sweeps.report.document import Section, Table
from sweeps.report.sections.cues import checkpoint_columns, cue_tables, cue_warnings
from sweeps.report.sections.metric_tables import WORDS, difference_columns
from sweeps.report.wording import mean_with_interval
from sweeps.results import Results
from sweeps.results.cues import find_cues
from sweeps.results.gates import Checked, Gated, gate_conclusion, scored_checkpoints
from sweeps.stats import Panel
from sweeps.stats.analysis.comparisons import Gap, context_gaps
from sweeps.store import RunRecord

_MOST_GAP_ROWS = 24


def gates_section(results: Results, panel: Panel | None, gated: Sequence[Gated]) -> Section:
    """The gaps between contexts, which need a panel, the cues, and each checkpoint against each gate."""
    record = results.record
    cues = []
    gaps = []
    if record.contexts:
        contexts = Contexts.model_validate(record.contexts)
        cues = find_cues(record, contexts, scored_checkpoints(results))
        gaps = context_gaps(panel, contexts.pairs) if panel else []
    return Section(
        tables=[*_brief_gap_tables(gaps, record), *cue_tables(cues), *_gate_tables(gated)],
        warnings=list(cue_warnings(record, cues)),
        data={
            "gates": [row.to_dict() for row in gated],
            "cues": [of_checkpoint.to_dict() for of_checkpoint in cues],
            "context_gaps": [gap.to_dict() for gap in gaps],
        },
        conclusions=[gate_conclusion(gated)] if gated else [],
        is_headline=True,
    )


def _brief_gap_tables(gaps: Sequence[Gap], record: RunRecord) -> list[Table]:
    """Of many gaps, only those of the first metric at each candidate's last step are in sight."""
    tables = list(_gap_tables(gaps))
    if len(gaps) <= _MOST_GAP_ROWS:
        return tables
    last_steps = {candidate.name: candidate.steps[-1] for candidate in record.candidates if candidate.steps}
    at_last_step = [gap for gap in gaps if gap.of.step == last_steps.get(gap.candidate)]
    brief = next(_gap_tables(at_last_step), tables[0])
    if last_steps:
        brief = replace(brief, title=f"{brief.title}, at the last step")
    return [brief, *(table.as_detail() for table in tables if table.rows != brief.rows)]


def _gap_tables(gaps: Sequence[Gap]) -> Iterator[Table]:
    by_metric = defaultdict(list)
    for gap in gaps:
        by_metric[replace(gap.of, step=None, context=None)].append(gap)
    for of, rows in by_metric.items():
        columns = [
            ("context", [str(gap.of.context) for gap in rows]),
            ("against", [gap.against for gap in rows]),
            ("candidate", [gap.candidate for gap in rows]),
            ("step", [str(gap.of.step or "") for gap in rows]),
            *difference_columns(rows, "gap"),
        ]
        yield Table.of(f"{of}: gaps between contexts", columns, WORDS)


def _gate_tables(gated: Sequence[Gated]) -> Iterator[Table]:
    for gate in dict.fromkeys(row.gate for row in gated):
        rows = [row for row in gated if row.gate == gate]
        columns = checkpoint_columns([row.checkpoint for row in rows])
        columns.append(("in training", [row.in_training for row in rows]))
        means = [_means_by_heading(row) for row in rows]
        for heading in dict.fromkeys(heading for of_row in means for heading in of_row):
            columns.append((heading, [of_row.get(heading, "") for of_row in means]))
        columns.append(("behaviour", [row.behaviour.replace("_", " ") for row in rows]))
        columns.append(("outcome", [_outcome(row) for row in rows]))
        title = f"Gate {gate}, in the context {rows[0].context}" if rows[0].context else f"Gate {gate}"
        yield Table.of(title, columns, {"candidate", "behaviour", "outcome"}).about("gate")


def _means_by_heading(row: Gated) -> dict[str, str]:
    means = {}
    for checked in row.checks:
        check = checked.check
        means[_heading(checked, row.checks)] = mean_with_interval(checked.of.metric, check.mean, check.low, check.high)
    return means


def _heading(checked: Checked, others: Sequence[Checked]) -> str:
    namesakes = [other for other in others if other.of.metric.name == checked.of.metric.name]
    suite = f" on {checked.of.suite}" if any(other.of != checked.of for other in namesakes) else ""
    judge = f" by {checked.judge}" if any(other.judge != checked.judge for other in namesakes) else ""
    return f"{checked.of.metric.name}{suite}{judge} {checked.shown_limits}"


def _outcome(row: Gated) -> str:
    if row.outcome == "fail":
        failed = dict.fromkeys(checked.of.metric.name for checked in row.checks if checked.check.outcome == "fail")
        return f"fails {', '.join(failed)}"
    if row.outcome == "pass":
        return "pass"
    if not row.checkpoint.is_whole:
        return "undecided: incomplete"
    if any(checked.check.mean is not None and checked.check.low is None for checked in row.checks):
        return "undecided: no interval"
    return f"undecided: {counted(row.more_samples, 'more sample')}" if row.more_samples else "undecided"
