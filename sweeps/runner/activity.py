"""Which worker computes which unit, what that has cost so far, and how long the rest will take."""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from sweeps.core import Estimate
from sweeps.jobs.events import Logged
from sweeps.planning.cost.timings import Labour, Pace, Timings, labour_of
from sweeps.planning.units.graph import Graph
from sweeps.store import Manifest, Unit
from sweeps.store.live import Outlook, RunningUnit


@dataclass
class _Worker:
    name: str
    devices: float
    keys: set[str] = field(default_factory=set)
    busy_s: float = 0.0
    new_tokens: float = 0.0
    tokens_per_s: float | None = None


@dataclass
class _Progress:
    """A unit that is being computed."""

    unit: Unit
    labour: Labour
    estimate: Estimate | None
    worker: _Worker
    company: int
    """The number of units that began with it, itself included."""
    is_whole_run: bool
    began_at: float
    heard_at: float
    seconds: float = 0.0
    """Its share of the worker's time."""
    first: Logged | None = None
    last: Logged | None = None
    logs: int = 0

    @property
    def steps_between_logs(self) -> float:
        return self.last.values.get("step", 0) - self.first.values.get("step", 0) if self.first and self.last else 0

    @property
    def step_s(self) -> float | None:
        """The time of one step, without the time that it took to begin."""
        if self.first and self.last and self.steps_between_logs > 0:
            return (self.last.at - self.first.at) / self.steps_between_logs
        return None

    @property
    def unseen_s(self) -> float | None:
        """Its share of the time of the steps that it has not taken here: those to come, and those before it resumed."""
        logged = self.last.values.get("steps") if self.last and self.is_whole_run else None
        steps = (self.estimate and self.estimate.steps) or logged
        if not (self.step_s and steps):
            return None
        seen = self.steps_between_logs * self.logs / (self.logs - 1)
        return max(steps - seen, 0) * self.step_s / self.company

    def pace(self, seconds: float) -> Pace:
        return Pace(self.labour.amount, seconds, seconds * self.worker.devices)

    def shown(self, now: float) -> RunningUnit:
        values, speed = self.last.values if self.last else {}, self.worker.tokens_per_s
        if self.step_s and self.estimate and self.estimate.tokens and self.estimate.steps:
            speed = self.estimate.tokens / self.estimate.steps / self.step_s
        step, steps, loss = (values.get(name) for name in ("step", "steps", "loss"))
        name = f"{self.unit.kind} {self.unit.name}"
        return RunningUnit(self.worker.name, name, now - self.began_at, now - self.heard_at, step, steps, loss, speed)


