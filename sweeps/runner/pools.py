"""Pools of workers: which units share one, and what the scheduler asks of it."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from queue import SimpleQueue
from typing import ClassVar

from sweeps.config.cluster import Cluster
from sweeps.core import Decoding, Estimate, Resources, Workload
from sweeps.jobs.context import Service
from sweeps.jobs.events import Event, Failed, Finished
from sweeps.jobs.executor import Task
from sweeps.jobs.job import Needs
from sweeps.jobs.metering import ModelVersion
from sweeps.observer import Observer
from sweeps.planning.units.graph import Graph
from sweeps.runner.activity import Activity
from sweeps.runner.devices import Amount, Demand, amount_for, shared_amount
from sweeps.store import Folder, Unit, in_flow_order

_NO_DEVICE = Resources(cpus=0, gpus=0, max_workers=1)
"""The resources of a service without an engine, such as a rule-based judge, which is too quick to need a device."""


@dataclass(frozen=True)
class PoolSpec:
    """Units that the same workers can compute: trials with equal resources, or the jobs of one service."""

    keys: list[str]
    name: str
    """What messages call the pool: "the trainer", or "the judge's vllm engine for Qwen/Qwen3-8B"."""
    role: str
    resources: Resources
    """What one worker holds."""
    service: Service | None
    workload: Workload
    knows_memory: bool
    """Whether any of its jobs has an estimate of its memory."""
    decodings: list[Decoding]
    """The sampling parameters that its jobs will send."""
    runs_per_gpu: int = 1
    """How many of its trials, each in a process of its own, it takes to keep a GPU busy."""

    def amount_on(self, nodes: Sequence[Amount]) -> Amount:
        """What one of its workers holds of these nodes."""
        amount = amount_for(self.resources, nodes)
        if amount.gpus and self.resources.gpus is None and not self.service:
            return shared_amount(amount, nodes, len(self.keys), self.runs_per_gpu)
        return amount


def group_into_pools(graph: Graph, todo: Sequence[Unit]) -> list[PoolSpec]:
    """The pools of these units: trials before services, each in the order of the flow. The driver's units have none."""
    kinds = in_flow_order(unit.kind for unit in todo)
    groups: defaultdict[Hashable, dict[str, Needs]] = defaultdict(dict)
    for unit in sorted(todo, key=lambda unit: kinds.index(unit.kind)):
        needs = graph.jobs[unit.key].needs
        if needs.service:
            groups[needs.service.id][unit.key] = needs
        elif needs.resources:
            groups[needs.resources][unit.key] = needs
    specs = [_spec_of(group, graph.estimates) for group in groups.values()]
    return sorted(specs, key=lambda spec: spec.service is not None)


def _spec_of(needs: dict[str, Needs], known_estimates: Mapping[str, Estimate]) -> PoolSpec:
    first = next(iter(needs.values()))
    service = first.service
    if service and service.engine and service.model:
        name = service.title(first.role)
        resources = service.engine.resources
    else:
        name = f"the {first.role}"
        resources = first.resources or _NO_DEVICE
    estimates = {key: known_estimates.get(key, Estimate(0, 0)) for key in needs}
    ranks = {need.weights.adapter: need.weights.rank for need in needs.values() if need.weights.adapter}
    contexts = [estimate.context_tokens for estimate in estimates.values()]
    workload = Workload(
        adapters=len(ranks),
        max_rank=max(ranks.values(), default=0),
        deterministic=bool(service and service.deterministic),
        context_tokens=max(contexts) if all(contexts) else 0,
    )
    decodings = chain.from_iterable(need.decodings for need in needs.values())
    has_stacks = any(need.stack_key for need in needs.values())
    return PoolSpec(
        keys=list(needs),
        name=name,
        role=first.role,
        resources=resources,
        service=service,
        workload=workload,
        knows_memory=any(estimate.least_bytes for estimate in estimates.values()),
        decodings=list(dict.fromkeys(decodings)),
        runs_per_gpu=1 if has_stacks else min(estimate.runs_per_gpu for estimate in estimates.values()),
    )


@dataclass(frozen=True)
class OverBudget:
    """The event that a pool has not begun a task, since the budget does not cover it."""

    key: str


@dataclass(frozen=True)
class PoolContext:
    """What all pools of a run share."""

    folder: Folder
    cluster: Cluster
    events: SimpleQueue[Event | OverBudget | None]
    """Any thread may put an event here. None only wakes the scheduler."""
    observer: Observer
    activity: Activity
    spent: defaultdict[str, float]
    """The money that each service has cost, by its id, over all rounds of a search."""
    model_versions: dict[str, ModelVersion]
    """The version that each service's model must keep, by the service's id."""
    later_rounds: Workload | None = None
    """In a search: the most that its rounds will ask of an engine. Engines then stay up when their work is done."""

    @property
    def is_search(self) -> bool:
        return self.later_rounds is not None


