"""The runner of `cluster=inline`: every unit is computed in this process, one at a time, with no Ray."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sweeps.config.cluster import Callbacks
from sweeps.jobs.events import Failed, Finished, Logged
from sweeps.jobs.executor import JobExecutor, Served, Task
from sweeps.runner.devices import Amount, Demand
from sweeps.runner.pools import Pool, PoolContext, PoolSpec
from sweeps.runner.runner import Runner
from sweeps.runner.scheduler import Placement

_THIS_PROCESS = Amount(cpus=1, gpus=0)


class InlineRunner(Runner):
    """Uses the same scheduler and jobs as Ray's runner. A breakpoint in a plug-in stops in the user's terminal."""

    def track(self, callbacks: Callbacks, experiment: str) -> None:
        self._observer.warning("callbacks need Ray, so an inline run logs its training only to the results folder.")

    def _place(self, specs: Sequence[PoolSpec], context: PoolContext) -> Placement:
        self._observer.debugging()
        return Placement(
            pools=[InlinePool(spec, _THIS_PROCESS, context) for spec in specs],
            streaming=False,
            nodes=lambda: [_THIS_PROCESS],
            description="Running in this process, with no Ray.",
        )


class InlinePool(Pool):
    """Computes one task each time it is advanced. Pools take turns, so only one holds a model at a time."""

    busy = False
    working = False
    _executor: JobExecutor | None = None
    _served: Served | None = None
    _start_failure: Failed | None = None

    def demand(self) -> Demand:
        return Demand(self.name, self.per_worker, least=1, most=1)

    def advance(self, workers: int) -> None:
        if not workers:
            self.close()
        elif self.ready:
            outcome = self._compute(self.ready.popleft())
            if isinstance(outcome, Failed) and outcome.process_died:
                self.close()  # the retry starts a new engine
            self._report(outcome)

    def close(self) -> None:
        if self._executor:
            self._executor.close()
            self._executor = None
            if weights := sys.modules.get("sweeps.models.networks"):  # the next pool may need the device's memory
                weights.unload_networks()

    def _compute(self, task: Task) -> Finished | Failed:
        executor = self._executor_for(task.served)
        if failed := self._start_failure:
            return replace(failed, key=task.unit.key, message=f"{self.name} did not start: {failed.message}")

        def on_step(key: str, values: Mapping[str, float]) -> None:
            self._context.activity.step(Logged(key, values))
            self._context.observer.step(task.unit, values)

        self._context.activity.begin([task.unit.key], self, self.name, self.devices)
        [outcome] = executor.compute([task], on_step)
        return outcome

    def _executor_for(self, weights: Served | None) -> JobExecutor:
        """An executor whose engine, if the pool has one, was started with these weights."""
        if weights != self._served:
            self.close()
        if self._executor is None:
            self._executor = JobExecutor(self._context.folder, self._context.cluster.save_every_s)
            self._served = weights
            if service := self.spec.service:
                workload = self._workload()
                self._start_failure = self._executor.start_engine(service, workload, weights, self._model_version)
        return self._executor
