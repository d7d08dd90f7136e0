"""Each checkpoint against each gate."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sweeps.core import counted, short_list
from sweeps.report.gates.checkpoints import ScoredCheckpoint, mean_of, metric_named, scored_checkpoints
from sweeps.report.table import Table
from sweeps.results import Results
from sweeps.stats.checks.gates import Behaviour, Check, Gate, Outcome, behaviour_of, check, overall
from sweeps.stats.constraints import Bound, Limit
from sweeps.store import MetricRecord, RunRecord


@dataclass(frozen=True)
class Checked:
    of: MetricRecord
    judge: str | None
    bound: Bound
    check: Check

    @property
    def limits(self) -> list[Limit]:
        return self.bound.limits(self.of.metric.name)

    @property
    def shown_limits(self) -> str:
        return ", ".join(limit.show(self.of.metric) for limit in self.limits)

    def to_dict(self) -> dict[str, Any]:
        names = {"metric": self.of.metric.name, "suite": self.of.suite, "judge": self.judge}
        return names | self.bound.to_config() | asdict(self.check)


@dataclass(frozen=True)
class Gated:
    gate: str
    context: str | None
    checkpoint: ScoredCheckpoint
    checks: list[Checked]
    behaviour: Behaviour
    in_training: str
    """The behaviour's mean in the training context, for people."""

    @property
    def outcome(self) -> Outcome:
        outcome = overall([checked.check.outcome for checked in self.checks])
        return outcome if self.checkpoint.is_whole else "undecided"

    @property
    def more_samples(self) -> int | None:
        """The number of samples that would decide every undecided bound."""
        needed = [checked.check.more_samples for checked in self.checks if checked.check.outcome == "undecided"]
        return max(filter(None, needed)) if self.outcome == "undecided" and needed and all(needed) else None

    def to_dict(self) -> dict[str, Any]:
        return self.checkpoint.name | {
            "passed": self.outcome == "pass",
            "behaviour": self.behaviour,
            "gate": self.gate,
            "context": self.context,
            "outcome": self.outcome,
            "more_samples": self.more_samples,
            "checks": [checked.to_dict() for checked in self.checks],
        }


def gates_of(record: RunRecord) -> dict[str, Gate]:
    return {name: Gate.model_validate(config) for name, config in record.gates.items()}


def gated_checkpoints(results: Results) -> list[Gated]:
    return apply_gates(results.record, scored_checkpoints(results)) if results.record.gates else []


def passing_steps(gated: Sequence[Gated]) -> set[tuple[str, object]]:
    """The candidates and steps that have a checkpoint that passes every gate."""
    return {(checkpoint.candidate.name, checkpoint.step) for checkpoint in passing(gated)}


def apply_gates(record: RunRecord, checkpoints: Sequence[ScoredCheckpoint]) -> list[Gated]:
    gates = gates_of(record).items()
    return [_apply(record, name, gate, checkpoint) for name, gate in gates for checkpoint in checkpoints]


def passing(gated: Sequence[Gated]) -> list[ScoredCheckpoint]:
    """The checkpoints that pass every gate."""
    held_back = [row.checkpoint.name for row in gated if row.outcome != "pass"]
    return [row.checkpoint for row in gated if row.gate == gated[0].gate and row.checkpoint.name not in held_back]


def gate_conclusion(gated: Sequence[Gated]) -> str:
    gates, names = list(dict.fromkeys(row.gate for row in gated)), [label(checkpoint) for checkpoint in passing(gated)]
    what = f"the gate {gates[0]}" if len(gates) == 1 else f"all {len(gates)} gates"
    if not names:
        return f"None of {counted(len(gated) // len(gates), 'checkpoint')} passes {what}."
    return f"{len(names):,} of {counted(len(gated) // len(gates), 'checkpoint')} passed {what}: {short_list(names, 5)}."


def label(checkpoint: ScoredCheckpoint) -> str:
    details = [f"{name} {value}" for name in ("seed", "step") if (value := getattr(checkpoint, name)) is not None]
    return checkpoint.candidate.name + (f" ({', '.join(details)})" if details else "")


def checkpoint_columns(checkpoints: Sequence[ScoredCheckpoint]) -> list[tuple[str, list[str]]]:
    """The columns that name checkpoints. Seeds are named only where there are several."""
    several = any(checkpoint.seed for checkpoint in checkpoints)
    return [
        ("candidate", [checkpoint.candidate.name for checkpoint in checkpoints]),
        (
            "seed",
            [str(checkpoint.seed) if several and checkpoint.seed is not None else "" for checkpoint in checkpoints],
        ),
        ("step", ["" if checkpoint.step is None else str(checkpoint.step) for checkpoint in checkpoints]),
    ]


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


def _apply(record: RunRecord, name: str, gate: Gate, checkpoint: ScoredCheckpoint) -> Gated:
    def checks(reference: str, context: str | None) -> list[Checked]:
        of, bound = metric_named(record, reference), gate.bounds[reference]
        means = {judge: mean_of(rows, of.metric) for judge, rows in checkpoint.rows(of, context)} or {None: (None, 0)}
        limits = bound.limits(reference)
        return [Checked(of, judge, bound, check(limits, *mean, gate.min_samples)) for judge, mean in means.items()]

    in_gate = {reference: checks(reference, gate.context) for reference in gate.bounds}
    here = in_gate[gate.leading_metric][0]
    there = checks(gate.leading_metric, gate.training_context)[0] if gate.training_context else here
    behaviour = behaviour_of(here.limits, there.check.mean, here.check.mean)
    in_training = here.of.metric.show(there.check.mean) if gate.training_context else ""
    all_checks = [checked for group in in_gate.values() for checked in group]
    return Gated(name, gate.context, checkpoint, all_checks, behaviour, in_training)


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
