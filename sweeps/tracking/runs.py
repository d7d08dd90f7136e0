"""A sweep as trackers see it: its runs, the scores of each, and its table."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from sweeps.primitives.hashing import short_digest
from sweeps.primitives.secrets import redacted_message
from sweeps.report import Document
from sweeps.report.formats import render
from sweeps.report.wording import WITHOUT_DIRECTION
from sweeps.results import Results, levels_of
from sweeps.results.checkpoints import checkpoint_means
from sweeps.results.frames import training_log
from sweeps.store import CandidateRecord, RunRecord, Slot, Unit
from sweeps.store.layout import PAUSED
from sweeps.tracking.client import Row, Summary, TrackedRun

_MEASURAND = ("suite", "metric", "judge", "step", "context")
_FIGURES = ("mean", "low", "high", "seeds", "items", "missing", "diverged")
_COMPARISON = {"against": "b", "diff": "diff", "diff_low": "low", "diff_high": "high", "verdict": "verdict"}
"""Each column's key in a comparison."""

Owner = tuple[str, int | None]
"""A candidate and a seed."""
Scores = dict[int | None, dict[str, float]]
"""Scores by their checkpoint's step, which is None for a run's end."""


@dataclass(frozen=True)
class StoredRun:
    """What a results folder holds of a tracked run."""

    results: Results
    attempts: dict[str, str] = field(default_factory=dict)
    """The name of the attempt of each unit that has trained it, by the unit's key and in their order."""
    scores: Scores = field(default_factory=dict)

    def log(self) -> list[Row]:
        """Its training steps. The log of a rung begins with those of the rungs before it."""
        content = training_log(self.results, Slot("", key=list(self.attempts)[-1])) or b""
        return [row_of(json.loads(line), number) for number, line in enumerate(content.splitlines(), 1)]


class Runs:
    """The tracked runs of a plan. Candidates that share a training run each have their own, with the same losses."""

    def __init__(self, record: RunRecord, models: Mapping[str, object]) -> None:
        """`models` holds the settings of each candidate's model."""
        self._record = record
        self._units = {unit.key: unit for unit in record.units}
        self._by_key: dict[str, TrackedRun] = {}
        self._of_owner: dict[Owner, TrackedRun] = {}
        self.of_unit: defaultdict[str, list[TrackedRun]] = defaultdict(list)
        for candidate in record.candidates:
            for seed in candidate.seeds:
                self._add_seed(candidate, seed, models.get(candidate.name))
        for slot in record.slots:
            is_stage = slot.kind == "train" and slot.purpose and not slot.rung
            if is_stage and slot.key not in self.of_unit:
                self._add_stage(slot)

    def stored(self, results: Results, prefix: str) -> list[tuple[TrackedRun, StoredRun]]:
        """The runs that have been trained or scored. The names of their scores begin with `prefix`."""
        scores: defaultdict[str, Scores] = defaultdict(lambda: defaultdict(dict))
        for mean in checkpoint_means(results):
            if run := self._of_owner.get((mean.candidate, mean.seed)):
                name = f"{prefix}/{_score_name(vars(mean), self._record)}"
                values = scores[run.key][mean.step if isinstance(mean.step, int) else None]
                if mean.value is not None:
                    values[name] = mean.value
                values[f"{prefix}_missing/{_score_name(vars(mean), self._record)}"] = mean.missing
        stored = []
        for run in self._by_key.values():
            attempts = {key: results.done[key].name for key in run.units if key in results.done}
            if attempts or run.key in scores:
                stored.append((run, StoredRun(results, attempts, scores[run.key])))
        return stored

    def _add_seed(self, candidate: CandidateRecord, seed: int | None, model: object) -> None:
        unit = self._units[candidate.checkpoints[seed or 0]] if candidate.checkpoints else None
        rungs = self._rungs(unit) if unit and unit.kind == "train" else []
        given = [given.key or given.revision for given in candidate.given if given.seed == (seed or 0)]
        key = _key_of(rungs[0]) if rungs else short_digest(given[:1] or model)
        if key in self._by_key:
            key = short_digest([key, candidate.name, seed])
        settings: dict[str, Any] = {"model": candidate.model, **levels_of(candidate.overrides)}
        if rungs:
            settings |= self._record.settings[rungs[0].settings]
        settings["sweep.seed"] = seed
        name = candidate.name if seed is None else f"{candidate.name} seed {seed}"
        if rungs and self._record.round:  # the winner is confirmed on new seeds with the same numbers
            name += " of the search"
        self._of_owner[candidate.name, seed] = self._add(key, name, candidate.name, settings, rungs)

    def _add_stage(self, slot: Slot) -> None:
        unit = self._units[slot.key]
        self._add(_key_of(unit), unit.name, str(slot.purpose), self._record.settings[unit.settings], [unit])

    def _add(self, key: str, name: str, group: str, settings: Mapping[str, Any], units: list[Unit]) -> TrackedRun:
        settings = {**settings, "sweep.experiment": self._record.experiment, "sweep.candidate": group, "rung": None}
        run = self._by_key[key] = TrackedRun(
            key=key,
            name=redacted_message(name),
            group=redacted_message(group),
            kind="train" if units else "evaluate",
            settings=_as_scalars(redacted_message(settings)),
            units=tuple(unit.key for unit in units),
        )
        for unit in units:
            self.of_unit[unit.key].append(run)
        return run

    def _rungs(self, last: Unit) -> list[Unit]:
        before = last.inputs.get(PAUSED)
        return [*self._rungs(self._units[before]), last] if before else [last]


