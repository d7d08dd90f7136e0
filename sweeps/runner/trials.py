"""Training runs, measurements and computed data sets, as Ray Tune trials."""

import logging
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ray import tune

from sweeps.core import Resources
from sweeps.runner.cluster import log_folder
from sweeps.runner.devices import Amount, Demand
from sweeps.runner.events import Failed, Finished, Step
from sweeps.runner.pool import Pool, Wiring
from sweeps.runner.stacks import into_stacks
from sweeps.runner.work import Task, Workbench, failure, hide_gpus, release_memory
from sweeps.store import Folder

_REPORT_EVERY_S = 1.0
_STOP_WITHIN_S = 15
_USABLE_MEMORY_SHARE = 0.6
_MOST_STACKED = {"cpu": 16, "gpu": 256}
"""On a CPU, larger stacks of small runs fall out of the cache and get slower."""


class TrialPool(Pool):
    """Runs whatever is ready as one Tune experiment, in a thread, and then whatever has become ready since."""

    exclusive = True  # Tune keeps global state, so a process runs one experiment at a time

    def __init__(self, name: str, resources: Resources, each: Amount, wiring: Wiring, memory_bytes: float) -> None:
        """`memory_bytes` is one worker's share."""
        super().__init__(name, resources, each, wiring)
        self._memory_bytes = memory_bytes
        self._experiment: _Experiment | None = None

    @property
    def busy(self) -> bool:
        return self._experiment is not None and not self._experiment.over.is_set()

    @property
    def working(self) -> bool:
        return self._experiment is not None and bool(self._experiment.running)

    def demand(self) -> Demand:
        if self._experiment and self.busy:
            held = max(1, min(self._experiment.workers, len(self._experiment.open)))
            return Demand(self.name, self.each, held, held)
        return Demand(self.name, self.each, 1, self._capped(len(self.ready)), greedy=True)

    def advance(self, workers: int) -> None:
        if workers and self.ready and not self.busy:
            most = _MOST_STACKED["gpu" if self.each.gpus else "cpu"]
            stacks = into_stacks(list(self.ready), workers, _USABLE_MEMORY_SHARE * self._memory_bytes, most)
            self._experiment = _Experiment(stacks, workers, self.each, self._wiring)
            self.ready.clear()
            threading.Thread(target=self._experiment.run, name="tune", daemon=True).start()

    def close(self) -> None:
        if self._experiment:
            self._experiment.stopping.set()
            self._experiment.over.wait(_STOP_WITHIN_S)


class _Experiment:
    def __init__(self, stacks: list[list[Task]], workers: int, each: Amount, wiring: Wiring) -> None:
        self.workers = workers
        self.open = {index: [task.unit.key for task in stack] for index, stack in enumerate(stacks)}
        self.running: set[int] = set()
        self.stopping, self.over = threading.Event(), threading.Event()
        self._stacks, self._each, self._wiring = stacks, each, wiring

    def run(self) -> None:
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # we report failures ourselves, once
        logging.getLogger("ray.train").setLevel(logging.CRITICAL)
        trial = tune.with_parameters(_trial, stacks=self._stacks, folder=self._wiring.folder, gpus=self._each.gpus)
        try:
            # Tune's own state is pickled and never read back, so it stays out of the results folder.
            with tempfile.TemporaryDirectory(prefix="sweeps-tune-", ignore_cleanup_errors=True) as state:
                tune.Tuner(
                    tune.with_resources(trial, {"cpu": self._each.cpus, "gpu": self._each.gpus}),
                    param_space={"task": tune.grid_search(list(self.open))},
                    tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=self.workers),
                    run_config=tune.RunConfig(
                        storage_path=state, verbose=0, callbacks=[_Relay(self)], stop=_Stop(self)
                    ),
                ).fit()
            raise RuntimeError("Tune ended without running this trial")
        except Exception as error:
            for index, keys in list(self.open.items()):
                self.end(index, [failure(key, error) for key in keys])
        finally:
            self.over.set()
            self._wiring.events.put(None)

    def on_result(self, index: int, result: Mapping[str, Any]) -> None:
        for step in result.get("steps", []):
            self._wiring.events.put(step)
        if "outcomes" in result:
            self.end(index, result["outcomes"])

    def end(self, index: int, outcomes: Sequence[Finished | Failed]) -> None:
        self.running.discard(index)
        if self.open.pop(index, None) is not None:
            for outcome in outcomes:
                self._wiring.events.put(outcome)


class _DriverSide:
    """Tune pickles its callbacks to save its state. Ours hold locks, and have no state worth saving."""

    def __init__(self, experiment: _Experiment) -> None:
        self._experiment = experiment

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __deepcopy__(self, memo: object) -> "_DriverSide":
        return self


class _Relay(_DriverSide, tune.Callback):  # type: ignore[misc]
    def on_trial_start(self, iteration: int, trials: object, trial: Any, **info: object) -> None:
        self._experiment.running.add(trial.config["task"])

    def on_trial_result(self, iteration: int, trials: object, trial: Any, result: Any, **info: object) -> None:
        self._experiment.on_result(trial.config["task"], result)

    def on_trial_error(self, iteration: int, trials: object, trial: Any, **info: object) -> None:
        index = trial.config["task"]
        error = str(trial.get_error() or "")
        message = f"the trial's process died. Its log is in {log_folder()} on its node."
        if "ModuleNotFoundError" in error:
            missing = error[error.rindex("ModuleNotFoundError") :].splitlines()[0]
            message = f"{missing}. Every node needs steady-sweeps and your own modules."
        keys = self._experiment.open.get(index, [])
        self._experiment.end(index, [Failed(key, message, error, process_died=True) for key in keys])


class _Stop(_DriverSide, tune.Stopper):  # type: ignore[misc]
    def __call__(self, trial_id: str, result: object) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._experiment.stopping.is_set()


def _trial(config: Mapping[str, int], stacks: Sequence[Sequence[Task]], folder: Folder, gpus: float) -> None:
    if not gpus:
        hide_gpus()
    reported_at = -_REPORT_EVERY_S
    latest: dict[str, Step] = {}

    def on_step(key: str, values: Mapping[str, float]) -> None:
        nonlocal reported_at
        latest[key] = Step(key, dict(values))
        if time.monotonic() - reported_at >= _REPORT_EVERY_S:  # a report waits for the driver
            tune.report({"steps": list(latest.values())})
            reported_at = time.monotonic()

    workbench = Workbench(folder)
    try:
        outcomes = workbench.compute_together(stacks[config["task"]], on_step=on_step)
    finally:
        workbench.close()
        release_memory()
    tune.report({"outcomes": outcomes})
