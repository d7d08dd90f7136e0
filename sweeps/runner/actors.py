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
from sweeps.jobs.executor import Served, Task
from sweeps.runner.devices import Amount, Demand
from sweeps.runner.pools import Pool, PoolContext, PoolSpec
from sweeps.runner.ray_cluster import Silence, death, with_log_folder
from sweeps.runner.stacks import take_blocks
from sweeps.runner.worker import LOOK_CLOSER_AFTER, ServiceActor

_STOP_WITHIN_S = 3
_ASK_EVERY_S = 1
_TRY_OCCUPIED_EVERY_S = 15
_ANSWER_WITHIN_S = 3
_GUESSED_START_S = {"gpu": 60, "cpu": 10}
_TRAINING_PER_EARLY_START = 15
"""The first seed is scored early only while this many times an engine's start is left to train."""
_WORK_PER_EARLY_TURN = 5
_WORK_PER_START = {"ready": 1.0, "expected": 0.1}
"""The least work that a new replica is started for, as a multiple of the time that a start takes.

While its inputs are still being made, a start delays nothing.
"""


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
    is_dead: bool = False
    has_switched: bool = False
    start_began_at: float = field(default_factory=time.monotonic)
    silence: Silence = field(default_factory=Silence)
    question: Future[tuple[float, bool]] | None = None
    """The open question about its progress."""
    asked_at: float = 0.0
    occupied_since: float = 0.0
    """When its engine first found too little free memory on its GPU."""
    try_again_at: float | None = None

    @property
    def is_starting(self) -> bool:
        return self.placed.done() and not self.started.done()

    @property
    def is_serving(self) -> bool:
        return self.started.done() and not self.is_dead

    def is_hung(self, hang_s: float) -> bool:
        """Whether it has been silent for too long. Before that is believed, it is asked about its progress."""
        now = time.monotonic()
        if self.question is None:
            if self.silence.seconds > LOOK_CLOSER_AFTER * hang_s and now - self.asked_at >= _ASK_EVERY_S:
                self.question = self.actor.silence.remote().future()
                self.asked_at = now
            return False
        if not self.question.done():  # native code may hold the GIL
            return now - self.asked_at > _ANSWER_WITHIN_S and self.silence.is_hang(hang_s)
        answer = self.question
        self.question = None
        if not answer.exception():
            silent_s, self.silence.reports_progress = answer.result()
            self.silence.since = max(self.silence.since, now - silent_s)
        return self.silence.is_hang(hang_s)


@dataclass
class _ServiceTimes:
    """How long a pool's units and starts have taken."""

    busy_s: float = 0.0
    units: int = 0
    start_s: float = 0.0
    counted_at: float = field(default_factory=time.monotonic)

    def count(self, replicas: Sequence[_Replica]) -> None:
        """Count the time since the last call."""
        now = time.monotonic()
        for replica in replicas:
            if replica.running:
                self.busy_s += now - self.counted_at
            if replica.is_starting:
                self.start_s = max(self.start_s, now - replica.start_began_at)
        self.counted_at = now


