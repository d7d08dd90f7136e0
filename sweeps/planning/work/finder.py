"""What a results folder still lacks of a plan: units that are absent, outdated, damaged, or asked for again."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sweeps.config import Sweep
from sweeps.core import InputError, suggest
from sweeps.jobs.generate import Generate
from sweeps.jobs.judge import Grade
from sweeps.planning.units.candidates import Plan
from sweeps.planning.work.copying import Copying
from sweeps.planning.work.edits import Edits
from sweeps.primitives.names import find_candidate
from sweeps.primitives.records import is_transient
from sweeps.store import Attempt, Folder, History, Ledger, Listing, Manifest, RunRecord, Unit
from sweeps.store.environment import SERVED
from sweeps.store.ledger import Condition
from sweeps.user_code.kept_edits import KeptEdits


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
    edits: Edits


class WorkFinder:
    """Finds the work of one invocation, as often as it is asked. It writes nothing."""

    def __init__(self, sweep: Sweep, folder: Folder, history: History, kept: KeptEdits) -> None:
        self._sweep = sweep
        self._folder = folder
        self._kept = kept
        self._unread_records = history.records()
        self._copying = Copying(retries_missing=sweep.retry_missing)
        self._conditions: dict[Attempt, Condition] = {}
        self._listing: Listing | None = None

    def find(self, plan: Plan) -> Work:
        self._listing = listing = Listing(self._folder, self._listing)
        edits = Edits(plan.graph, listing, self._kept)
        ledger = Ledger(listing, plan.record.units, edits.outdated)
        conditions = self._conditions_of(ledger)
        redone = {key: condition.damage for key, condition in conditions.items() if condition.damage}
        damage = [
            *listing.folder.damaged_packs(),
            *(f"{cause} It will be computed again." for cause in redone.values()),
        ]
        redone |= self._asked_for_again(plan.record, ledger, conditions)
        for key in redone:
            ledger.redo(key)

        whole = self._assign_copies(plan, ledger, edits)
        while needed := _freed_inputs(plan, ledger, conditions):
            for key in needed:
                redone[key] = "its checkpoint was deleted, and is needed again"
                ledger.redo(key)
            whole = self._assign_copies(plan, ledger, edits)  # new weights may give other replies
        todo = [unit for unit in plan.record.units if unit.key not in ledger.done]
        copies = {key for key in whole if all(attempt.flaw for attempt in listing.attempts_of(key))}
        for unit in todo:
            if reason := edits.reason(ledger.from_present_inputs(unit)):
                redone.setdefault(unit.key, reason)

        used = [*ledger.done.values(), *ledger.to_replace.values()]
        for unit in todo:
            job = plan.graph.jobs[unit.key]
            if isinstance(job, Generate | Grade):
                used += job.reuse.attempts
        return Work(ledger, todo, copies, redone, damage, _served_by(map(listing.manifest, used)), edits)

    def _conditions_of(self, ledger: Ledger) -> dict[str, Condition]:
        """The condition of each done unit, by its key."""
        unseen = [attempt for attempt in ledger.done.values() if attempt not in self._conditions]
        self._conditions |= ledger.listing.conditions(unseen)
        return {key: self._conditions[attempt] for key, attempt in ledger.done.items()}

    def _asked_for_again(
        self, record: RunRecord, ledger: Ledger, conditions: Mapping[str, Condition]
    ) -> dict[str, str]:
        """The whole units of earlier runs that are to be computed again, with the reasons."""
        wanted_back = self._checkpoints_asked_for(record)
        reasons = {}
        for key, attempt in ledger.done.items():
            if attempt.name in ledger.listing.made_meanwhile:
                continue
            if key in wanted_back and conditions[key].is_freed:
                reasons[key] = "its deleted checkpoint is asked for again"
            manifest = ledger.listing.manifest(attempt) if attempt.kind in ("generate", "judge") else None
            if manifest and any(map(is_transient, manifest.missing)):
                reasons[key] = "what an outage left missing is asked for again"
            elif manifest and manifest.missing and self._sweep.retry_missing:
                reasons[key] = "missing values are asked for again"
        return reasons

    def _assign_copies(self, plan: Plan, ledger: Ledger, edits: Edits) -> set[str]:
        todo = [unit for unit in plan.record.units if unit.key not in ledger.done]
        if not any(unit.kind in ("generate", "judge") for unit in todo):
            self._copying.learn_later(plan.record)
            return set()
        for record in self._unread_records:
            self._copying.learn_later(record)
        return self._copying.assign(plan, ledger, edits, todo)

    def _checkpoints_asked_for(self, record: RunRecord) -> set[str]:
        checkpoints = {candidate.name: candidate.checkpoints for candidate in record.candidates}
        names = [find_candidate(name, checkpoints) or name for name in self._sweep.retrain]
        for name in names:
            if name not in checkpoints and not self._sweep.selects:
                raise InputError(f"retrain: there is no candidate called {name}. {suggest(name, checkpoints)}")
        if record.round:
            return set()
        return {key for name in names for key in checkpoints.get(name, ())}


def _freed_inputs(plan: Plan, ledger: Ledger, conditions: Mapping[str, Condition]) -> set[str]:
    """The units whose deleted checkpoints a unit that is still to do would read."""
    read: set[str] = set()
    for unit in plan.record.units:
        if unit.key not in ledger.done and plan.graph.jobs[unit.key].needs.reads_inputs:
            read.update(unit.inputs.values())
    return {key for key in read if key in ledger.done and conditions[key].is_freed}


def _served_by(manifests: Iterable[Manifest | None]) -> dict[str, set[str]]:
    served = defaultdict(set)
    for manifest in filter(None, manifests):
        for fact, names in manifest.made_with.items():
            if fact.startswith(SERVED):
                served[fact.removeprefix(SERVED)].update(names)
    return dict(served)
