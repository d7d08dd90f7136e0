"""A pool of workers, as the scheduler sees it: Tune trials, Ray actors, or this process."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import ClassVar

from sweeps.config.cluster import Cluster
from sweeps.core import Workload
from sweeps.jobs.events import Event, Failed, Finished
from sweeps.jobs.executor import Task
from sweeps.jobs.usage import ModelVersion
from sweeps.observer import Observer
from sweeps.runner.activity import Activity
from sweeps.runner.assignment import PoolSpec
from sweeps.runner.devices import Amount, Demand
from sweeps.store import Folder


@dataclass(frozen=True)
class PoolContext:
    """What all pools of a run share."""

    folder: Folder
    cluster: Cluster
    events: SimpleQueue[Event | None]
    """Any thread may put an event here. None only wakes the scheduler."""
    observer: Observer
    activity: Activity
    spent: defaultdict[str, float]
    """The money that each service has cost, by its id, over all rounds of a search."""
    model_versions: dict[str, ModelVersion]
    """The version that each service's model must keep, by the service's id."""
    later_rounds: Workload | None = None
    """In a search: the most that its rounds will ask of an engine. Engines then stay up when their work is done."""


class Pool(ABC):
    """Workers of one kind. Every task that it takes from `ready` ends in one Finished or Failed event."""

    exclusive: ClassVar[bool] = False
    """Whether only one pool of this class can run at a time."""

    def __init__(self, spec: PoolSpec, each: Amount, context: PoolContext) -> None:
        """`each` is what one worker holds."""
        self.spec, self.name, self.each = spec, spec.name, each
        self.ready: deque[Task] = deque()
        self.unfinished = 0
        """The number of its units that are running, ready or waiting for an input. The scheduler keeps the count."""
        self.feeding = 0
        """How many of those a training run waits for, such as a recipe's probes."""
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

    @abstractmethod
    def demand(self) -> Demand: ...

    @abstractmethod
    def advance(self, workers: int) -> None:
        """Move towards this many workers, and hand them ready tasks. Does not wait for work to end."""

    @abstractmethod
    def close(self) -> None:
        """Stop every worker."""

    def withdraw(self) -> list[Task]:
        """Give back the tasks that no worker has begun."""
        tasks = list(self.ready)
        self.ready.clear()
        return tasks

    def end_round(self) -> None:
        """Stop the workers that a search's next round could not use. Outside a search, that is all of them."""
        self.close()

    def take_over(self, earlier: "Pool") -> None:  # noqa: B027
        """Take the workers that a pool of the round before has left running, if they can do this pool's work."""

    @property
    def devices(self) -> float:
        """What one worker counts for in device-hours: its GPUs, or 1 if it runs a model on the CPU."""
        service = self.spec.service
        return self.each.gpus or float(service is None or service.local_model is not None)

    @property
    def _model_version(self) -> ModelVersion:
        assert self.spec.service is not None
        return self._context.model_versions.get(self.spec.service.id) or ModelVersion()

    def _capped(self, workers: int) -> int:
        return min(workers, self.spec.resources.max_workers or workers)

    def _workload(self) -> Workload:
        """The workload of an engine that starts now."""
        return replace(self.spec.workload, spent=self._context.spent[self.spec.service.id if self.spec.service else ""])

    def _report(self, outcome: Finished | Failed) -> None:
        """Tell the scheduler that a task has ended."""
        if self.spec.service and isinstance(outcome, Finished):
            self._context.spent[self.spec.service.id] += outcome.manifest.usage.get("cost", 0.0)
        self._context.events.put(outcome)
