"""What a results folder still lacks of a plan: units that are absent, damaged, or asked for again."""

from collections import defaultdict
from dataclasses import dataclass

from sweeps.config import Sweep
from sweeps.core import InputError, InteractiveSuite, Judge, short_list, suggest
from sweeps.jobs.generate import Generate
from sweeps.jobs.judge import Grade
from sweeps.jobs.outputs import reply_of
from sweeps.jobs.reuse import stored_rows
from sweeps.planning.units.candidates import Plan
from sweeps.planning.work.copying import Copying
from sweeps.store import Attempt, Folder, History, Ledger, RunRecord, Unit
from sweeps.store.integrity import Condition, inspect
from sweeps.store.layout import HEALTH, REPLIES

_SCORED_AS_WHOLE = "an earlier release scored cut-off replies as if they were whole"
_JUDGED_UNREAD = "an earlier release gave verdicts on replies that the judge cannot read"


@dataclass(frozen=True)
class Work:
    ledger: Ledger
    todo: list[Unit]
    copies: set[str]
    """The units of `todo` that are only put together from stored replies and verdicts, at no cost."""
    redone: dict[str, str]
    """Why each unit that the folder has is to be computed again."""
    damage: list[str]
    served_by: dict[str, set[str]]
    """What servers called each hosted model when they gave the stored units."""


class WorkFinder:
    """Finds the work of one invocation, as often as it is asked. It writes nothing."""

    def __init__(self, sweep: Sweep, folder: Folder, history: History) -> None:
        self._sweep, self._folder = sweep, folder
        self._unread_records = history.records()
        self._copying = Copying(folder, retries_missing=sweep.retry_missing)
        self._conditions: dict[Attempt, Condition] = {}
        self._first_seen: dict[str, Attempt | None] = {}

    def find(self, plan: Plan) -> Work:
        units, ledger = plan.record.units, Ledger(self._folder, plan.record.units)
        conditions = dict(zip(ledger.done, self._inspect(ledger, list(ledger.done.values())), strict=True))
        redone = {key: condition.damage for key, condition in conditions.items() if condition.damage}
        damage, wanted_back = list(redone.values()), self._checkpoints_asked_for(plan.record)
        for unit in units:
            is_from_earlier_run = self._first_seen.setdefault(unit.key, ledger.done.get(unit.key)) is not None
            if is_from_earlier_run and ledger.done.get(unit.key) == self._first_seen[unit.key]:
                condition = conditions[unit.key]
                if self._sweep.retry_missing and condition.has_missing_values and unit.kind in ("generate", "judge"):
                    redone[unit.key] = "missing values are asked for again"
                if not condition.minds_cut_offs and self._scored_cut_off_replies(plan, ledger, unit):
                    redone[unit.key] = _SCORED_AS_WHOLE
                if not condition.minds_cut_offs and self._judged_unreadable_replies(plan, ledger, unit):
                    redone[unit.key] = _JUDGED_UNREAD
                if condition.edited:
                    redone[unit.key] = f"{short_list(condition.edited)} changed while it was computed"
                if unit.key in wanted_back and condition.is_freed:
                    redone[unit.key] = "its deleted checkpoint is asked for again"
        for key in redone:
            ledger.redo(key)

        whole = self._assign_copies(plan, ledger)
        while needed := _freed_inputs(plan, ledger, conditions):
            for key in needed:
                redone[key] = "its checkpoint was deleted, and is needed again"
                ledger.redo(key)
            whole = self._assign_copies(plan, ledger)  # new weights may give other replies
        todo = [unit for unit in units if unit.key not in ledger.done]
        copies = {unit.key for unit in todo if unit.key in whole and not ledger.was_attempted(unit)}
        copies |= {key for key in whole if redone.get(key) in (_SCORED_AS_WHOLE, _JUDGED_UNREAD)}
        jobs = (plan.graph.jobs[unit.key] for unit in todo)
        copied_from = {attempt for job in jobs if isinstance(job, Generate | Grade) for attempt in job.reuse.attempts}
        served_by = _served_by([*conditions.values(), *self._inspect(ledger, list(copied_from))])
        return Work(ledger, todo, copies, redone, damage, served_by)

    def _inspect(self, ledger: Ledger, attempts: list[Attempt]) -> list[Condition]:
        self._conditions |= inspect(self._folder, ledger, [each for each in attempts if each not in self._conditions])
        return [self._conditions[attempt] for attempt in attempts]

    def _scored_cut_off_replies(self, plan: Plan, ledger: Ledger, unit: Unit) -> bool:
        """Whether a finished unit scored any reply that met the token limit, in any of its turns."""
        job = plan.graph.jobs[unit.key]
        if not (isinstance(job, Grade) and job.grader.suite):
            return False
        generated = ledger.inputs_of(unit)
        if any(row["cut"] for attempt in generated.values() for row in stored_rows(self._folder, attempt, HEALTH)):
            return True
        suite = job.grader.suite
        if not isinstance(suite, InteractiveSuite):
            return False
        items = {item.id: item for item in job.items}
        rows = stored_rows(self._folder, generated["replies"], REPLIES)
        return any(suite.is_cut_off(items[row["item"]], reply_of(row)) for row in rows)

    def _judged_unreadable_replies(self, plan: Plan, ledger: Ledger, unit: Unit) -> bool:
        job = plan.graph.jobs[unit.key]
        if not (isinstance(job, Grade) and job.grader.judge) or type(job.grader.judge).can_read is Judge.can_read:
            return False
        rows = stored_rows(self._folder, ledger.inputs_of(unit)["replies"], REPLIES)
        return bool(job.unreadable({row["item"]: reply_of(row) for row in rows}))

    def _assign_copies(self, plan: Plan, ledger: Ledger) -> set[str]:
        todo = [unit for unit in plan.record.units if unit.key not in ledger.done]
        if any(unit.kind in ("generate", "judge") for unit in todo):
            for record in self._unread_records:
                self._copying.learn(record)
        return self._copying.assign(plan.graph, plan.record, ledger, todo)

    def _checkpoints_asked_for(self, record: RunRecord) -> set[str]:
        checkpoints = {candidate.name: candidate.checkpoints for candidate in record.candidates}
        for name in self._sweep.retrain:
            if name not in checkpoints and not self._sweep.selects:
                raise InputError(f"retrain: there is no candidate called {name}. {suggest(name, checkpoints)}")
        return {key for name in self._sweep.retrain if not record.round for key in checkpoints.get(name, ())}


def _freed_inputs(plan: Plan, ledger: Ledger, conditions: dict[str, Condition]) -> set[str]:
    """The units whose deleted checkpoints a unit that is still to do would read."""
    todo = (unit for unit in plan.record.units if unit.key not in ledger.done)
    read = {key for unit in todo if plan.graph.jobs[unit.key].needs.reads_inputs for key in unit.inputs.values()}
    return {key for key in read if key in ledger.done and conditions[key].is_freed}


def _served_by(conditions: list[Condition]) -> dict[str, set[str]]:
    served = defaultdict(set)
    for condition in conditions:
        for model, names in condition.served_by.items():
            served[model].update(names)
    return dict(served)