class Activity:
    """The workers of one run. Any thread may call its methods."""

    def __init__(self, max_device_hours: float | None = None) -> None:
        self.known = Timings()
        """The paces of earlier runs."""
        self.ended = 0
        """The number of units that are done or given up."""
        self._learnt = Timings()
        self._most_device_s = max_device_hours and 3600 * max_device_hours
        self._lock = threading.RLock()
        self._graph = Graph()
        self._todo: dict[str, Labour] = {}
        self._running: dict[str, _Progress] = {}
        self._workers: dict[Hashable, _Worker] = {}
        self._workers_of_pool: Counter[str] = Counter()
        self._device_s = self._worker_s = self._busy_s = self._counted_at = 0.0

    def expect(self, graph: Graph, todo: Sequence[Unit]) -> None:
        """These are the units that the run still has to compute."""
        labour = labour_of(graph, todo)
        with self._lock:
            self._graph, self._todo = graph, labour

    def begin(self, keys: Sequence[str], worker: Hashable, pool: str, devices: float) -> None:
        """A worker of this pool has begun these units."""
        with self._lock:
            now, graph = self._count_time(), self._graph
            if worker not in self._workers:
                self._workers_of_pool[pool] += 1
                name = f"{pool.removeprefix('the ')} #{self._workers_of_pool[pool]}"
                self._workers[worker] = _Worker(name, devices)
            held = self._workers[worker]
            for key in (key for key in keys if key in self._todo):
                held.keys.add(key)
                about = graph.units[key], self._todo[key], graph.estimates.get(key)
                self._running[key] = _Progress(*about, held, len(keys), not graph.slots[key].rung, now, now)

    def step(self, logged: Logged) -> None:
        with self._lock:
            if progress := self._running.get(logged.key):
                progress.first, progress.last = progress.first or logged, logged
                progress.logs, progress.heard_at = progress.logs + 1, time.monotonic()

    def end(self, key: str, manifest: Manifest | None = None) -> None:
        """A unit is no longer being computed. With its manifest, it is done, and its pace is learnt."""
        with self._lock:
            self._count_time()
            if not (progress := self._running.pop(key, None)):
                return
            worker = progress.worker
            worker.keys.discard(key)
            if manifest and progress.labour.amount > manifest.copied:
                prompt_tokens, new_tokens = (manifest.usage.get(name, 0) for name in ("prompt_tokens", "new_tokens"))
                used = Pace(0, 0, 0, sum(manifest.sizes.values()), prompt_tokens, new_tokens)
                pace = progress.pace(progress.seconds + (progress.unseen_s or 0)) + used
                self._learnt.learn(progress.labour, replace(pace, amount=pace.amount - manifest.copied))
                worker.new_tokens += new_tokens
                worker.tokens_per_s = worker.new_tokens / worker.busy_s if worker.new_tokens else None

    def forget(self, key: str) -> None:
        """A unit is done or given up."""
        with self._lock:
            self.end(key)
            self._todo.pop(key, None)
            self.ended += 1

    @property
    def learnt(self) -> Timings:
        """The paces of the units that this run has finished."""
        with self._lock:
            return Timings(self._learnt.paces)

    @property
    def device_s_left(self) -> float | None:
        """What is left of the budget, if there is one."""
        with self._lock:
            self._count_time()
            return self._most_device_s and self._most_device_s - self._device_s

    def device_seconds_of(self, keys: Iterable[str]) -> float | None:
        """What these units should take. None if one that holds a device has no pace to go by."""
        with self._lock:
            timings = self._timings()
            held = (key for key in keys if key in self._todo and self._graph.jobs[key].needs.holds_device)
            paces = [timings.of(self._todo[key]) for key in held]
        return None if None in paces else sum(pace.device_seconds for pace in paces if pace)

    def outlook(self) -> Outlook:
        with self._lock:
            now, timings = self._count_time(), self._timings()
            running = [progress.shown(now) for progress in self._running.values()]
            paces = {labour: timings.of(labour) for labour in set(self._todo.values())}
            left = {key: pace.seconds for key, labour in self._todo.items() if (pace := paces[labour])}
            untimed = sum(self._graph.jobs[key].needs.holds_device for key in self._todo.keys() - left.keys())
            longest = 0.0
            for key, progress in self._running.items():
                if key in left:
                    left[key] = max(left[key] - progress.seconds, 0)
                    longest = max(longest, left[key] * progress.company)
            workers = self._worker_s / self._busy_s if self._busy_s else 1
            left_s = max(sum(left.values()) / workers, longest) if left or not self._todo else None
            return Outlook(running, self._device_s / 3600, left_s, untimed)

    def _timings(self) -> Timings:
        """The paces of earlier runs; over those, what running units let us expect; over those, this run's own."""
        expected = Timings()
        for progress in self._running.values():
            if progress.unseen_s is not None:
                expected.learn(progress.labour, progress.pace(progress.seconds + progress.unseen_s))
        return Timings(self.known.paces | expected.paces | self._learnt.paces)

    def _count_time(self) -> float:
        """Share the time since the last call among the units that are running, and return the present time."""
        now = time.monotonic()
        passed, self._counted_at = now - self._counted_at, now
        at_work = {id(progress.worker): progress.worker for progress in self._running.values()}
        for progress in self._running.values():
            progress.seconds += passed / len(progress.worker.keys)
        for worker in at_work.values():
            worker.busy_s += passed
            self._worker_s += passed
            self._device_s += passed * worker.devices
        self._busy_s += passed * bool(at_work)
        return now
