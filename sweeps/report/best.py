"""The best candidate by the sweep's objective, and what measures found about its checkpoints."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sweeps.core import Metric
from sweeps.core.contexts import SURVEY
from sweeps.core.errors import some
from sweeps.report.results import Results
from sweeps.stats import Estimate
from sweeps.stats.comparisons import best_of
from sweeps.stats.frames import parse_composites
from sweeps.stats.goals import Constraint, Goal, Reference
from sweeps.stats.panel import resolve_inputs, resolve_metric
from sweeps.store import CandidateRecord, RunRecord
from sweeps.store.layout import FINDINGS


@dataclass(frozen=True)
class Best:
    candidate: CandidateRecord
    estimate: Estimate
    rivals: list[str]
    """Those that cannot be told from it."""

    def __str__(self) -> str:
        doubt = f", but cannot be told from {some(self.rivals)}" if self.rivals else ""
        return f"{self.candidate.name} has the best mean {self.estimate.of}{doubt}."


def objective_of(record: RunRecord) -> Reference:
    return resolve_metric(record.objective, _metrics(record), "objective") if record.objective else _metrics(record)[0]


def goal_of(record: RunRecord, constraints: Mapping[str, Constraint]) -> Goal:
    declared: dict[Reference, Metric] = {(one.suite, one.metric.name): one.metric for one in record.metrics}
    for name, composite in parse_composites(record.composites).items():
        inputs = resolve_inputs(name, composite, list(declared))
        declared[None, name] = composite.metric(name, {key: declared[pair] for key, pair in inputs.items()})
    bounded = {resolve_metric(name, _metrics(record), "search.constraints"): one for name, one in constraints.items()}
    objective = objective_of(record)
    return Goal(objective, declared[objective], record.judges[0].name if record.judges else None, bounded)


def _metrics(record: RunRecord) -> list[Reference]:
    return [(None, name) for name in record.composites] + [(one.suite, one.metric.name) for one in record.metrics]


def best_candidate(record: RunRecord, estimates: Sequence[Estimate]) -> Best | None:
    """Of those that have a checkpoint of their own. Each checkpoint counts by its worst context."""
    exportable = {candidate.name: candidate for candidate in record.candidates if candidate.origin != "base"}
    objective = objective_of(record)
    scored = [
        one
        for one in estimates
        if (one.of.suite, one.of.metric.name) == objective and not one.of.slice
        if one.candidate in exportable and one.mean is not None
    ]
    scored = [one for one in scored if one.of.context != SURVEY] or scored  # only some checkpoints are surveyed
    if not scored:
        return None
    sign = 1 if scored[0].of.metric.better == "higher" else -1
    worst: dict[object, Estimate] = {}
    for one in sorted(scored, key=lambda one: sign * (one.mean or 0)):
        worst.setdefault((one.candidate, one.of.step, one.of.judge), one)
    best = best_of([one for one in scored if worst[one.candidate, one.of.step, one.of.judge] is one])
    rivals = [one.candidate for one in scored if one.of == best.of and one.near_best and one is not best]
    return Best(exportable[best.candidate], best, rivals)


def findings_of(results: Results, candidate: str, seed: int, step: object) -> dict[str, dict[str, Any]]:
    """By the name of the measure."""
    found = {}
    for slot in results.record.slots:
        manifest = (
            results.manifests.get(slot.key) if slot.suite and (slot.candidate, slot.step) == (candidate, step) else None
        )
        if manifest and FINDINGS in manifest.files and slot.seed in (seed, None):
            by_checkpoint = json.loads(results.done[slot.key].read(results.run.folder, manifest, FINDINGS))
            if own := by_checkpoint.get(str(seed if slot.seed is None else 0)):
                found[str(slot.suite)] = own
    return found
