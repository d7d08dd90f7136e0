"""One invocation of a sweep: its planner, its runner, and its record in the results folder."""

import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from sweeps.config import Sweep
from sweeps.core import InputError, RunStoppedError, Workload
from sweeps.monitor import Monitor
from sweeps.observer import Observer
from sweeps.planning.cost.timings import Timings
from sweeps.planning.planner import Planner, PlanStatus
from sweeps.planning.units.graph import Graph
from sweeps.planning.work.finder import Work
from sweeps.results import Results
from sweeps.runner.inline import InlineRunner
from sweeps.runner.ray_runner import RayRunner
from sweeps.store import CHOOSING, Failure, Folder, Run, RunRecord, Slot, Suggestions, Unit, count_kinds, reject
from sweeps.store.environment import environment
from sweeps.store.heartbeats import heartbeat, live_drivers


class RunSession(ExitStack):
    """Use it in a `with` block. Nothing is written before the first call of `ensure`."""

    def __init__(self, sweep: Sweep, observer: Observer, *, may_guess: bool = False, only: str | None = None) -> None:
        """`may_guess` lets plans guess at what cannot be downloaded. `only` refuses units of any other kind."""
        super().__init__()
        self.sweep, self.folder, self._observer, self._only = sweep, Folder(sweep.out), observer, only
        runner_class = InlineRunner if sweep.cluster.schedule == "inline" else RayRunner
        self._runner = self.enter_context(runner_class(sweep.cluster, self.folder, observer))
        self.planner = Planner(sweep, self.folder, self._runner.hardware, observer, may_guess=may_guess)
        self._runner.activity.known = self.planner.timings
        if sweep.selects:
            ranks = [each.setup.trainer.adapter_rank or 0 for each in sweep.candidates if each.setup.trainer]
            self._runner.later_rounds = Workload(adapters=sys.maxsize, max_rank=max(ranks, default=0))
        self._run: Run | None = None
        self._monitor: Monitor
        self._earlier_units: dict[str, tuple[Unit, Slot]] = {}
        self._earlier_settings: dict[str, dict[str, Any]] = {}

    def stored_results(self, status: PlanStatus) -> Results | None:
        """The results of a plan whose units are all in the folder, and None for any other plan."""
        run = self._run or self.planner.history.last_run
        return Results(run, status.plan.record) if run and not status.work.todo else None

    def ensure(self, status: PlanStatus, suggestions: Suggestions | None = None) -> Results:
        """Record the plan and compute its missing units. A search's `suggestions` are saved before those run."""
        graph, record = status.plan.graph, self._with_earlier_rounds(status.plan.record)
        stored = self.stored_results(status) if record.round else None
        if stored and not stored.damaged:
            return stored
        self._refuse_other_kinds(status)
        self._observer.note(status.summary)
        self._runner.admit(graph, status.work)
        has_callbacks = any(given is not None for _, given in self.sweep.callbacks)
        if has_callbacks and any(graph.jobs[unit.key].needs.trains for unit in status.todo):
            self._runner.track(self.sweep.callbacks, self.sweep.experiment)
        run = self._record(status, record)
        if suggestions:
            suggestions.save()
        return self._compute(status, run)

    def time_units(self, graph: Graph, work: Work) -> Timings:
        """Compute these units with no record of a run, and return their paces. It stops at the first failure."""

        def on_failure(failure: Failure) -> None:
            raise RunStoppedError(f"the probe failed at {failure.name}: {failure.message}")

        self._runner.admit(graph, work)
        self.folder.create()
        self._runner.ensure(graph, work, lambda: replace(work, todo=[]), on_failure)
        return self._runner.activity.learnt

    def _record(self, status: PlanStatus, record: RunRecord) -> Run:
        """Begin the run's folder under `runs/`, or update it for a search's next round."""
        config, items = status.sweep.to_config(), status.plan.gated_items
        if self._run:
            self._run = self._monitor.run = self._run.revised(record, config, items)
            return self._run
        self._run = Run.begin(self.folder, record, config, environment(), items)
        for other in live_drivers(self.folder):
            self._observer.warning(
                f"another run is at work in this folder ({other}). That is safe, but may repeat work."
            )
        self.enter_context(heartbeat(self.folder, self._run.note_later_runs))
        self._monitor = Monitor(self._run, self._runner.activity, self._observer)
        self.enter_context(self._monitor.watching(self.sweep.cluster, lambda: bool(self._runner.stopped)))
        return self._run

    def _compute(self, status: PlanStatus, run: Run) -> Results:
        """Compute the units that are missing, and then those that turn out to be damaged."""
        round_record = status.plan.record if status.plan.record.round else None
        graph, find_work = status.plan.graph, partial(self.planner.find_work, status.plan)
        self._runner.ensure(graph, status.work, find_work, run.add_failure)
        if round_record and self._runner.stopped:
            raise RunStoppedError(f"{self._runner.stopped} The search has stopped: the same command goes on with it.")
        results = Results(run, round_record)
        if not results.damaged:
            return results
        for attempt, problem in results.damaged.items():
            self._observer.warning(f"{problem} It will be computed again.")
            reject(run.folder, attempt, problem)
        self._runner.ensure(graph, find_work(), find_work, run.add_failure)
        return Results(run, round_record)

    def _with_earlier_rounds(self, record: RunRecord) -> RunRecord:
        """The record with the units of a search's earlier rounds: outside its table, but counted as used and paid."""
        current = {unit.key for unit in record.units}
        slots = [slot for key, (_, slot) in self._earlier_units.items() if key not in current]
        first_slot = {slot.key: slot for slot in reversed(record.slots)}
        for unit in record.units:
            slot = replace(first_slot[unit.key], suite=None, purpose=CHOOSING)
            self._earlier_units.setdefault(unit.key, (unit, slot))
        self._earlier_settings |= record.settings
        units = [unit for unit, _ in self._earlier_units.values()]
        return replace(record, units=units, slots=[*record.slots, *slots], settings=dict(self._earlier_settings))

    def _refuse_other_kinds(self, status: PlanStatus) -> None:
        others = Counter(unit.kind for unit in status.todo if unit.kind != self._only)
        if self._only and others:
            reason = next(reason for reason, kinds in status.reasons.items() if kinds.keys() - {self._only})
            raise InputError(f"this would also compute {count_kinds(others)} ({reason}). Use sweeps run for that.")
