"""Logs training runs to Tune's TensorBoard, MLflow and W&B callbacks.

A Tune trial of ours is a stack of runs, or a measurement, so the callbacks are given each training run in its place.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.config.cluster import Callbacks
from sweeps.core import InputError, first_line
from sweeps.primitives.runtime import scratch_folder
from sweeps.store import Unit, unit_path


@dataclass(eq=False)
class _Run:
    """What the callbacks read of a trial."""

    name: str
    trial_id: str
    config: dict[str, Any]
    local_path: str
    experiment_dir_name: str
    logged: int = 0

    @property
    def evaluated_params(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.items() if isinstance(value, str | int | float)}

    def init_local_path(self) -> None:
        Path(self.local_path).mkdir(parents=True, exist_ok=True)

    def __str__(self) -> str:
        return self.name


class Tracker:
    def __init__(self, settings: Callbacks, experiment: str, warn: Callable[[str], None]) -> None:
        """Raises InputError for a callback that cannot be set up."""
        self._experiment = experiment
        self._warn = warn
        self._scratch = scratch_folder()
        self._folder = Path(settings.tensorboard or self._scratch.name).expanduser().absolute()
        self._runs: dict[str, _Run] = {}
        self._callbacks = {}
        for name, given in settings:
            try:
                if given is not None:
                    self._callbacks[name] = _callback(name, given, experiment)
            except Exception as error:
                hint = f" Run pip install {name}." if isinstance(error, ImportError) else ""
                raise InputError(f"callbacks.{name} cannot be set up: {first_line(error)}{hint}") from error

    def step(self, unit: Unit, settings: dict[str, Any], values: Mapping[str, float]) -> None:
        if not self._callbacks:
            return
        if unit.key not in self._runs:
            self._begin(unit, settings)
        run = self._runs[unit.key]
        run.logged += 1
        step = int(values.get("step", run.logged))
        self._call_all("log_trial_result", step, run, {**values, "training_iteration": step})

    def end(self, unit: Unit, *, failed: bool) -> None:
        if run := self._runs.pop(unit.key, None):
            self._call_all("log_trial_end", run, failed)

    def close(self) -> None:
        while self._runs:
            self._call_all("log_trial_end", self._runs.popitem()[1], True)
        self._call_all("on_experiment_end", [])
        self._scratch.cleanup()

    def _begin(self, unit: Unit, settings: dict[str, Any]) -> None:
        folder = self._folder / unit_path(unit).rpartition("/")[2]
        run = _Run(unit.name, unit.key, dict(settings), str(folder), self._experiment)
        run.init_local_path()
        self._runs[unit.key] = run
        self._call_all("log_trial_start", run)

    def _call_all(self, method: str, *arguments: object) -> None:
        """Call a method of every callback, and drop a callback that fails.

        A tracking server that goes away must not end days of training. The store has every step.
        """
        for name, callback in list(self._callbacks.items()):
            try:
                getattr(callback, method)(*arguments)
            except Exception as error:
                del self._callbacks[name]
                self._warn(f"callbacks.{name} failed, and is told no more: {type(error).__name__}: {first_line(error)}")


def _callback(name: str, given: Any, experiment: str) -> Any:
    if name == "tensorboard":
        from ray.tune.logger import TBXLoggerCallback

        Path(given).expanduser().mkdir(parents=True, exist_ok=True)
        return TBXLoggerCallback()
    __import__(name)
    if name == "mlflow":
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        callback = MLflowLoggerCallback(**{"experiment_name": experiment} | given)
    else:
        from ray.air.integrations.wandb import WandbLoggerCallback

        callback = WandbLoggerCallback(**{"project": experiment} | given)
    callback.setup()
    return callback
