"""The loop that hands units to pools as their inputs appear, and divides the devices as it goes."""

import time
from bisect import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from queue import Empty

from sweeps.jobs.events import Event, Failed, Finished, Logged
from sweeps.jobs.executor import JobExecutor, Task
from sweeps.planning.units.graph import Graph
from sweeps.primitives.errors import is_disk_full
from sweeps.primitives.secrets import redacted_message
from sweeps.runner.devices import Amount, divide
from sweeps.runner.pools import Pool, PoolContext
from sweeps.runner.tracking import Tracker
from sweeps.store import Failure, Ledger, Unit, reject

_TICK_S = 1.0
_SAY_WAITING_AFTER_S = 20
_MOST_ASKED_FOR = 1024


@dataclass(frozen=True)
class Placement:
    """Where units run."""

    pools: Sequence[Pool]
    """A unit that is in no pool is computed by the driver."""
    streaming: bool
    """Whether pools run side by side. If not, they take turns."""
    nodes: Callable[[], Sequence[Amount]]
    description: str = ""
    ask_autoscaler: Callable[[Sequence[Amount]], None] | None = None


class Scheduler:
    """Runs a list of units once: it queues each when its inputs are done, and retries those whose worker died."""

    def __init__(
        self, graph: Graph, ledger: Ledger, placement: Placement, context: PoolContext, tracker: Tracker | None
    ) -> None:
        self._graph, self._ledger, self._placement, self._tracker = graph, ledger, placement, tracker
        self._cluster, self._context, self._observer = context.cluster, context, context.observer
        self._pools = placement.pools
        self._pool_of = {key: pool for pool in placement.pools for key in pool.spec.keys}
        self._open: dict[str, Unit] = {}
        self._dependents: defaultdict[str, list[Unit]] = defaultdict(list)
        self._feeding: set[str] = set()
        self._deaths: Counter[str] = Counter()
        self._on_driver: deque[Task] = deque()
        self._stage: Pool | None = None
        self._nodes: Sequence[Amount] = []
        self._looked_at = -_TICK_S
        self._asked_for: list[Amount] | None = None
        self.stopped: str | None = None
        self.given_up: set[str] = set()
        """The units that failed, and those that needed them."""

    def run(self, todo: Sequence[Unit], on_failure: Callable[[Failure], None]) -> None:
        """Returns when each unit is done or given up, or waits for an input that turned out to be damaged."""
        self._on_failure = on_failure
        by_seed = sorted(todo, key=lambda unit: self._graph.seeds[unit.key])
        for unit in by_seed:
            self._open[unit.key] = unit
            for key in unit.inputs.values():
                self._dependents[key].append(unit)
            if pool := self._pool_of.get(unit.key):
                pool.unfinished += 1
        for unit in reversed(todo):
            if any(each.key in self._feeding or self._trains(each) for each in self._dependents[unit.key]):
                self._feeding.add(unit.key)
                if pool := self._pool_of.get(unit.key):
                    pool.feeding += 1
        for unit in by_seed:
            if self._ledger.is_ready(unit):
                self._queue(unit)
        executor = JobExecutor(self._context.folder)
        worked_at, said_waiting = time.monotonic(), False
        try:
            while self._open:
                while self._on_driver:
                    self._handle(executor.compute([self._on_driver.popleft()])[0])
                self._keep_to_budget()
                self._advance_pools()
                if self._handle_events() or any(pool.working for pool in self._pools):
                    worked_at, said_waiting = time.monotonic(), False
                elif time.monotonic() - worked_at > self._cluster.wait_s:
                    self._give_up_waiting()
                elif time.monotonic() - worked_at > _SAY_WAITING_AFTER_S and not said_waiting:
                    self._observer.note(
                        f"Ray is slow to start a worker, or has no room. Waiting up to {self._cluster.wait_s:g} s."
                    )
                    said_waiting = True
        finally:
            executor.close()
            for pool in self._pools:
                pool.end_round()
            self._ask_autoscaler([])

    def _keep_to_budget(self) -> None:
        """Once the budget is spent, give up the units that would take a device and have not begun."""
        left_s = self._context.activity.device_s_left
        if left_s is None or left_s > 0:
            return
        tasks = [task for pool in self._pools if pool.devices for task in pool.withdraw()]
        self.given_up.update(unit.key for task in tasks for unit in self._drop(task.unit))
        if tasks and not self.stopped:
            self.stopped = f"The budget of {self._cluster.max_device_hours:g} device-hours is spent."
            self._observer.note(f"{self.stopped} Units that have begun will finish, and the same command goes on.")

    def _advance_pools(self) -> None:
        active = self._active_pools()
        demands = [pool.demand() for pool in active]
        if time.monotonic() - self._looked_at >= _TICK_S:
            self._nodes, self._looked_at = self._placement.nodes(), time.monotonic()
            self._ask_autoscaler([demand.each for demand in demands for _ in range(min(demand.most, _MOST_ASKED_FOR))])
        granted = dict(zip(active, divide(self._nodes, demands), strict=True))
        may_warm_up = not any(pool.holds_up_training for pool in active)
        for pool in sorted(self._pools, key=lambda pool: pool in granted):  # devices are freed before they are taken
            pool.may_warm_up = may_warm_up
            pool.advance(granted.get(pool, 0))

    def _ask_autoscaler(self, workers: list[Amount]) -> None:
        if self._placement.ask_autoscaler and workers != self._asked_for:
            self._placement.ask_autoscaler(workers)
            self._asked_for = workers

    def _active_pools(self) -> list[Pool]:
        """The pools that may hold devices now."""
        in_search = self._context.later_rounds is not None
        wanted = [pool for pool in self._pools if pool.unfinished or pool.busy or (in_search and not pool.exclusive)]
        heavy = [pool for pool in self._pools if pool.each != Amount(0, 0)]
        takes_turns = [pool for pool in heavy if pool.exclusive] if self._placement.streaming else heavy
        if not (self._stage and (self._stage.ready or self._stage.busy)):
            self._stage = next((pool for pool in takes_turns if pool.ready), self._stage)
        return [pool for pool in wanted if pool is self._stage or pool not in takes_turns]

    def _handle_events(self) -> bool:
        """Wait for events and handle them. Returns whether any was about a unit."""
        events: list[Event | None] = []
        try:
            events.append(self._context.events.get(timeout=_TICK_S if self._open else 0))
            while True:
                events.append(self._context.events.get_nowait())
        except Empty:
            pass
        for event in filter(None, events):
            self._handle(event)
        return any(events)

    def _handle(self, event: Event) -> None:
        unit = self._open.get(event.key)
        if unit is None:
            return
        if not isinstance(event, Logged):
            self._context.activity.end(unit.key, event.manifest if isinstance(event, Finished) else None)
        if isinstance(event, Logged):
            self._context.activity.step(event)
            self._observer.step(unit, event.values)
            if self._tracker and self._trains(unit):
                self._tracker.step(unit, self._graph.settings[unit.settings], event.values)
        elif isinstance(event, Finished):
            for attempt in filter(None, [event.attempt, event.rival]):
                self._ledger.add(attempt)
            self._ledger.settle(unit)
            for note in event.manifest.notes:
                self._observer.note(f"{unit.name}: {note}")
            self._finish(unit)
        elif event.stops_run:
            self.stopped = event.message
            self._fail(unit, event)
            while self._open:
                self._fail(next(iter(self._open.values())), event)
        elif event.damaged_input:
            self._observer.warning(f"{event.message} It will be computed again.")
            reject(self._context.folder, event.damaged_input, event.message)
            self._drop(unit)
        elif event.process_died and self._ledger.look_again(unit):
            self._finish(unit)
        elif event.process_died and self._deaths[unit.key] < self._cluster.retries:
            self._deaths[unit.key] += 1
            self._observer.warning(f"{unit.name}: {event.message} Trying again.")
            self._queue(unit)
        else:
            self._fail(unit, event)

    def _finish(self, unit: Unit) -> None:
        self._close(unit)
        self._observer.finished(unit)
        for dependent in self._dependents[unit.key]:
            if dependent.key in self._open and self._ledger.is_ready(dependent):
                if self._ledger.settle(dependent):  # its input came out byte for byte as before
                    self._finish(dependent)
                else:
                    self._queue(dependent)

    def _fail(self, unit: Unit, event: Failed) -> None:
        failure = Failure(unit.key, f"{unit.kind} {unit.name}", *redacted_message([event.message, event.traceback]))
        lost = self._drop(unit)
        try:
            self._on_failure(failure)
        except OSError as error:
            if not is_disk_full(error):
                raise
        self.given_up.update(unit.key for unit in lost)
        self._observer.failed(failure, lost)

    def _drop(self, unit: Unit) -> list[Unit]:
        """Close a unit and all that needs it."""
        if unit.key not in self._open:
            return []
        self._close(unit)
        return [unit, *(lost for dependent in self._dependents[unit.key] for lost in self._drop(dependent))]

    def _close(self, unit: Unit) -> None:
        del self._open[unit.key]
        self._context.activity.forget(unit.key)
        if self._tracker:
            self._tracker.end(unit, failed=unit.key not in self._ledger.done)
        if pool := self._pool_of.get(unit.key):
            pool.unfinished -= 1
            pool.feeding -= unit.key in self._feeding

    def _queue(self, unit: Unit) -> None:
        graph, pool = self._graph, self._pool_of.get(unit.key)
        job, inputs, key = graph.jobs[unit.key], self._ledger.inputs_of(unit), unit.key
        task = Task(unit, graph.settings[unit.settings], job, inputs, self._ledger.to_replace.get(key))
        task = replace(task, plug_ins=graph.plug_ins[key], estimate=graph.estimates.get(key), seed=graph.seeds[key])
        queue = pool.ready if pool else self._on_driver
        if unit.key in self._feeding and not self._trains(unit):  # what training waits for goes first
            queue.insert(bisect(queue, False, key=lambda each: each.unit.key not in self._feeding), task)
        else:
            queue.append(task)

    def _trains(self, unit: Unit) -> bool:
        return self._graph.jobs[unit.key].needs.trains

    def _give_up_waiting(self) -> None:
        for unit in list(self._open.values()):
            if unit.key in self._open:
                pool = self._pool_of[unit.key]
                message = (
                    f"Ray had no room for {pool.name} ({pool.each}) for {self._cluster.wait_s:g} s. "
                    "Something else holds the cluster's devices; free them, or raise cluster.wait_s."
                )
                self._fail(unit, Failed(unit.key, message))