class ActorPool(Pool):
    """The actors of one service.

    A replica serves one set of full weights at a time, and any adapters of them.
    """

    def __init__(self, spec: PoolSpec, per_worker: Amount, context: PoolContext, *, is_one_node: bool) -> None:
        super().__init__(spec, per_worker, context)
        assert spec.service is not None
        self._service = spec.service
        # Ray names a process after its class, so `top` shows EngineActor or JudgeActor.
        self._actor_class = type(f"{spec.role.title()}Actor", (ServiceActor,), {})
        self._concurrency = spec.service.engine.concurrency if spec.service.engine else 1
        self._replicas: list[_Replica] = []
        self._occupied: list[_Replica] = []
        """The replicas whose GPUs hold something else. They keep them from Ray, or each new one would be put there."""
        self._cannot_start: dict[Served | None, Failed] = {}
        self._failed_starts: Counter[Served | None] = Counter()
        self._may_park = context.is_search and not per_worker.gpus and (is_one_node or not per_worker.cpus)
        self._times = _ServiceTimes()
        self._is_scoring_early = False

    @property
    def busy(self) -> bool:
        return any(replica.running for replica in self._replicas)

    @property
    def working(self) -> bool:
        return self.busy or bool(self._occupied) or any(replica.is_starting for replica in self._replicas)

    @property
    def holds_up_training(self) -> bool:
        return bool(self.first.unfinished)

    @property
    def _waiting(self) -> int:
        return len(self.ready) + sum(len(replica.running) for replica in self._replicas)

    @property
    def _least_load(self) -> int:
        """The fewest tasks at once that are worth a replica."""
        return math.ceil(self._concurrency / 8)

    @property
    def _may_start_now(self) -> bool:
        """Replicas for work that is not ready yet start one at a time, or their imports would hold up other workers."""
        is_needed = self._waiting > len(self._replicas) * self._least_load
        if is_needed or (self.first.unfinished and not self._replicas):
            return True
        return self.may_warm_up and all(replica.placed.done() for replica in self._replicas)

    def claim(self) -> int:
        return max(super().claim(), self._early_replicas())

    def _early_replicas(self) -> int:
        """The replicas that score the first seed in the midst of training.

        Each costs a start. So they wait until they have as much work as that takes, or all that they will get. Where
        pools take turns, training stands still meanwhile, so they wait for several times as much.
        """
        waiting = len(self.early.waiting)
        start_s = self._times.start_s or _GUESSED_START_S["gpu" if self.per_worker.gpus else "cpu"]
        work_s = waiting * self._times.busy_s / self._times.units if self._times.units else 0.0
        if not waiting:
            self._is_scoring_early = False
        elif self.training_left_s >= _TRAINING_PER_EARLY_START * start_s:
            enough_s = start_s if self.is_beside_others else _WORK_PER_EARLY_TURN * start_s
            self._is_scoring_early |= work_s >= enough_s or waiting == len(self.early.unfinished)
        return max(int(work_s / (2 * start_s)), 1) if self._is_scoring_early else 0

    def demand(self) -> Demand:
        held = len(self._replicas)
        remaining_s = None
        if self._times.units:
            remaining_s = self.unfinished * self._times.busy_s / self._times.units
        most = min(max(self._useful_replicas(remaining_s), held, 1), self.unfinished)
        if self._service.own_weights:
            most = min(most, self._waiting + 1)
        # Training takes every other device, so that it ends in as few waves as it can, and evaluation fills the last.
        least = self.claim()
        if self._context.is_search and held:
            least = max(least, 1)
            most = max(most, held)
        occupied = len(self._occupied)
        if occupied and self._waiting:  # the devices that remain may be too few for every pool to have one
            least = max(least, 1)
        return Demand(
            self.name,
            self.per_worker,
            least=least + occupied,
            most=self._capped(most) + occupied,
            waiting=self._waiting,
            remaining_s=remaining_s,
            held=held + occupied,
            restart_s=self._times.start_s if self.ready else 0,
        )

    def advance(self, workers: int) -> None:
        self._times.count(self._replicas)
        for replica in list(self._replicas):
            self._collect(replica)
        for replica in list(self._occupied):
            self._try_occupied(replica, is_wanted=workers > 0)
        self._fail_what_cannot_start()
        workers = max(workers - len(self._occupied), 0)
        # Least useful last: those are the ones that get no more tasks, and stop once they are idle.
        self._replicas.sort(key=lambda replica: (not replica.running, not replica.is_serving, not replica.is_parked))
        for replica in self._replicas[workers:]:
            if not (replica.running or replica.is_parked):
                self._stop(replica)
        kept = self._replicas[:workers]
        serving = [replica for replica in kept if replica.is_serving and not self._start_failure(replica)]
        self._dispatch(serving, len(kept))
        for replica in serving:
            wanted = [] if replica.running else self._wanted_weights()
            if wanted and wanted[0] != replica.weights:
                self._switch(replica, wanted[0])
        while len(self._replicas) < workers and self._may_start_now:
            wanted = self._wanted_weights()
            if not wanted:
                break
            self._start(wanted[0])

    def close(self) -> None:
        for replica in [*self._replicas, *self._occupied]:
            self._stop(replica)

    def end_round(self) -> None:
        for replica in [*self._replicas, *self._occupied]:
            if not self._context.is_search or replica.running or replica.is_dead or replica in self._occupied:
                self._stop(replica)

    def take_over(self, earlier: Pool) -> None:
        if not isinstance(earlier, ActorPool):
            return
        if earlier._service.id == self._service.id and earlier.per_worker == self.per_worker:
            self._replicas = [replica for replica in earlier._replicas if _covers(replica.workload, self.spec.workload)]
            earlier._replicas = [replica for replica in earlier._replicas if replica not in self._replicas]
            self._times = earlier._times

    def _useful_replicas(self, remaining_s: float | None) -> int:
        """How many replicas its work would repay. `remaining_s` is that work's time, once a unit has been timed."""
        to_hold_all = math.ceil(self.unfinished / self._concurrency)
        if not self.per_worker.gpus:
            return to_hold_all
        if remaining_s is None:
            return max(to_hold_all, math.ceil(self._waiting / self._least_load))
        work_per_start = _WORK_PER_START["ready" if self._waiting == self.unfinished else "expected"]
        return math.ceil(remaining_s / (work_per_start * max(self._times.start_s, 1)))

    def _workload(self) -> Workload:
        """In a search, an engine is started with room for what later rounds will ask."""
        workload = super()._workload()
        later = self._context.later_rounds
        if later is None:
            return workload
        if workload.adapters:
            workload = replace(workload, adapters=later.adapters, max_rank=max(workload.max_rank, later.max_rank))
        return replace(workload, context_tokens=2 * workload.context_tokens)

    def _wanted_weights(self) -> list[Served | None]:
        """The weights for which one more replica would have work, those that have the fewest first."""
        needs_no_input = self._service.engine and not self._service.own_weights
        may_start_early = needs_no_input and (self.per_worker.gpus or not self._replicas)
        if may_start_early and self.unfinished and None not in self._cannot_start:
            return [None]  # it starts while its inputs are made
        held = Counter(replica.weights for replica in self._replicas)
        starting = Counter(replica.weights for replica in self._replicas if not replica.is_serving)
        wanted = []
        for weights, waiting in Counter(task.served for task in self.ready).items():
            if waiting > starting[weights] * self._concurrency and weights not in self._cannot_start:
                wanted.append(weights)
        return sorted(wanted, key=lambda weights: held[weights])

    def _start(self, weights: Served | None) -> None:
        if self._service.engine and not (self._replicas or self._occupied):
            self._context.observer.note(f"Starting {self.name}.")
        cpus = self.per_worker.cpus
        threads = None
        is_parked = self._may_park and not any(replica.is_parked for replica in self._replicas)
        if is_parked:  # Ray would give it as many threads as it books cores
            threads = os.environ.get("OMP_NUM_THREADS", str(max(int(cpus), 1)))
            cpus = 0
        # One thread more than the engine takes, so that `silence` and `close` never queue behind work.
        options = {"num_cpus": cpus, "num_gpus": self.per_worker.gpus, "max_concurrency": self._concurrency + 1}
        actor_class = ray.remote(self._actor_class).options(**options)
        actor = actor_class.remote(self._context.folder, self.per_worker.gpus, threads)
        placed = self._future_of(actor.placed.remote())
        started = self._load(actor, weights)
        self._replicas.append(_Replica(actor, placed, started, weights, self._workload(), is_parked))

    def _switch(self, replica: _Replica, weights: Served | None) -> None:
        """Have a replica take other weights. If its process cannot, it says so as a failed start."""
        replica.started = self._load(replica.actor, weights)
        replica.weights = weights
        replica.workload = self._workload()
        replica.has_switched = True
        replica.start_began_at = time.monotonic()
        replica.silence = Silence()

    def _load(self, actor: Any, weights: Served | None) -> Future[Failed | None]:
        return self._future_of(actor.start_engine.remote(self._service, self._workload(), weights, self._model_version))

    def _dispatch(self, serving: list[_Replica], replicas: int) -> None:
        """Hand out ready tasks. The first replica to be up leaves their part to those that are still starting."""
        most = self._concurrency
        if len(serving) < replicas:
            even_load = math.ceil(self._waiting / replicas)
            most = min(max(even_load, self._least_load), most)
        free = [replica for replica in serving if len(replica.running) < most]
        while free:
            replica = min(free, key=lambda replica: len(replica.running))
            taken = self._take_tasks_for(replica.weights, replicas)
            if tasks := list(filter(self.may_begin, taken)):
                keys = [task.unit.key for task in tasks]
                self._context.activity.begin(keys, (self.name, id(replica)), self.name, self.devices)
                replica.running |= dict.fromkeys(keys, self._future_of(replica.actor.compute.remote(tasks)))
            if not taken or len(replica.running) >= most:
                free.remove(replica)

    def _take_tasks_for(self, weights: Served | None, replicas: int) -> list[Task]:
        for place, task in enumerate(self.ready):
            if task.served == weights:
                return take_blocks(self.ready, place, on_gpu=self.per_worker.gpus > 0, workers=replicas)
        return []

    def _fail_what_cannot_start(self) -> None:
        hopeless = self._cannot_start.keys() - {replica.weights for replica in self._replicas if replica.placed.done()}
        if not hopeless:
            return
        for replica in [*self._replicas, *self._occupied]:
            if replica.weights in hopeless:
                self._stop(replica)
        for task in self.ready:
            if task.served in hopeless:
                self._context.events.put(replace(self._cannot_start[task.served], key=task.unit.key))
        self.ready = deque(task for task in self.ready if task.served not in hopeless)

    def _collect(self, replica: _Replica) -> None:
        """Report the replica's tasks that have ended, and stop it if it has died or hangs."""
        if not replica.placed.done():
            replica.start_began_at = time.monotonic()
            replica.silence.end()
        elif replica.is_serving:
            if failed := self._start_failure(replica):
                self._on_failed_start(replica, failed)
                return
            if not replica.running:
                replica.silence.end()
        for key, future in list(replica.running.items()):
            if future.done():
                del replica.running[key]
                self._times.units += 1
                self._failed_starts[replica.weights] = 0
                self._report(self._outcome(replica, key, future))
        if replica.is_dead and not replica.running:
            self._stop(replica)
        elif replica.is_hung(self._context.cluster.hang_s):
            ray.kill(replica.actor)  # its calls then fail, and are collected as any death is

    def _on_failed_start(self, replica: _Replica, failed: Failed) -> None:
        """Have another replica take its place, unless these weights have failed to start too often in a row."""
        if failed.needs_new_process:
            self._stop(replica)
            self._warn_of_failed_reload(failed)
            return
        if failed.lacks_memory and self.per_worker.gpus:
            self._context.observer.warning(f"{failed.message} It waits for that GPU, and other GPUs are tried.")
            self._replicas.remove(replica)
            self._occupied.append(replica)
            replica.occupied_since = time.monotonic()
            return
        self._stop(replica)
        self._failed_starts[replica.weights] += 1
        retries = self._context.cluster.retries
        if not replica.has_switched:  # otherwise the earlier weights may be the cause
            retries = failed.retries_within(retries)
        if self._failed_starts[replica.weights] <= retries:
            self._context.observer.warning(f"{failed.message} Trying again.")
        else:
            self._give_up(replica.weights, failed)

    def _try_occupied(self, replica: _Replica, *, is_wanted: bool) -> None:
        """Start its engine again now and then, for at most `cluster.wait_s` if no other GPU serves its weights."""
        if not is_wanted:
            self._stop(replica)
            return
        if not replica.started.done():
            return
        failed = self._start_failure(replica)
        now = time.monotonic()
        is_served = any(other.is_serving and other.weights == replica.weights for other in self._replicas)
        if failed is None or not failed.lacks_memory:  # it is then handled as any other replica is
            self._occupied.remove(replica)
            self._replicas.append(replica)
        elif now - replica.occupied_since > self._context.cluster.wait_s and not is_served:
            self._stop(replica)
            self._give_up(replica.weights, failed)
        elif replica.try_again_at is None:
            replica.try_again_at = now + _TRY_OCCUPIED_EVERY_S
        elif now >= replica.try_again_at:
            replica.try_again_at = None
            replica.started = self._load(replica.actor, replica.weights)

    def _give_up(self, weights: Served | None, failed: Failed) -> None:
        """Start no more replicas for these weights. Those that are up go on, and without any their tasks fail."""
        if any(replica.is_serving and replica.weights == weights for replica in self._replicas):
            self._context.observer.warning(f"{failed.message} The replicas that are up go on without it.")
        self._cannot_start[weights] = replace(failed, process_died=False)

    def _outcome(self, replica: _Replica, key: str, future: Future[list[Finished | Failed]]) -> Finished | Failed:
        if error := future.exception():
            replica.is_dead = True
            return replace(self._death(replica, error), key=key)
        replica.silence.end()
        [outcome] = [outcome for outcome in future.result() if outcome.key == key]
        if isinstance(outcome, Failed) and outcome.process_died:
            replica.is_dead = True
            return with_log_folder(outcome)
        return outcome

    def _start_failure(self, replica: _Replica) -> Failed | None:
        if error := replica.started.exception():
            failed = self._death(replica, error)
        elif refusal := replica.started.result():
            if refusal.needs_new_process:
                return refusal
            failed = with_log_folder(refusal)
        else:
            return None
        return replace(failed, message=f"{self.name} did not start: {failed.message}")

    def _death(self, replica: _Replica, error: BaseException) -> Failed:
        return death(f"the process of {self.name}", str(error), replica.silence, self._context.cluster.hang_s)

    def _stop(self, replica: _Replica) -> None:
        (self._occupied if replica in self._occupied else self._replicas).remove(replica)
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
