"""The checkpoints of a results folder, one at a time, and how each fares against each gate."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from sweeps.core import Metric, counted, short_list
from sweeps.results.reading import Results
from sweeps.stats import Design, Panel, Question, ScoreTable, resolve_metric
from sweeps.stats.checks.gates import Behaviour, Check, Gate, Outcome, behaviour_of, check, overall
from sweeps.stats.constraints import Bound, Limit
from sweeps.stats.inference.quantities import Quantity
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

    def rows(self, of: MetricRecord, context: str | None) -> Iterator[tuple[str | None, pd.DataFrame]]:
        """Each judge's scores of a metric in a context. Scores that were made in no context count in all."""
        scores = self.scores
        rows = scores[(scores["suite"] == of.suite) & (scores["metric"] == of.metric.name)]
        rows = rows[(rows["context"] == context).fillna(False) | rows["context"].isna()]
        for judge, judged in rows.groupby("judge", dropna=False, sort=False):
            yield None if pd.isna(judge) else judge, judged


def scored_checkpoints(results: Results) -> list[ScoredCheckpoint]:
    """Every checkpoint with its scores. `base` is left out, unless there is nothing else."""
    record, found = results.record, []
    filled = results.scores.astype({"seed": "Int64"}).fillna({"seed": -1, "step": ""})
    groups = filled.groupby(["candidate", "seed", "step"])
    rows = {key: results.scores.iloc[places] for key, places in groups.indices.items()}
    lacking = {(slot.candidate, slot.seed, slot.step) for slot in results.unscored}
    for candidate in [candidate for candidate in record.candidates if candidate.origin != "base"] or record.candidates:
        for seed in candidate.seeds:
            for step in (*candidate.steps,) or (None,):
                scores = rows.get((candidate.name, -1 if seed is None else seed, "" if step is None else str(step)))
                is_whole = (candidate.name, seed, step) not in lacking
                scores = results.scores.iloc[:0] if scores is None else scores
                found.append(ScoredCheckpoint(candidate, seed, step, scores, is_whole))
    return found


def metric_named(record: RunRecord, reference: str) -> MetricRecord:
    known = {(entry.suite, entry.metric.name): entry for entry in record.metrics}
    suite, name = resolve_metric(reference, list(known), "the config")
    return known[str(suite), name]


def mean_of(rows: pd.DataFrame, metric: Metric) -> tuple[Quantity | None, int]:
    """The mean of one checkpoint's scores, which has no seed noise, and how many replies were scored."""
    if rows.empty:
        return None, 0
    name = rows["candidate"].iloc[0]
    panel = Panel(ScoreTable(rows, lambda *_: metric), Design([name]), Question())
    replies = rows.dropna(subset="value").value_counts(["item", "generation"], dropna=False)
    return panel.quantity(panel.measurands[0], name), len(replies)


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
    gates, names = (
        list(dict.fromkeys(row.gate for row in gated)),
        [checkpoint_label(checkpoint) for checkpoint in passing(gated)],
    )
    what = f"the gate {gates[0]}" if len(gates) == 1 else f"all {len(gates)} gates"
    if not names:
        return f"None of {counted(len(gated) // len(gates), 'checkpoint')} passes {what}."
    return f"{len(names):,} of {counted(len(gated) // len(gates), 'checkpoint')} passed {what}: {short_list(names, 5)}."


def checkpoint_label(checkpoint: ScoredCheckpoint) -> str:
    details = [f"{name} {value}" for name in ("seed", "step") if (value := getattr(checkpoint, name)) is not None]
    return checkpoint.candidate.name + (f" ({', '.join(details)})" if details else "")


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
