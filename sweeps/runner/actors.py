"""Engines and judges, as long-lived Ray actors that all trials share."""

import contextlib
import math
import os
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from sweeps.core import Workload
from sweeps.jobs.events import Failed, Finished
from sweeps.jobs.executor import JobExecutor, Served
from sweeps.jobs.failures import death
from sweeps.runner.devices import Amount, Demand
from sweeps.runner.pools import Pool, PoolContext, PoolSpec
from sweeps.runner.ray_cluster import log_folder
from sweeps.runner.worker import hide_gpus, kill_children_on_exit
from sweeps.store import Folder

_STOP_WITHIN_S = 3
_WORK_PER_START = {"ready": 1.0, "expected": 0.1}
"""The least work that a new replica is started for, as a multiple of the time that a start takes.

While its inputs are still being made, a start delays nothing.
"""


class ServiceActor(JobExecutor):
    """A Ray actor that holds one engine, or none for a judge that needs no model."""

    def __init__(self, folder: Folder, gpus: float, threads: str | None) -> None:
        if not gpus:
            hide_gpus()
        if threads:
            os.environ["OMP_NUM_THREADS"] = threads
        self._reaper = kill_children_on_exit()
        super().__init__(folder)

    def placed(self) -> None:
        """Returns once Ray has found room for this actor."""


@dataclass(eq=False)
class _Replica:
    """The driver's view of one actor."""

    actor: Any
    placed: Future[None]
    started: Future[Failed | None]
    weights: Served | None
    workload: Workload
    is_parked: bool
    """Whether it books no core with Ray, so that it can stay up, idle, while another pool has the cores."""
    running: dict[str, Future[list[Finished | Failed]]] = field(default_factory=dict)
    dead: bool = False
    switched: bool = False
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def serving(self) -> bool:
        return self.started.done() and not self.dead


@dataclass
class _Pace:
    """How long a pool's units and starts have taken."""

    busy_s: float = 0.0
    units: int = 0
    start_s: float = 0.0
    looked_at: float = field(default_factory=time.monotonic)

    def observe(self, replicas: Sequence[_Replica]) -> None:
        """Count the time since the last call."""
        now = time.monotonic()
        for replica in replicas:
            self.busy_s += (now - self.looked_at) * bool(replica.running)
            if replica.placed.done() and not replica.started.done():
                self.start_s = max(self.start_s, now - replica.heard_at)
        self.looked_at = now


