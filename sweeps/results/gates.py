"""The checkpoints of a results folder, one at a time, and how each fares against each gate."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import pandas as pd

from sweeps.core import Metric, counted, short_list
from sweeps.results.item_columns import more_columns
from sweeps.results.reading import Results
from sweeps.stats import Design, Panel, Question, ScoreTable, resolve_metric
from sweeps.stats.checks.gates import Behaviour, Check, Gate, Outcome, behaviour_of, check, overall
from sweeps.stats.constraints import Bound, Limit
from sweeps.stats.inference.quantities import Quantity
from sweeps.stats.metric_names import stem_of
from sweeps.stats.scores.score_table import MoreColumns
from sweeps.store import CandidateRecord, MetricRecord, RunRecord, Step


@dataclass(frozen=True)
class ScoredCheckpoint:
    """One checkpoint and its rows of the table."""

    candidate: CandidateRecord
    seed: int | None
    step: Step | None
    scores: pd.DataFrame
    is_whole: bool
    """Whether all of the checkpoint's units are done."""

    @property
    def name(self) -> dict[str, str | int | None]:
        return {"candidate": self.candidate.name, "seed": self.seed, "step": self.step}

    @property
    def label(self) -> str:
        """Its name, for people."""
        details = []
        if self.seed is not None:
            details.append(f"seed {self.seed}")
        if self.step is not None:
            details.append(f"step {self.step}")
        return f"{self.candidate.name} ({', '.join(details)})" if details else self.candidate.name

    def rows_by_judge(self, of: MetricRecord, context: str | None) -> dict[str | None, pd.DataFrame]:
        """Each judge's scores of a metric in a context. Scores that were made in no context count in all."""
        scores = self.scores
        rows = scores[(scores["suite"] == of.suite) & (scores["metric"] == _scored_name(scores, of.metric))]
        rows = rows[(rows["context"] == context).fillna(False) | rows["context"].isna()]
        groups = rows.groupby("judge", dropna=False, sort=False)
        return {None if pd.isna(judge) else judge: judged for judge, judged in groups}


def _scored_name(scores: pd.DataFrame, metric: Metric) -> str:
    """The name under which the scores of a metric are kept. Those of a derived one are its stem's."""
    stem = stem_of(metric.name)
    return metric.name if stem == metric.name or scores["metric"].eq(metric.name).any() else stem


def scored_checkpoints(results: Results) -> list[ScoredCheckpoint]:
    """Every checkpoint with its scores. `base` is left out, unless there is nothing else."""
    filled = results.scores.astype({"seed": "Int64"}).fillna({"seed": -1, "step": ""})
    row_places = filled.groupby(["candidate", "seed", "step"]).indices
    lacking = {(slot.candidate, slot.seed, slot.step) for slot in results.unscored}
    candidates = [candidate for candidate in results.record.candidates if candidate.origin != "base"]
    checkpoints = []
    for candidate in candidates or results.record.candidates:
        steps: Sequence[Step | None] = candidate.steps or [None]
        for seed, step in product(candidate.seeds, steps):
            key = (candidate.name, -1 if seed is None else seed, "" if step is None else str(step))
            scores = results.scores.iloc[row_places.get(key, [])]
            is_whole = (candidate.name, seed, step) not in lacking
            checkpoints.append(ScoredCheckpoint(candidate, seed, step, scores, is_whole))
    return checkpoints


def metric_named(record: RunRecord, reference: str) -> MetricRecord:
    known = {(entry.suite, entry.metric.name): entry for entry in record.metrics}
    suite, name = resolve_metric(reference, list(known), "the config")
    return known[str(suite), name]


def mean_of(rows: pd.DataFrame, metric: Metric, columns: MoreColumns | None = None) -> tuple[Quantity | None, int]:
    """The mean of one checkpoint's scores, which has no seed noise, and how many replies were scored."""
    if rows.empty:
        return None, 0
    name = rows["candidate"].iloc[0]
    table = ScoreTable(rows, lambda _, scored, *__: replace(metric, name=scored), more_columns=columns)
    suite = next(iter(table.rows)).suite
    panel = Panel(table, Design([name], metrics=[(suite, metric.name)]), Question())
    of = next((of for of in panel.measurands if of.metric.name == metric.name), None)
    replies = rows.dropna(subset="value").value_counts(["item", "generation"], dropna=False)
    return panel.quantity(of, name) if of else None, len(replies)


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
        if self.outcome != "undecided" or not all(needed):
            return None
        return max(filter(None, needed), default=None)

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
    gates = gates_of(results.record)
    checkpoints = scored_checkpoints(results) if gates else []
    columns = more_columns(results) if gates else {}
    return [_apply(results.record, name, gates[name], one, columns) for name in gates for one in checkpoints]


def passing_steps(gated: Sequence[Gated]) -> set[tuple[str, object]]:
    """The candidates and steps that have a checkpoint that passes every gate."""
    return {(checkpoint.candidate.name, checkpoint.step) for checkpoint in passing(gated)}


def passing(gated: Sequence[Gated]) -> list[ScoredCheckpoint]:
    """The checkpoints that pass every gate."""
    held_back = [row.checkpoint.name for row in gated if row.outcome != "pass"]
    return [row.checkpoint for row in gated if row.gate == gated[0].gate and row.checkpoint.name not in held_back]


def gate_conclusion(gated: Sequence[Gated]) -> str:
    gates = list(dict.fromkeys(row.gate for row in gated))
    passed = [checkpoint.label for checkpoint in passing(gated)]
    checkpoints = counted(len(gated) // len(gates), "checkpoint")
    what = f"the gate {gates[0]}" if len(gates) == 1 else f"all {len(gates)} gates"
    if not passed:
        return f"None of {checkpoints} passes {what}."
    return f"{len(passed):,} of {checkpoints} passed {what}: {short_list(passed, 5)}."


def _apply(record: RunRecord, name: str, gate: Gate, checkpoint: ScoredCheckpoint, columns: MoreColumns) -> Gated:
    def checks(reference: str, context: str | None) -> list[Checked]:
        """One check for each judge, or an undecided one if there are no scores."""
        of = metric_named(record, reference)
        bound = gate.bounds[reference]
        by_judge = checkpoint.rows_by_judge(of, context) or {None: pd.DataFrame()}
        made = []
        for judge, rows in by_judge.items():
            mean, samples = mean_of(rows, of.metric, columns)
            made.append(Checked(of, judge, bound, check(bound.limits(reference), mean, samples, gate.min_samples)))
        return made

    by_metric = {reference: checks(reference, gate.context) for reference in gate.bounds}
    in_gate = by_metric[gate.leading_metric][0]
    in_training = checks(gate.leading_metric, gate.training_context)[0] if gate.training_context else in_gate
    behaviour = behaviour_of(in_gate.limits, in_training.check.mean, in_gate.check.mean)
    training_mean = in_gate.of.metric.show(in_training.check.mean) if gate.training_context else ""
    all_checks = [checked for group in by_metric.values() for checked in group]
    return Gated(name, gate.context, checkpoint, all_checks, behaviour, training_mean)