@dataclass
class Urgent:
    """The keys of a pool's units that go before training."""

    unfinished: set[str] = field(default_factory=set)
    waiting: set[str] = field(default_factory=set)
    """Those that are ready or running."""

    def discard(self, key: str) -> None:
        self.unfinished.discard(key)
        self.waiting.discard(key)


class Pool(ABC):
    """Workers of one kind. Every task that it takes from `ready` ends in a Finished, Failed or OverBudget event."""

    exclusive: ClassVar[bool] = False
    """Whether only one pool of this class can run at a time."""

    def __init__(self, spec: PoolSpec, per_worker: Amount, context: PoolContext) -> None:
        self.spec = spec
        self.name = spec.name
        self.per_worker = per_worker
        self.ready: deque[Task] = deque()
        self.unfinished = 0
        """The number of its units that are running, ready or waiting for an input. The scheduler keeps the count."""
        self.first = Urgent()
        """Its pilots, and what a training run waits for, such as a recipe's probes."""
        self.early = Urgent()
        """Its units that score the first seed."""
        self.training_left_s = 0.0
        """The workers' time that the run's training still needs. 0 until a training run has ended."""
        self.is_beside_others = False
        """Whether pools run side by side, so that it can hold a device for work that is not ready."""
        self.adapted_layers: tuple[str, ...] = ()
        """The layers of a blank adapter with which its engine must start, where a pilot is to show that it can."""
        self.may_warm_up = True
        """Whether it may start workers for work that is not ready. Not while training is about to take devices."""
        self._context = context

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether it has taken tasks that have not ended."""

    @property
    @abstractmethod
    def working(self) -> bool:
        """Whether any worker is doing something, rather than idle or waiting for room."""

    @property
    def holds_up_training(self) -> bool:
        """Whether training runs are waiting for this pool to make their inputs, or to start them."""
        return False

    def claim(self) -> int:
        """How many workers it gets before training gets any."""
        return int(bool(self.first.unfinished if self.is_beside_others else self.first.waiting))

    @abstractmethod
    def demand(self) -> Demand: ...

    @abstractmethod
    def advance(self, workers: int) -> None:
        """Move towards this many workers, and hand them ready tasks. Does not wait for work to end."""

    @abstractmethod
    def close(self) -> None:
        """Stop every worker."""

    def may_begin(self, task: Task) -> bool:
        """Whether the budget covers a task. If not, the scheduler is told, and the pool must drop the task."""
        if not self.devices or self._context.activity.reserve(task.unit.key):
            return True
        self._context.events.put(OverBudget(task.unit.key))
        return False

    def end_round(self) -> None:
        """Stop the workers that a search's next round could not use. Outside a search, that is all of them."""
        self.close()

    def take_over(self, earlier: "Pool") -> None:  # noqa: B027
        """Take the workers that a pool of the round before has left running, if they can do this pool's work."""

    @property
    def devices(self) -> float:
        """What one worker counts for in device-hours: its GPUs, or 1 if it runs a model on the CPU."""
        if self.per_worker.gpus:
            return self.per_worker.gpus
        service = self.spec.service
        return 1.0 if service is None or service.local_model else 0.0

    @property
    def _model_version(self) -> ModelVersion:
        assert self.spec.service is not None
        return self._context.model_versions.get(self.spec.service.id) or ModelVersion()

    def _capped(self, workers: int) -> int:
        return min(workers, self.spec.resources.max_workers or workers)

    def _warn_of_failed_reload(self, failed: Failed) -> None:
        """An engine that only declines to reload gives no message, and is replaced in silence."""
        if failed.message:
            self._context.observer.warning(f"{self.name} starts anew, since its reload failed: {failed.message}")

    def _workload(self) -> Workload:
        """The workload of an engine that starts now."""
        assert self.spec.service is not None
        spent = self._context.spent[self.spec.service.id]
        adapted_layers = self.adapted_layers if self.first.unfinished else ()
        return replace(self.spec.workload, spent=spent, adapted_layers=adapted_layers)

    def _report(self, outcome: Finished | Failed) -> None:
        """Tell the scheduler that a task has ended."""
        if self.spec.service and isinstance(outcome, Finished):
            self._context.spent[self.spec.service.id] += outcome.manifest.usage.get("cost", 0.0)
        self._context.events.put(outcome)