class ActorPool(Pool):
    """The actors of one service.

    A replica serves one set of full weights at a time, and any adapters of them.
    """

    def __init__(self, spec: PoolSpec, each: Amount, context: PoolContext, *, is_one_node: bool) -> None:
        super().__init__(spec, each, context)
        assert spec.service is not None
        self._service = service = spec.service
        # Ray names a process after its class, so `top` shows EngineActor or JudgeActor.
        self._actor_class = type(f"{spec.role.title()}Actor", (ServiceActor,), {})
        self._concurrency = service.engine.concurrency if service.engine else 1
        self._replicas: list[_Replica] = []
        self._cannot_start: dict[Served | None, Failed] = {}
        self._start_deaths: Counter[Served | None] = Counter()
        self._may_park = context.later_rounds is not None and not each.gpus and (is_one_node or not each.cpus)
        self._pace = _Pace()

    @property
    def busy(self) -> bool:
        return any(replica.running for replica in self._replicas)

    @property
    def working(self) -> bool:
        return self.busy or any(replica.placed.done() and not replica.started.done() for replica in self._replicas)

    @property
    def holds_up_training(self) -> bool:
        return self.feeding > 0

    @property
    def _waiting(self) -> int:
        return len(self.ready) + sum(len(replica.running) for replica in self._replicas)

    @property
    def _least_part(self) -> int:
        """The fewest tasks at once that are worth a replica."""
        return math.ceil(self._concurrency / 8)

    @property
    def _may_start_now(self) -> bool:
        """Replicas for work that is not ready yet start one at a time, or their imports would hold up other workers."""
        is_needed = self._waiting > len(self._replicas) * self._least_part
        return is_needed or (self.may_warm_up and all(replica.placed.done() for replica in self._replicas))

    def demand(self) -> Demand:
        pace, held = self._pace, len(self._replicas)
        waiting = self._waiting
        remaining_s = self.unfinished * pace.busy_s / pace.units if pace.units else None
        most = math.ceil(self.unfinished / self._concurrency)
        if remaining_s is None and self.each.gpus:
            most = max(most, math.ceil(waiting / self._least_part))
        elif remaining_s is not None and self.each.gpus:
            work = _WORK_PER_START["ready" if waiting == self.unfinished else "expected"]
            most = math.ceil(remaining_s / (work * max(pace.start_s, 1)))
        most = min(max(most, held, 1), waiting + 1 if self._service.own_weights else self.unfinished, self.unfinished)
        # Training takes every other device, so that it ends in as few waves as it can, and evaluation fills the last.
        least = int(self.feeding > 0)
        if self._context.later_rounds and held:
            least, most = 1, max(most, held)
        restart_s = pace.start_s if self.ready else 0
        return Demand(self.name, self.each, least, self._capped(most), False, waiting, remaining_s, held, restart_s)

    def advance(self, workers: int) -> None:
        self._pace.observe(self._replicas)
        for replica in list(self._replicas):
            self._collect(replica)
        self._fail_what_cannot_start()
        # Least useful last: those are the ones that get no more tasks, and stop once they are idle.
        self._replicas.sort(key=lambda replica: (not replica.running, not replica.serving, not replica.is_parked))
        for replica in self._replicas[workers:]:
            if not (replica.running or replica.is_parked):
                self._stop(replica)
        kept = self._replicas[:workers]
        serving = [replica for replica in kept if replica.serving and not self._start_failure(replica)]
        self._dispatch(serving, len(kept))
        for replica in serving:
            wanted = [] if replica.running else self._wanted_weights()
            if wanted and wanted[0] != replica.weights:
                self._switch(replica, wanted[0])
        while len(self._replicas) < workers and self._may_start_now and (wanted := self._wanted_weights()):
            self._start(wanted[0])

    def close(self) -> None:
        for replica in list(self._replicas):
            self._stop(replica)

    def end_round(self) -> None:
        for replica in list(self._replicas):
            if self._context.later_rounds is None or replica.running or replica.dead:
                self._stop(replica)

    def take_over(self, earlier: Pool) -> None:
        if isinstance(earlier, ActorPool) and (earlier._service.id, earlier.each) == (self._service.id, self.each):
            self._replicas = [each for each in earlier._replicas if _covers(each.workload, self.spec.workload)]
            earlier._replicas = [each for each in earlier._replicas if each not in self._replicas]
            self._pace = earlier._pace

    def _workload(self) -> Workload:
        """In a search, an engine is started with room for what later rounds will ask."""
        workload, later = super()._workload(), self._context.later_rounds
        if later is None:
            return workload
        if workload.adapters:
            workload = replace(workload, adapters=later.adapters, max_rank=max(workload.max_rank, later.max_rank))
        return replace(workload, context_tokens=2 * workload.context_tokens)

    def _wanted_weights(self) -> list[Served | None]:
        """The weights for which one more replica would have work, those that have the fewest first."""
        needs_no_input = (
            self._service.engine and not self._service.own_weights and (self.each.gpus or not self._replicas)
        )
        if needs_no_input and self.unfinished and None not in self._cannot_start:
            return [None]  # it starts while its inputs are made
        waiting = Counter(task.served for task in self.ready)
        held = Counter(replica.weights for replica in self._replicas)
        starting = Counter(replica.weights for replica in self._replicas if not replica.serving)
        wanted = (weights for weights, count in waiting.items() if count > starting[weights] * self._concurrency)
        return sorted((weights for weights in wanted if weights not in self._cannot_start), key=held.__getitem__)

    def _start(self, weights: Served | None) -> None:
        if self._service.engine and not self._replicas:
            self._context.observer.note(f"Starting {self.name}.")
        # One thread more than the engine takes, so that `close` never queues behind work.
        options = {"num_cpus": self.each.cpus, "num_gpus": self.each.gpus, "max_concurrency": self._concurrency + 1}
        is_parked, threads = self._may_park and not any(replica.is_parked for replica in self._replicas), None
        if is_parked:  # Ray would give it as many threads as it books cores
            options["num_cpus"], threads = 0, os.environ.get("OMP_NUM_THREADS", str(max(int(self.each.cpus), 1)))
        actor = ray.remote(self._actor_class).options(**options).remote(self._context.folder, self.each.gpus, threads)
        placed = self._future_of(actor.placed.remote())
        self._replicas.append(_Replica(actor, placed, self._load(actor, weights), weights, self._workload(), is_parked))

    def _switch(self, replica: _Replica, weights: Served | None) -> None:
        if self._service.engine and self._service.engine.restarts_in_place:
            replica.started, replica.weights, replica.switched = self._load(replica.actor, weights), weights, True
            replica.workload = self._workload()
        else:
            self._stop(replica)

    def _load(self, actor: Any, weights: Served | None) -> Future[Failed | None]:
        return self._future_of(actor.start_engine.remote(self._service, self._workload(), weights, self._model_version))

    def _dispatch(self, free: list[_Replica], replicas: int) -> None:
        """Hand out ready tasks. The first replica to be up leaves their part to those that are still starting."""
        even_part = math.ceil(self._waiting / max(replicas, 1)) if len(free) < replicas else self._concurrency
        most = min(max(even_part, self._least_part), self._concurrency)
        while free := [replica for replica in free if len(replica.running) < most]:
            replica = min(free, key=lambda replica: len(replica.running))
            place = next((place for place, task in enumerate(self.ready) if task.served == replica.weights), None)
            if place is None:
                free.remove(replica)
            else:
                task = self.ready[place]
                del self.ready[place]
                self._context.activity.begin([task.unit.key], (self.name, id(replica)), self.name, self.devices)
                replica.running[task.unit.key] = self._future_of(replica.actor.compute.remote([task]))

    def _fail_what_cannot_start(self) -> None:
        if hopeless := self._cannot_start.keys() - {replica.weights for replica in self._replicas}:
            for task in self.ready:
                if task.served in hopeless:
                    self._context.events.put(replace(self._cannot_start[task.served], key=task.unit.key))
            self.ready = deque(task for task in self.ready if task.served not in hopeless)

    def _collect(self, replica: _Replica) -> None:
        """Report the replica's tasks that have ended, and stop it if it has died or hangs."""
        cluster = self._context.cluster
        if not replica.placed.done() or (replica.serving and not replica.running):
            replica.heard_at = time.monotonic()
        if replica.started.done() and not replica.dead and (failed := self._start_failure(replica)):
            replica.dead = True
            self._start_deaths[replica.weights] += 1
            process_at_fault = failed.process_died or replica.switched
            if not process_at_fault or self._start_deaths[replica.weights] > cluster.retries:
                self._cannot_start[replica.weights] = replace(failed, process_died=False)
        for key, future in list(replica.running.items()):
            if future.done():
                del replica.running[key]
                self._pace.units += 1
                if error := future.exception():
                    outcome: Finished | Failed = replace(self._death(replica, error), key=key)
                else:
                    [outcome], replica.heard_at = future.result(), time.monotonic()
                    outcome = _with_log(outcome) if isinstance(outcome, Failed) and outcome.process_died else outcome
                replica.dead |= isinstance(outcome, Failed) and outcome.process_died
                self._report(outcome)
        if replica.dead and not replica.running:
            self._stop(replica)
        elif time.monotonic() - replica.heard_at > cluster.hang_s:
            ray.kill(replica.actor)  # its calls then fail, and are collected as any death is

    def _start_failure(self, replica: _Replica) -> Failed | None:
        if error := replica.started.exception():
            failed = self._death(replica, error)
        elif found := replica.started.result():
            failed = _with_log(found)
        else:
            return None
        return replace(failed, message=f"{self.name} did not start: {failed.message}")

    def _death(self, replica: _Replica, error: BaseException) -> Failed:
        silent_s = time.monotonic() - replica.heard_at
        return death(f"the process of {self.name}", str(error), silent_s, self._context.cluster.hang_s, log_folder())

    def _stop(self, replica: _Replica) -> None:
        self._replicas.remove(replica)
        if replica.started.done() and not replica.running:
            with contextlib.suppress(ray.exceptions.RayError):  # it is killed either way, with its children
                ray.get(replica.actor.close.remote(), timeout=_STOP_WITHIN_S)
        ray.kill(replica.actor)

    def _future_of(self, reference: Any) -> Future[Any]:
        """A future for a remote call, which wakes the scheduler when the call ends."""
        future: Future[Any] = reference.future()
        future.add_done_callback(lambda _: self._context.events.put(None))
        return future


def _covers(running: Workload, wanted: Workload) -> bool:
    """Whether an engine that was started for one workload can serve another."""
    has_context = not running.context_tokens or 0 < wanted.context_tokens <= running.context_tokens
    return has_context and wanted.max_rank <= running.max_rank


def _with_log(failed: Failed) -> Failed:
    return replace(failed, message=f"{failed.message.rstrip('.')}. Its log is in {log_folder()} on its node.")
