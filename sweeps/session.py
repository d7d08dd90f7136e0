"""One invocation of a sweep: its planner, its runner, and its record in the results folder."""

import sys
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from sweeps.config import Sweep
from sweeps.core import InputError, RunStoppedError, Workload
from sweeps.monitor import Monitor
from sweeps.observer import Observer, Observers
from sweeps.planning.cost.timings import Timings
from sweeps.planning.planner import Planner, PlanStatus
from sweeps.planning.units.graph import Graph
from sweeps.planning.work.finder import Work
from sweeps.primitives.runtime import every
from sweeps.results import Results
from sweeps.runner.devices import named_hardware
from sweeps.runner.inline import InlineRunner
from sweeps.runner.ray_runner import RayRunner
from sweeps.sharing.keeping import ProjectKeeper
from sweeps.store import CHOOSING, Failure, Folder, Run, RunRecord, Slot, Suggestions, Unit, count_kinds, reject
from sweeps.store.compaction import FEWEST_PACKED, MOST_IN_A_PACK, pack_attempts
from sweeps.store.environment import environment
from sweeps.store.live import heartbeat, live_drivers
from sweeps.tracking import Tracker

_PACK_EVERY_S = 60.0


class RunSession(ExitStack):
    """Use it in a `with` block. Nothing is written before the first call of `ensure`."""

    def __init__(
        self,
        sweep: Sweep,
        observer: Observer,
        *,
        may_guess: bool = False,
        only: str | None = None,
        tracker: Tracker | None = None,
    ) -> None:
        """`only` refuses units of any other kind. A `tracker` is told of training steps and of scores.

        `may_guess` is for plans that will not be run. They guess at what cannot be downloaded, and go by
        `cluster.hardware`.
        """
        super().__init__()
        self.sweep = sweep
        self.folder = Folder(sweep.out)
        self.folder.refuse_bundle()
        self._observer = observer
        self._only = only
        self._tracker = tracker
        of_units = Observers(observer, tracker) if tracker else observer
        runner_class = InlineRunner if sweep.cluster.schedule == "inline" else RayRunner
        self._runner = self.enter_context(runner_class(sweep.cluster, self.folder, of_units))
        named = sweep.cluster.hardware if may_guess else None
        hardware = partial(named_hardware, named) if named else self._runner.hardware
        self.planner = Planner(sweep, self.folder, hardware, observer, may_guess=may_guess)
        self.callback(self.planner.close)
        self._runner.activity.known = self.planner.timings
        if sweep.selects:
            trainers = filter(None, (candidate.setup.trainer for candidate in sweep.candidates))
            max_rank = max((trainer.adapter_rank or 0 for trainer in trainers), default=0)
            self._runner.later_rounds = Workload(adapters=sys.maxsize, max_rank=max_rank)
        self._run: Run | None = None
        self._keeper: ProjectKeeper | None = None
        self._monitor: Monitor
        self._packing = threading.Lock()
        self._earlier_units: dict[str, tuple[Unit, Slot]] = {}
        self._earlier_settings: dict[str, dict[str, Any]] = {}
        self._outdated: set[str] = set()
        self._changed_meanwhile: set[str] = set()

    def stored_results(self, status: PlanStatus) -> Results | None:
        """The results of a plan whose units are all in the folder, and None for any other plan."""
        run = self._run or self.planner.history.last_run
        if run is None or status.work.todo:
            return None
        return Results(run, status.plan.record, status.ledger.listing)

    def ensure(self, status: PlanStatus, suggestions: Suggestions | None = None) -> Results:
        """Record the plan and compute its missing units. A search's `suggestions` are saved before those run."""
        if self._tracker:
            self._tracker.follow(status.sweep, status.plan.record)
        results = self._ensure(status, suggestions)
        if self._tracker:
            self._tracker.send_scores(results)
        return results

    def _ensure(self, status: PlanStatus, suggestions: Suggestions | None) -> Results:
        graph = status.plan.graph
        self._note_edits(status.work)
        record = self._with_edits(self._with_earlier_rounds(status.plan.record))
        stored = self.stored_results(status) if record.round else None
        if stored and not stored.damaged:
            return stored
        self._refuse_other_kinds(status)
        self._observer.note(status.summary)
        repeated = self._repeated_results(status, record)
        if repeated and not repeated.damaged:
            if not ProjectKeeper.is_complete(repeated.run):
                with suppress(OSError):  # whoever may only read the folder still gets its table
                    self._keep_project(repeated.run, repeated)
            return repeated
        self._runner.admit(graph, status.work)
        self._record(status, record)
        if suggestions:
            suggestions.save()
        results = self._compute(status, status.work)
        if results.damaged:
            for attempt, problem in results.damaged.items():
                self._observer.warning(f"{problem} It will be computed again.")
                reject(self.folder, attempt, problem)
            results = self._compute(status, self.planner.find_work(status.plan))
        self._keep_project(results.run, results)
        return results

    def time_units(self, graph: Graph, work: Work) -> Timings:
        """Compute these units with no record of a run, and return their timings. It stops at the first failure."""

        def on_failure(failure: Failure) -> None:
            raise RunStoppedError(f"the probe failed at {failure.name}: {failure.message}")

        self._runner.admit(graph, work)
        self.folder.create()
        self._runner.ensure(graph, work, lambda: replace(work, todo=[]), on_failure)
        return self._runner.activity.learnt

    def _repeated_results(self, status: PlanStatus, record: RunRecord) -> Results | None:
        """The last run's results, if this run has nothing to compute and would only write the same record again."""
        last = self.planner.history.last_run
        if self._run or status.work.todo or self.planner.migration or not (last and last.is_latest):
            return None
        record = replace(record, compared_at=cast(RunRecord, self.planner.history.last_record).compared_at)
        if not last.is_repeated_by(record, status.sweep.to_config(), environment(), status.plan.gated_items):
            return None
        return Results(last, record, status.ledger.listing)

    def _record(self, status: PlanStatus, record: RunRecord) -> Run:
        """Begin the run's folder under `runs/`, or update it."""
        config = status.sweep.to_config()
        if self._run:
            self._run = self._monitor.run = self._run.revised(record, config, status.plan.gated_items)
            return self._run
        if migration := self.planner.migration:
            migration.save()
            self._observer.note(migration.note)
        self._run = Run.begin(self.folder, record, config, environment(), status.plan.gated_items)
        self._keep_project(self._run)
        for other in live_drivers(self.folder):
            self._observer.warning(
                f"another run is at work in this folder ({other}). That is safe, but may repeat work."
            )
        self.enter_context(heartbeat(self.folder, self._run.note_later_runs))
        self.enter_context(every(_PACK_EVERY_S, partial(self._pack, MOST_IN_A_PACK), "packing"))
        self._monitor = Monitor(self._run, self._runner.activity, self._observer)
        self.enter_context(self._monitor.watching(self.sweep.cluster, lambda: bool(self._runner.stopped)))
        return self._run

    def _keep_project(self, run: Run, results: Results | None = None) -> None:
        """Keep what a repeat needs, with the files that were read for `results`."""
        if self.sweep.sources is None:
            return
        self._keeper = self._keeper or ProjectKeeper(self.sweep, self.sweep.sources, run)
        if results:
            self._keeper.add_reads(results)
        self._keeper.save()

    def _compute(self, status: PlanStatus, work: Work) -> Results:
        """Compute `work`, and what then turns out to be missing."""
        run = cast(Run, self._run)

        def find_work() -> Work:
            nonlocal work
            work = self.planner.find_work(status.plan)
            return work

        self._runner.ensure(status.plan.graph, work, find_work, run.add_failure)
        self._note_edits(work)
        record = self._with_edits(run.record)
        if record != run.record:
            run = self._record(status, record)
        if record.round and self._runner.stopped:
            raise RunStoppedError(f"{self._runner.stopped} The search has stopped: the same command goes on with it.")
        if record.round:
            return Results(run, self._with_edits(status.plan.record), work.ledger.listing)
        self._pack(FEWEST_PACKED)
        if not run.is_latest:
            self._observer.warning("a later run has begun in this folder, so the page and the commands show that one.")
        return Results(run, listing=work.ledger.listing)

    def _pack(self, fewest: int) -> None:
        """Pack finished attempts, unless another run is at work, which could be writing beside them."""
        with self._packing, suppress(OSError, InputError):  # on a full disk they stay as they are
            if len(live_drivers(self.folder)) <= 1:
                pack_attempts(self.folder, fewest)

    def _note_edits(self, work: Work) -> None:
        self._outdated |= work.edits.outdated.keys()
        self._outdated -= {attempt.name for attempt in work.ledger.done.values()}
        self._changed_meanwhile |= work.edits.changed_meanwhile

    def _with_edits(self, record: RunRecord) -> RunRecord:
        """The record with all that this run has found of files that plug-ins read."""
        warnings = list(record.warnings)
        for file in sorted(self._changed_meanwhile):
            warnings.append(
                f"{file} changed while the run was at work, so the table may mix two states of it. The next run "
                "computes those units again. If it is no input, name it in a setting that is marked UNTRACKED."
            )
        return replace(record, outdated=sorted(self._outdated), warnings=list(dict.fromkeys(warnings)))

    def _with_earlier_rounds(self, record: RunRecord) -> RunRecord:
        """The record with the units of a search's earlier rounds: outside its table, but counted as used and paid."""
        if not (record.round or self._earlier_units):
            return record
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