def row_of(logged: Mapping[str, Any], number: int) -> Row:
    """The finite numbers of a logged step. One that names no step has its `number` in the log."""
    values = {name: float(value) for name, value in logged.items() if isinstance(value, Real) and math.isfinite(value)}
    return Row(int(values.pop("step", number)), values)


def summary_of(record: RunRecord, report: Document) -> tuple[TrackedRun, Summary]:
    """The summary run, and its table: a row for each estimate, with its difference from the baseline."""
    data = redacted_message({name: report.data[name] for name in ("estimates", "comparisons", "undirected")})
    baselines = {candidate.name: candidate.baseline for candidate in record.candidates}
    compared = {(pair["a"], pair["b"], *(pair[name] for name in _MEASURAND)): pair for pair in data["comparisons"]}
    rows = []
    values = {}
    for estimate in data["estimates"]:
        candidate = estimate["candidate"]
        pair = compared.get((candidate, baselines.get(candidate), *(estimate[name] for name in _MEASURAND)), {})
        row = {name: estimate[name] for name in ("candidate", *_MEASURAND, *_FIGURES)}
        row |= {name: pair.get(key) for name, key in _COMPARISON.items()}
        if estimate["metric"] in data["undirected"]:
            row["verdict"] = WITHOUT_DIRECTION.get(row["verdict"], row["verdict"])
        if row["step"] is not None:
            row["step"] = str(row["step"])  # a column has one type, and a step may be called `last`
            candidate += f"/step {row['step']}"
        rows.append(row)
        for figure in ("mean", "low", "high"):
            if row[figure] is not None:
                values[f"{_score_name(estimate, record)}/{candidate}/{figure}"] = row[figure]
    tables = [table for table in report.tables if table.topic == "ablation"]
    shown = Document(report.title, {}, tables, report.facts, report.lacking, conclusions=report.conclusions)
    markdown = redacted_message(render(shown, "md"))
    columns = ["candidate", *_MEASURAND, *_FIGURES, *_COMPARISON]
    run = TrackedRun("summary", "summary", "summary", "summary", {"sweep.experiment": record.experiment})
    return run, Summary(columns, [[row[name] for name in columns] for row in rows], markdown, values)


def _score_name(of: Mapping[str, Any], record: RunRecord) -> str:
    """`SUITE.METRIC`, and then any context, and any judge but the first."""
    first_judge = record.judges[0].name if record.judges else None
    name = ".".join(filter(None, [of["suite"], of["metric"]]))
    return "/".join(filter(None, [name, of["context"], of["judge"] != first_judge and of["judge"]]))


def _key_of(training: Unit) -> str:
    return short_digest([training.key, training.code])


def _as_scalars(settings: Mapping[str, Any]) -> dict[str, str | float | bool]:
    given = {name: value for name, value in settings.items() if value is not None}
    return {name: value if isinstance(value, str | int | float) else json.dumps(value) for name, value in given.items()}
