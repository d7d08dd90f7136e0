"""What every runner does: it checks that units can run, and then ensures that they exist."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from queue import SimpleQueue

from sweeps.config.cluster import Cluster
from sweeps.core import Hardware, InputError, RunStoppedError, Workload
from sweeps.core.contracts.engine import health_check
from sweeps.jobs.metering import ModelVersion
from sweeps.observer import Observer
from sweeps.planning.units.graph import Graph
from sweeps.planning.work.finder import Work
from sweeps.primitives.records import model_names
from sweeps.runner.activity import Activity
from sweeps.runner.devices import Demand, divide, probe_hardware
from sweeps.runner.pools import Pool, PoolContext, PoolSpec, group_into_pools
from sweeps.runner.priorities import Priorities, is_training_long
from sweeps.runner.scheduler import Placement, Scheduler
from sweeps.store import Failure, Folder, Unit

_BUDGET_MARGIN = 1.25
_MAX_REPAIRS = 8
"""Each pass over the graph can find that an input is damaged, the next pass that one's input, and so on."""


class Runner(ExitStack):
    """Computes a graph's missing units. A subclass says where. Use it in a `with` block, which frees its workers."""

    def __init__(self, cluster: Cluster, folder: Folder, observer: Observer) -> None:
        super().__init__()
        self._cluster = cluster
        self._folder = folder
        self._observer = observer
        self._hardware: Hardware | None = None
        self._has_announced = False
        self._given_up: set[str] = set()
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._model_versions: dict[str, ModelVersion] = {}
        self._last_pools: Sequence[Pool] = ()
        self.activity = Activity(cluster.max_device_hours)
        self.later_rounds: Workload | None = None
        """A search sets this to the most that its rounds will ask of an engine."""
        self.stopped: str | None = None
        """Why nothing more should be tried: an error that would recur, or the budget."""

    def hardware(self) -> Hardware:
        """The hardware that units will run on."""
        self._hardware = self._hardware or probe_hardware(use_gpu=self._cluster.gpus != 0)
        return self._hardware

    def admit(self, graph: Graph, work: Work) -> None:
        """Raise InputError if these units can never run here, and make their models available to the workers."""
        pools = group_into_pools(graph, work.todo)
        for pool in pools:
            self._check_server(pool, work)
        if pools:
            placement = self._place(pools, self._pool_context())
            if not self._has_announced:
                self._has_announced = True
                self._observer.note(placement.description)
            self._provide_models(graph, work.todo)

    def ensure(
        self, graph: Graph, work: Work, find_work: Callable[[], Work], on_failure: Callable[[Failure], None]
    ) -> None:
        """Compute `work`, and then what `find_work` still finds. A unit that has failed here is not tried again."""
        passes: Counter[int] = Counter()
        while max(passes.values(), default=0) < _MAX_REPAIRS:
            for key, unit in graph.units.items():  # a search's later round may build on what an earlier one gave up
                if self._given_up.intersection(unit.inputs.values()):
                    self._given_up.add(key)
            todo = [unit for unit in work.todo if unit.key not in self._given_up]
            if not todo or self.stopped:
                return
            self.activity.expect(graph, todo)
            todo = self._next_wave(graph, todo)
            passes[max(graph.seeds[unit.key] for unit in todo)] += 1
            self._schedule(graph, work, todo, on_failure)
            work = find_work()

    @abstractmethod
    def _place(self, specs: Sequence[PoolSpec], context: PoolContext) -> Placement:
        """Make a pool for each spec, without starting a worker. Raises InputError for a pool that can never fit."""

    def _schedule(self, graph: Graph, work: Work, todo: Sequence[Unit], on_failure: Callable[[Failure], None]) -> None:
        """One pass over these units."""
        specs = group_into_pools(graph, todo)
        context = self._pool_context()
        placement = self._place(specs, context) if specs else Placement([], streaming=False, nodes=list)
        self._hand_over(placement.pools)
        scheduler = Scheduler(graph, work.ledger, placement, context)
        self._observer.began(todo)
        scheduler.run(todo, self._priorities(graph, todo, placement), on_failure)
        self._given_up |= scheduler.given_up
        self.stopped = self.stopped or scheduler.stopped

    def _priorities(self, graph: Graph, todo: Sequence[Unit], placement: Placement) -> Priorities:
        has_pilots = self._cluster.fail_early
        if has_pilots and not placement.streaming:
            trainers = [pool for pool in placement.pools if not pool.spec.service][:1]
            at_once = divide(placement.nodes(), [Demand("", pool.per_worker, 0, len(todo)) for pool in trainers])
            has_pilots = is_training_long(graph, todo, self.activity.known, workers=max([1, *at_once]))
        return Priorities.of(graph, todo, has_pilots=has_pilots, scores_early=self.later_rounds is None)

    def _check_server(self, pool: PoolSpec, work: Work) -> None:
        """Raise InputError if the pool's server is not there, or has another version than gave the stored units."""
        service = pool.service
        if not (service and service.engine and service.model):
            return
        served_now = health_check(service.engine, service.model, pool.decodings)
        stored_names = model_names(work.served_by.get(str(service.model.revision), ()))
        # Stored units can have several names, as when two servers each have their own for one model.
        expected = (stored_names & model_names(served_now)) or stored_names
        setting = "judge.model" if pool.role == "judge" else "model"
        version = self._model_versions.setdefault(service.id, ModelVersion(setting))
        version.name = version.name or max(expected, default=None)
        try:
            version.check(served_now)
        except RunStoppedError as error:
            raise InputError(str(error)) from None

    def _next_wave(self, graph: Graph, todo: list[Unit]) -> list[Unit]:
        """Under a budget, the next seed of every candidate, and as many more as should fit. Otherwise, all."""
        left_s = self.activity.device_s_left
        if left_s is None:
            return todo
        last, *later = sorted({graph.seeds[unit.key] for unit in todo})
        for seed in later:
            needed_s = self.activity.device_seconds_of(unit.key for unit in todo if graph.seeds[unit.key] <= seed)
            if needed_s is None or _BUDGET_MARGIN * needed_s > left_s:
                break
            last = seed
        if later and last < later[-1]:
            self._observer.note(f"To keep to the budget, every candidate is first finished up to seed {last}.")
        return [unit for unit in todo if graph.seeds[unit.key] <= last]

    def _hand_over(self, pools: Sequence[Pool]) -> None:
        """Give these pools the engines that the last ones left running, and stop the others."""
        for earlier in self._last_pools:
            for pool in pools:
                pool.take_over(earlier)
            earlier.close()
        self._last_pools = pools
        for pool in pools:
            self.callback(pool.close)

    def _provide_models(self, graph: Graph, todo: Sequence[Unit]) -> None:
        """Download each model once, so that the workers on this machine do not all download it."""
        needs = [graph.jobs[unit.key].needs for unit in todo if "model" not in unit.inputs]
        for model in dict.fromkeys(need.model for need in needs if need.loads_weights):
            if model and model.name:
                if not model.is_downloaded:
                    self._observer.note(f"Downloading {model.name}.")
                model.folder()

    def _pool_context(self) -> PoolContext:
        return PoolContext(
            folder=self._folder,
            cluster=self._cluster,
            events=SimpleQueue(),
            observer=self._observer,
            activity=self.activity,
            spent=self._spent,
            model_versions=self._model_versions,
            later_rounds=self.later_rounds,
        )
